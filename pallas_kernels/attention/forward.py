"""Sparse attention over gathered 512-wide rows, each both key and value.

A persistent block takes item after item through a ring of three 64 × 512 slots, first its queries and then its rows, a
tile at a time. A slot passes from warpgroup to warpgroup:

    loader ── full ──> scorer (QKᵀ, online softmax) ── scored ──> two mixers (PV, 256 columns each) ── free ──> loader

The scorer moves the queries out of their slot, which then carries the previous item's output back to memory.

When items are too few to occupy the chip, each is split over its tiles, and the parts are merged afterwards.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.attention import fp8_gather, rope
from pallas_kernels.attention.rope import Angles
from pallas_kernels.attention.sources import FP8Rows, KVSource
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
from pallas_kernels.mosaic import gather, vectors
from pallas_kernels.mosaic.common import (
    MATRIX,
    ROWS,
    Ref,
    accumulator,
    arrive_if,
    by_row,
    claim,
    drain,
    launch,
    load,
    operand,
    pad_to,
)

SLOTS = 3
TAIL = 128
"""The queries' last columns stay in shared memory: the scorer's registers hold the rest."""
_MOST_SPLITS = 32


class _Scratch(NamedTuple):
    ring: Ref
    tail: Ref
    weights: Ref
    """Two tiles of unnormalised probabilities."""
    factors: Ref
    """For each slot, what the output so far is multiplied by."""
    entries: Ref
    """For each slot, its rows' entries; and then the gather's barriers, as a buffer of their own would take 1 KB."""
    full: Ref
    scored: Ref
    free: Ref
    weights_free: Ref

    @property
    def landed(self) -> Ref:
        return self.entries.at[SLOTS, : 2 * SLOTS]


def sparse_attention(
    q: BFloat16[Array, "t heads 512"],
    sources: Sequence[KVSource],
    sink: Float32[Array, " heads"],
    angles: Angles | None = None,
    eps: float = 0,
) -> tuple[BFloat16[Array, "t heads 512"], Float32[Array, "t heads"]]:
    """The output, and the log of the softmax's denominator.

    With `angles`, each query is first normed and its last 64 dims are turned, and those of the output are turned back.
    """
    tokens, heads, _ = q.shape
    together = tokens_per_item(heads)
    q = whole_items(q)
    sink = jnp.tile(pad_to(sink, 0, TILE // together), together).reshape(-1, TILE)
    items = q.size // (TILE * WIDTH)
    most_tiles = sum(pl.cdiv(source.width, TILE) for source in sources)
    splits = max(1, min(target.multiprocessors() // items, most_tiles, _MOST_SPLITS))
    plan = Plan(items * splits, min(items * splits, target.multiprocessors()), together, len(sink), splits)

    def body(q: Ref, lists: Any, sink: Ref, angles: Any, out: Ref, totals: Ref, *scratch: Ref) -> None:
        s, role = _Scratch(*scratch), lax.axis_index("wg")
        tiles = functools.partial(plan.tiles, lists)
        pl.when(role < 2)(lambda: _mix(plan, s, tiles, angles, out))
        pl.when(role == 2)(lambda: _score(plan, s, tiles, sink, angles, eps, totals))
        pl.when(role == 3)(lambda: _load(plan, s, q, lists))

    scratch = _Scratch(
        ring=operand((SLOTS, 2, TILE, HALF), jnp.bfloat16),
        tail=operand((TILE, TAIL), jnp.bfloat16),
        weights=operand((2, TILE, TILE), jnp.bfloat16),
        factors=plgpu.SMEM((SLOTS, TILE), jnp.float32),
        entries=plgpu.SMEM((SLOTS + 1, TILE), jnp.int32),
        full=plgpu.Barrier(num_arrivals=2, num_barriers=SLOTS),
        scored=plgpu.Barrier(num_barriers=SLOTS),
        free=plgpu.Barrier(num_arrivals=2, num_barriers=SLOTS),
        weights_free=plgpu.Barrier(num_arrivals=2, num_barriers=2),
    )
    outputs = (
        jax.ShapeDtypeStruct((plan.items, TILE, WIDTH), q.dtype),
        jax.ShapeDtypeStruct((plan.items, TILE), jnp.float32),
    )
    out, totals = launch(body, outputs, scratch, plan.blocks, 4, "sparse_attention")(
        q.reshape(items, TILE, WIDTH), lists_of(sources, together), sink, angles
    )
    if splits > 1:
        out, totals = _merged(out.reshape(items, splits, TILE, WIDTH), totals.reshape(items, splits, TILE))
    return out.reshape(q.shape)[:tokens, :heads], totals.reshape(q.shape[:2])[:tokens, :heads]


def _load(plan: Plan, s: _Scratch, q: Ref, lists: Any) -> None:
    plgpu.set_max_registers(32, action="decrease")
    gather.init(s.landed)

    def announce(slot: Array) -> None:
        for _ in range(2):  # The queries' two copies arrive once each.
            plgpu.barrier_arrive(s.full.at[slot])

    def load_tile(step: Array, table: Ref, entries: Array) -> None:
        slot = claim(s.free, SLOTS, step)
        s.entries[slot] = entries
        if isinstance(table, FP8Rows):
            fp8_gather.start(s.ring.at[slot], table, entries >> plan.mask_bits)
            fp8_gather.finish(s.ring.at[slot])
        else:
            gather.start(s.ring.at[slot], table, entries >> plan.mask_bits, WIDTH)
        gather.arrive_when_landed(s.landed, slot)
        announce(slot)

    def load_item(i: Array, step: Array) -> Array:
        walks, slot = plan.walks(lists, i), claim(s.free, SLOTS, step)
        for half in range(2):
            columns = q.at[plan.queries(i), :, pl.ds(half * HALF, HALF)]
            plgpu.copy_gmem_to_smem(columns, s.ring.at[slot, half], s.full.at[slot])
        gather.arrive_when_landed(s.landed, slot)
        return functools.reduce(lambda step, walk: walk.run(step, load_tile), walks, step + 1)

    steps = lax.fori_loop(0, plan.own_items(), load_item, jnp.int32(0))
    announce(claim(s.free, SLOTS, steps))  # For the last output.
    drain(s.free, SLOTS, steps + 1)


def _score(plan: Plan, s: _Scratch, tiles: Any, sink: Ref, angles: Any, eps: float, totals: Ref) -> None:
    plgpu.set_max_registers(160, action="increase")
    scale = WIDTH**-0.5 * LOG2E

    def open_slot(step: Array, total: Array) -> Array:
        slot = lax.rem(step, SLOTS)
        plgpu.barrier_wait(s.full.at[slot])
        s.factors[slot] = 1 / total
        return slot

    def hand_over(step: Array) -> None:
        plgpu.barrier_arrive(s.scored.at[lax.rem(step, SLOTS)])

    def score_item(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        step, total = carry
        count = tiles(i)
        # The sink is a first logit with no value. Logits are kept in units of log 2.
        peak = load(sink.at[lax.rem(plan.queries(i), plan.items_per_token)], ROWS) * LOG2E
        peak = jnp.maximum(peak + jnp.where(lax.rem(plan.item(i), plan.splits) == 0, 0, -jnp.inf), -1e30)
        slot = open_slot(step, total)
        factors = _inverse_rms(s.ring.at[slot], eps) if angles else None

        def run(c: int) -> Array:  # Of 64 columns, which share their addresses.
            x = plgpu.load(s.ring.at[slot, c // HALF, :, pl.ds(c % HALF, 64)], layout=MATRIX)
            return x if factors is None else rope.scaled(x, factors)

        for c in range(0, TAIL, 64):
            s.tail[:, pl.ds(c, 64)] = run(WIDTH - TAIL + c)
        if angles:
            _turn(plan, i, s.tail.at[:, TAIL - 64 :], angles, back=False)
        q = [run(c) for c in range(0, WIDTH - TAIL, 64)]
        left, right = jnp.concatenate(q[: HALF // 64], axis=1), jnp.concatenate(q[HALF // 64 :], axis=1)
        plgpu.commit_smem()
        hand_over(step)
        first = step + 1

        def tile(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            peak, total = carry
            slot = lax.rem(step, SLOTS)
            plgpu.barrier_wait(s.full.at[slot])
            gather.wait(s.landed, slot, lax.div(step, SLOTS))

            def logits(acc: Ref) -> Array:
                plgpu.wgmma(acc, left, s.ring.at[slot, 0].transpose((1, 0)))
                plgpu.wgmma(acc, right, s.ring.at[slot, 1, :, : HALF - TAIL].transpose((1, 0)))
                # Only now, so that the previous tile's PV runs under this tile's softmax.
                arrive_if(step > first, s.scored.at[lax.rem(step - 1, SLOTS)])
                plgpu.wgmma(acc, s.tail, s.ring.at[slot, 1, :, HALF - TAIL :].transpose((1, 0)))
                return acc[...]

            z = pl.run_scoped(logits, accumulator(TILE))
            z = jnp.where(plan.visible(s.entries.at[slot]), z, -jnp.inf)
            new_peak = jnp.maximum(peak, z.max(axis=1) * scale)
            factor, weights = jnp.exp2(peak - new_peak), jnp.exp2(z * scale - by_row(new_peak, TILE))
            buffer = (step - i) & 1
            plgpu.barrier_wait(s.weights_free.at[buffer])
            s.weights[buffer] = weights.astype(jnp.bfloat16)
            s.factors[slot] = factor
            return new_peak, total * factor + weights.sum(axis=1)

        peak, total = lax.fori_loop(first, first + count, tile, (peak, _ones()))
        plgpu.commit_smem()
        pl.when(count > 0)(lambda: hand_over(step + count))
        totals[plan.item(i)] = peak / LOG2E + jnp.log(total)
        return first + count, total

    step, total = lax.fori_loop(0, plan.own_items(), score_item, (jnp.int32(0), _ones()))
    open_slot(step, total)
    hand_over(step)
    for buffer in range(2):
        plgpu.barrier_wait(s.weights_free.at[buffer])


def _inverse_rms(q: Ref, eps: float) -> Float32[Array, " 64"]:
    def add(half: Array, squares: Array) -> Array:
        for c in range(0, HALF, 64):
            x = plgpu.load(q.at[half, :, pl.ds(c, 64)], layout=MATRIX).astype(jnp.float32)
            squares += x * x
        return squares

    squares = lax.fori_loop(0, 2, add, plgpu.layout_cast(jnp.zeros((TILE, 64), jnp.float32), MATRIX))
    return lax.rsqrt(squares.sum(axis=1) / WIDTH + eps)


def _turn(plan: Plan, i: Array, tile: Ref, angles: Angles, back: bool) -> None:
    first = plan.list_of(i) * plan.tokens_per_item
    tile[...] = rope.turned(plgpu.load(tile, layout=MATRIX), angles, first, plan.tokens_per_item, back)


def _merged(parts: BFloat16[Array, "items splits 64 512"], totals: Float32[Array, "items splits 64"]) -> list[Array]:
    items, splits = totals.shape[:2]

    def body(parts: Ref, totals: Ref, out: Ref, total: Ref) -> None:
        item, head = lax.div(lax.axis_index("block"), TILE), lax.rem(lax.axis_index("block"), TILE)
        rows = [load(parts.at[item, i, head], vectors.layout(WIDTH)) for i in range(splits)]
        own = [totals[item, i, head] for i in range(splits)]
        peak = functools.reduce(jnp.maximum, own)
        shares = [jnp.exp(x - peak) for x in own]
        whole = functools.reduce(jnp.add, shares)
        terms = (row.astype(jnp.float32) * share for row, share in zip(rows, shares, strict=True))
        out[item, head] = (functools.reduce(jnp.add, terms) * (1 / whole)).astype(out.dtype)
        total[item, head] = peak + jnp.log(whole)

    results = [jax.ShapeDtypeStruct((items, *x.shape[2:]), x.dtype) for x in (parts, totals)]
    return launch(body, results, (), items * TILE, 1, "attention_merge")(parts, totals)


def _ones() -> Array:
    return plgpu.layout_cast(jnp.ones(TILE, jnp.float32), ROWS)


def _mix(plan: Plan, s: _Scratch, tiles: Any, angles: Any, out: Ref) -> None:
    plgpu.set_max_registers(160, action="increase")
    half = lax.axis_index("wg")
    for buffer in range(2):
        plgpu.barrier_arrive(s.weights_free.at[buffer])
    plgpu.barrier_wait(s.scored.at[0])  # The first queries' slot has no output to carry.
    plgpu.barrier_arrive(s.free.at[0])

    # One wgmma of 256 columns would name more registers than a thread of four warpgroups starts with.
    quarters = [pl.ds(start, HALF // 2) for start in (0, HALF // 2)]

    def factors(slot: Array) -> Array:
        plgpu.barrier_wait(s.scored.at[slot])
        return by_row(load(s.factors.at[slot], ROWS), HALF // 2)

    def mix_item(i: Array, first: Array) -> Array:
        last = first + tiles(i)

        def accumulate(*accs: Ref) -> None:
            @pl.loop(first, last)
            def _(step: Array) -> None:
                slot, buffer = lax.rem(step, SLOTS), (step - i) & 1
                factor = factors(slot)
                for acc in accs:
                    acc[...] *= factor
                for acc, columns in zip(accs, quarters, strict=True):
                    plgpu.wgmma(acc, s.weights.at[buffer], s.ring.at[slot, half, :, columns])
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(s.free.at[slot])
                plgpu.barrier_arrive(s.weights_free.at[buffer])

            slot = lax.rem(last, SLOTS)
            factor = factors(slot)
            for acc, columns in zip(accs, quarters, strict=True):
                s.ring[slot, half, :, columns] = (acc[...] * factor).astype(jnp.bfloat16)
            if angles:
                pl.when(half == 1)(lambda: _turn(plan, i, s.ring.at[slot, 1, :, HALF - 64 :], angles, back=True))
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(s.ring.at[slot, half], out.at[plan.item(i), :, pl.ds(half * HALF, HALF)])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.barrier_arrive(s.free.at[slot])

        pl.run_scoped(accumulate, *[accumulator(HALF // 2)] * 2)
        return last + 1

    lax.fori_loop(0, plan.own_items(), mix_item, jnp.int32(1))
    plgpu.wait_smem_to_gmem(0)
