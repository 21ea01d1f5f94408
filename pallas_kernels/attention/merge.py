"""Joins the results of attention's splits, each of which has normalised over its own rows.

Tiling: a block takes one head of one item, with all its splits.
Warps: one warpgroup, of which each thread has 4 of the head's 512 columns.
Budget: no shared memory. A thread holds 3 registers for each of up to 32 splits: 2 of its output and its `lse`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.attention.sources import HEAD_DIM, TILE
from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.launch import KernelName, block_index, launch
from pallas_kernels.mosaic.types import Ref


def merge_splits(
    split_out: BFloat16[Array, "items splits 64 512"], split_lse: Float32[Array, "items splits 64"]
) -> tuple[BFloat16[Array, "items 64 512"], Float32[Array, "items 64"]]:
    """Weights each split's output by its share of the softmax's denominator.

    Args:
        split_out: Each split's output.
        split_lse: The log of each split's denominator.

    Returns:
        The output and the `lse` that one softmax over all the rows gives.
    """
    items, splits, _ = split_lse.shape

    def body(split_out: Ref, split_lse: Ref, out: Ref, lse: Ref) -> None:
        item = lax.div(block_index(), TILE)
        head = lax.rem(block_index(), TILE)
        rows = [vectors.load(split_out.at[item, split, head]) for split in range(splits)]
        lses = [split_lse[item, split, head] for split in range(splits)]
        max_lse = functools.reduce(jnp.maximum, lses)
        weights = [jnp.exp(x - max_lse) for x in lses]
        weight_sum = functools.reduce(jnp.add, weights)
        terms = (row.astype(jnp.float32) * weight for row, weight in zip(rows, weights, strict=True))
        out[item, head] = (functools.reduce(jnp.add, terms) * (1 / weight_sum)).astype(out.dtype)
        lse[item, head] = max_lse + jnp.log(weight_sum)

    outputs = (
        jax.ShapeDtypeStruct((items, TILE, HEAD_DIM), split_out.dtype),
        jax.ShapeDtypeStruct((items, TILE), jnp.float32),
    )
    return launch(body, KernelName.ATTENTION_MERGE, outputs=outputs, blocks=items * TILE)(split_out, split_lse)
