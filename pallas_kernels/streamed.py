"""Multiplies tiles of gathered tokens by packed weights, which stream from memory as they are stored.

The weights are wgmma's left operand, widened in registers, and the tokens its right one. So a tile may have any
multiple of 16 tokens, and short tiles waste nothing. Two warpgroups each hold two 64-row results, and a third loads.
With two matrices, the results are the gate and the up projection of the same 128 channels, and the kernel finishes the
SwiGLU and rounds it to FP8 for the next matmul.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32, Shaped, UInt8

from pallas_kernels import gather, quantize, target, widen
from pallas_kernels.common import (
    COLUMNS,
    ROWS,
    Ref,
    accumulator,
    arrive_if,
    by_column,
    by_row,
    ceil_div,
    launch,
    load,
    operand,
    pad_to,
)

BLOCK = 128
"""Rows of a part of the weights, and bytes of each in a stage."""
TUNE = {"fence": True, "w": 4, "mid": 160, "regs": (240, 24), "sizes": (32, 64, 96, 112, 128), "xd": 64, "w2": 2, "x2": 4}


class Matrix(NamedTuple):
    """A stack of weights: int8 pairs of FP4 with an exponent for each 32, or FP8 with one for each 128 × 128."""

    codes: Shaped[Array, "experts out bytes"]
    exponents: UInt8[Array, "experts _ _"]

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == jnp.int8 else 8


class Tiles(NamedTuple):
    used: Int32[Array, " 1"]
    expert: Int32[Array, " tiles"]
    size: Int32[Array, " tiles"]
    rows: Int32[Array, "tiles capacity"]
    """Each tile's rows of the input, and then -1 up to a multiple of 64."""


@dataclasses.dataclass(frozen=True)
class _Plan:
    sizes: tuple[int, ...]
    """A tile is computed at the least of these that holds it."""
    bits: int
    gated: bool
    stages: int
    """Along the inputs, for one item."""
    splits: int
    columns: int
    """Blocks of outputs."""
    blocks: int

    @property
    def capacity(self) -> int:
        return self.sizes[-1]

    @property
    def depth(self) -> int:
        """Inputs of a stage of weights."""
        return BLOCK * 8 // self.bits

    @property
    def x_depth(self) -> int:
        return self.depth if self.capacity <= 32 else TUNE["xd"]

    @property
    def x_steps(self) -> int:
        return self.depth // self.x_depth

    @property
    def w_slots(self) -> int:
        return TUNE["w"] if self.capacity <= 64 else TUNE["w2"]

    @property
    def x_slots(self) -> int:
        return 6 if self.capacity == 64 else TUNE["x2"]

    def each_item(self, tiles: Tiles, run: Callable[[Array, Array, Array, Array], None]) -> None:
        """Calls `run(stages before it, tile, block of outputs, split)` for this block's items."""
        block = lax.axis_index("block")

        @pl.loop(0, self.own_items(tiles))
        def _(i: Array) -> None:
            item = block + i * self.blocks
            rest = lax.div(item, self.columns)
            run(i * self.stages, lax.div(rest, self.splits), lax.rem(item, self.columns), lax.rem(rest, self.splits))

    def own_items(self, tiles: Tiles) -> Array:
        items = tiles.used[0] * self.columns * self.splits
        return lax.div(items - lax.axis_index("block") + self.blocks - 1, self.blocks)

    def part(self, weights: Sequence[Matrix], column: Array, part: int) -> tuple[Matrix, Array]:
        """Which 128 rows of which matrix."""
        return (weights[part], column) if self.gated else (weights[0], 2 * column + part)


class _Scratch(NamedTuple):
    codes: Ref
    exponents: Ref
    x: Ref
    staging: Ref
    landed: Ref
    w_full: Ref
    w_free: Ref
    x_full: Ref
    x_free: Ref
    meet: Ref


def matmul(
    x: BFloat16[Array, "rows in"], weight: Matrix, tiles: Tiles, sizes: tuple[int, ...]
) -> BFloat16[Array, "tiles capacity out"]:
    """`x` must be interleaved. Rows past a tile's size hold anything."""
    return _run(x, [weight], tiles, sizes)


def split_matmul(
    x: BFloat16[Array, "rows in"], weight: Matrix, tiles: Tiles, size: int, splits: int
) -> Float32[Array, "tiles splits out size"]:
    """The transposed products over equal runs of the inputs, for weights too few to occupy the chip otherwise."""
    return _run(x, [weight], tiles, (size,), splits)


def swiglu(
    x: BFloat16[Array, "rows in"],
    gate: Matrix,
    up: Matrix,
    tiles: Tiles,
    sizes: tuple[int, ...],
    gains: Float32[Array, "tiles capacity"],
    limit: float,
) -> BFloat16[Array, "tiles capacity out"]:
    """gain · silu(min(gate x, limit)) · clip(up x, ±limit), rounded to FP8 and interleaved."""
    return _run(x, [gate, up], tiles, sizes, gains=gains, limit=limit)


def _run(
    x: Array,
    weights: list[Matrix],
    tiles: Tiles,
    sizes: tuple[int, ...],
    splits: int = 1,
    gains: Array | None = None,
    limit: float = 0,
) -> Array:
    bits, gated, out = weights[0].bits, len(weights) == 2, weights[0].codes.shape[1]
    if not gated and out % (2 * BLOCK):
        weights = [Matrix(*(pad_to(part, 1, 2 * part.shape[1] * BLOCK // out) for part in weights[0]))]
    if bits == 4:  # TMA takes 16 bytes of a row at least.
        weights = [Matrix(w.codes, pad_to(w.exponents, 2, 16)) for w in weights]
    _, padded, width = weights[0].codes.shape
    count, columns = len(tiles.size), padded * len(weights) // (2 * BLOCK)
    blocks = min(count * columns * splits, target.multiprocessors())
    plan = _Plan(sizes, bits, gated, width // BLOCK // splits, splits, columns, blocks)

    def body(x: Ref, weights: Sequence[Matrix], tiles: Tiles, gains: Ref, out: Ref, *scratch: Ref) -> None:
        s, role = _Scratch(*scratch), lax.axis_index("wg")
        pl.when(role < 2)(lambda: _compute(plan, s, weights, tiles, gains, limit, out))
        pl.when(role == 2)(lambda: _load(plan, s, x, weights, tiles))

    scratch = _Scratch(
        codes=operand((plan.w_slots, 2, BLOCK, BLOCK), weights[0].codes.dtype),
        exponents=plgpu.SMEM((plan.w_slots, 2, BLOCK, 16), jnp.uint8),
        x=operand((plan.x_slots, 1, plan.capacity, plan.x_depth), jnp.bfloat16),
        staging=operand((2, max(plan.capacity, 64), 64), jnp.bfloat16),
        landed=plgpu.SMEM((2 * plan.x_slots,), jnp.int32),
        w_full=plgpu.Barrier(num_arrivals=4 if bits == 4 else 2, num_barriers=plan.w_slots),
        w_free=plgpu.Barrier(num_arrivals=2, num_barriers=plan.w_slots),
        x_full=plgpu.Barrier(num_barriers=plan.x_slots),
        x_free=plgpu.Barrier(num_arrivals=2, num_barriers=plan.x_slots),
        meet=plgpu.Barrier(num_arrivals=2, num_barriers=2),
    )
    if splits > 1:
        result = jax.ShapeDtypeStruct((count, splits, padded, plan.capacity), jnp.float32)
    else:
        result = jax.ShapeDtypeStruct((count, plan.capacity, padded), jnp.bfloat16)
    name = "streamed_swiglu" if gated else "streamed_matmul"
    return launch(body, result, scratch, blocks, 3, name)(x, weights, tiles, gains)[:, :, :out]


def _load(plan: _Plan, s: _Scratch, x: Ref, weights: Sequence[Matrix], tiles: Tiles) -> None:
    plgpu.set_max_registers(TUNE["regs"][1], action="decrease")
    gather.init(s.landed)

    def claim(free: Ref, slots: int, step: Array) -> Array:
        slot = lax.rem(step, slots)
        pl.when(step >= slots)(lambda: plgpu.barrier_wait(free.at[slot]))
        return slot

    def load_item(before: Array, tile: Array, column: Array, split: Array) -> None:
        expert, size, starts = tiles.expert[tile], tiles.size[tile], range(0, plan.capacity, 64)
        rows = [load(tiles.rows.at[tile, pl.ds(start, 64)], ROWS) for start in starts]

        @pl.loop(0, plan.stages)
        def _(k: Array) -> None:
            slot, stage = claim(s.w_free, plan.w_slots, before + k), split * plan.stages + k
            for part in range(2):
                matrix, block = plan.part(weights, column, part)
                own, full = (expert, pl.ds(block * BLOCK, BLOCK)), s.w_full.at[slot]
                codes = matrix.codes.at[*own, pl.ds(stage * BLOCK, BLOCK)]
                plgpu.copy_gmem_to_smem(codes, s.codes.at[slot, part], full)
                if plan.bits == 4:
                    exponents = matrix.exponents.at[*own, pl.ds((stage >> 1) * 16, 16)]
                    plgpu.copy_gmem_to_smem(exponents, s.exponents.at[slot, part], full)

            @pl.loop(0, plan.x_steps)
            def _(j: Array) -> None:
                slot = claim(s.x_free, plan.x_slots, (before + k) * plan.x_steps + j)
                table = x.at[:, pl.ds(stage * plan.depth + j * plan.x_depth, plan.x_depth)]
                for start, numbers in zip(starts, rows, strict=True):
                    into = s.x.at[slot, :, pl.ds(start, min(64, plan.capacity))]
                    pl.when(size > start + 1000*TUNE.get("nogather",0))(functools.partial(gather.start, into, table, numbers, x.shape[1]))
                gather.arrive_when_landed(s.landed, slot)
                if target.interpreting():  # Stands in for the gather's barrier.
                    plgpu.barrier_arrive(s.x_full.at[slot])

    plan.each_item(tiles, load_item)
    steps = plan.own_items(tiles) * plan.stages
    for free, slots, done in ((s.w_free, plan.w_slots, steps), (s.x_free, plan.x_slots, steps * plan.x_steps)):
        for step in range(slots):  # Leave no phase unobserved.
            claim(free, slots, done + step)


def _compute(
    plan: _Plan, s: _Scratch, weights: Sequence[Matrix], tiles: Tiles, gains: Ref, limit: float, out: Ref
) -> None:
    plgpu.set_max_registers(TUNE["regs"][0], action="increase")
    wg = lax.axis_index("wg")

    def meet(point: int) -> None:
        plgpu.barrier_arrive(s.meet.at[point])
        plgpu.barrier_wait(s.meet.at[point])

    def stage_out(y: Array) -> None:
        y = plgpu.layout_cast(y.astype(jnp.bfloat16), plgpu.Layout.WGMMA_TRANSPOSED)
        s.staging.at[wg, : y.shape[1]].transpose((1, 0))[...] = y

    def compute_item(before: Array, tile: Array, column: Array, split: Array) -> None:
        expert, size = tiles.expert[tile], tiles.size[tile]

        def block_exponents(k: Array) -> tuple[Array, ...]:
            stage = split * plan.stages + jnp.minimum(k, plan.stages - 1)
            parts = [plan.part(weights, column, part) for part in range(2)] if plan.bits == 8 else []
            return tuple(matrix.exponents[expert, block, stage].astype(jnp.int32) for matrix, block in parts)

        def at_size(n: int) -> None:
            multiply = functools.partial(_multiply, plan, s, before, split, block_exponents)
            results = pl.run_scoped(multiply, accumulator(n), accumulator(n))
            if plan.gated:
                gate, up = (quantize.to_bfloat16(y) for y in results)
                if limit:
                    gate, up = jnp.minimum(gate, limit), jnp.minimum(jnp.maximum(up, -limit), limit)
                hidden = gate * (1 / (1 + jnp.exp(-gate))) * up
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                meet(0)
                stage_out(hidden * by_column(load(gains.at[tile, :n], COLUMNS), 64))
                return
            for part, y in enumerate(results):
                channels = pl.ds((2 * column + part) * BLOCK + wg * 64, 64)
                if plan.splits > 1:
                    out[tile, split, channels] = y
                    continue
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                stage_out(y)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(s.staging.at[wg, :n], out.at[tile, :n, channels])

        if len(plan.sizes) == 1:
            at_size(plan.capacity)
        else:
            choice = sum((size > n).astype(jnp.int32) for n in plan.sizes[:-1])
            lax.switch(choice, [functools.partial(at_size, n) for n in plan.sizes])
        if plan.gated:
            meet(1)
            pl.loop(wg, ceil_div(size, 64), step=2)(functools.partial(_round_out, plan, s, out.at[tile], column))

    plan.each_item(tiles, compute_item)
    plgpu.wait_smem_to_gmem(0)


def _multiply(plan: _Plan, s: _Scratch, before: Array, split: Array, block_exponents: Any, *accs: Ref) -> list[Array]:
    n, own = accs[0].shape[1], pl.ds(lax.axis_index("wg") * 64, 64)

    def stage(k: Array, exponents: tuple[Array, ...]) -> tuple[Array, ...]:
        slot, following = lax.rem(before + k, plan.w_slots), block_exponents(k + 1)
        first_scale = ((split * plan.stages + k) & 1) * 8
        plgpu.barrier_wait(s.w_full.at[slot])

        for j in range(plan.x_steps):
            step = (before + k) * plan.x_steps + j
            x_slot = lax.rem(step, plan.x_slots)
            for run, part in np.ndindex(plan.x_depth // 64, 2):
                scales = s.exponents.at[slot, part, own] if plan.bits == 4 else exponents[part]
                column = jnp.int32(j * (plan.x_depth // 64) + run)
                if not TUNE.get("nowiden") or (j, run) == (0, 0):
                  left = widen.from_tile(s.codes.at[slot, part, own], scales, column, first_scale, plan.bits)
                if run == part == 0:
                    if target.interpreting():
                        plgpu.barrier_wait(s.x_full.at[x_slot])
                    gather.wait(s.landed, x_slot, lax.div(step, plan.x_slots), TUNE["fence"])
                plgpu.wgmma(accs[part], left, s.x.at[x_slot, 0, :n, pl.ds(run * 64, 64)].transpose((1, 0)))
                plgpu.wgmma_wait(1 if n <= TUNE["mid"] else 0)  # One runs while the next operand is widened.
                if run == part == 0:
                    arrive_if((k > 0) | (j > 0), s.x_free.at[lax.rem(step + plan.x_slots - 1, plan.x_slots)])
        plgpu.barrier_arrive(s.w_free.at[slot])
        return following

    lax.fori_loop(0, plan.stages, stage, block_exponents(jnp.int32(0)))
    results = [acc[...] * widen.UNIT for acc in accs]
    plgpu.barrier_arrive(s.x_free.at[lax.rem((before + plan.stages) * plan.x_steps - 1, plan.x_slots)])
    return results


def _round_out(plan: _Plan, s: _Scratch, out: Ref, column: Array, chunk: Array) -> None:
    """Rounds 64 staged tokens to FP8, over both warpgroups' channels, and writes them."""
    staged = [s.staging.at[half, pl.ds(chunk * 64, 64)] for half in range(2)]
    layout = widen.word_layout(plan.bits)
    halves = [load(ref, layout).astype(jnp.float32) for ref in staged]
    amax = jnp.maximum(*map(jnp.abs, halves)).max(axis=1)
    exponent = quantize.exponent(amax, quantize.FP8_LARGEST, quantize.FP8_FLOOR)
    down, up = (plgpu.layout_cast(by_row(quantize.power(e), 64), layout) for e in (254 - exponent, exponent))
    for ref, half in zip(staged, halves, strict=True):
        rounded = (half * down).astype(jnp.float8_e4m3fn).astype(jnp.float32) * up
        ref[...] = widen.interleave_registers(rounded.astype(jnp.bfloat16), plan.bits)
    plgpu.commit_smem()
    rows = min(64, plan.capacity)
    for half in range(2):
        source = s.staging.at[half, pl.ds(chunk * 64, rows)]
        plgpu.copy_smem_to_gmem(source, out.at[pl.ds(chunk * 64, rows), pl.ds(column * BLOCK + half * 64, 64)])
