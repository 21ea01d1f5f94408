"""The indexer's scores from MXFP4 pages."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int8, Int32, UInt8

from pallas_kernels import target
from pallas_kernels.indexer.scoring import HEADS, PAGE, THREAD_ROW, WIDTH, store_scores, weigh
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import (
    COLUMNS,
    Ref,
    ceil_div,
    launch,
    load,
    operand,
    product,
)
from pallas_kernels.quant import dequant

_PAGED_SEGMENT = 1024


def paged_scores(
    q: BFloat16[Array, "t 64 128"],
    weights: Float32[Array, "t 64"],
    codes: Int8[Array, "n 64"],
    exponents: UInt8[Array, "n 4"],
    table: Int32[Array, " pages"],
    start: Int32[Array, " t"],
    count: Int32[Array, " t"],
    width: int,
) -> BFloat16[Array, "t width"]:
    """For MXFP4 keys in pages of 32, which go from memory to registers. Each `start` must be that of a page."""
    span = min(_PAGED_SEGMENT, max(64, pl.next_power_of_2(len(q) * width // (8 * target.multiprocessors()))))
    segments = pl.cdiv(width, span)
    # Each of four threads loads one block of a key whole, and gives a word of it to each run of 32 columns.
    q = dequant.interleave(q.reshape(-1, 4, 4, 8).swapaxes(1, 2).reshape(q.shape), 4)

    def body(q: Ref, weights: Ref, pages: Any, start: Ref, count: Ref, out: Ref, own_q: Ref, q_full: Ref) -> None:
        codes, exponents, table = pages
        token, begin = lax.div(lax.axis_index("block"), segments), lax.rem(lax.axis_index("block"), segments) * span
        visible, first_page = count[token], lax.div(start[token] + begin, PAGE)

        def pages_of(i: Array) -> list[Array]:
            return [table[jnp.minimum(first_page + 2 * i + j, table.shape[0] - 1)] for j in range(2)]

        @pl.when(begin < visible)
        def _() -> None:
            plgpu.copy_gmem_to_smem(q.at[token], own_q, q_full)
            weight = load(weights.at[token], COLUMNS)
            first = _fetch(codes, exponents, *pages_of(jnp.int32(0))), pages_of(jnp.int32(1))
            plgpu.barrier_wait(q_full)

            def step(i: Array, carry: Any) -> Any:
                words, pages = carry
                keys = dequant.from_words(*words)
                following = _fetch(codes, exponents, *pages), pages_of(i + 2)
                store_scores(out.at[token], weigh(product(keys, own_q), weight) * dequant.UNIT, begin + i * 64, visible)
                return following

            lax.fori_loop(0, ceil_div(jnp.minimum(visible - begin, span), 64), step, first)

    scratch = [operand((HEADS, WIDTH), q.dtype), plgpu.Barrier()]
    kernel = launch(
        body, jax.ShapeDtypeStruct((len(q), width), q.dtype), scratch, len(q) * segments, 1, "indexer_paged"
    )
    return kernel(q, weights, (codes, exponents, table), start, count)


def _fetch(codes: Ref, exponents: Ref, first: Array, second: Array) -> tuple[Array, Array]:
    """The words of two pages. A page that is not assigned reads as page 0."""
    if target.interpreting():
        rows = (jnp.maximum(jnp.stack([first, second]), 0)[:, None] * PAGE + jnp.arange(PAGE)).ravel()
        return codes[...][rows], exponents[...][rows]
    text = f"""{THREAD_ROW} .reg .b32 page; .reg .b64 from; .reg .pred late;
        and.b32 page, t, 64; setp.ne.u32 late, page, 0; selp.b32 page, $13, $12, late; max.s32 page, page, 0;
        mad.lo.u32 row, page, {PAGE}, row; bfe.u32 page, t, 5, 1; mad.lo.u32 row, page, 16, row; and.b32 t, t, 3;
        mad.wide.u32 from, row, 64, $10; mad.wide.u32 from, t, 16, from;
        ld.global.nc.v4.b32 {{$0, $1, $2, $3}}, [from]; ld.global.nc.v4.b32 {{$4, $5, $6, $7}}, [from+512];
        mad.wide.u32 from, row, 4, $11; ld.global.nc.b32 $8, [from]; ld.global.nc.b32 $9, [from+32];"""
    return ptx.asm(text, ptx.Global(codes), ptx.Global(exponents), first, second, returns=dequant.WORDS)
