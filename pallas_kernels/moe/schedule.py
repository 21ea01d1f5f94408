"""Lays the (token, expert) pairs out in tiles of one expert each, with room for any routing. This is plain JAX.

Pair p is choice p % k of token p / k. A "slot" is one row of one tile, and holds one pair or none.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, BFloat16, Float, Float32, Int32

from pallas_kernels.gemm import gemv
from pallas_kernels.gemm.operands import Tiles
from pallas_kernels.mosaic.sizes import pad_to

_SHORT_TILE = 16
_PAIRS_COMPARED = 256
"""Pairs are ranked by comparing each with all others of a run that is at most this long."""

BySlot = BFloat16[Array, "tiles capacity width"]
"""A row for each slot, as the kernels give them."""
ByPair = BFloat16[Array, "t k width"]
"""A row for each pair. XLA works on these, since up to half of the slots are empty."""


class Schedule(NamedTuple):
    """Where each pair lies in the tiles."""

    used: Int32[Array, " 1"]
    """How many of the tiles hold pairs."""
    expert: Int32[Array, " tiles"]
    """Each tile's expert. Only `schedule_one_token` leaves -1 here, and only `dequant_gemm` takes that."""
    size: Int32[Array, " tiles"]
    """How many pairs each tile holds."""
    slot: Int32[Array, "t k"]
    """Each pair's slot, in all the tiles laid end to end. A pair that has no expert points past them."""
    pair: Int32[Array, "tiles capacity"]
    """Each slot's pair, or -1."""

    @property
    def token(self) -> Int32[Array, "tiles capacity"]:
        """Each slot's token, or -1."""
        return self.pair // self.slot.shape[1]

    @property
    def own_rows(self) -> Int32[Array, "tiles capacity"]:
        """Each slot's own number, or -1 if it is empty."""
        return jnp.where(self.pair >= 0, jnp.arange(self.pair.size).reshape(self.pair.shape), -1)

    def rows_of(self, x: Array) -> tuple[BFloat16[Array, "rows width"], Int32[Array, "tiles capacity"]]:
        """Returns `x`, which has a row for each token or is `ByPair`, as a table; and each slot's row of that."""
        if x.ndim == 2:
            return x, self.token
        return lax.collapse(x, 0, 2), self.pair

    def by_slot(self, x: Array) -> BySlot:
        """Gathers each slot's row of `x`, and zeros for an empty slot."""
        table, rows = self.rows_of(x)
        return table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def by_pair(self, y: BySlot) -> ByPair:
        """Gathers each pair's row of `y`, and zeros for a pair that has no expert."""
        return lax.collapse(y, 0, 2).at[self.slot].get(mode="fill", fill_value=0)

    def tiles(self, rows: Int32[Array, "tiles capacity"]) -> Tiles:
        """Returns the tiles as `dequant_gemm` takes them, for an input of which each slot reads its entry of `rows`."""
        return Tiles(rows, self.expert, self.size, self.used)

    def combine(self, y: Float[Array, "tiles capacity d"]) -> Float32[Array, "t d"]:
        """Sums the rows of `y` that are each token's."""
        combined = jnp.float32(0)
        for slots in self.slot.T:
            combined += lax.collapse(y, 0, 2).at[slots].get(mode="fill", fill_value=0).astype(jnp.float32)
        return combined


def tile_sizes(pairs: int, experts: int, in_fp8: bool) -> tuple[int, ...]:
    """Chooses the sizes that `dequant_gemm` is compiled for, by the mean load of an expert.

    Short tiles leave shared memory to keep more of the weights in flight. Long ones convert them for more tokens.

    Args:
        pairs: How many (token, expert) pairs there are.
        experts: How many experts share them.
        in_fp8: Whether the tokens are in FP8.

    Returns:
        Ascending numbers of tokens, of which the last is a tile's capacity.
    """
    if pairs <= 6 * experts:
        return (_SHORT_TILE,)
    if pairs <= 48 * experts:
        return (16, 32, 48, 64)
    if pairs <= 112 * experts or not in_fp8:
        return (32, 64, 96, 104, 112)
    return (32, 64, 112, 160, 192, 208, 224)


def schedule_few(topk_ids: Int32[Array, "t k"]) -> gemv.Picked:
    """Schedules a few pairs for `gemv`, by comparing all with all.

    Each pair has a tile. Every eighth pair of an expert fills its tile with itself and the expert's next seven, and the
    other pairs' tiles are skipped.

    Args:
        topk_ids: Each token's experts, of which -1 is none.

    Returns:
        Each tile's pairs and expert.
    """
    expert = topk_ids.ravel()
    pairs = np.arange(topk_ids.size, dtype=np.int32)
    places = np.arange(gemv.GROUP)
    if len(topk_ids) == 1:  # One token's experts all differ.
        return gemv.Picked(jnp.asarray(np.where(places == 0, pairs[:, None], -1)), expert)
    same_expert = expert[:, None] == expert
    rank = _earlier_equals(expert)
    is_member = same_expert[:, None] & (rank == rank[:, None, None] + places[:, None])  # [tile, place, pair]
    rows = jnp.where(is_member, pairs, -1).max(axis=2)
    return gemv.Picked(rows, jnp.where(rank % gemv.GROUP == 0, expert, -1))


def schedule_one_token(topk_ids: Int32[Array, "1 k"], capacity: int) -> Schedule:
    """Gives each of one token's pairs a tile, which takes no pass. A pair with no expert runs too, and is not read."""
    pairs = jnp.arange(topk_ids.size)
    return Schedule(
        used=jnp.full(1, len(pairs)),
        expert=topk_ids[0],
        size=jnp.ones_like(pairs),
        slot=jnp.where(topk_ids >= 0, pairs, len(pairs)) * capacity,
        pair=pad_to(pairs[:, None], 1, capacity, -1),
    )


def schedule(topk_ids: Int32[Array, "t k"], experts: int, capacity: int) -> Schedule:
    """Puts the pairs into tiles, of which each expert's follow each other.

    Args:
        topk_ids: Each token's experts, of which -1 is none.
        experts: How many experts there are.
        capacity: The most pairs in a tile, a multiple of 16.

    Returns:
        The schedule, whose shapes do not depend on the routing.
    """
    tiles = min(topk_ids.size, topk_ids.size // capacity + experts)
    if capacity == _SHORT_TILE:
        return _by_comparing(topk_ids, tiles, capacity)
    return _by_counting(topk_ids, experts, tiles, capacity)


def _by_comparing(topk_ids: Int32[Array, "t k"], tiles: int, capacity: int) -> Schedule:
    """Compares all pairs with all, in three passes. A decode step waits for each pass, however little it has to do."""
    pair_expert = topk_ids.ravel()
    has_expert = pair_expert >= 0
    pairs = jnp.arange(topk_ids.size)
    rank = _earlier_equals(pair_expert)
    opens_tile = has_expert & (rank % capacity == 0)
    sort_key = pair_expert * len(pairs) + rank
    pair_tile = jnp.where(has_expert, (opens_tile & (sort_key <= sort_key[:, None])).sum(axis=1) - 1, tiles)
    slot = pair_tile * capacity + rank % capacity

    is_in_tile = pair_tile == jnp.arange(tiles)[:, None]
    is_in_slot = slot == jnp.arange(tiles * capacity).reshape(tiles, capacity, 1)
    return Schedule(
        used=opens_tile.sum()[None],
        expert=jnp.where(is_in_tile, pair_expert, 0).max(axis=1),
        size=is_in_tile.sum(axis=1),
        slot=slot.reshape(topk_ids.shape),
        pair=jnp.where(is_in_slot, pairs, -1).max(axis=2),
    )


def _earlier_equals(x: Int32[Array, "*runs n"]) -> Int32[Array, "*runs n"]:
    """Counts, for each element, the earlier ones of its run that equal it."""
    return jnp.tril(x[..., None] == x[..., None, :], -1).sum(axis=-1)


def _by_counting(topk_ids: Int32[Array, "t k"], experts: int, tiles: int, capacity: int) -> Schedule:
    """Cuts each expert's pairs into tiles of even size, by counting and not by sorting."""
    pair_expert = topk_ids.ravel()
    pairs = topk_ids.size
    expert_ids = jnp.arange(experts)

    # A pair's rank is how many earlier pairs have its expert: those of its own run, and those of the runs before.
    run_length = min(_PAIRS_COMPARED, pairs)
    runs = pad_to(pair_expert, 0, run_length, -1).reshape(-1, run_length)
    run_loads = (runs[:, :, None] == expert_ids).sum(axis=1)
    rank = _earlier_equals(runs)
    if len(runs) > 1:
        rank += jnp.take_along_axis(jnp.cumsum(run_loads, axis=0) - run_loads, runs, axis=1, mode="clip")
    rank = rank.ravel()[:pairs]
    load = run_loads.sum(axis=0)

    tile_count = -(-load // capacity)
    pairs_per_tile = -(-load // jnp.maximum(8 * tile_count, 1)) * 8
    # Blocks take the tiles in turn, so the long ones go first, to give each block its part of every size.
    sort_key = expert_ids - pairs_per_tile * experts
    first_tile = jnp.where(sort_key < sort_key[:, None], tile_count, 0).sum(axis=1)

    tile_in_expert = jnp.arange(tiles)[:, None] - first_tile  # [tile, expert]
    is_owner = (tile_in_expert >= 0) & (tile_in_expert < tile_count)
    size_if_owner = jnp.minimum(pairs_per_tile, load - tile_in_expert * pairs_per_tile)
    tile_expert = jnp.where(is_owner, expert_ids, 0).sum(axis=1)
    size = jnp.where(is_owner, size_if_owner, 0).sum(axis=1)

    pair_tile, pair_row = jnp.divmod(rank, jnp.maximum(pairs_per_tile[pair_expert], 1))
    slot = jnp.where(pair_expert >= 0, (first_tile[pair_expert] + pair_tile) * capacity + pair_row, tiles * capacity)
    pair = jnp.full(tiles * capacity, -1).at[slot].set(jnp.arange(pairs), mode="drop")
    return Schedule(
        used=tile_count.sum()[None],
        expert=tile_expert,
        size=size,
        slot=slot.reshape(topk_ids.shape),
        pair=pair.reshape(tiles, capacity),
    )
