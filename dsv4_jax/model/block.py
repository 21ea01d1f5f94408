"""One layer, and the MTP layer that is built on it."""

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from dsv4_jax.cache.state import LayerState
from dsv4_jax.model.attention import Attention
from dsv4_jax.model.batch import Batch, single
from dsv4_jax.model.hyper import HyperConnection, HyperHead
from dsv4_jax.model.moe import MoE
from dsv4_jax.model.weights import Linear, Norm, Spec
from dsv4_jax.ops.hyper import Streams


class Block(nnx.Module):
    def __init__(self, spec: Spec, index: int, rngs: nnx.Rngs) -> None:
        self.spec, c = spec, spec.config
        self.hc_attn = HyperConnection(spec, rngs)
        self.attn_norm = Norm(spec, c.hidden_size)
        self.attn = Attention(spec, c.compress_ratios[index], rngs)
        self.hc_ffn = HyperConnection(spec, rngs)
        self.ffn_norm = Norm(spec, c.hidden_size)
        self.ffn = MoE(spec, index < c.num_hash_layers, rngs)

    def __call__(self, streams: Streams, tokens: Int[Array, " t"]) -> Streams:
        """One sequence."""
        return self.extend(streams, tokens, single(self.spec.config, len(tokens)), None)[0]

    @jax.jit  # Layers of one kind are then traced once.
    def extend(
        self, streams: Streams, tokens: Int[Array, " t"], batch: Batch, state: LayerState | None
    ) -> tuple[Streams, LayerState | None]:
        x, mix = self.hc_attn(streams)
        y, state = self.attn.extend(self.attn_norm(x), batch, state)
        streams = self.hc_attn.expand(y, streams, mix)
        x, mix = self.hc_ffn(streams)
        y = self.ffn(self.ffn_norm(x), tokens, batch.real)
        return self.hc_ffn.expand(y, streams, mix), state


class MTP(Block):
    """Predicts token p+2 from the last layer's streams at p and the token at p+1."""

    def __init__(self, spec: Spec, index: int, rngs: nnx.Rngs) -> None:
        super().__init__(spec, index, rngs)
        hidden = spec.config.hidden_size
        self.enorm, self.e_proj = Norm(spec, hidden), Linear(spec, (hidden, hidden), rngs)
        self.hnorm, self.h_proj = Norm(spec, hidden), Linear(spec, (hidden, hidden), rngs)
        self.hc_head = HyperHead(spec, rngs)
        self.norm = Norm(spec, hidden)

    def project(self, streams: Streams, embedded: Float[Array, "t hidden"]) -> Streams:
        """The streams that this layer starts from."""
        return self.e_proj(self.enorm(embedded))[:, None] + self.h_proj(self.hnorm(streams))
