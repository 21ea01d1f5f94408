"""How attention, forward and backward, cuts its work into items, and which KV rows each item reads.

An item is 64 query heads: one token's, half of a token's, or those of several neighbouring tokens, which then read the
rows that they share once. It reads its rows in tiles of 64, from one source after another. The blocks take the items in
turn, and `i` always counts the items of this block.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Int32, Shaped

from pallas_kernels.attention.sources import TILE, RowLists
from pallas_kernels.mosaic.launch import block_index
from pallas_kernels.mosaic.layouts import PER_COLUMN, PER_ROW, by_column, by_row, iota, load
from pallas_kernels.mosaic.sizes import ceil_div, pad_to
from pallas_kernels.mosaic.types import Index, Ref, Scalar

Entries = Int32[Array, " 64"]
"""One tile of a list: see `RowLists`."""


def tokens_per_item(heads: int) -> int:
    """Returns how many tokens of `heads` heads share an item. That is 8 at most."""
    return max(1, TILE // max(8, pl.next_power_of_2(heads)))


def pad_to_items(x: Shaped[Array, "t heads ..."]) -> Shaped[Array, "t heads ..."]:
    """Pads the tokens and the heads of `x` with zeros, so that they reshape to whole items."""
    tokens = tokens_per_item(x.shape[1])
    return pad_to(pad_to(x, 1, TILE // tokens), 0, tokens)


class _TileRange(NamedTuple):
    begin: Index
    end: Scalar


class SourceWalk(NamedTuple):
    """An item's way through one source."""

    table: Ref
    start: Index
    length: Scalar
    """Entries from this one on are not read."""
    offsets: Ref | None
    begin_tile: Index
    end_tile: Scalar | None
    """None is where `length` ends."""
    first_offsets: Int32[Array, " 64"]
    """Those of `begin_tile`, which are loaded early."""

    def run(self, first_step: Scalar, visit: Callable[[Scalar, Ref, Entries], None]) -> Scalar:
        """Calls `visit(step, table, entries)` for each tile, counting from `first_step`, and returns the next step."""

        def visit_tile(tile: Scalar, offsets: Array) -> Array:
            next_offsets = _load_offsets(self.offsets, tile + 1)  # On their way while this tile waits for its slot.
            exists = (iota(TILE, PER_ROW) < self.length - tile * TILE) & (offsets >= 0)
            entries = jnp.where(exists, self.start + offsets, -1)
            visit(first_step + tile - self.begin_tile, self.table, entries)
            return next_offsets

        end_tile = ceil_div(self.length, TILE) if self.end_tile is None else self.end_tile
        lax.fori_loop(self.begin_tile, end_tile, visit_tile, self.first_offsets)
        return first_step + end_tile - self.begin_tile


class TileScheduler(NamedTuple):
    """Says inside a kernel which items are this block's, and which tiles are each item's."""

    items: int
    """Each split counts as one."""
    blocks: int
    tokens_per_item: int
    items_per_token: int
    """Before they are split."""
    splits: int = 1
    """How many items have the same queries, and share out their tiles."""
    never_empty: bool = False
    """Whether an item that sees no row still has a tile."""

    @property
    def mask_bits(self) -> int:
        """How far an entry's row number is shifted."""
        return self.tokens_per_item if self.tokens_per_item > 1 else 0

    def item_count(self) -> Scalar:
        """Returns how many items fall to this block."""
        return ceil_div(self.items - block_index(), self.blocks)

    def item(self, i: Scalar) -> Scalar:
        """Returns the item's number among all blocks', which is where its results go."""
        return block_index() + i * self.blocks

    def query_tile(self, i: Scalar) -> Scalar:
        """Returns which 64 heads of the queries the item has."""
        return lax.div(self.item(i), self.splits)

    def list_index(self, i: Scalar) -> Scalar:
        """Returns which list of each source the item reads."""
        return lax.div(self.query_tile(i), self.items_per_token)

    def tile_count(self, lists: Sequence[RowLists], i: Scalar) -> Scalar:
        """Returns how many tiles the item reads, of all sources."""
        ranges = self._tile_ranges(i, [source.count[self.list_index(i)] for source in lists])
        return functools.reduce(jnp.add, (tiles.end - tiles.begin for tiles in ranges))

    def walks(self, lists: Sequence[RowLists], i: Scalar) -> list[SourceWalk]:
        """Returns the item's way through each source."""
        index = self.list_index(i)
        lengths = [source.count[index] for source in lists]
        walks = []
        for source, length, tiles in zip(lists, lengths, self._tile_ranges(i, lengths), strict=True):
            start = 0 if source.start is None else source.start[index]
            offsets = None if source.offsets is None else source.offsets.at[index]
            end_tile = tiles.end
            if self.splits > 1:  # The producer has no register for both the length and the end.
                length = jnp.minimum(length, tiles.end * TILE)
                end_tile = None
            first_offsets = _load_offsets(offsets, tiles.begin)
            walks.append(SourceWalk(source.table, start, length, offsets, tiles.begin, end_tile, first_offsets))
        return walks

    def mask(self, entries: Ref) -> Bool[Array, "64 64"]:
        """Returns whether each head sees each row of the tile whose `entries` are in shared memory."""
        by_head = by_column(load(entries, PER_COLUMN), TILE)
        if not self.mask_bits:
            return by_head >= 0
        heads_per_token = TILE // self.tokens_per_item
        token = iota(TILE, PER_ROW) >> (heads_per_token.bit_length() - 1)
        return (by_head >> by_row(token, TILE)) & 1 == 0

    def _tile_ranges(self, i: Scalar, lengths: Sequence[Scalar]) -> list[_TileRange]:
        """Returns the item's tiles of each source. A split takes its even share of all those, laid end to end."""
        tile_counts = [ceil_div(length, TILE) for length in lengths]
        if self.never_empty:
            tile_counts[0] = jnp.maximum(tile_counts[0], 1)
        if self.splits == 1:
            return [_TileRange(0, count) for count in tile_counts]
        share = ceil_div(functools.reduce(jnp.add, tile_counts), self.splits)
        begin = lax.rem(self.item(i), self.splits) * share
        ranges = []
        for count in tile_counts:
            end = begin + share
            ranges.append(_TileRange(_clip(begin, count), _clip(end, count)))
            begin -= count
        return ranges


def _clip(tile: Scalar, count: Scalar) -> Scalar:
    return jnp.minimum(jnp.maximum(tile, 0), count)


def _load_offsets(offsets: Ref | None, tile: Index) -> Int32[Array, " 64"]:
    """A tile past the last reads as the last."""
    if offsets is None:
        return iota(TILE, PER_ROW) + tile * TILE
    return load(offsets.at[jnp.minimum(tile, offsets.shape[0] - 1)], PER_ROW)
