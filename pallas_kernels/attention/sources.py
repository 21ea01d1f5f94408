"""The KV rows that attention reads, and the lists of them that its kernels walk. This is plain JAX."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Bool, Int, Shaped, UInt8

from pallas_kernels.mosaic.sizes import pad_to
from pallas_kernels.mosaic.types import Ref

HEAD_DIM = 512
HALF_DIM = HEAD_DIM // 2
TILE = 64
"""The query heads of an item, and the KV rows that they are multiplied with at a time."""


class FP8Rows(NamedTuple):
    """KV rows as the FP8 cache stores them."""

    codes: Shaped[Array, "n 448"]
    exponents: UInt8[Array, "n 8"]
    """One for each 64 codes, and a spare."""
    rotary: BFloat16[Array, "n 64"]


@dataclasses.dataclass(frozen=True)
class KVSource:
    """A table of KV rows, and which of them each token sees.

    Token t sees the `count[t]` rows from `start[t]` on or, with `picks`, the rows `start[t] + picks[t, :count[t]]`.
    """

    rows: BFloat16[Array, "n 512"] | FP8Rows
    start: Int[Array, " t"] | None
    """None is 0."""
    count: Int[Array, " t"]
    width: int
    """No count is greater."""
    picks: Int[Array, "t width"] | None
    """The indexer's top-k indices. A negative one is no row."""


class RowLists(NamedTuple):
    """A `KVSource` as a kernel reads it, with one list for each run of tokens that share an item.

    A list is made of "entries". If a list is one token's, an entry is a row's number. If n tokens share it, an entry is
    the number shifted left by n bits, of which bit i is set if token i must not see the row. -1 is no row.
    """

    table: Ref
    start: Ref | None
    count: Ref  # pyright: ignore[reportIncompatibleMethodOverride]
    offsets: Ref | None
    """[lists, tiles, 64]: each entry less `start`. None is 0, 1, 2 and so on."""


def row_lists(sources: Sequence[KVSource], tokens_per_item: int) -> list[RowLists]:
    """Returns the lists of each source, for items of `tokens_per_item` neighbouring tokens."""
    lists = []
    for source in sources:
        if tokens_per_item > 1:
            source = _merge_tokens(source, tokens_per_item)
        offsets = None
        if source.picks is not None:
            offsets = pad_to(source.picks.astype(jnp.int32), 1, TILE).reshape(len(source.picks), -1, TILE)
        start = None if source.start is None else source.start.astype(jnp.int32)
        lists.append(RowLists(source.rows, start, source.count.astype(jnp.int32), offsets))
    return lists


def _merge_tokens(source: KVSource, tokens: int) -> KVSource:
    """Joins the rows of each run of `tokens` tokens into one list of entries.

    Where tokens see ranges, a row that several of them see comes once. Picked rows are listed token after token.
    """
    start = jnp.zeros_like(source.count) if source.start is None else source.start
    start = pad_to(start, 0, tokens).reshape(-1, tokens)
    count = pad_to(source.count, 0, tokens).reshape(-1, tokens)

    # Each token adds one piece to the list. With ranges, that is what the ranges which start earlier have not covered.
    piece_start = start
    piece_length = count
    if source.picks is None:
        sorted_start, end = lax.sort((start, start + count), num_keys=1)
        covered = jnp.pad(lax.cummax(end, 1)[:, :-1], ((0, 0), (1, 0)))
        piece_start = jnp.maximum(sorted_start, covered)
        piece_length = jnp.maximum(end - piece_start, 0)

    place = jnp.arange(tokens * source.width)
    piece_end = jnp.cumsum(piece_length, axis=1)
    piece = jnp.minimum((place[:, None] >= piece_end[:, None]).sum(axis=2), tokens - 1)
    offset = place - jnp.take_along_axis(piece_end - piece_length, piece, 1)
    seen: Bool[Array, "lists places tokens"]
    if source.picks is None:
        row = jnp.take_along_axis(piece_start, piece, 1) + offset
        seen = (row[..., None] >= start[:, None]) & (row[..., None] < (start + count)[:, None])
    else:
        picks = pad_to(source.picks, 0, tokens).reshape(len(start), -1)
        offset = jnp.take_along_axis(picks, piece * source.width + offset, 1, mode="clip")
        row = jnp.take_along_axis(start, piece, 1) + offset
        seen = piece[..., None] == jnp.arange(tokens)
    mask = (~seen << jnp.arange(tokens)).sum(axis=2)
    entries = jnp.where(offset >= 0, row << tokens | mask, -1)
    return KVSource(source.rows, start=None, count=piece_end[:, -1], width=entries.shape[1], picks=entries)
