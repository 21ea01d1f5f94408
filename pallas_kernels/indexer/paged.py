"""The indexer's scores straight from the MXFP4 pages of the cache, for decoding, where no two tokens share keys.

Tiling: a block takes one token and a segment of 64 to 1,024 of its keys. It goes through that in steps of two pages,
    each one product of 64 keys by 64 heads.
Warps: one warpgroup. The keys go from global memory to registers, and are dequantized there. While a step is
    multiplied, the next one's keys are loading, and the page numbers of the one after.
Budget: 18 KiB of shared memory: 16 for the query and 2 for Mosaic's reductions. A thread holds 32 registers of
    dequantized keys, 32 of logits, 16 of the heads' weights and 10 of the next keys.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int8, Int32, UInt8

from pallas_kernels import target
from pallas_kernels.indexer.scoring import HEAD_DIM, HEADS, PAGE, store_scores, sum_over_heads
from pallas_kernels.mosaic import ptx, wgmma
from pallas_kernels.mosaic.launch import KernelName, block_index, launch
from pallas_kernels.mosaic.layouts import PER_COLUMN, load, swizzled_smem
from pallas_kernels.mosaic.sizes import ceil_div
from pallas_kernels.mosaic.types import Ref, Scalar
from pallas_kernels.quant import dequant, interleave, unpack
from pallas_kernels.quant.dequant import FP4Words

_STEP = 2 * PAGE
_LONGEST_SEGMENT = 1024


class _Cache(NamedTuple):
    codes: Ref
    exponents: Ref
    page_table: Ref


class _Prefetched(NamedTuple):
    keys: FP4Words
    """Of this step."""
    pages: list[Scalar]
    """Of the next step."""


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
    """Scores the keys that each token sees.

    Args:
        q: The queries.
        weights: Each token's weight for each head.
        codes: The FP4 codes of the cache's keys.
        exponents: Their scales.
        table: The page table. Key i is row i % 32 of page `table[i // 32]`.
        start: Each token's first key, which must be the first of a page.
        count: How many keys each token sees.
        width: No count is greater.

    Returns:
        The score of key `start[t] + i` at [t, i]. Places from `count[t]` on hold anything.
    """
    even_share = len(q) * width // (8 * target.multiprocessors())  # For about 8 blocks on each multiprocessor.
    segment_keys = min(_LONGEST_SEGMENT, max(_STEP, pl.next_power_of_2(even_share)))
    segments = pl.cdiv(width, segment_keys)
    # Each of four threads loads one block of a key whole, and gives a word of it to each run of 32 columns.
    q = interleave.for_bfloat16(q.reshape(-1, 4, 4, 8).swapaxes(1, 2).reshape(q.shape), 4)

    def body(
        q: Ref, weights: Ref, cache: _Cache, start: Ref, count: Ref, scores: Ref, q_smem: Ref, q_full: Ref
    ) -> None:
        token = lax.div(block_index(), segments)
        first_place = lax.rem(block_index(), segments) * segment_keys
        key_count = count[token]
        first_page = lax.div(start[token] + first_place, PAGE)

        def pages_of(step: Scalar) -> list[Scalar]:
            last = cache.page_table.shape[0] - 1
            return [cache.page_table[jnp.minimum(first_page + 2 * step + j, last)] for j in range(2)]

        @pl.when(first_place < key_count)
        def _() -> None:
            plgpu.copy_gmem_to_smem(q.at[token], q_smem, q_full)
            head_weights = load(weights.at[token], PER_COLUMN)
            first = _Prefetched(_load_keys(cache, pages_of(jnp.int32(0))), pages_of(jnp.int32(1)))
            plgpu.barrier_wait(q_full)

            def score_step(step: Scalar, current: _Prefetched) -> _Prefetched:
                keys = dequant.fp4_words_to_bfloat16(current.keys)
                prefetched = _Prefetched(_load_keys(cache, current.pages), pages_of(step + 2))
                values = sum_over_heads(wgmma.product(keys, q_smem), head_weights) * unpack.UNIT
                store_scores(scores.at[token], values, first_place + step * _STEP, key_count)
                return prefetched

            steps = ceil_div(jnp.minimum(key_count - first_place, segment_keys), _STEP)
            lax.fori_loop(0, steps, score_step, first)

    kernel = launch(
        body,
        KernelName.INDEXER_PAGED,
        outputs=jax.ShapeDtypeStruct((len(q), width), q.dtype),
        blocks=len(q) * segments,
        scratch=[swizzled_smem((HEADS, HEAD_DIM), q.dtype), plgpu.Barrier()],
    )
    return kernel(q, weights, _Cache(codes, exponents, table), start, count)


def _load_keys(cache: _Cache, pages: list[Scalar]) -> FP4Words:
    """Loads two pages, each by two warps. A page that is not assigned reads as page 0."""
    if target.interpreting():
        rows = (jnp.maximum(jnp.stack(pages), 0)[:, None] * PAGE + jnp.arange(PAGE)).ravel()
        return FP4Words(cache.codes[...][rows], cache.exponents[...][rows])
    text = f"""
        .reg .b32 thread, row, second, page, warp_in_page, block;
        .reg .b64 address;
        .reg .pred takes_second;
        mov.u32 thread, %tid.x;
        bfe.u32 row, thread, 2, 3;
        and.b32 second, thread, 64;
        setp.ne.u32 takes_second, second, 0;
        selp.b32 page, $second_page, $first_page, takes_second;
        max.s32 page, page, 0;
        mad.lo.u32 row, page, {PAGE}, row;
        bfe.u32 warp_in_page, thread, 5, 1;
        mad.lo.u32 row, warp_in_page, 16, row;
        and.b32 block, thread, 3;
        mad.wide.u32 address, row, 64, $all_codes;
        mad.wide.u32 address, block, 16, address;
        ld.global.nc.v4.b32 {ptx.vector("codes", range(4))}, [address];
        ld.global.nc.v4.b32 {ptx.vector("codes", range(4, 8))}, [address+512];  // The lower row, 8 further on.
        mad.wide.u32 address, row, 4, $all_exponents;
        ld.global.nc.b32 $exponents[0], [address];
        ld.global.nc.b32 $exponents[1], [address+32];"""
    codes, exponents = ptx.asm(
        text,
        all_codes=ptx.Global(cache.codes),
        all_exponents=ptx.Global(cache.exponents),
        first_page=pages[0],
        second_page=pages[1],
        returns=dequant.FP4_WORD_TYPES,
    )
    return FP4Words(codes, exponents)
