"""Exact top-k of bfloat16 scores, without sorting.

A block finds the k-th best score, the threshold, by bisection over its 16 bits. It then writes out, in order, the
places of the scores above the threshold and of the first of those equal to it.

Tiling: a block takes a chunk of 1,024 to 16,384 scores of one token. Longer rows are cut into chunks, whose winners
    compete again in another launch.
Warps: one warpgroup, of which each thread holds a run of neighbouring scores. In each round the threads count their
    scores, each warp sums its counts, and the four sums meet in shared memory.
Budget: 1 KiB of shared memory, of which the sums of two rounds use 32 bytes. A thread holds up to 128 scores in 64
    registers, and in 8 more a bit for each that is above the threshold, and for each that ties with it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32, Shaped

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
_FILL_WIDTH = 256
"""Mosaic fills an array with a constant two int32 a thread at a time, and refuses any remainder."""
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
        winners[token, chunk] = jnp.full(winners.shape[2], -1, jnp.int32)
        first_place = chunk * chunk_length
        valid = count[token] - first_place

        @pl.when(valid > 0)
        def _() -> None:
            _select(scores.at[token, chunk], valid, k, first_place, winners.at[token, chunk], warp_sums)

    kernel = launch(
        body,
        KernelName.TOP_K,
        outputs=jax.ShapeDtypeStruct((tokens, chunks, round_up(k, _FILL_WIDTH)), jnp.int32),
        blocks=tokens * chunks,
        scratch=[plgpu.SMEM((2, 4), jnp.int32)],
    )
    places = kernel(scores, count)[..., :k].reshape(tokens, -1)
    if chunks == 1:
        return places
    winning_scores = _take(scores.reshape(tokens, -1), places, missing=-jnp.inf)
    chunks_used = jnp.minimum(-(-count // chunk_length), chunks)
    return _take(places, top_k(winning_scores, chunks_used * k, k), missing=-1)


def _take(rows: Shaped[Array, "t n"], places: Int32[Array, "t k"], missing: float) -> Shaped[Array, "t k"]:
    return jnp.where(places < 0, missing, jnp.take_along_axis(rows, places, 1, mode="clip"))


def _chunk_length(width: int) -> int:
    return min(_LONGEST_CHUNK, max(1024, pl.next_power_of_2(width)))


def _select(chunk: Ref, valid: Scalar, k: int, first_place: Scalar, winners: Ref, warp_sums: Ref) -> None:
    """Writes the winners among a chunk's first `valid` scores. A "rank" is a place in the order of all bfloat16."""
    scores = _keep_first(load(chunk, _ROW_PER_THREAD), valid)

    def try_bit(i: Scalar, rank: Scalar) -> Scalar:
        trial = rank | (0x8000 >> i)
        # Rounds alternate between two buffers, so that one barrier a round is enough.
        reached = _count_at_least(scores, _bits_of_rank(trial), warp_sums.at[i & 1])
        return jnp.where(reached >= k, trial, rank)

    rank = lax.fori_loop(0, jnp.where(valid > k, 16, 0), try_bit, jnp.int32(0))
    _write_winners(scores, _bits_of_rank(rank), k, first_place, winners, warp_sums.at[0])


def _keep_first(scores: Chunk, valid: Scalar) -> Chunk:
    """Makes all but the first `valid` scores -inf. `jnp.where` would leave each score in a register of its own."""
    if target.interpreting():
        return jnp.where(jnp.arange(scores.size).reshape(scores.shape) < valid, scores, -jnp.inf)
    run = scores.shape[1]
    text = f"""
        .reg .b32 thread, valid_here, limits, places, keep;
        mov.u32 thread, %tid.x;
        mad.lo.s32 valid_here, thread, {-run}, $valid;
        cvt.rn.f32.s32 valid_here, valid_here;
        cvt.rn.bf16x2.f32 limits, valid_here, valid_here;  // This is exact up to 256."""
    for word in range(run // 2):
        places = np.array([2 * word, 2 * word + 1], jnp.bfloat16).view(np.uint32)[0]
        text += f"""
            mov.b32 places, {places};
            set.gt.u32.bf16x2 keep, limits, places;
            lop3.b32 $out[{word}], keep, $scores[{word}], 0xFF80FF80, 0xCA;  // Bit by bit: keep ? score : -inf."""
    return ptx.asm(
        text,
        valid=valid,
        scores=ptx.Registers(scores, _ROW_PER_THREAD),
        returns=plgpu.ShapeDtypeStruct(scores.shape, scores.dtype, _ROW_PER_THREAD),
    )


def _bits_of_rank(rank: Scalar) -> Scalar:
    """Returns the bits of the bfloat16 of this rank, or of the lowest finite one if that is higher."""
    rank = jnp.maximum(rank, _LOWEST_FINITE_RANK)
    return jnp.where(rank >= 0x8000, rank ^ 0x8000, rank ^ 0xFFFF)


def _as_float(bits: Scalar) -> Float32[Array, ""]:
    return lax.bitcast_convert_type(bits << 16, jnp.float32)


_PROLOGUE = """
    .reg .b32 thread, warp, thresholds, passed, tally<4>, low_tally, high_tally, sum_address, warp_sum<4>;
    mov.u32 thread, %tid.x;
    shr.u32 warp, thread, 5;
    mul.lo.u32 thresholds, $threshold, 0x10001;"""


def _count_in_thread(words: int, result: str) -> str:
    """Returns PTX that counts this thread's `$scores` that reach `$threshold`, into the register `result`.

    It counts in bfloat16, two scores at a time, where sums of up to 128 ones are exact. Four tallies hide the latency.
    """
    text = ""
    for i in range(words):
        text += f"\nset.ge.bf16x2.bf16x2 passed, $scores[{i}], thresholds;"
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
        {_count_in_thread(scores.shape[1] // 2, "count")}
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


def _mark(comparison: str, words: int, masks: str) -> str:
    """Returns PTX that sets bit i of the registers `masks`0, 1, … if this thread's score i compares so."""
    text = ""
    for mask, first in enumerate(range(0, words, 16)):
        text += """
            mov.b32 marks0, 0;
            mov.b32 marks1, 0;"""
        for word in range(min(16, words)):  # A register marks 8 words: even scores in its low half, odd in its high.
            register, pair = divmod(word, 8)
            text += f"""
                set.{comparison}.u32.bf16x2 passed, $scores[{first + word}], thresholds;
                and.b32 passed, passed, {0x20001 << 2 * pair};
                or.b32 marks{register}, marks{register}, passed;"""
        text += f"""
            prmt.b32 {masks}{mask}, marks0, marks1, 0x5410;
            prmt.b32 passed, marks0, marks1, 0x7632;
            or.b32 {masks}{mask}, {masks}{mask}, passed;"""
    return text


def _write_winners(scores: Chunk, threshold: Scalar, k: int, first_place: Scalar, winners: Ref, warp_sums: Ref) -> None:
    """Writes the places of the scores above `threshold`, and of as many of the first ties as make k, in order."""
    if target.interpreting():
        flat = scores.ravel()
        above = flat > _as_float(threshold)
        tied = flat == _as_float(threshold)
        wins = above | (tied & (jnp.cumsum(tied) <= k - above.sum()))
        (places,) = jnp.nonzero(wins, size=winners.shape[0], fill_value=-1)
        winners[...] = jnp.where(places < 0, -1, first_place + places)
        return
    run = scores.shape[1]
    masks = range(pl.cdiv(run, 32))
    # One scan over the threads counts the scores above the threshold in its low half, and the ties in its high half.
    text = f"""{_PROLOGUE}
        .reg .b32 marks<2>, above<4>, tied<4>, marked, here, scan, earlier, lane, all_above, ties_left, earlier_ties;
        .reg .b32 next, first_here, candidates, lowest, tie, place;
        .reg .b64 address;
        .reg .pred has_earlier, is_last_lane, done, is_above, wins;
        {_mark("gt", run // 2, "above")}
        {ptx.END_BASIC_BLOCK}
        {_mark("eq", run // 2, "tied")}
        mov.b32 here, 0;"""
    for mask in masks:
        text += f"""
            popc.b32 marked, above{mask};
            add.u32 here, here, marked;
            popc.b32 marked, tied{mask};
            mad.lo.u32 here, marked, 0x10000, here;"""
    text += "\nmov.b32 scan, here;"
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
        mad.wide.u32 address, next, 4, $winners;
        mad.lo.u32 first_here, thread, {run}, $first_place;"""
    for mask in masks:  # Few scores win, so each thread loops over the bits that are set.
        text += f"""
            or.b32 candidates, above{mask}, tied{mask};
            NEXT{mask}:
            setp.eq.u32 done, candidates, 0;
            @done bra DONE{mask};
            neg.s32 lowest, candidates;
            and.b32 lowest, lowest, candidates;
            xor.b32 candidates, candidates, lowest;
            and.b32 tie, lowest, tied{mask};
            setp.eq.u32 is_above, tie, 0;
            setp.gt.or.s32 wins, ties_left, 0, is_above;
            @!is_above sub.s32 ties_left, ties_left, 1;
            bfind.u32 place, lowest;
            add.u32 place, place, first_here;
            @wins st.global.b32 [address], place;
            @wins add.u64 address, address, 4;
            bra NEXT{mask};
            DONE{mask}:
            add.u32 first_here, first_here, 32;"""
    ptx.asm(
        text,
        threshold=threshold,
        first_place=first_place,
        warp_sums=ptx.Shared(warp_sums),
        winners=ptx.Global(winners, written=True),
        scores=ptx.Registers(scores, _ROW_PER_THREAD),
    )
