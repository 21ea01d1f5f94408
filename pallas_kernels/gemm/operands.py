"""What the products take."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32, Shaped, UInt8

BLOCK = 128


class QuantizedWeights(NamedTuple):
    """A stack of weights: int8 pairs of FP4 with an exponent for each 32, or FP8 with one for each 128 × 128."""

    codes: Shaped[Array, "experts out bytes"]
    exponents: UInt8[Array, "experts _ _"]
    top: Int32[Array, "experts out"] | None = None
    """For FP8 arithmetic: each row's largest exponent."""

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == jnp.int8 else 8


class Tokens(NamedTuple):
    values: Shaped[Array, "rows in"]
    """bfloat16 or FP8, interleaved as `widen` asks."""
    scales: Float32[Array, "tiles in/128 capacity"] | None = None
    """For FP8."""


class Tiles(NamedTuple):
    rows: Int32[Array, "tiles _"]
    """Each tile's rows of the input, and then -1 up to a multiple of 64."""
    expert: Int32[Array, " tiles"] | None = None
    """None is the first."""
    size: Int32[Array, " tiles"] | None = None
    """None is full."""
    used: Int32[Array, " 1"] | None = None
    """How many of the tiles; None is all."""
