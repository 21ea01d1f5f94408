"""Linears with FP8 weights on `dequant_gemm`, in bfloat16. For short batches, where reading the weights takes the time.

A grouped linear has a matrix for each group of a token's channels, and a plain linear is one group. The input of
`matmul` is not rounded to FP8, so of a plain linear only the gradient comes here.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, BFloat16

from pallas_kernels.gemm import dequant_gemm, dequant_input
from pallas_kernels.gemm.operands import QuantizedWeights, Tiles
from pallas_kernels.mosaic.sizes import round_up


class _Tiling(NamedTuple):
    tiles: Tiles
    capacity: int


def matmul(x: BFloat16[Array, "t groups in"], weight: QuantizedWeights) -> BFloat16[Array, "t groups out"]:
    """Multiplies each group by its own matrix. A token has the same bits in any batch.

    Args:
        x: The activations.
        weight: A stack of one FP8 matrix for each group.

    Returns:
        x Wᵀ for each group.
    """
    tokens, groups, width = x.shape
    tiles, capacity = _tile(tokens, groups)
    rows = dequant_input.of_activations(x.reshape(-1, width), dequant_input.Arithmetic(bits=8, rounds_input=False))
    (y,) = dequant_gemm.matmul(rows, [weight], tiles, (capacity,), abreast=groups)
    return y.reshape(-1, groups, weight.codes.shape[1])[:tokens]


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
    return lax.collapse(y.reshape(-1, groups, *y.shape[1:]).swapaxes(1, 2), 0, 2)[:tokens, :, :width]


def _tile(tokens: int, groups: int) -> _Tiling:
    """Cuts the tokens into tiles, with one for each group in turn. Token t's group g is row t · groups + g."""
    capacity = next((size for size in (16, 32, 64) if tokens <= size), 128)
    token = np.arange(round_up(tokens, capacity)).reshape(-1, 1, capacity)
    group = np.arange(groups, dtype=np.int32)
    rows = np.where(token < tokens, token * groups + group[:, None], -1).reshape(-1, capacity)
    return _Tiling(Tiles(jnp.asarray(rows, jnp.int32)), capacity)
