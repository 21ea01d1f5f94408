"""Linears with FP8 weights on `dequant_gemm`, in bfloat16. For short batches, where reading the weights takes the time.

A grouped linear has a matrix for each group of a token's channels, and a plain linear is one group. The input of
`matmul` is not rounded to FP8, so of a plain linear only the gradient comes here.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16

from pallas_kernels import target
from pallas_kernels.gemm import dequant_gemm
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights, Tiles, Tokens
from pallas_kernels.mosaic.sizes import largest_divisor, round_up
from pallas_kernels.quant import interleave


class _Tiling(NamedTuple):
    tiles: Tiles
    capacity: int


def matmul(
    x: BFloat16[Array, "t groups in"], weight: QuantizedWeights, may_split: bool = True
) -> BFloat16[Array, "t groups out"]:
    """Multiplies each group by its own matrix.

    Args:
        x: The activations.
        weight: A stack of one FP8 matrix for each group.
        may_split: Whether a short batch may share each sum among several blocks, which changes its order.

    Returns:
        x Wᵀ for each group.
    """
    tokens, groups, width = x.shape
    out = weight.codes.shape[1]
    tiles, capacity = _tile(tokens, groups)
    rows = Tokens(interleave.for_bfloat16(x.reshape(-1, width), 8))
    items = len(tiles.rows) * pl.cdiv(out, 2 * BLOCK)
    splits = largest_divisor(width // BLOCK, target.multiprocessors() // items) if capacity < 128 else 1
    if may_split and splits > 1:
        partial_sums = dequant_gemm.split_k_matmul(rows, weight, tiles, capacity, splits)
        y = partial_sums.sum(axis=1).swapaxes(1, 2).astype(x.dtype)
    else:
        (y,) = dequant_gemm.matmul(rows, [weight], tiles, (capacity,)).products
    return y.reshape(groups, -1, out)[:, :tokens].swapaxes(0, 1)


def input_gradient(x: BFloat16[Array, "t groups out"], weight: QuantizedWeights) -> BFloat16[Array, "t groups in"]:
    """Pulls a cotangent back through `matmul`.

    Args:
        x: The cotangent of the result.
        weight: A stack of one FP8 matrix for each group, as it is stored.

    Returns:
        x W for each group.
    """
    tokens, groups, _ = x.shape
    width = weight.codes.shape[2]
    tiles, capacity = _tile(tokens, groups)
    y = dequant_gemm.transposed_matmul(lax.collapse(x, 0, 2), weight, tiles, (capacity,))
    return y.reshape(groups, -1, y.shape[2])[:, :tokens, :width].swapaxes(0, 1)


def _tile(tokens: int, groups: int) -> _Tiling:
    """Cuts the tokens into tiles, for one group after another. Token t's group g is row t · groups + g."""
    capacity = next((size for size in (16, 32, 64) if tokens <= size), 128)
    token = np.arange(round_up(tokens, capacity)).reshape(-1, capacity)
    group = np.arange(groups, dtype=np.int32)
    rows = np.where(token < tokens, token * groups + group[:, None, None], -1).reshape(-1, capacity)
    rows = np.pad(rows, ((0, 0), (0, -capacity % 64)), constant_values=-1)
    expert = jnp.asarray(np.repeat(group, len(token))) if groups > 1 else None
    return _Tiling(Tiles(jnp.asarray(rows, jnp.int32), expert), capacity)
