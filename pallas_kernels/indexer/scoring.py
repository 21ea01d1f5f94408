"""What the two kernels for the indexer's scores share."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import (
    ROWS,
    Ref,
    by_column,
)

HEADS, WIDTH, PAGE = 64, 128, 32


def weigh(logits: Float32[Array, "64 heads"], weight: Float32[Array, " heads"]) -> Float32[Array, " 64"]:
    return (jnp.maximum(logits, 0) * by_column(weight, 64)).sum(axis=1)


THREAD_ROW = ".reg .b32 t, row; mov.u32 t, %tid.x; bfe.u32 row, t, 2, 3;"


def store_scores(out: Ref, scores: Float32[Array, " 64"], first: Array, count: Array) -> None:
    """`out[first + i] = scores[i]` wherever that place is from 0 to below `count`."""
    if target.interpreting():
        begin = jnp.clip(first, 0, out.shape[0] - 64)
        places, window = begin + jnp.arange(64), pl.ds(begin, 64)
        inside = (places >= first) & (places < jnp.minimum(first + 64, count))
        out[window] = jnp.where(inside, scores[places - first].astype(out.dtype), out[window])
        return
    text = f"""{THREAD_ROW} .reg .b32 part; .reg .b16 score; .reg .b64 to; .reg .pred low, write;
        bfe.u32 part, t, 5, 2; mad.lo.u32 row, part, 16, row; and.b32 part, t, 1; mad.lo.u32 row, part, 8, row;
        setp.eq.u32 low, part, 0; and.b32 part, t, 2; setp.eq.u32 write, part, 0;
        selp.b32 t, $1, $2, low; cvt.rn.bf16.f32 score, t; add.s32 row, row, $3;
        setp.lt.and.u32 write, row, $4, write; mad.wide.u32 to, row, 2, $0; @write st.global.b16 [to], score;"""
    ptx.asm(text, ptx.Global(out, written=True), ptx.Registers(scores, ROWS), first, count)
