"""Attention over a sliding window and, by the layer's ratio, over none, some or all compressed rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float32, Int

from dsv4_jax import _checks
from dsv4_jax.cache.kv_cache import LayerState
from dsv4_jax.layers.compressor import Compressor
from dsv4_jax.layers.indexer import Hidden, Indexer, Latent, Picks
from dsv4_jax.layers.linear import Linear
from dsv4_jax.layers.module import Module
from dsv4_jax.layers.norm import Norm
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops.attention import Heads, norm_and_rope, rope_attention
from dsv4_jax.ops.compressor import CacheWrite, RawKV, RowOptions, norm_rope_quantize
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.ops.rope import Rotation, rotate
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import TENSOR
from dsv4_jax.quant.formats import Format
from dsv4_jax.quant.rows import Paged, Store, take_either
from dsv4_jax.runtime.metadata import AttentionMetadata, single


class Attended(NamedTuple):
    """What the indexer's loss needs to know of attention."""

    x: Hidden
    qr: Latent
    q: Heads
    total: Float32[Array, "t heads"]
    """The log of the softmax's denominator."""
    compressed: KVView


class Attention(Module):
    def __init__(self, spec: Spec, ratio: int, rngs: nnx.Rngs) -> None:
        self.spec, self.ratio, c = spec, ratio, spec.config
        heads, ranks = c.num_attention_heads * c.head_dim, c.o_groups * c.o_lora_rank
        self.wq_a = Linear(spec, (c.q_lora_rank, c.hidden_size), rngs)
        self.q_norm = Norm(spec, c.q_lora_rank)
        self.wq_b = Linear(spec, (heads, c.q_lora_rank), rngs)
        self.wkv = Linear(spec, (c.head_dim, c.hidden_size), rngs)
        self.kv_norm = Norm(spec, c.head_dim)
        self.attn_sink = nnx.Param(jnp.zeros(c.num_attention_heads, jnp.float32))
        self.wo_a = Linear(spec, (ranks, heads // c.o_groups), rngs)
        self.wo_b = Linear(spec, (c.hidden_size, ranks), rngs)
        self.compressor = Compressor(spec, ratio, rngs) if ratio else None
        self.indexer = Indexer(spec, rngs) if ratio == 4 else None
        self.select: Callable[[Picks, Int[Array, " t"]], Picks] | None = None
        """Takes the indexer's picks, and how many groups each token sees, and gives the picks to use."""

    def __call__(self, x: Hidden) -> Hidden:
        """One sequence."""
        return self.extend(x, single(self.spec.config, len(x)), None)[0]

    def extend(
        self, x: Hidden, batch: AttentionMetadata, state: LayerState | None, picks: Picks | None = None
    ) -> tuple[Hidden, LayerState | None, Attended | None, Picks | None]:
        """Given `picks`, the indexer does not run. The last result is the picks that were used."""
        rotation = batch.rotations[self.ratio > 0]
        qr = self.latent(x)
        sources, state = self.sources(x, qr, batch, state, picks)
        q, eps = self._heads(qr), self.spec.config.rms_norm_eps
        o, total = rope_attention(q, sources, self.attn_sink[...], rotation, eps, self.spec.backend)
        teaches = self.indexer is not None and state is None and picks is None
        attended = Attended(x, qr, norm_and_rope(q, rotation, eps), total, sources[1]) if teaches else None
        return self._projected(o), state, attended, sources[-1].picks

    def _summary(self) -> str:
        return f"ratio {self.ratio}"

    def latent(self, x: Hidden) -> Latent:
        return self.q_norm(self.wq_a(x))

    def _heads(self, qr: Latent) -> Heads:
        return self.wq_b(qr).reshape(len(qr), -1, self.spec.config.head_dim)

    def queries(self, qr: Latent, rotation: Rotation) -> Heads:
        return norm_and_rope(self._heads(qr), rotation, self.spec.config.rms_norm_eps)

    def rows(self, x: Hidden, rotation: Rotation, format: Format | None, into: CacheWrite | None = None) -> Any:
        """The window's rows, or the store that they were written `into`."""
        rows = RawKV(self.wkv(x), self.kv_norm.weight[...], rotation)
        return norm_rope_quantize(rows, into, RowOptions(False, format, self.kv_norm.eps), self.spec.backend)

    def output(self, o: Heads, rotation: Rotation) -> Hidden:
        return self._projected(rotate(o, rotation.inverse()))

    def _projected(self, o: Heads) -> Hidden:
        o = o.reshape(len(o), -1, self.wo_a.weight.shape[1])
        y = self.wo_b(collectives.all_gather(self.wo_a.grouped(o), TENSOR, axis=1))
        return collectives.all_gather(y, TENSOR, axis=1)

    def _window(self, x: Hidden, batch: AttentionMetadata, ring: Store | None) -> tuple[KVView, Store | None]:
        reach, source, ring_slot = batch.window.reach, batch.window.source, batch.window.ring_slot
        rows = functools.partial(self.rows, x, batch.rotations[self.ratio > 0], self.spec.numerics.rows)
        if ring is None:
            return reach.into(batch.reached(rows(), reach.width)), None
        assert source is not None and ring_slot is not None
        if batch.window.in_ring:
            written = (
                ring.put(ring_slot, batch.reached(rows(), 1)) if batch.split else rows(CacheWrite(ring, ring_slot))
            )
            return reach.into(Paged(written, source, 1)), written
        kv = batch.reached(rows(), reach.width)
        both, read = jax.lax.optimization_barrier((take_either(kv, ring, source), ring))  # Else XLA copies the ring.
        return reach.into(both), read.put(ring_slot, kv)

    def sources(
        self, x: Hidden, qr: Latent, batch: AttentionMetadata, state: LayerState | None, picks: Picks | None = None
    ) -> tuple[tuple[KVView, ...], LayerState | None]:
        """The window rows and the compressed rows that each token attends to."""
        ring, compressor_state, indexer_state = state or (None, None, None)
        window, ring = self._window(x, batch, ring)
        sources = (window,)
        if self.compressor is not None:
            compressed, compressor_state = self.compressor.extend(x, batch, compressor_state)
            if self.indexer is not None and not batch.dense:
                if picks is None:
                    picks, indexer_state = self.indexer.extend(x, qr, batch, indexer_state)
                    picks = self._selected(picks, compressed.count)
                compressed = compressed.pick(picks)
            sources = (window, compressed)
        return sources, None if ring is None else LayerState(ring, compressor_state, indexer_state)

    def _selected(self, picks: Picks, visible: Int[Array, " t"]) -> Picks:
        if self.select is None:
            return picks
        return checked_picks("what select returns", self.select(picks, visible), len(picks))


def checked_picks(name: str, picks: Any, tokens: int) -> Picks:
    return jnp.maximum(_checks.integers(name, picks, (tokens, "k")), -1).astype(jnp.int32)
