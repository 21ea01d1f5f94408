"""What both kernels for the indexer's scores share: Σₕ weight[h] · relu(q[h] · key), for 64 heads of width 128.

Keys are wgmma's rows and heads its columns, so the sum over heads stays within four threads. A score is written at its
key's place after the token's first key. Places from the token's count on are not written, and hold anything.
"""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.layouts import PER_ROW, by_column
from pallas_kernels.mosaic.types import Ref, Scalar

HEADS = 64
HEAD_DIM = 128
PAGE = 32
"""The keys in a page of the cache."""


def sum_over_heads(logits: Float32[Array, "64 heads"], weights: Float32[Array, " heads"]) -> Float32[Array, " 64"]:
    """Returns the scores of 64 keys, from their `logits` with each head and the token's `weights` for the heads."""
    return (jnp.maximum(logits, 0) * by_column(weights, 64)).sum(axis=1)


def store_scores(destination: Ref, scores: Float32[Array, " 64"], first: Scalar, count: Scalar) -> None:
    """Does `destination[first + i] = scores[i]`, wherever that place is from 0 to below `count`.

    Args:
        destination: A token's scores in global memory, in bfloat16.
        scores: In the `PER_ROW` layout.
        first: The place of the first, which may be negative.
        count: How many keys the token sees.
    """
    if target.interpreting():
        begin = jnp.clip(first, 0, destination.shape[0] - 64)
        places = begin + jnp.arange(64)
        window = pl.ds(begin, 64)
        written = (places >= first) & (places < jnp.minimum(first + 64, count))
        destination[window] = jnp.where(written, scores[places - first].astype(destination.dtype), destination[window])
        return
    # Four lanes have the same two scores. The first writes that of the upper row, and the second that of the lower.
    text = """
        .reg .b32 thread, warp, key, lower, spare, score, place;
        .reg .b16 rounded;
        .reg .b64 address;
        .reg .pred is_upper, writes;
        mov.u32 thread, %tid.x;
        bfe.u32 key, thread, 2, 3;
        bfe.u32 warp, thread, 5, 2;
        mad.lo.u32 key, warp, 16, key;
        and.b32 lower, thread, 1;
        mad.lo.u32 key, lower, 8, key;
        setp.eq.u32 is_upper, lower, 0;
        and.b32 spare, thread, 2;
        setp.eq.u32 writes, spare, 0;
        selp.b32 score, $scores[0], $scores[1], is_upper;
        cvt.rn.bf16.f32 rounded, score;
        add.s32 place, key, $first;
        setp.lt.and.u32 writes, place, $count, writes;  // A negative place is large here.
        mad.wide.u32 address, place, 2, $destination;
        @writes st.global.b16 [address], rounded;"""
    ptx.asm(
        text,
        destination=ptx.Global(destination, written=True),
        scores=ptx.Registers(scores, PER_ROW),
        first=first,
        count=count,
    )
