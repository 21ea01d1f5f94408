"""Exact top-k of bfloat16 scores, without sorting.

A warpgroup holds up to 16,384 scores in registers, each thread a run of them. It finds the k-th best by bisection over
the 16 bits, and writes out, in order, those above it and the first of those equal to it. Longer rows are cut into
chunks, whose winners compete again.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Int32

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import Ref, launch, load, pad_to

_CHUNK = 16384
MOST_PICKS = _CHUNK // 4
_RUNS = plgpu.Layout.TCGEN05_TMEM_NATIVE(8)
"""Thread t holds row t."""
_LOWEST = 0x0080
"""The rank of the least finite bfloat16."""
_NONE = 0xFF80FFFF - 2**32
"""A winner is its score's bits and then its place in the chunk. This is -inf at no place."""


def padded_width(width: int) -> int:
    """The row length that `top_k` takes without a copy."""
    return width + -width % _chunk(width)


def _chunk(width: int) -> int:
    return min(_CHUNK, max(1024, pl.next_power_of_2(width)))


def top_k(scores: BFloat16[Array, "t n"], count: Int32[Array, " t"], k: int) -> Int32[Array, "t k"]:
    """The places of the k best of each row's first `count` scores above -inf, ascending, and then -1."""
    chunk = _chunk(scores.shape[1])
    scores = pad_to(scores, 1, chunk).reshape(len(scores), -1, 128, chunk // 128)
    tokens, chunks = scores.shape[:2]

    def body(scores: Ref, count: Ref, out: Ref, sums: Ref) -> None:
        token, part = lax.div(lax.axis_index("block"), chunks), lax.rem(lax.axis_index("block"), chunks)
        out[token, part] = jnp.full(out.shape[2], _NONE, jnp.int32)
        valid = count[token] - part * chunk
        pl.when(valid > 0)(lambda: _select(scores.at[token, part], valid, k, out.at[token, part], sums))

    result = jax.ShapeDtypeStruct((tokens, chunks, k + -k % 128), jnp.int32)
    winners = launch(body, result, [plgpu.SMEM((2, 4), jnp.int32)], tokens * chunks, 1, "top_k")(scores, count)[..., :k]
    places = jnp.where(winners == _NONE, -1, (winners & 0xFFFF) + chunk * jnp.arange(chunks)[:, None])
    if chunks == 1:
        return places[:, 0]
    values = lax.bitcast_convert_type((winners >> 16).astype(jnp.int16), jnp.bfloat16).reshape(tokens, -1)
    final = top_k(values, jnp.minimum(-(-count // chunk), chunks) * k, k)
    return jnp.where(final < 0, -1, jnp.take_along_axis(places.reshape(tokens, -1), final, 1, mode="clip"))


def _select(scores: Ref, valid: Array, k: int, out: Ref, sums: Ref) -> None:
    run = scores.shape[1]
    thread, within = (plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=_RUNS) for axis in range(2))
    values = jnp.where(within < valid - thread * run, load(scores, _RUNS), -jnp.inf)

    def bisect(i: Array, rank: Array) -> Array:
        trial = rank | 0x8000 >> i
        return jnp.where(_count_at_least(values, _bits(trial), sums.at[i & 1]) >= k, trial, rank)

    rank = lax.fori_loop(0, jnp.where(valid > k, 16, 0), bisect, jnp.int32(0))
    _write_winners(values, _bits(rank), k, out, sums.at[0])


def _bits(rank: Array) -> Array:
    """The bfloat16 of this rank among all 65,536."""
    rank = jnp.maximum(rank, _LOWEST)
    return jnp.where(rank >= 0x8000, rank ^ 0x8000, rank ^ 0xFFFF)


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits << 16, jnp.float32)


def _count(test: str, words: range, bar: str, into: str) -> str:
    """How many of this thread's values pass. Sums of up to 128 ones are exact in bfloat16."""
    text = f"\nmul.lo.u32 pair, {bar}, 0x10001;"
    for i, word in enumerate(words):
        text += f"\nset.{test}.bf16x2.bf16x2 t, ${word}, pair;"
        text += f" mov.b32 s{i}, t;" if i < 4 else f" add.rn.bf16x2 s{i % 4}, s{i % 4}, t;"
    return f"""{text}
        add.rn.bf16x2 s0, s0, s1; add.rn.bf16x2 s2, s2, s3; add.rn.bf16x2 s0, s0, s2;
        shl.b32 s1, s0, 16; and.b32 s0, s0, 0xFFFF0000; add.f32 s0, s0, s1; cvt.rzi.u32.f32 {into}, s0;"""


_PROLOGUE = ".reg .b32 t, pair, s<4>, own, thread, warp; mov.u32 thread, %tid.x; shr.u32 warp, thread, 5;"


def _share(value: str, sums: str, predicate: str = "") -> str:
    """Leaves each warp's `value` in s0 to s3."""
    return f"""
        mad.lo.u32 t, warp, 4, {sums}; {predicate} st.shared.b32 [t], {value};
        bar.sync 0; ld.shared.v4.b32 {{s0, s1, s2, s3}}, [{sums}];"""


def _count_at_least(values: Array, bar: Array, sums: Ref) -> Array:
    if target.interpreting():
        return (values >= _as_float(bar)).sum()
    text = _PROLOGUE + _count("ge", range(3, 3 + values.shape[1] // 2), "$1", "own")
    text += f"redux.sync.add.u32 own, own, -1; {_share('own', '$2')}"
    text += "add.u32 s0, s0, s1; add.u32 s2, s2, s3; add.u32 $0, s0, s2;"
    scalar: Any = plgpu.ShapeDtypeStruct((), jnp.int32, ptx.SCALAR)
    return ptx.asm(text, bar, ptx.Shared(sums), ptx.Registers(values, _RUNS), returns=scalar)


def _write_winners(values: Array, bar: Array, k: int, out: Ref, sums: Ref) -> None:
    if target.interpreting():
        above, tied = values.ravel() > _as_float(bar), values.ravel() == _as_float(bar)
        wins = above | tied & (jnp.cumsum(tied) <= k - above.sum())
        (places,) = jnp.nonzero(wins, size=out.shape[0], fill_value=-1)
        bits = lax.bitcast_convert_type(values.ravel()[places].astype(jnp.float32), jnp.int32)
        out[...] = jnp.where(places < 0, _NONE, bits | places)
        return
    run = values.shape[1]
    words = range(3, 3 + run // 2)
    # One scan over the threads counts those above the bar in its low half, and those tied in its high half.
    text = _PROLOGUE + ".reg .b32 upto, quota, first; .reg .b64 to; .reg .pred p, above<2>, tied<2>;"
    text += _count("gt", words, "$0", "own") + _count("eq", words, "$0", "quota")
    text += "mad.lo.u32 own, quota, 0x10000, own; mov.b32 upto, own;"
    for distance in (1, 2, 4, 8, 16):
        text += f"\nshfl.sync.up.b32 t|p, upto, {distance}, 0, -1; @p add.u32 upto, upto, t;"
    text += f"and.b32 t, thread, 31; setp.eq.u32 p, t, 31; {_share('upto', '$1', '@p')} sub.u32 upto, upto, own;"
    for warp in range(3):
        text += f"\nsetp.gt.u32 p, warp, {warp}; @p add.u32 upto, upto, s{warp}; add.u32 s3, s3, s{warp};"
    text += f"""
        and.b32 s3, s3, 0xFFFF; sub.s32 quota, {k}, s3; shr.u32 t, upto, 16; min.s32 t, t, quota;
        sub.s32 quota, quota, t; and.b32 upto, upto, 0xFFFF; add.u32 upto, upto, t; mul.lo.u32 first, thread, {run};"""
    for i, word in enumerate(words):
        text += f"\nsetp.gt.bf16x2 above0|above1, ${word}, pair; setp.eq.bf16x2 tied0|tied1, ${word}, pair;"
        for half in range(2):
            text += f"""
                setp.gt.and.s32 p, quota, 0, tied{half}; @p sub.s32 quota, quota, 1; or.pred p, p, above{half};
                add.u32 t, first, {2 * i + half}; prmt.b32 t, t, ${word}, {(0x5410, 0x7610)[half]};
                mad.wide.u32 to, upto, 4, $2; @p st.global.b32 [to], t; @p add.u32 upto, upto, 1;"""
    ptx.asm(text, bar, ptx.Shared(sums), ptx.Global(out, written=True), ptx.Registers(values, _RUNS))
