"""The compressor: one row for every 4 or 128 tokens, for attention or for the indexer."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsv4_jax.cache.state import PAGE, CompressorState, group_span
from dsv4_jax.formats.blocks import fake_quantize
from dsv4_jax.formats.rows import Paged
from dsv4_jax.model.batch import Batch, single
from dsv4_jax.model.weights import Dense, Norm, Spec, normal
from dsv4_jax.ops import compressor
from dsv4_jax.ops.keys import Keys
from dsv4_jax.ops.rope import Rotation, hadamard, rotate


def attention_row(spec: Spec, x: Float[Array, "t d"], rotation: Rotation) -> Float[Array, "t d"]:
    """RoPE, and FP8 for the dims that it leaves alone."""
    x, split = rotate(x, rotation), x.shape[-1] - spec.config.qk_rope_head_dim
    return jnp.concatenate([fake_quantize(x[:, :split], spec.numerics.rows), x[:, split:]], axis=1)


def index_row(spec: Spec, x: Float[Array, "t ... d"], rotation: Rotation) -> Float[Array, "t ... d"]:
    """RoPE, the Hadamard transform, and FP4."""
    return fake_quantize(hadamard(rotate(x, rotation)), spec.numerics.index)


class Compressor(nnx.Module):
    def __init__(self, spec: Spec, ratio: int, rngs: nnx.Rngs, for_indexer: bool = False) -> None:
        self.spec, self.ratio, self.for_indexer = spec, ratio, for_indexer
        d = spec.config.index_head_dim if for_indexer else spec.config.head_dim
        width = d * group_span(ratio) // ratio
        self.wkv = Dense(spec, width, spec.config.hidden_size, rngs)
        self.wgate = Dense(spec, width, spec.config.hidden_size, rngs)
        self.ape = nnx.Param(normal(rngs, (ratio, width), 0.5))
        self.norm = Norm(spec, d)

    def __call__(self, x: Float[Array, "t hidden"]) -> Float[Array, "groups d"]:
        """The `t // ratio` rows of one sequence."""
        keys, _ = self.extend(x, single(self.spec.config, len(x)), None)
        assert not isinstance(keys.rows, Paged)
        return keys.rows[: len(x) // self.ratio]

    def extend(
        self, x: Float[Array, "t hidden"], batch: Batch, state: CompressorState | None
    ) -> tuple[Keys, CompressorState | None]:
        """The rows that each token sees, the cache's included."""
        groups = batch.groups[self.ratio]
        projected = jnp.concatenate([self.wkv(x), self.wgate(x)], axis=1)
        pooled = compressor.golden(projected, state and state.ring, groups.members, self.ape[...])
        finish = index_row if self.for_indexer else attention_row
        rows = finish(self.spec, self.norm(pooled.astype(x.dtype)), groups.rotation)
        if state is None:
            return groups.reach.into(rows), None
        assert groups.ring_slot is not None and groups.page_slot is not None and batch.table is not None
        ring, pages = state.ring.put(groups.ring_slot, projected), state.pages.put(groups.page_slot, rows)
        return groups.reach.into(Paged(pages, batch.table, PAGE // self.ratio)), CompressorState(ring, pages)
