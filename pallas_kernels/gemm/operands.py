"""What the products with quantized weights take. Inside a kernel, the same structures hold references."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float32, Int32, Shaped, UInt8

BLOCK = 128
"""The side of a block of FP8 weights that share a scale, and the length of a block of FP8 activations."""


class QuantizedWeights(NamedTuple):
    """A stack of matrices in the checkpoint's layout. A linear is a stack of one."""

    codes: Shaped[Array, "experts out bytes"]
    """FP8, or int8 with two FP4 codes in each."""
    exponents: UInt8[Array, "experts _ _"]
    """The E8M0 scales: one for each 128 × 128 of FP8, or for each 32 of a row of FP4."""

    @property
    def bits(self) -> int:
        """The width of a code: 4 or 8."""
        return 4 if self.codes.dtype == jnp.int8 else 8


Weights = QuantizedWeights | BFloat16[Array, "experts out in"]


class Scales(NamedTuple):
    """Those of tokens in FP8."""

    shared: Float32[Array, " rows"]
    """The one scale of all of a row's blocks, or 0 if each has its own."""
    by_block: Float32[Array, "rows in/128"]


class Tokens(NamedTuple):
    """The activations of `dequant_gemm`. Their type decides its arithmetic."""

    values: Shaped[Array, "rows in"]
    """bfloat16 in the order of `interleave.for_bfloat16`, or FP8 in that of `interleave.for_fp8`."""
    scales: Scales | None = None


class Tiles(NamedTuple):
    """Which tokens `dequant_gemm` multiplies by which matrix of a stack. A tile's tokens share one matrix."""

    rows: Int32[Array, "tiles capacity"]
    """Each tile's rows of the activations, and -1 where it has no token."""
    expert: Int32[Array, " tiles"] | None = None
    """Each tile's matrix, where -1 reads as the first. With None the tiles take the matrices in turn."""
    size: Int32[Array, " tiles"] | None = None
    """How many tokens each tile has. None is as many as it can hold."""
    used: Int32[Array, " 1"] | None = None
    """How many of the tiles to compute. None is all."""
