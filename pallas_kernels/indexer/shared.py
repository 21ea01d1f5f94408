"""The indexer's scores, Σₕ weight[h] · relu(q[h] · key), for 64 heads of width 128.

Keys are wgmma's rows and heads its columns, so the sum over heads stays within four threads. A score is written at
its key's place after the token's first key; places from the token's count on are left as they were.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32, Shaped

from pallas_kernels.indexer.scoring import HEADS, PAGE, WIDTH, store_scores, weigh
from pallas_kernels.mosaic.common import (
    COLUMNS,
    ROWS,
    Ref,
    ceil_div,
    launch,
    load,
    operand,
    pad_to,
    product,
    release,
)

_TOKENS, _STAGE, _SLOTS = 4, 128, 4
_SEGMENT = 32
"""The least stages that a block takes, if there are so many."""


def shared_scores(
    q: Shaped[Array, "t 64 128"],
    weights: Float32[Array, "t 64"],
    keys: Shaped[Array, "n 128"],
    scales: Float32[Array, " n"],
    start: Int32[Array, " t"],
    count: Int32[Array, " t"],
    width: int,
    page_table: Int32[Array, " pages"] | None = None,
    far_apart: bool = False,
) -> BFloat16[Array, "t width"]:
    """For FP8 or bfloat16 queries and keys, each key with a scale, where neighbouring tokens see mostly the same keys.

    A block takes four tokens and a segment of the keys that they see, and in FP8 two blocks share a multiprocessor.
    If tokens see keys `far_apart`, it takes one. With a `page_table` the keys lie in pages,
    but their scales do not.
    """
    tokens, spacing = len(q), _TOKENS if far_apart else 1
    spaced = (lax.collapse(pad_to(x[:, None], 1, spacing), 0, 2) for x in (q, weights, start, count))
    q, weights, start, count = (pad_to(x, 0, _TOKENS) for x in spaced)
    scales = pad_to(scales, 0, _STAGE)
    if page_table is None:
        keys = pad_to(keys, 0, _STAGE)
    else:
        page_table = pad_to(jnp.maximum(page_table, 0), 0, _STAGE // PAGE)
    first = jnp.where(count > 0, start, len(scales)).reshape(-1, _TOKENS).min(axis=1) // _STAGE
    last = -(-jnp.where(count > 0, start + count, 0).reshape(-1, _TOKENS).max(axis=1) // _STAGE)
    segments = pl.cdiv(width, _STAGE * _SEGMENT)

    def body(q: Ref, weights: Ref, keys: Ref, scales: Ref, ranges: Any, out: Ref, *scratch: Ref) -> None:
        (start, count, first, last, page_table), (own_q, ring, ring_scales, q_full, full, free) = ranges, scratch
        wg, block = lax.axis_index("wg"), lax.axis_index("block")
        group, segment = lax.rem(block, first.shape[0]), lax.div(block, first.shape[0])
        share = ceil_div(jnp.maximum(last[group] - first[group], 0), segments)
        share = jnp.maximum(share, _SEGMENT)
        begin = first[group] + segment * share
        stages = jnp.minimum(last[group] - begin, share)

        def fetch(i: Array) -> None:
            slot, rows = lax.rem(i, _SLOTS), pl.ds((begin + i) * _STAGE, _STAGE)
            if page_table is None:
                plgpu.copy_gmem_to_smem(keys.at[rows], ring.at[slot], full.at[slot])
            else:
                for j, page in enumerate(
                    [page_table[(begin + i) * (_STAGE // PAGE) + j] for j in range(_STAGE // PAGE)]
                ):
                    own = ring.at[slot, pl.ds(j * PAGE, PAGE)]
                    plgpu.copy_gmem_to_smem(keys.at[pl.ds(page * PAGE, PAGE)], own, full.at[slot])
            plgpu.copy_gmem_to_smem(scales.at[rows], ring_scales.at[slot], full.at[slot])

        @pl.when(stages > 0)
        def _() -> None:
            pair = 2 * group + wg
            plgpu.copy_gmem_to_smem(q.at[pair], own_q.at[wg], q_full)
            pl.loop(0, jnp.where(wg == 0, jnp.minimum(stages, _SLOTS), 0))(fetch)
            own = [(t, load(weights.at[t], COLUMNS), start[t], count[t]) for t in (2 * pair, 2 * pair + 1)]
            plgpu.barrier_wait(q_full)

            @pl.loop(0, stages)
            def _(i: Array) -> None:
                slot = lax.rem(i, _SLOTS)
                plgpu.barrier_wait(full.at[slot])

                @pl.loop(0, _STAGE // 64)
                def _(half: Array) -> None:
                    rows = pl.ds(half * 64, 64)
                    logits, scale = product(ring.at[slot, rows], own_q.at[wg]), load(ring_scales.at[slot, rows], ROWS)
                    for j, (token, weight, start, count) in enumerate(own):
                        scores = weigh(logits[:, j * HEADS : (j + 1) * HEADS], weight) * scale
                        store_scores(out.at[token], scores, (begin + i) * _STAGE + half * 64 - start, count)

                pl.when(i + _SLOTS < stages)(lambda: release(free.at[slot]))

                @pl.when((wg == 0) & (i > 0) & (i - 1 + _SLOTS < stages))
                def _() -> None:
                    plgpu.barrier_wait(free.at[lax.rem(i - 1, _SLOTS)])
                    fetch(i - 1 + _SLOTS)

    scratch = [
        operand((2, 2 * HEADS, WIDTH), q.dtype),
        operand((_SLOTS, _STAGE, WIDTH), q.dtype),
        plgpu.SMEM((_SLOTS, _STAGE), jnp.float32),
        plgpu.Barrier(num_arrivals=2),
        plgpu.Barrier(num_arrivals=2 if page_table is None else 1 + _STAGE // PAGE, num_barriers=_SLOTS),
        plgpu.Barrier(num_arrivals=2, num_barriers=_SLOTS),
    ]
    result = jax.ShapeDtypeStruct((len(q), width), jnp.bfloat16)
    kernel = launch(body, result, scratch, len(first) * segments, 2, "indexer_shared")
    scores = kernel(q.reshape(-1, 2 * HEADS, WIDTH), weights, keys, scales, (start, count, first, last, page_table))
    return scores[: tokens * spacing : spacing]
