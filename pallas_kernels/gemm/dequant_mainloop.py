"""The main loop of `streamed`: two rings in shared memory, the warpgroup that fills them, and the products.

An item is a tile of tokens against 256 rows of weights, in two parts of 128. A stage of weights is 128 bytes of each
row, and the tokens follow in steps of their own.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from pallas_kernels import target
from pallas_kernels.gemm.operands import BLOCK
from pallas_kernels.mosaic import gather, ptx
from pallas_kernels.mosaic.common import (
    COLUMNS,
    MATRIX,
    ROWS,
    Ref,
    accumulator,
    arrive_if,
    by_column,
    by_row,
    ceil_div,
    claim,
    drain,
    load,
    operand,
    product_and,
    release,
)
from pallas_kernels.quant import dequant, dequant_transposed
from pallas_kernels.quant.rounding import power


class Operands(NamedTuple):
    x: Any
    weights: Sequence[Any]
    tiles: Any


class Item(NamedTuple):
    before: Array
    """The stages of this block's earlier items."""
    tile: Array
    column: Array
    split: Array
    expert: Any
    size: Array


@dataclasses.dataclass(frozen=True)
class Plan:
    sizes: tuple[int, ...]
    bits: int
    """Of the weights."""
    fp8: bool
    """Whether the arithmetic is."""
    gated: bool
    stages: int
    """Of one item."""
    splits: int
    columns: int
    blocks: int
    transposed: bool = False
    """Whether the products sum over the weights' rows. An item then has 256 of their columns."""

    @property
    def capacity(self) -> int:
        return self.sizes[-1]

    @property
    def depth(self) -> int:
        """Inputs of a stage."""
        return BLOCK * 8 // self.bits

    @property
    def x_depth(self) -> int:
        return self.depth if self.capacity <= 32 else 128

    @property
    def x_steps(self) -> int:
        return self.depth // self.x_depth

    @property
    def w_slots(self) -> int:
        if self.capacity > 64:
            return 3 if self.fp8 else 2
        return 4

    @property
    def x_slots(self) -> int:
        return 4 if self.fp8 or self.capacity <= 32 else 3

    def own_items(self, tiles: Any) -> Array:
        items = (tiles.rows.shape[0] if tiles.used is None else tiles.used[0]) * self.columns * self.splits
        return ceil_div(items - lax.axis_index("block"), self.blocks)

    def each_item(self, tiles: Any, run: Callable[[Item], None]) -> None:
        @pl.loop(0, self.own_items(tiles))
        def _(i: Array) -> None:
            number = lax.axis_index("block") + i * self.blocks
            rest, column = lax.div(number, self.columns), lax.rem(number, self.columns)
            tile, split = lax.div(rest, self.splits), lax.rem(rest, self.splits)
            size = jnp.int32(self.capacity) if tiles.size is None else tiles.size[tile]
            run(Item(i * self.stages, tile, column, split, 0 if tiles.expert is None else tiles.expert[tile], size))

    def parts(self, weights: Sequence[Any], item: Item) -> list[tuple[Any, Array]]:
        """Which 128 outputs of which matrix."""
        return [(weights[i], item.column) if self.gated else (weights[0], 2 * item.column + i) for i in range(2)]

    def tile(self, item: Item, part: int, block: Array, stage: Array) -> tuple[Array, Array]:
        """Which 128 rows and which 128 bytes a part of a stage holds. Transposed FP4 has both parts in each tile."""
        if not self.transposed:
            return block, stage
        return (2 * stage + part, item.column) if self.bits == 4 else (stage, block)


class Ring(NamedTuple):
    codes: Ref
    exponents: Ref
    x: Ref
    x_scales: Ref
    landed: Ref
    w_full: Ref
    w_free: Ref
    x_full: Ref
    """Counts the scales' copy. In the interpreter it also stands in for `landed`."""
    x_free: Ref

    @staticmethod
    def of(plan: Plan, codes: DTypeLike, x: DTypeLike) -> "Ring":
        return Ring(
            codes=operand((plan.w_slots, 2, BLOCK, BLOCK), codes),
            exponents=plgpu.SMEM((plan.w_slots, 2, BLOCK, 16), jnp.uint8) if plan.bits == 4 else (),
            x=operand((plan.x_slots, 1, plan.capacity, plan.x_depth), x),
            x_scales=plgpu.SMEM((plan.x_slots, plan.capacity), jnp.float32) if plan.fp8 else (),
            landed=plgpu.SMEM((2 * plan.x_slots,), jnp.int32),
            w_full=plgpu.Barrier(num_arrivals=4 if plan.bits == 4 else 2, num_barriers=plan.w_slots),
            w_free=plgpu.Barrier(num_arrivals=2, num_barriers=plan.w_slots),
            x_full=plgpu.Barrier(num_barriers=plan.x_slots),
            x_free=plgpu.Barrier(num_arrivals=2, num_barriers=plan.x_slots),
        )


def load_all(plan: Plan, operands: Operands, ring: Ring) -> None:
    plgpu.set_max_registers(24, action="decrease")
    gather.init(ring.landed)
    x, weights, tiles = operands

    def load_item(item: Item) -> None:
        starts = range(0, plan.capacity, 64)
        rows = [load(tiles.rows.at[item.tile, pl.ds(start, 64)], ROWS) for start in starts]

        @pl.loop(0, plan.stages)
        def _(k: Array) -> None:
            slot, stage = claim(ring.w_free, plan.w_slots, item.before + k), item.split * plan.stages + k
            for part, (matrix, block) in enumerate(plan.parts(weights, item)):
                down, across = plan.tile(item, part, block, stage)
                own, full = (item.expert, pl.ds(down * BLOCK, BLOCK)), ring.w_full.at[slot]
                codes = matrix.codes.at[*own, pl.ds(across * BLOCK, BLOCK)]
                plgpu.copy_gmem_to_smem(codes, ring.codes.at[slot, part], full)
                if plan.bits == 4:
                    exponents = matrix.exponents.at[*own, pl.ds((across >> 1) * 16, 16)]
                    plgpu.copy_gmem_to_smem(exponents, ring.exponents.at[slot, part], full)

            @pl.loop(0, plan.x_steps)
            def _(j: Array) -> None:
                slot = claim(ring.x_free, plan.x_slots, (item.before + k) * plan.x_steps + j)
                run, stride = stage * plan.x_steps + j, x.values.shape[1]
                table = x.values.at[:, pl.ds(run * plan.x_depth, plan.x_depth)]
                for start, numbers in zip(starts, rows, strict=True):
                    into = ring.x.at[slot, :, pl.ds(start, min(64, plan.capacity))]
                    pl.when(item.size > start)(functools.partial(gather.start, into, table, numbers, stride))
                gather.arrive_when_landed(ring.landed, slot)
                if plan.fp8:
                    plgpu.copy_gmem_to_smem(x.scales.at[item.tile, run], ring.x_scales.at[slot], ring.x_full.at[slot])
                elif target.interpreting():
                    plgpu.barrier_arrive(ring.x_full.at[slot])

    plan.each_item(tiles, load_item)
    steps = plan.own_items(tiles) * plan.stages
    drain(ring.w_free, plan.w_slots, steps)
    drain(ring.x_free, plan.x_slots, steps * plan.x_steps)


def multiply(plan: Plan, operands: Operands, ring: Ring, item: Item, n: int) -> list[Float32[Array, "64 n"]]:
    """This warpgroup's 64 rows of each part, times the first `n` tokens."""
    parts = plan.parts(operands.weights, item)
    if plan.fp8:
        return _in_fp8(plan, parts, ring, item, n)
    return pl.run_scoped(functools.partial(_in_bfloat16, plan, parts, ring, item), accumulator(n), accumulator(n))


def _open_stage(plan: Plan, ring: Ring, item: Item, k: Array) -> tuple[Array, Array]:
    """The stage's slot, and where its exponents start among the 16 that came with it."""
    slot = lax.rem(item.before + k, plan.w_slots)
    plgpu.barrier_wait(ring.w_full.at[slot])
    return slot, ((item.column if plan.transposed else item.split * plan.stages + k) & 1) * 8


def _await_tokens(plan: Plan, ring: Ring, step: Array) -> None:
    slot = lax.rem(step, plan.x_slots)
    if target.interpreting() and not plan.fp8:
        plgpu.barrier_wait(ring.x_full.at[slot])
    gather.wait(ring.landed, slot, lax.div(step, plan.x_slots))


def _in_bfloat16(plan: Plan, parts: list[tuple[Any, Array]], ring: Ring, item: Item, *accs: Ref) -> list[Array]:
    n, own, runs = accs[0].shape[1], pl.ds(lax.axis_index("wg") * 64, 64), plan.x_depth // 64

    def block_exponents(k: Array) -> list[Array]:
        stage = item.split * plan.stages + jnp.minimum(k, plan.stages - 1)
        tiles = [(w, plan.tile(item, 0, block, stage)) for w, block in parts if plan.bits == 8]
        return [w.exponents[item.expert, *tile].astype(jnp.int32) for w, tile in tiles]

    def widened(slot: Array, run: int, first_scale: Array, exponents: list[Array]) -> Iterator[Array]:
        """Each part's operand for a run of 64 inputs."""
        if plan.transposed and plan.bits == 4:
            codes, scales = (ref.at[slot, run // 2, pl.ds(run % 2 * 64, 64)] for ref in (ring.codes, ring.exponents))
            yield from dequant_transposed.fp4(codes, scales, first_scale)
        elif plan.transposed:
            for part in range(2):
                yield dequant_transposed.fp8(ring.codes.at[slot, part, pl.ds(run * 64, 64)], exponents[part])
        else:
            for part in range(2):
                scales = ring.exponents.at[slot, part, own] if plan.bits == 4 else exponents[part]
                yield dequant.from_tile(ring.codes.at[slot, part, own], scales, jnp.int32(run), first_scale, plan.bits)

    def stage(k: Array, exponents: list[Array]) -> list[Array]:
        following = block_exponents(k + 1)
        slot, first_scale = _open_stage(plan, ring, item, k)
        for j, run in np.ndindex(plan.x_steps, runs):
            step = (item.before + k) * plan.x_steps + j
            for part, left in enumerate(widened(slot, j * runs + run, first_scale, exponents)):
                if run == part == 0:
                    _await_tokens(plan, ring, step)
                right = ring.x.at[lax.rem(step, plan.x_slots), 0, :n, pl.ds(run * 64, 64)]
                plgpu.wgmma(accs[part], left, right.transpose((1, 0)))
                plgpu.wgmma_wait(1)  # This one runs while the next operand is widened.
                if run == part == 0:
                    arrive_if((k > 0) | (j > 0), ring.x_free.at[lax.rem(step + plan.x_slots - 1, plan.x_slots)])
        release(ring.w_free.at[slot])
        return following

    lax.fori_loop(0, plan.stages, stage, block_exponents(jnp.int32(0)))
    results = [acc[...] * dequant.UNIT for acc in accs]
    plgpu.barrier_arrive(ring.x_free.at[lax.rem((item.before + plan.stages) * plan.x_steps - 1, plan.x_slots)])
    return results


def _in_fp8(plan: Plan, parts: list[tuple[Any, Array]], ring: Ring, item: Item, n: int) -> list[Array]:
    """Each run of 128 products is scaled by its token's scale, and summed in float32."""
    first_row = lax.axis_index("wg") * 64
    ahead = n <= 112  # There are registers to widen the next operand under this product.
    tops = [load(w.top.at[item.expert, pl.ds(block * BLOCK + first_row, 64)], ROWS) for w, block in parts]

    def stage(k: Array, totals: list[Array]) -> list[Array]:
        slot, first_scale = _open_stage(plan, ring, item, k)

        def operand_of(j: Any, part: int) -> Array:
            codes, scales = (ref.at[slot, part, pl.ds(first_row, 64)] for ref in (ring.codes, ring.exponents))
            return dequant.fp8_from_tile(codes, scales, jnp.int32(j), first_scale, tops[part])

        def run(order: list[tuple[Any, int]], totals: list[Array]) -> list[Array]:
            totals, left = list(totals), None
            for (j, part), following in zip(order, [*order[1:], None], strict=True):
                step = (item.before + k) * plan.x_steps + j
                x_slot, left = lax.rem(step, plan.x_slots), operand_of(j, part) if left is None else left
                if part == 0:
                    plgpu.barrier_wait(ring.x_full.at[x_slot])
                # A wait for the second part too keeps ptxas from starting both products at once, which would spill.
                gather.wait(ring.landed, x_slot, lax.div(step, plan.x_slots), fence=part == 0)
                meanwhile = functools.partial(operand_of, *following) if following and ahead else lambda: None
                products, left = product_and(left, ring.x.at[x_slot, 0, :n], meanwhile)
                scaled = products * by_column(load(ring.x_scales.at[x_slot, :n], COLUMNS), 64)
                totals[part] = lax.optimization_barrier(totals[part] + scaled)
                if ahead and n > 64:
                    ptx.end_basic_block()
                if part == 1:
                    release(ring.x_free.at[x_slot])
            return totals

        if ahead:
            totals = run(list(np.ndindex(plan.x_steps, 2)), totals)
        else:
            totals = lax.fori_loop(0, plan.x_steps, lambda j, totals: run([(j, 0), (j, 1)], totals), totals)
        plgpu.barrier_arrive(ring.w_free.at[slot])  # The last step's `release` was the fence for the weights too.
        return totals

    zeros = plgpu.layout_cast(jnp.zeros((64, n), jnp.float32), MATRIX)
    totals = lax.fori_loop(0, plan.stages, stage, [zeros, zeros])
    return [total * by_row(power(top) * dequant.FP8_UNIT, n) for total, top in zip(totals, tops, strict=True)]
