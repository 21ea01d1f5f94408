"""Random arrays for an op's inputs. NumPy draws them, so nothing is compiled and every machine gets the same."""

import functools
import math
import statistics
from typing import cast

import numpy as np
from jaxtyping import Array, Float32, Int32, Shaped, UInt8

from dsv4_jax import _device
from dsv4_jax.quant.formats import E8M0_BIAS, Format, Packed

_BLOCK_EXPONENTS = np.array([-1, 0, 1])
_BLOCK_RMS = math.sqrt(np.mean(4.0**_BLOCK_EXPONENTS))
_FP4_RMS = math.sqrt(np.mean(np.square([0, 0.5, 1, 1.5, 2, 3, 4, 6])))
"""Of codes that are all equally likely."""
_FP8_RMS = 64.0
"""The normal distribution's tails then fit both kinds of E4M3."""
_CHECKED_FROM = 2**26
"""Inputs of fewer bytes fit anywhere."""


class RandomInputs:
    """Draws one array after another from a seed, and refuses any that would not fit the device.

    Args:
        seed: The same seed gives the same arrays.
        what: What a refusal calls them.

    Attributes:
        numpy: The generator, for small arrays of other distributions.
    """

    def __init__(self, seed: int, what: str) -> None:
        self.numpy = np.random.default_rng(seed)
        self._what = what
        self._bytes = 0

    def reserve(self, size: int) -> None:
        """Counts so many more bytes, and raises a ValueError if the device has no room for all so far."""
        self._bytes += size
        if self._bytes >= _CHECKED_FROM:
            _device.fits_device(self._what, self._bytes, "take fewer tokens, or a smaller config")

    def normal(self, *shape: int) -> Float32[np.ndarray, "..."]:
        """Returns values from N(0, 1)."""
        self.reserve(4 * math.prod(shape))
        return self.numpy.standard_normal(shape, np.float32)

    def distinct(self, tokens: int, k: int, among: int) -> Int32[np.ndarray, "tokens k"]:
        """Returns k different numbers below `among` for each token, in no order."""
        self.reserve(4 * tokens * among)
        numbers = np.broadcast_to(np.arange(among, dtype=np.int32), (tokens, among))
        return self.numpy.permuted(numbers, axis=1)[:, :k]

    def picks(self, visible: Int32[np.ndarray, " tokens"], k: int) -> Int32[np.ndarray, "tokens k"]:
        """Returns what an indexer might: for each token, k of the rows that it sees, ascending, and then -1."""
        self.reserve(4 * len(visible) * k)
        picks = np.full((len(visible), k), -1, np.int32)
        for row, count in zip(picks, visible, strict=True):
            row[:count] = np.sort(self.numpy.choice(count, min(count, k), replace=False))
        return picks

    def packed(self, *shape: int, format: Format, std: float = 1) -> Packed:
        """Draws the codes and scales of a packed array, in which neighbouring blocks have different scales.

        Args:
            *shape: That of the values.
            format: The format.
            std: The standard deviation over all blocks, which is met within a factor of √2.

        Returns:
            A packed array of NumPy's arrays.
        """
        code_shape = (*shape[:-1], shape[-1] * format.bits // 8)
        self.reserve(math.prod(code_shape))
        random_bytes = self.numpy.integers(0, 256, code_shape, np.uint8)
        codes = random_bytes.view(np.int8) if format.bits == 4 else _normal_fp8(format)[random_bytes]
        scales = self._scales(shape, format, std / (_FP4_RMS if format.bits == 4 else _FP8_RMS))
        return Packed(cast(Array, codes), cast(Array, scales), format)

    def rows(self, *shape: int, format: Format | None) -> Packed | Float32[np.ndarray, "..."]:
        """Returns values of about unit size that `format`, if there is one, holds exactly."""
        return self.normal(*shape) if format is None else self.packed(*shape, format=format)

    def _scales(self, shape: tuple[int, ...], format: Format, typical: float) -> UInt8[np.ndarray, "..."]:
        *rows, columns = np.indices(format.shape_of_scales(shape), sparse=True)
        # The exponents cycle down the rows and up the columns, so neighbours differ and so does the transpose.
        place_in_cycle = (self.numpy.integers(3) + sum(rows)) % 3 - columns % 3
        exponents = E8M0_BIAS + round(math.log2(typical / _BLOCK_RMS)) + _BLOCK_EXPONENTS
        return exponents.astype(np.uint8)[place_in_cycle.astype(np.int8)]


@functools.cache
def _normal_fp8(format: Format) -> Shaped[np.ndarray, " 256"]:
    """The codes at 256 quantiles of a normal distribution."""
    normal = statistics.NormalDist(sigma=_FP8_RMS)
    quantiles = np.array([normal.inv_cdf((place + 0.5) / 256) for place in range(256)])
    return quantiles.astype(format.code_type)
