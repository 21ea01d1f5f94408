"""Sparse attention over gathered 512-wide rows, each both key and value.

The unit of work, an item, is 64 query heads: one token's, half of a token's, or those of several neighbouring
tokens, which then read the rows that they share once. A persistent block takes item after item through a ring of
three 64 × 512 slots, first its queries and then its rows, a tile of 64 at a time. A slot passes from warpgroup to
warpgroup:

    loader ── full ──> scorer (QKᵀ, online softmax) ── scored ──> two mixers (PV, 256 columns each) ── free ──> loader

The scorer moves the queries out of their slot, which then carries the previous item's output back to memory.

When items are too few to occupy the chip, each is split over its tiles, and the parts are merged afterwards.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int

from pallas_kernels import gather, packed_rows, target
from pallas_kernels.common import (
    COLUMNS,
    MATRIX,
    ROWS,
    Ref,
    accumulator,
    arrive_if,
    by_column,
    by_row,
    ceil_div,
    iota,
    launch,
    load,
    operand,
    pad_to,
)
from pallas_kernels.packed_rows import PackedRows

WIDTH, HALF, TILE, SLOTS = 512, 256, 64, 3
TAIL = 128
"""The queries' last columns stay in shared memory: the scorer's registers hold the rest."""
_MOST_SPLITS = 32
LOG2E = math.log2(math.e)


@dataclasses.dataclass(frozen=True)
class Source:
    """Token t sees `count[t]` rows from `start[t]` on: the first ones, or those that `picks[t]` numbers."""

    rows: BFloat16[Array, "n 512"] | PackedRows
    start: Int[Array, " t"] | None
    """None is 0."""
    count: Int[Array, " t"]
    width: int
    picks: Int[Array, "t width"] | None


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


class _Plan(NamedTuple):
    items: int
    blocks: int
    tokens_per_item: int
    items_per_token: int
    """Before they are split."""
    splits: int

    @property
    def mask_bits(self) -> int:
        """An entry is a row's number and then a bit for each token that must not see it. -1 is no row."""
        return self.tokens_per_item if self.tokens_per_item > 1 else 0

    def own_items(self) -> Array:
        return ceil_div(self.items - lax.axis_index("block"), self.blocks)

    def item(self, i: Array) -> Array:
        return lax.axis_index("block") + i * self.blocks

    def queries(self, i: Array) -> Array:
        return lax.div(self.item(i), self.splits)

    def list_of(self, i: Array) -> Array:
        return lax.div(self.queries(i), self.items_per_token)

    def tiles(self, i: Array, counts: Sequence[Array]) -> list[tuple[Any, Array]]:
        """From which tile of each source the item goes, and to which."""
        tiles = [ceil_div(count, TILE) for count in counts]
        if self.splits == 1:
            return [(0, n) for n in tiles]
        share = ceil_div(functools.reduce(jnp.add, tiles), self.splits)
        first, ranges = lax.rem(self.item(i), self.splits) * share, []
        for n in tiles:
            ranges.append(tuple(jnp.minimum(jnp.maximum(end, 0), n) for end in (first, first + share)))
            first -= n
        return ranges


def tokens_per_item(heads: int) -> int:
    return max(1, TILE // max(8, pl.next_power_of_2(heads)))


def sparse_attention(
    q: BFloat16[Array, "t heads 512"], sources: Sequence[Source], sink: Float32[Array, " heads"]
) -> tuple[BFloat16[Array, "t heads 512"], Float32[Array, "t heads"]]:
    """The output, and the log of the softmax's denominator."""
    tokens, heads, _ = q.shape
    together = tokens_per_item(heads)
    q = pad_to(pad_to(q, 1, TILE // together), 0, together)
    sink = jnp.tile(pad_to(sink, 0, TILE // together), together).reshape(-1, TILE)
    items = q.size // (TILE * WIDTH)
    most_tiles = sum(pl.cdiv(source.width, TILE) for source in sources)
    splits = max(1, min(target.multiprocessors() // items, most_tiles, _MOST_SPLITS))
    plan = _Plan(items * splits, min(items * splits, target.multiprocessors()), together, len(sink), splits)

    lists = []
    for source in sources:
        source = source if together == 1 else _merge(source, together)
        rows, start, count, picks = source.rows, source.start, source.count, source.picks
        picks = None if picks is None else pad_to(picks.astype(jnp.int32), 1, TILE).reshape(len(picks), -1, TILE)
        lists.append((rows, None if start is None else start.astype(jnp.int32), count.astype(jnp.int32), picks))

    def body(q: Ref, lists: Any, sink: Ref, out: Ref, totals: Ref, *scratch: Ref) -> None:
        s, role = _Scratch(*scratch), lax.axis_index("wg")

        def tiles(i: Array) -> Array:
            ranges = plan.tiles(i, [count[plan.list_of(i)] for _, _, count, _ in lists])
            return functools.reduce(jnp.add, (last - first for first, last in ranges))

        pl.when(role < 2)(lambda: _mix(plan, s, tiles, out))
        pl.when(role == 2)(lambda: _score(plan, s, tiles, sink, totals))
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
        q.reshape(items, TILE, WIDTH), lists, sink
    )
    if splits > 1:
        out, parts = out.reshape(items, splits, TILE, WIDTH), totals.reshape(items, splits, TILE)
        totals = jax.nn.logsumexp(parts, axis=1)
        out = (out * jnp.exp(parts - totals[:, None])[..., None]).sum(axis=1).astype(q.dtype)
    return out.reshape(q.shape)[:tokens, :heads], totals.reshape(q.shape[:2])[:tokens, :heads]


def _merge(source: Source, together: int) -> Source:
    """One list of entries for each run of `together` tokens. Rows that their spans share come once."""
    start = jnp.zeros_like(source.count) if source.start is None else source.start
    start, count = (pad_to(x, 0, together).reshape(-1, together) for x in (start, source.count))
    first, fresh = start, count
    if source.picks is None:
        first, end = lax.sort((start, start + count), num_keys=1)
        first = jnp.maximum(first, jnp.pad(lax.cummax(end, 1)[:, :-1], ((0, 0), (1, 0))))
        fresh = jnp.maximum(end - first, 0)

    place, stops = jnp.arange(together * source.width), jnp.cumsum(fresh, axis=1)
    token = jnp.minimum((place[:, None] >= stops[:, None]).sum(axis=2), together - 1)
    offset = place - jnp.take_along_axis(stops - fresh, token, 1)
    if source.picks is None:
        row = jnp.take_along_axis(first, token, 1) + offset
        seen = (row[..., None] >= start[:, None]) & (row[..., None] < (start + count)[:, None])
    else:
        picks = pad_to(source.picks, 0, together).reshape(len(start), -1)
        offset = jnp.take_along_axis(picks, token * source.width + offset, 1, mode="clip")
        row = jnp.take_along_axis(start, token, 1) + offset
        seen = token[..., None] == jnp.arange(together)
    entries = jnp.where(offset >= 0, row << together | (~seen << jnp.arange(together)).sum(axis=2), -1)
    return Source(source.rows, None, stops[:, -1], entries.shape[1], entries)


def _load(plan: _Plan, s: _Scratch, q: Ref, lists: Any) -> None:
    plgpu.set_max_registers(32, action="decrease")
    gather.init(s.landed)

    def claim(step: Array) -> Array:
        slot = lax.rem(step, SLOTS)
        pl.when(step >= SLOTS)(lambda: plgpu.barrier_wait(s.free.at[slot]))
        return slot

    def announce(slot: Array) -> None:
        for _ in range(2):  # The queries' two copies arrive once each.
            plgpu.barrier_arrive(s.full.at[slot])

    def offsets_of(picks: Ref | None, k: Array) -> Array:
        if picks is None:
            return iota(TILE, ROWS) + k * TILE
        return load(picks.at[jnp.minimum(k, picks.shape[0] - 1)], ROWS)

    def load_rows(
        step: Array, table: Ref, start: Any, count: Array, picks: Ref | None, span: Any, first: Array
    ) -> Array:
        def tile(k: Array, offsets: Array) -> Array:
            following = offsets_of(picks, k + 1)  # On its way while this tile waits for its slot.
            entries = jnp.where((iota(TILE, ROWS) < count - k * TILE) & (offsets >= 0), start + offsets, -1)
            slot = claim(step + k - span[0])
            s.entries[slot] = entries
            if isinstance(table, PackedRows):
                packed_rows.start(s.ring.at[slot], table, entries >> plan.mask_bits)
                packed_rows.finish(s.ring.at[slot])
            else:
                gather.start(s.ring.at[slot], table, entries >> plan.mask_bits, WIDTH)
            gather.arrive_when_landed(s.landed, slot)
            announce(slot)
            return following

        lax.fori_loop(span[0], span[1], tile, first)
        return step + span[1] - span[0]

    def load_item(i: Array, step: Array) -> Array:
        at, own = plan.list_of(i), []
        counts = [count[at] for _, _, count, _ in lists]
        for (table, start, _, picks), count, span in zip(lists, counts, plan.tiles(i, counts), strict=True):
            start, picks = 0 if start is None else start[at], None if picks is None else picks.at[at]
            own.append((table, start, count, picks, span, offsets_of(picks, span[0])))
        slot = claim(step)
        for half in range(2):
            columns = q.at[plan.queries(i), :, pl.ds(half * HALF, HALF)]
            plgpu.copy_gmem_to_smem(columns, s.ring.at[slot, half], s.full.at[slot])
        gather.arrive_when_landed(s.landed, slot)
        return functools.reduce(lambda step, source: load_rows(step, *source), own, step + 1)

    steps = lax.fori_loop(0, plan.own_items(), load_item, jnp.int32(0))
    announce(claim(steps))  # For the last output.
    for step in range(1, SLOTS + 1):
        claim(steps + step)


def _score(plan: _Plan, s: _Scratch, tiles: Any, sink: Ref, totals: Ref) -> None:
    plgpu.set_max_registers(160, action="increase")
    scale = WIDTH**-0.5 * LOG2E

    def open_slot(step: Array, total: Array) -> Array:
        slot = lax.rem(step, SLOTS)
        plgpu.barrier_wait(s.full.at[slot])
        s.factors[slot] = 1 / total
        return slot

    def hand_over(step: Array) -> None:
        plgpu.barrier_arrive(s.scored.at[lax.rem(step, SLOTS)])

    def visible(slot: Array) -> Array:
        entries = by_column(load(s.entries.at[slot], COLUMNS), TILE)
        if not plan.mask_bits:
            return entries >= 0
        token = iota(TILE, ROWS) >> (TILE // plan.tokens_per_item).bit_length() - 1
        return (entries >> by_row(token, TILE)) & 1 == 0

    def score_item(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        step, total = carry
        count = tiles(i)
        # The sink is a first logit with no value. Logits are kept in units of log 2.
        peak = load(sink.at[lax.rem(plan.queries(i), plan.items_per_token)], ROWS) * LOG2E
        peak = jnp.maximum(peak + jnp.where(lax.rem(plan.item(i), plan.splits) == 0, 0, -jnp.inf), -1e30)
        slot = open_slot(step, total)
        # In runs of 64 columns, which share their addresses.
        q = [plgpu.load(s.ring.at[slot, c // HALF, :, pl.ds(c % HALF, 64)], layout=MATRIX) for c in range(0, WIDTH, 64)]
        for c in range(TAIL - 64, -1, -64):
            s.tail[:, pl.ds(c, 64)] = q.pop()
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
            z = jnp.where(visible(slot), z, -jnp.inf)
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


def _ones() -> Array:
    return plgpu.layout_cast(jnp.ones(TILE, jnp.float32), ROWS)


def _mix(plan: _Plan, s: _Scratch, tiles: Any, out: Ref) -> None:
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
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(s.ring.at[slot, half], out.at[plan.item(i), :, pl.ds(half * HALF, HALF)])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.barrier_arrive(s.free.at[slot])

        pl.run_scoped(accumulate, *[accumulator(HALF // 2)] * 2)
        return last + 1

    lax.fori_loop(0, plan.own_items(), mix_item, jnp.int32(1))
    plgpu.wait_smem_to_gmem(0)
