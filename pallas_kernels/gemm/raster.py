"""The order in which the blocks of a long product take its tiles, so that they find their operands in the L2 cache."""

from typing import NamedTuple

from pallas_kernels.mosaic.sizes import div_rem, largest_divisor
from pallas_kernels.mosaic.types import Scalar

_BAND_BYTES = 16 * 2**20
"""So much of the tokens stays in the cache while the weights and the results pass through it."""


class Raster(NamedTuple):
    """The tokens go in bands. Within one, neighbouring blocks take the same weights, and the weights go by once."""

    band: int
    """How many tiles high a band is."""
    across: int
    """How many tiles it takes to cover the outputs."""

    @staticmethod
    def of(down: int, across: int, bytes_of_tokens: int) -> "Raster":
        """Returns the order for so many tiles, each of which reads so many bytes of tokens."""
        tallest = _BAND_BYTES // bytes_of_tokens
        band = largest_divisor(down, tallest)
        # With low bands the weights would go by too often, so then one band takes all tokens.
        return Raster(band if 2 * band > tallest else down, across)

    def place(self, number: Scalar) -> tuple[Scalar, Scalar]:
        """Returns how far down the tokens and how far across the outputs a tile lies, in tiles."""
        column, down = div_rem(number, self.band)
        band, across = div_rem(column, self.across)
        return band * self.band + down, across
