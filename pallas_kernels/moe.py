"""The routed experts: choosing them, and running each on its own tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels import activations, streamed, widen
from pallas_kernels.common import MATRIX, Ref, by_row, launch, load, pad_to
from pallas_kernels.streamed_loop import Matrix, Tiles, Tokens


def top_k(scores: Float32[Array, "t experts"], k: int) -> Int32[Array, "t k"]:
    """The places of the k best scores, best first. Of equal scores the first wins."""
    tokens, experts = scores.shape
    if experts > 256:  # More than the registers hold: the winners of two halves compete.
        half = experts // 2
        winners = jnp.concatenate([top_k(scores[:, :half], k), half + top_k(scores[:, half:], k)], axis=1)
        return jnp.take_along_axis(winners, top_k(jnp.take_along_axis(scores, winners, 1), k), 1)
    scores = pad_to(pad_to(scores, 0, 64), 1, 8, -np.inf)

    def body(scores: Ref, out: Ref) -> None:
        rows, width = pl.ds(lax.axis_index("block") * 64, 64), scores.shape[1]
        left = load(scores.at[rows], MATRIX)
        place = plgpu.broadcasted_iota(jnp.int32, left.shape, 1, layout=MATRIX)

        def pick(j: Array, left: Array) -> Array:
            best = jnp.where(left == by_row(left.max(axis=1), width), place, experts - 1).min(axis=1)
            out[j, rows] = best
            return jnp.where(place == by_row(best, width), -jnp.inf, left)

        lax.fori_loop(0, k, pick, left)

    result = jax.ShapeDtypeStruct((k, len(scores)), jnp.int32)
    return launch(body, result, (), len(scores) // 64, 1, "best_experts")(scores).T[:tokens]


def tile_sizes(pairs: int, experts: int) -> tuple[int, ...]:
    """By the mean load. Short tiles leave shared memory to keep more of the weights in flight."""
    if pairs <= 6 * experts:
        return (16,)
    return (16, 32, 64) if pairs <= 48 * experts else (32, 64, 96, 112, 128)


class _Schedule(NamedTuple):
    used: Int32[Array, " 1"]
    expert: Int32[Array, " tiles"]
    size: Int32[Array, " tiles"]
    place: Int32[Array, " pairs"]
    """Of each (token, expert) pair, in all the tiles laid end to end. Past them for no expert."""


def _schedule(chosen: Int32[Array, " pairs"], experts: int, capacity: int) -> _Schedule:
    """Cuts each expert's tokens into tiles of even size, by counting and not by sorting."""
    pairs, every = len(chosen), jnp.arange(experts)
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
    return _Schedule(cuts.sum()[None], expert, size, place)


def routed_experts(
    x: BFloat16[Array, "t d"],
    rounded: Callable[[Array], Array],
    chosen: Int32[Array, "t k"],
    gains: Float32[Array, "t k"],
    weights: Sequence[Matrix],
    limit: float,
) -> Float32[Array, "t d"]:
    """Σ w2(gain · swiglu(w1 x, w3 x)) over each token's experts, of which -1 is none.

    `weights` is w1, w3 and w2. `rounded` rounds x to FP8, which XLA fuses with its neighbours for a short batch.
    """
    experts, bits = len(weights[0].codes), weights[0].bits
    sizes = tile_sizes(chosen.size, experts)
    used, expert, size, place = _schedule(chosen.ravel(), experts, capacity := sizes[-1])
    slots = len(size) * capacity
    pair = jnp.full(slots, -1).at[place].set(jnp.arange(chosen.size), mode="drop").reshape(-1, capacity)
    token = pair // chosen.shape[1]

    def run(x: Tokens, weights: Sequence[Matrix], sizes: tuple[int, ...]) -> Array:
        def tiles(rows: Array) -> Tiles:
            return Tiles(pad_to(jnp.where(pair >= 0, rows, -1), 1, 64, -1), expert, size, used)

        hidden = streamed.swiglu(x, weights[0], weights[1], tiles(token), sizes, gains.ravel()[pair], limit)
        return streamed.matmul(hidden, weights[2], tiles(jnp.arange(slots).reshape(pair.shape)), sizes)

    def in_bfloat16(sizes: tuple[int, ...]) -> Array:
        return run(Tokens(widen.interleave(rounded(x), bits)), weights, sizes)

    if bits == 4 and capacity > 64:
        # Long batches run on the FP8 tensor cores if that is exact. The check reads 6% of the weights, and looks at
        # the very ones that are used, however they came into the model.
        tops, narrow = zip(*map(_span, weights), strict=True)

        def in_fp8() -> Array:
            codes, scales = activations.to_fp8(x, interleaved=True)
            own = Tokens(codes, scales.T[token].swapaxes(1, 2))
            return run(own, [w._replace(top=top) for w, top in zip(weights, tops, strict=True)], sizes)

        y = lax.cond(jnp.stack(narrow).all(), in_fp8, lambda: in_bfloat16((capacity,)))
    else:
        y = in_bfloat16(sizes if capacity <= 64 else (capacity,))
    y, place = y.reshape(slots, -1), place.reshape(chosen.shape)
    return sum((y.at[own].get(mode="fill", fill_value=0).astype(jnp.float32) for own in place.T), jnp.float32(0))


def _span(weight: Matrix) -> tuple[Int32[Array, "experts out"], Array]:
    """Each row's largest exponent, and whether every row widens to FP8 under it."""
    experts, out, blocks = weight.exponents.shape
    words = lax.bitcast_convert_type(weight.exponents.reshape(experts, out, blocks // 4, 4), jnp.int32)
    four = [words >> shift & 255 for shift in (0, 8, 16, 24)]  # XLA reduces bytes slowly.
    most, least = functools.reduce(jnp.maximum, four).max(axis=2), functools.reduce(jnp.minimum, four).min(axis=2)
    return most, (most - least <= widen.FP8_SPAN).all()
