"""How attention, forward and backward, cuts its work into items, and which rows each item reads.

An item is 64 query heads: one token's, half of a token's, or those of several neighbouring tokens, which then read
the rows that they share once. It reads its rows in tiles of 64.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Shaped

from pallas_kernels.attention.sources import KVSource
from pallas_kernels.mosaic.common import COLUMNS, ROWS, Ref, by_column, by_row, ceil_div, iota, load, pad_to

WIDTH, HALF, TILE = 512, 256, 64
LOG2E = math.log2(math.e)


class Plan(NamedTuple):
    items: int
    blocks: int
    tokens_per_item: int
    items_per_token: int
    """Before they are split."""
    splits: int = 1
    never_empty: bool = False
    """Whether an item that sees nothing still has a tile."""

    @property
    def mask_bits(self) -> int:
        """An entry is a row's number and then a bit for each token that must not see it. -1 is no row."""
        return self.tokens_per_item if self.tokens_per_item > 1 else 0

    def own_items(self) -> Array:
        return ceil_div(self.items - lax.axis_index("block"), self.blocks)

    def item(self, i: Array) -> Array:
        return lax.axis_index("block") + i * self.blocks

    def queries(self, i: Array) -> Array:
        return lax.div(self.item(i), self.splits)

    def list_of(self, i: Array) -> Array:
        return lax.div(self.queries(i), self.items_per_token)

    def _spans(self, i: Array, counts: Sequence[Array]) -> list[tuple[Any, Array]]:
        """From which tile of each source the item goes, and to which."""
        tiles = [ceil_div(count, TILE) for count in counts]
        if self.never_empty:
            tiles[0] = jnp.maximum(tiles[0], 1)
        if self.splits == 1:
            return [(0, n) for n in tiles]
        share = ceil_div(functools.reduce(jnp.add, tiles), self.splits)
        first, ranges = lax.rem(self.item(i), self.splits) * share, []
        for n in tiles:
            ranges.append(tuple(jnp.minimum(jnp.maximum(end, 0), n) for end in (first, first + share)))
            first -= n
        return ranges

    def tiles(self, lists: Any, i: Array) -> Array:
        spans = self._spans(i, [count[self.list_of(i)] for _, _, count, _ in lists])
        return functools.reduce(jnp.add, (last - first for first, last in spans))

    def walks(self, lists: Any, i: Array) -> list["Walk"]:
        at, walks = self.list_of(i), []
        counts = [count[at] for _, _, count, _ in lists]
        for (table, start, _, picks), count, (begin, end) in zip(lists, counts, self._spans(i, counts), strict=True):
            start, picks = 0 if start is None else start[at], None if picks is None else picks.at[at]
            if self.splits > 1:  # The loader has no register for both.
                count, end = jnp.minimum(count, end * TILE), None
            walks.append(Walk(table, start, count, picks, begin, end, _offsets(picks, begin)))
        return walks

    def visible(self, entries: Ref) -> Bool[Array, "64 64"]:
        """Which head sees which row of a tile."""
        each = by_column(load(entries, COLUMNS), TILE)
        if not self.mask_bits:
            return each >= 0
        token = iota(TILE, ROWS) >> (TILE // self.tokens_per_item).bit_length() - 1
        return (each >> by_row(token, TILE)) & 1 == 0


class Walk(NamedTuple):
    """An item's way through one source."""

    table: Ref
    start: Any
    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    picks: Ref | None
    begin: Any
    end: Array | None
    """In tiles, as is `begin`. None is where `count` ends."""
    first: Array

    def run(self, step: Array, visit: Callable[[Array, Ref, Array], None]) -> Array:
        """Calls `visit(step, table, entries)` for each tile, and returns the next step."""

        def tile(k: Array, offsets: Array) -> Array:
            following = _offsets(self.picks, k + 1)  # On its way while this tile waits for its slot.
            entries = jnp.where((iota(TILE, ROWS) < self.count - k * TILE) & (offsets >= 0), self.start + offsets, -1)
            visit(step + k - self.begin, self.table, entries)
            return following

        end = ceil_div(self.count, TILE) if self.end is None else self.end
        lax.fori_loop(self.begin, end, tile, self.first)
        return step + end - self.begin


def _offsets(picks: Ref | None, k: Array) -> Array:
    if picks is None:
        return iota(TILE, ROWS) + k * TILE
    return load(picks.at[jnp.minimum(k, picks.shape[0] - 1)], ROWS)


def tokens_per_item(heads: int) -> int:
    return max(1, TILE // max(8, pl.next_power_of_2(heads)))


def whole_items(x: Shaped[Array, "t heads ..."]) -> Shaped[Array, "t heads ..."]:
    together = tokens_per_item(x.shape[1])
    return pad_to(pad_to(x, 1, TILE // together), 0, together)


def lists_of(sources: Sequence[KVSource], together: int) -> list[tuple[Any, ...]]:
    """The sources as a kernel reads them."""
    lists = []
    for source in sources:
        source = source if together == 1 else _merge(source, together)
        rows, start, count, picks = source.rows, source.start, source.count, source.picks
        picks = None if picks is None else pad_to(picks.astype(jnp.int32), 1, TILE).reshape(len(picks), -1, TILE)
        lists.append((rows, None if start is None else start.astype(jnp.int32), count.astype(jnp.int32), picks))
    return lists


def _merge(source: KVSource, together: int) -> KVSource:
    """One list of entries for each run of `together` tokens. Rows that their spans share come once."""
    start = jnp.zeros_like(source.count) if source.start is None else source.start
    start, count = (pad_to(x, 0, together).reshape(-1, together) for x in (start, source.count))
    first, fresh = start, count
    if source.picks is None:
        first, end = lax.sort((start, start + count), num_keys=1)
        first = jnp.maximum(first, jnp.pad(lax.cummax(end, 1)[:, :-1], ((0, 0), (1, 0))))
        fresh = jnp.maximum(end - first, 0)

    place, stops = jnp.arange(together * source.width), jnp.cumsum(fresh, axis=1)
    token = jnp.minimum((place[:, None] >= stops[:, None]).sum(axis=2), together - 1)
    offset = place - jnp.take_along_axis(stops - fresh, token, 1)
    if source.picks is None:
        row = jnp.take_along_axis(first, token, 1) + offset
        seen = (row[..., None] >= start[:, None]) & (row[..., None] < (start + count)[:, None])
    else:
        picks = pad_to(source.picks, 0, together).reshape(len(start), -1)
        offset = jnp.take_along_axis(picks, token * source.width + offset, 1, mode="clip")
        row = jnp.take_along_axis(start, token, 1) + offset
        seen = token[..., None] == jnp.arange(together)
    entries = jnp.where(offset >= 0, row << together | (~seen << jnp.arange(together)).sum(axis=2), -1)
    return KVSource(source.rows, None, stops[:, -1], entries.shape[1], entries)
