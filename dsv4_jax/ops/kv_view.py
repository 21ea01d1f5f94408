"""Which rows of a table of keys each token may see. Masks, windows, pages and the indexer's picks all come to this."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from dsv4_jax.quant.rows import Paged, Rows

_MOST_READS_OF_A_PACKED_ROW = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVView:
    """Token t sees `count[t]` rows from `start[t]` on: the first ones, or those that `picks[t]` numbers."""

    rows: Rows
    start: Int[Array, " t"]
    count: Int[Array, " t"]
    width: int = dataclasses.field(metadata={"static": True})
    """A static bound on `count`."""
    picks: Int[Array, "t width"] | None = None
    """The top-k indices, counted from `start`. -1 picks nothing."""

    def pick(self, picks: Int[Array, "t k"]) -> "KVView":
        """Returns the view of the picked rows alone. Picks of rows that a token does not see are dropped."""
        k = picks.shape[1]
        picks = jnp.where(picks < self.count[:, None], picks, -1)
        up_to_the_last_pick = jnp.where(picks >= 0, jnp.arange(1, k + 1, dtype=jnp.int32), 0).max(axis=1)
        return KVView(self.rows, self.start, up_to_the_last_pick, k, picks)

    @property
    def is_best_read_packed(self) -> bool:
        """Whether the rows are paged, and the tokens read each so seldom that a dequantized copy would not pay."""
        reads = len(self.start) * self.width
        return isinstance(self.rows, Paged) and reads <= _MOST_READS_OF_A_PACKED_ROW * len(self.rows)


def row_numbers(
    start: Int[Array, "..."], count: Int[Array, "..."], picks: Int[Array, "... width"] | None, width: int
) -> Int[Array, "... width"]:
    """Returns the numbers of the rows that tokens see, padded with -1, given those fields of a `KVView`."""
    place = jnp.arange(width, dtype=jnp.int32)
    offset = place if picks is None else picks
    return jnp.where((place < count[..., None]) & (offset >= 0), start[..., None] + offset, -1)
