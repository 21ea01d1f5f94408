"""The rows that attention reads."""

import dataclasses
from typing import NamedTuple

from jaxtyping import Array, BFloat16, Int, Shaped, UInt8


class FP8Rows(NamedTuple):
    codes: Shaped[Array, "n 448"]
    exponents: UInt8[Array, "n 8"]
    """One for each 64 codes, and a spare."""
    rotary: BFloat16[Array, "n 64"]


@dataclasses.dataclass(frozen=True)
class KVSource:
    """Token t sees `count[t]` rows from `start[t]` on: the first ones, or those that `picks[t]` numbers."""

    rows: BFloat16[Array, "n 512"] | FP8Rows
    start: Int[Array, " t"] | None
    """None is 0."""
    count: Int[Array, " t"]
    width: int
    picks: Int[Array, "t width"] | None
