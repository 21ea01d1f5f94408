"""The indexer's scores where neighbouring tokens see mostly the same keys, as in prefill, and share the loads of them.

Tiling: a block takes a group of 4 tokens, and one segment of the keys that any of them sees. It goes through that in
    stages of 128 keys, each two products of 64 keys by 2 · 64 heads. A segment has at least 32 stages, or in decode 2,
    if there are so many. It has all of them if the groups alone fill the chip.
Warps: two warpgroups, each with two of the tokens, whose queries it first converts to FP8. There is no producer:
    warpgroup 0 also refills a ring of 4 stages by TMA, one stage late, by when the other has mostly left the slot. Only
    wgmma reads the ring, since a proxy fence would wait for the stores of the scores.
Budget: in FP8, 97 KiB of shared memory, so that two blocks share a multiprocessor: 32 for the queries, 64 for the ring
    and 1 for the weights. In bfloat16 it is 193 KiB. A thread holds 64 registers of logits and 32 of the heads'
    weights, and must stay within 128. A product takes 256 cycles, and its sums take 128 instructions of each warp.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32, Shaped

from pallas_kernels import target
from pallas_kernels.indexer.scoring import (
    HEAD_DIM,
    HEADS,
    PAGE,
    LaneSums,
    key_of_thread,
    lane_sums,
    one_score_a_thread,
    store_scores,
)
from pallas_kernels.mosaic import pipeline, ptx, vectors, wgmma
from pallas_kernels.mosaic.launch import KernelName, block_index, launch, warpgroup_index
from pallas_kernels.mosaic.layouts import PER_COLUMN, PER_ROW, WGMMA, load, swizzled_smem
from pallas_kernels.mosaic.sizes import ceil_div, opaque, pad_to
from pallas_kernels.mosaic.types import Ref, Scalar
from pallas_kernels.quant import rounding

_GROUP = 4
"""The tokens of a block."""
_STAGE = 128
"""The keys in a slot of the ring."""
_PAGES_PER_STAGE = _STAGE // PAGE
_SLOTS = 4
_BLOCKS_PER_MULTIPROCESSOR = 7
"""Enough that little of the chip is idle at the end. More would only load the queries more often."""


class _Inputs(NamedTuple):
    """In global memory."""

    q: Ref
    weights: Ref
    keys: Ref
    scales: Ref
    start: Ref
    count: Ref  # pyright: ignore[reportIncompatibleMethodOverride]
    first_stage: Ref
    """For each group, the stages from this one to below `end_stage` hold all the keys that its tokens see."""
    end_stage: Ref
    page_table: Ref | None


class _Scratch(NamedTuple):
    q: Ref
    weights: Ref
    keys: Ref
    full: Ref
    free: Ref


class _Token(NamedTuple):
    """What a warpgroup keeps in registers of each of its tokens."""

    number: Scalar
    weights: Float32[Array, " 64"]
    first_key: Scalar
    key_count: Scalar


def shared_scores(
    q: BFloat16[Array, "t 64 128"],
    weights: Float32[Array, "t 64"],
    keys: Shaped[Array, "n 128"],
    scales: Float32[Array, " n"],
    start: Int32[Array, " t"],
    count: Int32[Array, " t"],
    width: int,
    page_table: Int32[Array, " pages"] | None = None,
    far_apart: bool = False,
) -> BFloat16[Array, "t width"]:
    """Scores the keys that each token sees.

    Args:
        q: The queries. For keys in FP8 each head is converted to that, under a scale of its own.
        weights: Each token's weight for each head.
        keys: In FP8 or bfloat16.
        scales: What each key's score is multiplied by.
        start: Each token's first key.
        count: How many keys each token sees.
        width: No count is greater.
        page_table: If given, key i is row i % 32 of page `page_table[i // 32]` of `keys`. The scales are never paged.
        far_apart: Whether neighbouring tokens see keys far apart. Each then gets a block of its own.

    Returns:
        The score of key `start[t] + i` at [t, i]. Places from `count[t]` on hold anything.
    """
    tokens = len(q)
    spacing = _GROUP if far_apart else 1

    def in_groups(x: Array) -> Array:
        """Fills the groups up with tokens that see no key."""
        return pad_to(lax.collapse(pad_to(x[:, None], 1, spacing), 0, 2), 0, _GROUP)

    start, count = in_groups(start), in_groups(count)
    scales = pad_to(scales, 0, _STAGE)
    if page_table is None:
        keys = pad_to(keys, 0, _STAGE)
    else:
        page_table = pad_to(jnp.maximum(page_table, 0), 0, _PAGES_PER_STAGE)
    first_key = jnp.where(count > 0, start, len(scales)).reshape(-1, _GROUP).min(axis=1)
    end_key = jnp.where(count > 0, start + count, 0).reshape(-1, _GROUP).max(axis=1)
    inputs = _Inputs(
        q=q,
        weights=weights,
        keys=keys,
        scales=scales,
        start=start,
        count=count,
        first_stage=first_key // _STAGE,
        end_stage=-(-end_key // _STAGE),
        page_table=page_table,
    )
    copies_per_stage = 1 if page_table is None else _PAGES_PER_STAGE
    scratch = _Scratch(
        q=swizzled_smem((2, 2 * HEADS, HEAD_DIM), keys.dtype),
        weights=plgpu.SMEM((2, 2, HEADS), jnp.float32),
        keys=swizzled_smem((_SLOTS, _STAGE, HEAD_DIM), keys.dtype),
        full=plgpu.Barrier(num_arrivals=copies_per_stage, num_barriers=_SLOTS),
        free=plgpu.Barrier(num_arrivals=2, num_barriers=_SLOTS),
    )
    segments_to_fill_the_chip = pl.cdiv(_BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors(), len(first_key))
    least_stages = 2 if far_apart else 32
    segments = min(pl.cdiv(width, _STAGE * least_stages), segments_to_fill_the_chip)
    kernel = launch(
        lambda inputs, scores, smem: _score_segment(inputs, scores, smem, segments, least_stages, spacing),
        KernelName.INDEXER_SHARED,
        outputs=jax.ShapeDtypeStruct((len(start), width), jnp.bfloat16),
        blocks=len(first_key) * segments,
        warpgroups=2,
        scratch=[scratch],
    )
    return kernel(inputs)[: tokens * spacing : spacing]


def _score_segment(
    inputs: _Inputs, scores: Ref, smem: _Scratch, segments: int, least_stages: int, spacing: int
) -> None:
    warpgroup = warpgroup_index()
    block = block_index()
    groups = inputs.first_stage.shape[0]
    group = groups - 1 - lax.rem(block, groups)  # Later tokens see more keys, so they start first.
    segment = lax.div(block, groups)
    even_share = ceil_div(jnp.maximum(inputs.end_stage[group] - inputs.first_stage[group], 0), segments)
    segment_stages = jnp.maximum(even_share, least_stages)
    first_stage = inputs.first_stage[group] + segment * segment_stages
    stages = jnp.minimum(inputs.end_stage[group] - first_stage, segment_stages)

    def load_stage(i: Scalar) -> None:
        slot = lax.rem(i, _SLOTS)
        rows = pl.ds((first_stage + i) * _STAGE, _STAGE)
        full = smem.full.at[slot]
        if inputs.page_table is None:
            plgpu.copy_gmem_to_smem(inputs.keys.at[rows], smem.keys.at[slot], full)
        else:
            pages = [inputs.page_table[(first_stage + i) * _PAGES_PER_STAGE + j] for j in range(_PAGES_PER_STAGE)]
            for j, page in enumerate(pages):
                source = inputs.keys.at[pl.ds(page * PAGE, PAGE)]
                plgpu.copy_gmem_to_smem(source, smem.keys.at[slot, pl.ds(j * PAGE, PAGE)], full)

    def score_stage(i: Scalar, tokens: list[_Token]) -> None:
        slot = lax.rem(i, _SLOTS)
        first_key = (first_stage + i) * _STAGE
        key_scales = vectors.load_at(inputs.scales, first_key + key_of_thread())
        plgpu.barrier_wait(smem.full.at[slot])

        def sum_tile(first_row: int) -> list[LaneSums]:
            logits = wgmma.product(smem.keys.at[slot, pl.ds(first_row, 64)], smem.q.at[warpgroup])
            return [lane_sums(logits[:, j * HEADS : (j + 1) * HEADS], token.weights) for j, token in enumerate(tokens)]

        first_sums = sum_tile(0)
        ptx.end_basic_block()  # Else both products would be under way at once, in twice the registers.
        second_sums = sum_tile(64)
        # A slot is freed only if it is to be refilled, so that no phase of its barrier goes unobserved.
        pipeline.arrive_if(i + _SLOTS < stages, smem.free.at[slot])
        for token, first, second in zip(tokens, first_sums, second_sums, strict=True):
            values = one_score_a_thread(first, second) * key_scales
            store_scores(scores.at[token.number], values, first_key - token.first_key, token.key_count)

        @pl.when((warpgroup == 0) & (i > 0) & (i - 1 + _SLOTS < stages))
        def _() -> None:
            plgpu.barrier_wait(smem.free.at[lax.rem(i - 1, _SLOTS)])
            load_stage(i - 1 + _SLOTS)

    @pl.when(stages > 0)
    def _() -> None:
        pl.loop(0, jnp.where(warpgroup == 0, jnp.minimum(stages, _SLOTS), 0))(load_stage)
        first_token = _GROUP * group + 2 * warpgroup
        tokens = _take_tokens(inputs, first_token, spacing, smem.q.at[warpgroup], smem.weights.at[warpgroup])
        pl.loop(0, stages)(lambda i: score_stage(i, tokens))


def _take_tokens(inputs: _Inputs, first_token: Scalar, spacing: int, q_smem: Ref, weights_smem: Ref) -> list[_Token]:
    """Puts two tokens' queries into `q_smem`, in the type of the keys."""

    @pl.loop(0, opaque(2, first_token))
    def _(j: Scalar) -> None:
        # A token that only fills its group up has no queries of its own, and takes a neighbour's.
        row = jnp.minimum(lax.div(first_token + j, spacing), inputs.q.shape[0] - 1)
        weights = load(inputs.weights.at[row], PER_ROW)
        if q_smem.dtype == jnp.bfloat16:
            q = load(inputs.q.at[row], WGMMA)
        else:
            layout = plgpu.Layout.WGMMA_8BIT
            q, scales = rounding.quantize_fp8(load(inputs.q.at[row], layout), layout, amax_floor=0.0)
            weights *= plgpu.layout_cast(scales, PER_ROW)  # A scale is positive, so it passes through the ReLU.
        q_smem[pl.ds(j * HEADS, HEADS)] = q
        weights_smem[j] = weights

    plgpu.commit_smem()
    return [
        _Token(t, load(weights_smem.at[j], PER_COLUMN), inputs.start[t], inputs.count[t])
        for j, t in enumerate((first_token, first_token + 1))
    ]
