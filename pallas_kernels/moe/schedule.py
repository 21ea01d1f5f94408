"""Lays the (token, expert) pairs out in tiles of one expert each, with room for any routing."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.gemm.operands import Tiles
from pallas_kernels.mosaic.common import pad_to


def tile_sizes(pairs: int, experts: int) -> tuple[int, ...]:
    """By the mean load. Short tiles leave shared memory to keep more of the weights in flight."""
    if pairs <= 6 * experts:
        return (16,)
    return (16, 32, 64) if pairs <= 48 * experts else (32, 64, 96, 112, 128)


class Schedule(NamedTuple):
    used: Int32[Array, " 1"]
    expert: Int32[Array, " tiles"]
    size: Int32[Array, " tiles"]
    first: Int32[Array, " experts"]
    """Each expert's first tile, which its others follow."""
    cuts: Int32[Array, " experts"]
    place: Int32[Array, "t k"]
    """Each pair's slot, in all the tiles laid end to end. Past them for no expert."""
    pair: Int32[Array, "tiles capacity"]
    """In each slot, or -1."""

    @property
    def token(self) -> Int32[Array, "tiles capacity"]:
        return self.pair // self.place.shape[1]

    def tiles(self, rows: Int32[Array, "tiles capacity"]) -> Tiles:
        """For an input of which each slot takes the given row."""
        return Tiles(pad_to(jnp.where(self.pair >= 0, rows, -1), 1, 64, -1), self.expert, self.size, self.used)

    def combine(self, y: Float[Array, "tiles capacity d"]) -> Float32[Array, "t d"]:
        """The sum over each token's slots."""
        rows = (lax.collapse(y, 0, 2).at[own].get(mode="fill", fill_value=0) for own in self.place.T)
        return sum((row.astype(jnp.float32) for row in rows), jnp.float32(0))


def in_eights(choices: Int32[Array, "t k"]) -> tuple[Int32[Array, "pairs 8"], Int32[Array, " pairs"]]:
    """For a few pairs: every eighth of an expert's leads a tile of 8. Each tile's pairs, and its expert or -1."""
    chosen, every = choices.ravel(), np.arange(choices.size, dtype=np.int32)
    if len(choices) == 1:
        return jnp.asarray(np.where(np.arange(8) == 0, every[:, None], -1)), chosen
    same = chosen[:, None] == chosen
    rank = jnp.tril(same, -1).sum(axis=1)
    member = same[:, None] & (rank == rank[:, None, None] + np.arange(8)[:, None])
    return jnp.where(member, every, -1).max(axis=2), jnp.where(rank % 8 == 0, chosen, -1)


def schedule(choices: Int32[Array, "t k"], experts: int, capacity: int) -> Schedule:
    """Cuts each expert's tokens into tiles of even size, by counting and not by sorting."""
    chosen, pairs, every = choices.ravel(), choices.size, jnp.arange(experts)
    runs = pad_to(chosen, 0, min(256, pairs), -1).reshape(-1, min(256, pairs))
    counts = (runs[:, :, None] == every).sum(axis=1)
    rank = jnp.tril(runs[:, :, None] == runs[:, None], -1).sum(axis=2)
    if len(runs) > 1:
        rank += jnp.take_along_axis(jnp.cumsum(counts, axis=0) - counts, runs, axis=1, mode="clip")
    rank, load = rank.ravel()[:pairs], counts.sum(axis=0)

    cuts = -(-load // capacity)
    share = -(-load // jnp.maximum(16 * cuts, 1)) * 16
    # Blocks take the tiles in turn, so the long ones go first, to give each block its part of every size.
    order = every - share * experts
    first = jnp.where(order < order[:, None], cuts, 0).sum(axis=1)

    tiles = min(pairs, pairs // capacity + experts)
    cut = jnp.arange(tiles)[:, None] - first
    owns = (cut >= 0) & (cut < cuts)
    expert, size = (jnp.where(owns, x, 0).sum(axis=1) for x in (every, jnp.minimum(share, load - cut * share)))
    cut, row = jnp.divmod(rank, jnp.maximum(share[chosen], 1))
    place = jnp.where(chosen >= 0, (first[chosen] + cut) * capacity + row, tiles * capacity)
    pair = jnp.full(tiles * capacity, -1).at[place].set(jnp.arange(pairs), mode="drop").reshape(tiles, capacity)
    return Schedule(cuts.sum()[None], expert, size, first, cuts, place.reshape(choices.shape), pair)
