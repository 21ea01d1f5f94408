"""Products with stacked bfloat16 weights, for experts that are trained, over tiles of 128 slots.

Tiling: the result is a stack of matrices, one for each tile or for each expert. A persistent block takes items of
    128 × 128 of those, and goes along the sum in steps of 64.
Warps: warpgroup 2 is the producer, which fills a ring of 6 steps by TMA. Warpgroups 0 and 1 are consumers, and each
    takes 64 of an item's rows. A consumer keeps one wgmma in flight, and frees a slot once the next has been issued.
    Results leave by TMA, through a staging buffer for each consumer.
Budget: 224 KiB of shared memory: 96 for each operand's ring and 32 for staging. A consumer's sum takes 64 registers a
    thread, which is well within the 168 that each of three warpgroups has.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Int32

from pallas_kernels import target
from pallas_kernels.moe.schedule import BySlot, Schedule
from pallas_kernels.mosaic import pipeline, wgmma
from pallas_kernels.mosaic.launch import KernelName, block_index, launch, warpgroup_index
from pallas_kernels.mosaic.layouts import swizzled_smem
from pallas_kernels.mosaic.sizes import ceil_div
from pallas_kernels.mosaic.types import Index, Ref, Scalar

CAPACITY = 128
_DEPTH = 64
"""The terms of the sum in one step."""
_SLOTS = 6


class _Operand(NamedTuple):
    stack: BFloat16[Array, "_ rows columns"]
    sums_over_rows: bool
    """Whether the product's sum runs down the rows, and not along them."""


class _Sum(NamedTuple):
    """What one matrix of the result is made of. The rows count through all of an operand's stack."""

    steps: Index
    first_left_row: Scalar
    first_right_row: Scalar


class _Item(NamedTuple):
    sum: _Sum
    earlier_steps: Scalar
    """How many steps this block's earlier items had, which is how far the ring has advanced."""
    matrix: Scalar
    row: Scalar
    column: Scalar


class _Scratch(NamedTuple):
    left: Ref
    right: Ref
    staging: Ref
    full: Ref
    free: Ref


def matmul(x: BySlot, weight: BFloat16[Array, "experts out in"], slots: Schedule, transposed: bool) -> BySlot:
    """Multiplies each tile by its expert.

    Args:
        x: A row for each slot.
        weight: The experts, whose sides are multiples of 128.
        slots: A schedule of `CAPACITY`.
        transposed: Whether to compute x W, for an input gradient, in place of x Wᵀ.

    Returns:
        A row for each slot. Tiles that are not used hold anything.
    """

    def sum_of(tables: list[Ref], tile: Scalar) -> _Sum:
        (expert,) = tables
        return _Sum(x.shape[2] // _DEPTH, tile * CAPACITY, expert[tile] * weight.shape[1])

    shape = (len(x), CAPACITY, weight.shape[2 if transposed else 1])
    return _run(_Operand(x, False), _Operand(weight, transposed), shape, slots.used, sum_of, [slots.expert])


def weight_gradient(d_y: BySlot, x: BySlot, slots: Schedule, experts: int) -> BFloat16[Array, "experts out in"]:
    """Computes the gradient of `matmul`'s weights.

    Args:
        d_y: The cotangent of its result, with zeros in the empty slots.
        x: Its input, also with zeros there.
        slots: The same schedule.
        experts: How many there are.

    Returns:
        d_yᵀ x over each expert's tiles.
    """

    def sum_of(tables: list[Ref], expert: Scalar) -> _Sum:
        first_tile, tile_count = tables
        first_row = first_tile[expert] * CAPACITY
        return _Sum(tile_count[expert] * (CAPACITY // _DEPTH), first_row, first_row)

    tiles = jnp.arange(len(slots.expert))
    is_owner = (slots.expert == jnp.arange(experts)[:, None]) & (tiles < slots.used)
    runs = [jnp.argmax(is_owner, axis=1), is_owner.sum(axis=1)]
    shape = (experts, d_y.shape[2], x.shape[2])
    return _run(_Operand(d_y, True), _Operand(x, True), shape, jnp.full(1, experts), sum_of, runs)


def _run(
    left: _Operand,
    right: _Operand,
    shape: tuple[int, int, int],
    used: Int32[Array, " 1"],
    sum_of: Callable[[list[Ref], Scalar], _Sum],
    tables: list[Array],
) -> Array:
    """Computes the first `used` matrices of a result of `shape`. `sum_of` describes one, by reading `tables`."""
    items_down = shape[1] // 128
    items_across = shape[2] // 128
    blocks = min(shape[0] * items_down * items_across, target.multiprocessors())

    def body(left_rows: Ref, right_rows: Ref, used: Ref, tables: list[Ref], result: Ref, smem: _Scratch) -> None:
        block = block_index()
        warpgroup = warpgroup_index()

        def for_each_item(run: Callable[[_Item], None]) -> Scalar:
            """Returns how many steps all the block's items had."""

            def run_item(i: Scalar, earlier_steps: Scalar) -> Scalar:
                matrix_and_down = lax.div(block + i * blocks, items_across)
                across = lax.rem(block + i * blocks, items_across)
                matrix = lax.div(matrix_and_down, items_down)
                down = lax.rem(matrix_and_down, items_down)
                item = _Item(sum_of(tables, matrix), earlier_steps, matrix, row=down * 128, column=across * 128)
                run(item)
                return earlier_steps + item.sum.steps

            items = ceil_div(used[0] * items_down * items_across - block, blocks)
            return lax.fori_loop(0, items, run_item, jnp.int32(0))

        def load_item(item: _Item) -> None:
            @pl.loop(0, item.sum.steps)
            def _(k: Scalar) -> None:
                slot = pipeline.acquire(smem.free, _SLOTS, item.earlier_steps + k)
                for half in range(2):
                    box = _box(left_rows, left.sums_over_rows, item.sum.first_left_row, k, item.row + 64 * half, 64)
                    plgpu.copy_gmem_to_smem(box, smem.left.at[slot, half], smem.full.at[slot])
                box = _box(right_rows, right.sums_over_rows, item.sum.first_right_row, k, item.column, 128)
                plgpu.copy_gmem_to_smem(box, smem.right.at[slot], smem.full.at[slot])

        def compute_item(item: _Item) -> None:
            def accumulate(acc: Ref) -> Array:
                @pl.loop(item.earlier_steps, item.earlier_steps + item.sum.steps)
                def _(step: Scalar) -> None:
                    slot = lax.rem(step, _SLOTS)
                    plgpu.barrier_wait(smem.full.at[slot])
                    a = smem.left.at[slot, warpgroup]
                    b = smem.right.at[slot]
                    plgpu.wgmma(
                        acc,
                        a.transpose((1, 0)) if left.sums_over_rows else a,
                        b if right.sums_over_rows else b.transpose((1, 0)),
                    )
                    plgpu.wgmma_wait(1)
                    pipeline.arrive_if(step > item.earlier_steps, free_before(step))

                return acc[...]

            product = pl.run_scoped(accumulate, wgmma.accumulator(128))
            pipeline.arrive_if(jnp.asarray(item.sum.steps) > 0, free_before(item.earlier_steps + item.sum.steps))
            destination = result.at[item.matrix, pl.ds(item.row + 64 * warpgroup, 64), pl.ds(item.column, 128)]
            pipeline.store_staged(destination, product, smem.staging.at[warpgroup])

        def free_before(step: Scalar) -> Ref:
            return smem.free.at[lax.rem(step + _SLOTS - 1, _SLOTS)]

        @pl.when(warpgroup == 2)
        def _() -> None:
            steps = for_each_item(load_item)
            pipeline.drain(smem.free, _SLOTS, steps)

        @pl.when(warpgroup < 2)
        def _() -> None:
            for_each_item(compute_item)
            plgpu.wait_smem_to_gmem(0)

    scratch = _Scratch(
        left=swizzled_smem((_SLOTS, 2, 64, _DEPTH), jnp.bfloat16),
        right=swizzled_smem((_SLOTS, _DEPTH, 128) if right.sums_over_rows else (_SLOTS, 128, _DEPTH), jnp.bfloat16),
        staging=swizzled_smem((2, 64, 128), jnp.bfloat16),
        full=plgpu.Barrier(num_arrivals=3, num_barriers=_SLOTS),
        free=plgpu.Barrier(num_arrivals=2, num_barriers=_SLOTS),
    )
    outputs = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    kernel = launch(body, KernelName.GROUPED_GEMM, outputs=outputs, blocks=blocks, warpgroups=3, scratch=[scratch])
    return kernel(lax.collapse(left.stack, 0, 2), lax.collapse(right.stack, 0, 2), used, tables)


def _box(rows: Ref, sums_over_rows: bool, first_row: Scalar, step: Scalar, start: Scalar, size: int) -> Ref:
    """Returns what one step reads of an operand, for `size` rows or columns of the result from `start` on."""
    if sums_over_rows:
        return rows.at[pl.ds(first_row + step * _DEPTH, _DEPTH), pl.ds(start, size)]
    return rows.at[pl.ds(first_row + start, size), pl.ds(step * _DEPTH, _DEPTH)]
