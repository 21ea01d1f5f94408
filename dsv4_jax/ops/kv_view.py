"""Which rows each token may see."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from dsv4_jax.quant.rows import Rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVView:
    """Token t sees `count[t]` rows from `start[t]` on: the first ones, or those that `picks[t]` numbers."""

    rows: Rows
    start: Int[Array, " t"]
    count: Int[Array, " t"]
    width: int = dataclasses.field(metadata={"static": True})
    """No count is greater."""
    picks: Int[Array, "t width"] | None = None
    """-1 picks nothing."""

    def pick(self, picks: Int[Array, "t k"]) -> "KVView":
        """Only the picked ones of these rows. Picks of rows that a token does not see are dropped."""
        k = picks.shape[1]
        picks = jnp.where(picks < self.count[:, None], picks, -1)
        used = jnp.where(picks >= 0, jnp.arange(1, k + 1, dtype=jnp.int32), 0).max(axis=1)
        return KVView(self.rows, self.start, used, k, picks)


def row_numbers(
    start: Int[Array, "..."], count: Int[Array, "..."], picks: Int[Array, "... width"] | None, width: int
) -> Int[Array, "... width"]:
    """The rows that tokens see, padded with -1."""
    place = jnp.arange(width, dtype=jnp.int32)
    offset = place if picks is None else picks
    return jnp.where((place < count[..., None]) & (offset >= 0), start[..., None] + offset, -1)
