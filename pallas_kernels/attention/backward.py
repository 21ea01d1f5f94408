"""The gradients of sparse attention, for the queries and for the rows.

A persistent block holds an item's queries Q and output gradients dO, and takes its rows K a tile at a time:

    loader ──> first warpgroup:   P = exp(QKᵀ - total)      and then the left half of  dQ += dS K
               second warpgroup:  dS = P (dO Kᵀ - baseline)  and then the right half
               scatterer:         dK = Pᵀ dO + dSᵀ Q, added to the rows' sums in global memory

The scatter takes the time. It needs no K, so the next tile loads and is scored meanwhile. It is fast only while
the sums stay in the L2 cache, so all else is marked to leave that first, which Pallas's TMA copies cannot be.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.attention import evict_first, scatter
from pallas_kernels.attention.sources import KVSource
from pallas_kernels.attention.tile_scheduler import (
    HALF,
    LOG2E,
    TILE,
    WIDTH,
    Plan,
    lists_of,
    tokens_per_item,
    whole_items,
)
from pallas_kernels.mosaic import gather
from pallas_kernels.mosaic.common import (
    MATRIX,
    ROWS,
    Ref,
    accumulator,
    anew,
    arrive_if,
    by_row,
    claim,
    drain,
    iota,
    launch,
    load,
    operand,
    release,
)

_SCALE, _QUARTER = WIDTH**-0.5, WIDTH // 4
_RUN = 64
"""Columns of dK at a time. One run is scattered while the next is multiplied."""
_LISTS = 4
"""The loader can be up to three tiles ahead of the scatterer."""
Heads = BFloat16[Array, "t heads 512"]
Result = tuple[Heads, Float32[Array, "t heads"]]


class _Scratch(NamedTuple):
    heads: Ref
    """Q and dO."""
    rows: Ref
    """K, and after an item's last tile dQ on its way out."""
    scores: Ref
    """P and dS, of two tiles."""
    entries: Ref
    """Of the latest tiles, numbered through all sources; and then the gathers' barriers, of K and of the heads."""
    heads_full: Ref
    heads_free: Ref
    rows_full: Ref
    rows_free: Ref
    weighed: Ref
    scored: Ref
    scores_free: Ref

    @property
    def landed(self) -> Ref:
        return self.entries.at[_LISTS, :4]


def gradients(
    q: Heads,
    sources: Sequence[KVSource],
    sink: Float32[Array, " heads"],
    result: Result,
    cotangent: Result,
    deterministic: bool,
) -> tuple[Heads, list[BFloat16[Array, "n 512"]], Float32[Array, " heads"]]:
    """For the queries, each source's rows, which must be plain, and the sink. `result` is the forward pass's."""
    (out, total), (d_out, d_total) = result, cotangent
    (tokens, heads, _), together = q.shape, tokens_per_item(q.shape[1])
    tables = [cast(Array, source.rows) for source in sources]
    firsts = np.cumsum([0, *map(len, tables)]).tolist()
    if firsts[-1] << together >= 2**31:
        raise ValueError(f"with {heads} heads, attention's gradient takes fewer than 2^{31 - together} rows")
    unit = scatter.unit_for(_bound(q, tables, d_out, d_total)) if deterministic else None
    sums = jax.new_ref(scatter.empty(firsts[-1], WIDTH, unit))

    padded = whole_items(q).shape
    items = padded[0] * padded[1] // TILE
    blocks = 1 if target.interpreting() else min(items, target.multiprocessors())  # The interpreter has no atomics.
    plan = Plan(items, blocks, together, max(1, padded[1] // TILE), never_empty=True)

    def body(heads: Any, numbers: Any, lists: Any, unit: Ref, d_q: Ref, baseline: Ref, *scratch: Ref) -> None:
        s, role, tiles = _Scratch(*scratch), lax.axis_index("wg"), functools.partial(plan.tiles, lists)
        starts = (
            functools.partial(_totals, s, numbers[0]),
            functools.partial(_baselines, s, heads[2], numbers[1], baseline),
        )
        for half in range(2):
            pl.when(role == half)(functools.partial(_score, plan, s, tiles, half, starts[half], d_q))
        pl.when(role == 2)(lambda: _scatter(plan, s, tiles, sums, unit))
        pl.when(role == 3)(lambda: _load(plan, s, heads, lists, firsts))

    scratch = _Scratch(
        heads=operand((2, 2, TILE, HALF), jnp.bfloat16),
        rows=operand((2, TILE, HALF), jnp.bfloat16),
        scores=operand((2, 2, TILE, TILE), jnp.bfloat16),
        entries=plgpu.SMEM((_LISTS + 1, TILE), jnp.int32),
        heads_full=plgpu.Barrier(),
        heads_free=plgpu.Barrier(num_arrivals=3, num_barriers=1),
        rows_full=plgpu.Barrier(),
        rows_free=plgpu.Barrier(num_arrivals=2, num_barriers=1),
        weighed=plgpu.Barrier(),
        scored=plgpu.Barrier(num_barriers=2),
        scores_free=plgpu.Barrier(num_barriers=2),
    )
    results = jax.ShapeDtypeStruct((items, TILE, WIDTH), q.dtype), jax.ShapeDtypeStruct((items, TILE), jnp.float32)
    d_q, baseline = launch(body, results, scratch, blocks, 4, "sparse_attention_backward")(
        [whole_items(x).reshape(items, TILE, WIDTH) for x in (q, d_out, out)],
        [whole_items(x).reshape(items, TILE) for x in (total, d_total)],
        lists_of(sources, together),
        unit,
    )
    d_tables = [scatter.read(part, unit).astype(q.dtype) for part in jnp.split(jax.freeze(sums), firsts[1:-1])]
    # The sink is a logit whose row is zero.
    d_sink = -(jnp.exp(sink - total) * baseline.reshape(padded[:2])[:tokens, :heads]).sum(axis=0)
    return d_q.reshape(padded)[:tokens, :heads], d_tables, d_sink


def _bound(q: Heads, tables: Sequence[Array], d_out: Heads, d_total: Array) -> Float32[Array, ""]:
    """No element of dK is greater, as a head's probabilities sum to 1 at most. Rows that are not read may be NaN."""
    rows = jnp.nan_to_num(jnp.concatenate(tables), posinf=0, neginf=0)
    most_q, most_k, most_d, most_t = (jnp.abs(x).max().astype(jnp.float32) for x in (q, rows, d_out, d_total))
    return float(d_total.size) * (most_d + _SCALE * most_q * (2 * WIDTH * most_d * most_k + most_t))


def _load(plan: Plan, s: _Scratch, heads: Sequence[Ref], lists: Any, firsts: Sequence[int]) -> None:
    plgpu.set_max_registers(40, action="decrease")
    gather.init(s.landed)

    def load_item(i: Array, first: Array) -> Array:
        def load_heads() -> None:
            claim(s.heads_free, 1, i)
            for which in range(2):
                gather.start(s.heads.at[which], heads[which].at[plan.item(i)], iota(TILE, ROWS), WIDTH, passing=True)
            gather.arrive_when_landed(s.landed, jnp.int32(1))
            plgpu.barrier_arrive(s.heads_full)

        def load_tile(offset: int, step: Array, table: Ref, entries: Array) -> None:
            claim(s.rows_free, 1, step)
            s.entries[lax.rem(step, _LISTS)] = jnp.where(entries >= 0, entries + (offset << plan.mask_bits), -1)
            gather.start(s.rows, table, entries >> plan.mask_bits, WIDTH, passing=True)
            gather.arrive_when_landed(s.landed, jnp.int32(0))
            plgpu.barrier_arrive(s.rows_full)
            pl.when(step == first)(load_heads)  # Their place is the last to come free.

        step = first
        for walk, offset in zip(plan.walks(lists, i), firsts, strict=False):
            step = walk.run(step, functools.partial(load_tile, offset))
        return step

    lax.fori_loop(0, plan.own_items(), load_item, jnp.int32(0))
    for free in (s.rows_free, s.heads_free):  # Leave no phase unobserved.
        plgpu.barrier_wait(free.at[0])


def _await_heads(s: _Scratch, i: Array) -> None:
    plgpu.barrier_wait(s.heads_full)
    gather.wait(s.landed, jnp.int32(1), i)


def _totals(s: _Scratch, totals: Ref, i: Array, item: Array) -> Float32[Array, " 64"]:
    """In units of log 2. Like `_baselines`, this waits for the item's heads."""
    own = load(totals.at[item], ROWS) * LOG2E
    _await_heads(s, i)
    return own


def _baselines(s: _Scratch, out: Ref, d_totals: Ref, baselines: Ref, i: Array, item: Array) -> Float32[Array, " 64"]:
    """dO · O - d total"""
    starts, own = range(0, HALF, 64), -load(d_totals.at[item], ROWS)

    def add(half: Array, own: Array) -> Array:
        runs = [evict_first.load(out.at[item, :, pl.ds(half * HALF + start, 64)], WIDTH) for start in starts]
        pl.when(half == 0)(lambda: _await_heads(s, i))
        for start, run in zip(starts, runs, strict=True):
            d_run = plgpu.load(s.heads.at[1, half, :, pl.ds(start, 64)], layout=MATRIX)
            own += (run.astype(jnp.float32) * d_run.astype(jnp.float32)).sum(axis=1)
        return own

    own = lax.fori_loop(0, anew(2, item), add, own)
    baselines[item] = own
    return own


def _score(plan: Plan, s: _Scratch, tiles: Any, half: int, start: Callable[..., Array], d_q: Ref) -> None:
    plgpu.set_max_registers(192, action="increase")
    quarters = [pl.ds(start, _QUARTER) for start in (0, _QUARTER)]

    def products(step: Array, acc: Ref) -> Array:
        for part in (anew(0, step), anew(1, step)):
            plgpu.wgmma(acc, s.heads.at[half, part], s.rows.at[part].transpose((1, 0)))
        return acc[...]

    def score_item(i: Array, first: Array) -> Array:
        last, own = first + tiles(i), start(i, plan.item(i))

        def accumulate(*accs: Ref) -> None:
            @pl.loop(first, last)
            def _(step: Array) -> None:
                plgpu.barrier_wait(s.rows_full)
                gather.wait(s.landed, jnp.int32(0), step)
                z, buffer = pl.run_scoped(functools.partial(products, step), accumulator(TILE)), step & 1
                if half == 0:
                    weights = jnp.exp2(z * (_SCALE * LOG2E) - by_row(own, TILE))
                    weights = jnp.where(plan.visible(s.entries.at[lax.rem(step, _LISTS)]), weights, 0)
                    s.scores[claim(s.scores_free, 2, step), 0] = weights.astype(jnp.bfloat16)
                    plgpu.commit_smem()
                    plgpu.barrier_arrive(s.weighed)
                else:
                    plgpu.barrier_wait(s.weighed)
                    weights = plgpu.load(s.scores.at[buffer, 0], layout=MATRIX).astype(jnp.float32)
                    s.scores[buffer, 1] = (weights * (z - by_row(own, TILE)) * _SCALE).astype(jnp.bfloat16)
                    plgpu.commit_smem()
                    plgpu.barrier_arrive(s.scored.at[buffer])
                plgpu.barrier_wait(s.scored.at[buffer])
                for acc, columns in zip(accs, quarters, strict=True):
                    plgpu.wgmma(acc, s.scores.at[buffer, 1], s.rows.at[anew(half, step), :, columns])
                plgpu.wgmma_wait(0)
                arrive_if(step < last - 1, s.rows_free.at[0])

            release(s.heads_free.at[0])
            for acc, columns in zip(accs, quarters, strict=True):
                s.rows[anew(half, last), :, columns] = acc[...].astype(jnp.bfloat16)
            plgpu.commit_smem()
            evict_first.store(s.rows.at[anew(half, last)], d_q.at[plan.item(i), :, pl.ds(half * HALF, HALF)], WIDTH)
            release(s.rows_free.at[0])

        pl.run_scoped(accumulate, *[accumulator(_QUARTER)] * 2)
        return last

    steps = lax.fori_loop(0, plan.own_items(), score_item, jnp.int32(0))
    if half == 0:
        drain(s.scores_free, 2, steps)


def _scatter(plan: Plan, s: _Scratch, tiles: Any, sums: Ref, unit: Ref | None) -> None:
    plgpu.set_max_registers(88, action="decrease")
    own_unit = None if unit is None else unit[0]

    def scatter_item(i: Array, first: Array) -> Array:
        last = first + tiles(i)
        _await_heads(s, i)

        @pl.loop(first, last)
        def _(step: Array) -> None:
            buffer = step & 1
            plgpu.barrier_wait(s.scored.at[buffer])
            rows = load(s.entries.at[lax.rem(step, _LISTS)], ROWS) >> plan.mask_bits

            def product(run: Array, meanwhile: Callable[[], None]) -> Array:
                half, columns = lax.div(run, HALF // _RUN), pl.ds(lax.rem(run, HALF // _RUN) * _RUN, _RUN)

                def multiply(acc: Ref) -> Array:
                    for which in range(2):
                        right = s.heads.at[1 - which, half, :, columns]
                        plgpu.wgmma(acc, s.scores.at[buffer, which].transpose((1, 0)), right)
                    meanwhile()
                    return acc[...]

                return pl.run_scoped(multiply, accumulator(_RUN))

            def add(run: Array, d_rows: Array) -> None:
                scatter.add(sums, rows, run * _RUN, d_rows, own_unit)

            def following(run: Array, d_rows: Array) -> Array:
                return product(run + 1, lambda: add(run, d_rows))

            last_run = jnp.int32(WIDTH // _RUN - 1)
            add(last_run, lax.fori_loop(0, last_run, following, product(anew(0, step), lambda: None)))
            release(s.scores_free.at[buffer])

        plgpu.barrier_arrive(s.heads_free.at[0])
        return last

    lax.fori_loop(0, plan.own_items(), scatter_item, jnp.int32(0))
