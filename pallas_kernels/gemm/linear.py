"""x Wᵀ for FP8 weights with a scale for each 128 × 128."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16

from pallas_kernels import target
from pallas_kernels.gemm import dequant_gemm
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights, Tiles, Tokens
from pallas_kernels.mosaic.common import (
    largest_divisor,
)
from pallas_kernels.quant import dequant, dequant_transposed


def _tiles(tokens: int, groups: int) -> tuple[Tiles, int]:
    """The tiles of one group after another, and their size."""
    size = next((size for size in (16, 32, 64) if tokens <= size), 128)
    token = np.arange(tokens + -tokens % size).reshape(-1, size)
    rows = np.where(token < tokens, token * groups + np.arange(groups)[:, None, None], -1).reshape(-1, size)
    rows = np.pad(rows, ((0, 0), (0, -size % 64)), constant_values=-1)
    expert = jnp.asarray(np.repeat(np.arange(groups, dtype=np.int32), len(token))) if groups > 1 else None
    return Tiles(jnp.asarray(rows, jnp.int32), expert), size


def input_gradient(x: BFloat16[Array, "t groups out"], weight: QuantizedWeights) -> BFloat16[Array, "t groups in"]:
    """The input gradient of `matmul`."""
    (tokens, groups, _), width = x.shape, weight.codes.shape[2]
    tiles, size = _tiles(tokens, groups)
    y = dequant_transposed.in_order(dequant_gemm.transposed_matmul(lax.collapse(x, 0, 2), weight, tiles, (size,)), 8)
    return y.reshape(groups, -1, y.shape[2])[:, :tokens, :width].swapaxes(0, 1)


def matmul(x: BFloat16[Array, "t groups in"], weight: QuantizedWeights) -> BFloat16[Array, "t groups out"]:
    """Each group by its own matrix, in bfloat16. For short batches, where reading the weights takes the time."""
    (tokens, groups, width), out = x.shape, weight.codes.shape[1]
    tiles, size = _tiles(tokens, groups)
    flat, stages = Tokens(dequant.interleave(x.reshape(-1, width), 8)), width // BLOCK
    idle = target.multiprocessors() // (len(tiles.rows) * pl.cdiv(out, 2 * BLOCK))
    splits = largest_divisor(stages, idle) if size < 128 else 1
    if splits > 1:
        y = dequant_gemm.split_matmul(flat, weight, tiles, size, splits).sum(axis=1).swapaxes(1, 2).astype(x.dtype)
    else:
        y = dequant_gemm.matmul(flat, weight, tiles, (size,))
    return y.reshape(groups, -1, out)[:, :tokens].swapaxes(0, 1)
