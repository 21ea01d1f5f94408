"""The compressor: one row for every 4 or 128 tokens, for attention or for the indexer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsv4_jax import _checks
from dsv4_jax.cache.kv_cache import PAGE, CompressorState, group_span
from dsv4_jax.layers.linear import Dense, normal
from dsv4_jax.layers.module import Module
from dsv4_jax.layers.norm import Norm
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops.compressor import Cached, Inputs, RowOptions, compress
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.parallel import collectives
from dsv4_jax.quant.rows import Paged, gather
from dsv4_jax.runtime.metadata import AttentionMetadata, packed


class Compressor(Module):
    def __init__(self, spec: Spec, ratio: int, rngs: nnx.Rngs, for_indexer: bool = False) -> None:
        self.spec, self.ratio, self.for_indexer = spec, ratio, for_indexer
        d = spec.config.index_head_dim if for_indexer else spec.config.head_dim
        width = d * group_span(ratio) // ratio
        self.wkv = Dense(spec, width, spec.config.hidden_size, rngs)
        self.wgate = Dense(spec, width, spec.config.hidden_size, rngs)
        self.ape = nnx.Param(normal(rngs, (ratio, width), 0.5))
        self.norm = Norm(spec, d)

    def __call__(self, x: Float[Array, "t hidden"], segment_ids: Any = None) -> Float[Array, "groups d"]:
        """The `t // ratio` rows of one sequence; or those of one packed sequence after another, and then zeros."""
        ids = jnp.ones(len(x), int) if segment_ids is None else _checks.integers("segment_ids", segment_ids, (len(x),))
        keys, _ = self.extend(x, packed(self.spec.config, ids[None]), None)
        assert not isinstance(keys.rows, Paged)
        return keys.rows[: len(x) // self.ratio]

    def _summary(self) -> str:
        return f"ratio {self.ratio}"

    def inputs(self, x: Float[Array, "t hidden"], batch: AttentionMetadata) -> Inputs:
        # XLA would merge the two products, and then copy both the weights and the results.
        values, x = jax.lax.optimization_barrier((self.wkv(x), x))
        values, gates = (batch.reached(own, group_span(self.ratio)) for own in (values, self.wgate(x)))
        groups = batch.groups[self.ratio]
        return Inputs(values, gates, groups.members, self.ape[...], self.norm.weight[...], groups.rotation)

    def extend(
        self, x: Float[Array, "t hidden"], batch: AttentionMetadata, state: CompressorState | None
    ) -> tuple[KVView, CompressorState | None]:
        """The rows that each token sees, the cache's included."""
        groups, numerics = batch.groups[self.ratio], self.spec.numerics
        inputs = self.inputs(x, batch)
        style = RowOptions(self.for_indexer, numerics.index if self.for_indexer else numerics.rows, self.norm.eps)
        if state is None:
            rows = compress(inputs, None, style, self.spec.backend)
            if groups.made_at is not None:
                rows = gather(collectives.all_gather(rows, *batch.split), groups.made_at)
            return groups.reach.into(rows), None
        assert groups.ring_slot is not None and groups.page_slot is not None and batch.table is not None
        pages = compress(inputs, Cached(*state, groups.page_slot), style, self.spec.backend)
        pages, ring = jax.lax.optimization_barrier((pages, state.ring))  # Read before it is written, and so not copied.
        ring = ring.put(groups.ring_slot, jnp.concatenate([inputs.values, inputs.gates], axis=1))
        return groups.reach.into(Paged(pages, batch.table, PAGE // self.ratio)), CompressorState(ring, pages)
