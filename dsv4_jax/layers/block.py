"""One layer, and the MTP layer that is built on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dsv4_jax.cache.kv_cache import LayerState
from dsv4_jax.layers.attention import Attended, Attention
from dsv4_jax.layers.indexer import Indexer, Picks
from dsv4_jax.layers.linear import Linear
from dsv4_jax.layers.mhc import HyperConnection, HyperHead
from dsv4_jax.layers.module import Module
from dsv4_jax.layers.moe import Gate, MoE
from dsv4_jax.layers.norm import Norm
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops.mhc import Mix, Residual, Streams
from dsv4_jax.runtime.metadata import AttentionMetadata, single


class Notes(NamedTuple):
    """What a layer's auxiliary losses are made from, and what it leaves to later layers."""

    attended: Attended | None
    routed: Float[Array, "t hidden"]
    """The router's input."""
    picks: list[Picks | None] | None
    """For each part of the run, in a layer of ratio 4."""
    attending: Float[Array, "t hidden"]
    """Attention's input."""
    mixes: tuple[Mix, Mix]


class Block(Module):
    def __init__(self, spec: Spec, index: int, rngs: nnx.Rngs) -> None:
        self.spec, c = spec, spec.config
        self.reuses_picks = index in c._reusing_layers
        self.hc_attn = HyperConnection(spec, rngs)
        self.attn_norm = Norm(spec, c.hidden_size)
        self.attn = Attention(spec, c.compress_ratios[index], rngs)
        self.hc_ffn = HyperConnection(spec, rngs)
        self.ffn_norm = Norm(spec, c.hidden_size)
        self.ffn = MoE(spec, index < c.num_hash_layers, rngs)

    def __call__(self, streams: Streams, tokens: Int[Array, " t"]) -> Streams:
        """One sequence."""
        return self.extend(Residual(streams), tokens, [single(self.spec.config, len(tokens))], None)[0].settled()

    def extend(
        self,
        residual: Residual,
        tokens: Int[Array, " t"],
        parts: Sequence[AttentionMetadata],
        state: LayerState | None,
        picks: Sequence[Picks | None] | None = None,
    ) -> tuple[Residual, LayerState | None, Notes]:
        """The run is one part after another. Each attends with the kernels for its shape, and all share the rest.

        `picks` are an earlier layer's, for one that `reuses_picks`.
        """
        streams, x, first = _step(self.hc_attn, residual, self.attn_norm)
        ys, used, attended = [], [], None
        for i, part in enumerate(parts):
            if i:  # The earlier part has read the cache before this one writes it, which saves a copy.
                ys, state = jax.lax.optimization_barrier((ys, state))
            given = picks[i] if picks else None
            y, state, attended, own = _attend(self.attn, x[sum(map(len, ys)) :][: len(part.real)], part, state, given)
            ys, used = [*ys, y], [*used, own]
        streams, routed, mix = _step(self.hc_ffn, Residual(streams, (jnp.concatenate(ys), first)), self.ffn_norm)
        y = _feed_forward(self.ffn, routed, tokens, jnp.concatenate([part.real for part in parts]))
        notes = Notes(attended, routed, used if self.indexer else None, x, (first, mix))
        return Residual(streams, (y, mix)), state, notes

    @property
    def indexer(self) -> Indexer | None:
        return self.attn.indexer if isinstance(self.attn, Attention) else None

    @property
    def balanced_gate(self) -> Gate | None:
        """The gate, if it chooses by score and is not one of the user's."""
        gate = self.ffn.gate if isinstance(self.ffn, MoE) else None
        return gate if isinstance(gate, Gate) and not gate.hashed else None

    def _summary(self) -> str:
        return self.attn._summary() if isinstance(self.attn, Attention) else ""


# Jitted apart, so that a model of any depth traces each kind once, and outside jit compiles each once.
_step, _feed_forward = jax.jit(HyperConnection.step), jax.jit(lambda ffn, x, *rest: ffn(x, *rest).astype(x.dtype))


@jax.jit
def _attend(
    attn: Any, x: Float[Array, "t hidden"], batch: AttentionMetadata, state: LayerState | None, picks: Picks | None
) -> Any:
    if isinstance(attn, Attention):
        return attn.extend(x, batch, state, picks)
    if state is not None or batch.split:
        raise ValueError(f"{type(attn).__name__} in place of attention works with no cache and no context axis")
    return attn(x, batch.positions).astype(x.dtype), None, None, None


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
