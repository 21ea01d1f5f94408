"""One layer, and the MTP layer that is built on it."""

import jax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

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

    def extend(
        self, streams: Streams, tokens: Int[Array, " t"], batch: Batch, state: LayerState | None
    ) -> tuple[Streams, LayerState | None]:
        streams, state = _attend(self.hc_attn, self.attn_norm, self.attn, streams, batch, state)
        return _feed_forward(self.hc_ffn, self.ffn_norm, self.ffn, streams, tokens, batch.real), state


# The halves are jitted apart, so that a model of any depth traces five of them, and compiles no more when
# it is called outside jit.


@jax.jit
def _attend(
    hc: HyperConnection, norm: Norm, attn: Attention, streams: Streams, batch: Batch, state: LayerState | None
) -> tuple[Streams, LayerState | None]:
    x, mix = hc(streams)
    y, state = attn.extend(norm(x), batch, state)
    return hc.expand(y, streams, mix), state


@jax.jit
def _feed_forward(
    hc: HyperConnection,
    norm: Norm,
    ffn: MoE,
    streams: Streams,
    tokens: Int[Array, " t"],
    real: Bool[Array, " t"],
) -> Streams:
    x, mix = hc(streams)
    return hc.expand(ffn(norm(x), tokens, real), streams, mix)


class MTP(Block):
    """Predicts token p+2 from the last layer's streams at p and the token at p+1."""

    def __init__(self, spec: Spec, index: int, rngs: nnx.Rngs) -> None:
        super().__init__(spec, index, rngs)
        hidden = spec.config.hidden_size
        self.enorm, self.e_proj = Norm(spec, hidden), Linear(spec, (hidden, hidden), rngs)
        self.hnorm, self.h_proj = Norm(spec, hidden), Linear(spec, (hidden, hidden), rngs)
        self.hc_head = HyperHead(spec, rngs)
        self.norm = Norm(spec, hidden)

    @jax.jit
    def project(self, streams: Streams, embedded: Float[Array, "t hidden"]) -> Streams:
        """The streams that this layer starts from."""
        return self.e_proj(self.enorm(embedded))[:, None] + self.h_proj(self.hnorm(streams))
