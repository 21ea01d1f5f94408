"""Exact top-k of bfloat16 scores, without sorting.

A block finds the k-th best score, the threshold, by bisection over its 16 bits. It then writes out, in order, the
scores above the threshold and the first of those equal to it.

Tiling: a block takes a chunk of 1,024 to 16,384 scores of one token. Longer rows are cut into chunks, whose winners
    compete again in another launch.
Warps: one warpgroup, of which each thread holds a run of neighbouring scores. In each round the threads count their
    scores, each warp sums its counts, and the four sums meet in shared memory.
Budget: 1 KiB of shared memory, of which the sums of two rounds use 32 bytes. A thread holds up to 128 scores in 64
    registers.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.launch import KernelName, block_index, launch
from pallas_kernels.mosaic.layouts import load
from pallas_kernels.mosaic.sizes import pad_to, round_up
from pallas_kernels.mosaic.types import Ref, Scalar

_LONGEST_CHUNK = 16384
MOST_PICKS = _LONGEST_CHUNK // 4
"""The largest k, with which each launch still leaves a quarter of its scores at most."""
_ROW_PER_THREAD = plgpu.Layout.TCGEN05_TMEM_NATIVE(8)
"""A layout in which thread t holds row t. Nothing of it but its name is Blackwell's."""
_LOWEST_FINITE_RANK = 0x0080
_NO_WINNER = 0xFF80FFFF - 2**32
"""A winner is its score's 16 bits and then its place in the chunk. This is -inf at no place."""
Chunk = BFloat16[Array, "128 run"]


def padded_width(width: int) -> int:
    """Returns the least length from `width` on of rows that `top_k` takes without a copy."""
    return round_up(width, _chunk_length(width))


def top_k(scores: BFloat16[Array, "t n"], count: Int32[Array, " t"], k: int) -> Int32[Array, "t k"]:
    """Selects each row's k best scores. Of equal ones the first wins, and -inf is never selected.

    Args:
        scores: A row for each token.
        count: How many scores at the start of each row take part. The others may hold anything.
        k: How many to select, up to `MOST_PICKS`.

    Returns:
        The places of the selected scores, ascending, and then -1.
    """
    chunk_length = _chunk_length(scores.shape[1])
    scores = pad_to(scores, 1, chunk_length).reshape(len(scores), -1, 128, chunk_length // 128)
    tokens, chunks = scores.shape[:2]

    def body(scores: Ref, count: Ref, winners: Ref, warp_sums: Ref) -> None:
        token = lax.div(block_index(), chunks)
        chunk = lax.rem(block_index(), chunks)
        winners[token, chunk] = jnp.full(winners.shape[2], _NO_WINNER, jnp.int32)
        valid = count[token] - chunk * chunk_length
        pl.when(valid > 0)(lambda: _select(scores.at[token, chunk], valid, k, winners.at[token, chunk], warp_sums))

    kernel = launch(
        body,
        KernelName.TOP_K,
        outputs=jax.ShapeDtypeStruct((tokens, chunks, round_up(k, 128)), jnp.int32),
        blocks=tokens * chunks,
        scratch=[plgpu.SMEM((2, 4), jnp.int32)],
    )
    winners = kernel(scores, count)[..., :k]
    places = jnp.where(winners == _NO_WINNER, -1, (winners & 0xFFFF) + chunk_length * jnp.arange(chunks)[:, None])
    if chunks == 1:
        return places[:, 0]
    winning_scores = lax.bitcast_convert_type((winners >> 16).astype(jnp.int16), jnp.bfloat16).reshape(tokens, -1)
    chunks_used = jnp.minimum(-(-count // chunk_length), chunks)
    finalists = top_k(winning_scores, chunks_used * k, k)
    return jnp.where(finalists < 0, -1, jnp.take_along_axis(places.reshape(tokens, -1), finalists, 1, mode="clip"))


def _chunk_length(width: int) -> int:
    return min(_LONGEST_CHUNK, max(1024, pl.next_power_of_2(width)))


def _select(chunk: Ref, valid: Scalar, k: int, winners: Ref, warp_sums: Ref) -> None:
    """Writes the winners among a chunk's first `valid` scores. A "rank" is a place in the order of all bfloat16."""
    thread = plgpu.broadcasted_iota(jnp.int32, chunk.shape, 0, layout=_ROW_PER_THREAD)
    place_in_run = plgpu.broadcasted_iota(jnp.int32, chunk.shape, 1, layout=_ROW_PER_THREAD)
    scores = jnp.where(place_in_run < valid - thread * chunk.shape[1], load(chunk, _ROW_PER_THREAD), -jnp.inf)

    def try_bit(i: Scalar, rank: Scalar) -> Scalar:
        trial = rank | (0x8000 >> i)
        # Rounds alternate between two buffers, so that one barrier a round is enough.
        reached = _count_at_least(scores, _bits_of_rank(trial), warp_sums.at[i & 1])
        return jnp.where(reached >= k, trial, rank)

    rank = lax.fori_loop(0, jnp.where(valid > k, 16, 0), try_bit, jnp.int32(0))
    _write_winners(scores, _bits_of_rank(rank), k, winners, warp_sums.at[0])


def _bits_of_rank(rank: Scalar) -> Scalar:
    """Returns the bits of the bfloat16 of this rank, or of the lowest finite one if that is higher."""
    rank = jnp.maximum(rank, _LOWEST_FINITE_RANK)
    return jnp.where(rank >= 0x8000, rank ^ 0x8000, rank ^ 0xFFFF)


def _as_float(bits: Scalar) -> Float32[Array, ""]:
    return lax.bitcast_convert_type(bits << 16, jnp.float32)


_PROLOGUE = """
    .reg .b32 thread, warp, thresholds, passed, tally<4>, low_tally, high_tally, sum_address, warp_sum<4>;
    mov.u32 thread, %tid.x;
    shr.u32 warp, thread, 5;"""


def _count_in_thread(comparison: str, words: int, result: str) -> str:
    """Returns PTX that counts this thread's `$scores` that compare so with `$threshold`, into the register `result`.

    It counts in bfloat16, two scores at a time, where sums of up to 128 ones are exact. Four tallies hide the latency.
    """
    text = "\nmul.lo.u32 thresholds, $threshold, 0x10001;"
    for i in range(words):
        text += f"\nset.{comparison}.bf16x2.bf16x2 passed, $scores[{i}], thresholds;"
        text += f"\nmov.b32 tally{i}, passed;" if i < 4 else f"\nadd.rn.bf16x2 tally{i % 4}, tally{i % 4}, passed;"
    return f"""{text}
        add.rn.bf16x2 tally0, tally0, tally1;
        add.rn.bf16x2 tally2, tally2, tally3;
        add.rn.bf16x2 tally0, tally0, tally2;
        shl.b32 low_tally, tally0, 16;
        and.b32 high_tally, tally0, 0xFFFF0000;
        add.f32 tally0, high_tally, low_tally;
        cvt.rzi.u32.f32 {result}, tally0;"""


def _exchange_warp_sums(register: str, predicate: str = "") -> str:
    """Returns PTX that leaves each warp's `register` in `warp_sum0` to `warp_sum3`, from the lanes of `predicate`."""
    return f"""
        mad.lo.u32 sum_address, warp, 4, $warp_sums;
        {predicate} st.shared.b32 [sum_address], {register};
        bar.sync 0;
        ld.shared.v4.b32 {{warp_sum0, warp_sum1, warp_sum2, warp_sum3}}, [$warp_sums];"""


def _count_at_least(scores: Chunk, threshold: Scalar, warp_sums: Ref) -> Scalar:
    """Returns how many of all the `scores` are at least the bfloat16 whose bits are `threshold`."""
    if target.interpreting():
        return (scores >= _as_float(threshold)).sum()
    text = f"""{_PROLOGUE}
        .reg .b32 count;
        {_count_in_thread("ge", scores.shape[1] // 2, "count")}
        redux.sync.add.u32 count, count, -1;
        {_exchange_warp_sums("count")}
        add.u32 warp_sum0, warp_sum0, warp_sum1;
        add.u32 warp_sum2, warp_sum2, warp_sum3;
        add.u32 $out, warp_sum0, warp_sum2;"""
    return ptx.asm(
        text,
        threshold=threshold,
        warp_sums=ptx.Shared(warp_sums),
        scores=ptx.Registers(scores, _ROW_PER_THREAD),
        returns=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), ptx.SCALAR),
    )


def _write_winners(scores: Chunk, threshold: Scalar, k: int, winners: Ref, warp_sums: Ref) -> None:
    """Writes the scores above `threshold`, and as many of the first ones that tie with it as make k, in order."""
    if target.interpreting():
        flat = scores.ravel()
        above = flat > _as_float(threshold)
        tied = flat == _as_float(threshold)
        wins = above | (tied & (jnp.cumsum(tied) <= k - above.sum()))
        (places,) = jnp.nonzero(wins, size=winners.shape[0], fill_value=-1)
        bits = lax.bitcast_convert_type(flat[places].astype(jnp.float32), jnp.int32)
        winners[...] = jnp.where(places < 0, _NO_WINNER, bits | places)
        return
    run = scores.shape[1]
    # One scan over the threads counts the scores above the threshold in its low half, and the ties in its high half.
    text = f"""{_PROLOGUE}
        .reg .b32 above_here, ties_here, here, scan, earlier, lane, all_above, ties_left, earlier_ties, next;
        .reg .b32 first_place, place, winner;
        .reg .b64 address;
        .reg .pred has_earlier, is_last_lane, wins, above<2>, tied<2>;
        {_count_in_thread("gt", run // 2, "above_here")}
        {_count_in_thread("eq", run // 2, "ties_here")}
        mad.lo.u32 here, ties_here, 0x10000, above_here;
        mov.b32 scan, here;"""
    for distance in (1, 2, 4, 8, 16):
        text += f"""
            shfl.sync.up.b32 earlier|has_earlier, scan, {distance}, 0, -1;
            @has_earlier add.u32 scan, scan, earlier;"""
    text += f"""
        and.b32 lane, thread, 31;
        setp.eq.u32 is_last_lane, lane, 31;
        {_exchange_warp_sums("scan", "@is_last_lane")}
        sub.u32 scan, scan, here;"""
    for other_warp in range(3):  # After this, `scan` counts all earlier threads' and `warp_sum3` all threads'.
        text += f"""
            setp.gt.u32 has_earlier, warp, {other_warp};
            @has_earlier add.u32 scan, scan, warp_sum{other_warp};
            add.u32 warp_sum3, warp_sum3, warp_sum{other_warp};"""
    text += f"""
        and.b32 all_above, warp_sum3, 0xFFFF;
        sub.s32 ties_left, {k}, all_above;
        shr.u32 earlier_ties, scan, 16;
        min.s32 earlier_ties, earlier_ties, ties_left;  // Those of them that win.
        sub.s32 ties_left, ties_left, earlier_ties;
        and.b32 next, scan, 0xFFFF;
        add.u32 next, next, earlier_ties;               // Where this thread's next winner goes.
        mul.lo.u32 first_place, thread, {run};"""
    for word in range(run // 2):
        text += f"""
            setp.gt.bf16x2 above0|above1, $scores[{word}], thresholds;
            setp.eq.bf16x2 tied0|tied1, $scores[{word}], thresholds;"""
        for half, score_over_place in enumerate((0x5410, 0x7610)):
            text += f"""
                setp.gt.and.s32 wins, ties_left, 0, tied{half};
                @wins sub.s32 ties_left, ties_left, 1;
                or.pred wins, wins, above{half};
                add.u32 place, first_place, {2 * word + half};
                prmt.b32 winner, place, $scores[{word}], {score_over_place};
                mad.wide.u32 address, next, 4, $winners;
                @wins st.global.b32 [address], winner;
                @wins add.u32 next, next, 1;"""
    ptx.asm(
        text,
        threshold=threshold,
        warp_sums=ptx.Shared(warp_sums),
        winners=ptx.Global(winners, written=True),
        scores=ptx.Registers(scores, _ROW_PER_THREAD),
    )
