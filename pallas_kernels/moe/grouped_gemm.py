"""Products with stacked bfloat16 weights, for experts that are trained, over tiles of 128 slots.

A persistent block takes results of 128 × 128. One warpgroup loads runs of 64 along the sum, and two compute.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16

from pallas_kernels import target
from pallas_kernels.moe.schedule import Schedule
from pallas_kernels.mosaic.common import Ref, accumulator, arrive_if, ceil_div, claim, drain, launch, operand

CAPACITY = 128
_RUN, _SLOTS = 64, 6
Slots = BFloat16[Array, "tiles 128 width"]


class _Job(NamedTuple):
    """One matrix of the result is the sum of `steps` products, whose operands start at these rows."""

    steps: Any
    left: Array
    right: Array


def matmul(x: Slots, weight: BFloat16[Array, "experts out in"], slots: Schedule, transposed: bool) -> Slots:
    """x Wᵀ, or if `transposed` x W. Tiles that are not used hold anything."""

    def job(expert: Ref, tile: Array) -> _Job:
        return _Job(x.shape[2] // _RUN, tile * CAPACITY, expert[tile] * weight.shape[1])

    shape = len(x), CAPACITY, weight.shape[2 if transposed else 1]
    return _products(x, weight, (False, transposed), shape, slots.used, job, slots.expert)


def outer(d_y: Slots, x: Slots, slots: Schedule) -> BFloat16[Array, "experts out in"]:
    """d_yᵀ x over each expert's tiles, whose empty slots must be zero."""

    def job(runs: Any, expert: Array) -> _Job:
        first = runs[0][expert] * CAPACITY
        return _Job(runs[1][expert] * (CAPACITY // _RUN), first, first)

    shape = len(slots.first), d_y.shape[2], x.shape[2]
    return _products(d_y, x, (True, True), shape, jnp.full(1, shape[0]), job, (slots.first, slots.cuts))


def _products(
    left: Array,
    right: Array,
    down: tuple[bool, bool],
    shape: tuple[int, int, int],
    used: Array,
    job: Callable[[Any, Array], _Job],
    tables: Any,
) -> Array:
    """`down` says of each operand whether the sum runs down its rows. Only the first `used` matrices are made."""
    rows, columns = shape[1] // 128, shape[2] // 128
    blocks = min(shape[0] * rows * columns, target.multiprocessors())

    def body(
        left: Ref, right: Ref, used: Ref, tables: Any, out: Ref, a: Ref, b: Ref, staging: Ref, full: Ref, free: Ref
    ) -> None:
        block, wg = lax.axis_index("block"), lax.axis_index("wg")

        def each_item(run: Callable[..., None]) -> Array:
            def item(i: Array, before: Array) -> Array:
                rest, column = lax.div(block + i * blocks, columns), lax.rem(block + i * blocks, columns)
                matrix, row = lax.div(rest, rows), lax.rem(rest, rows)
                own = job(tables, matrix)
                run(own, before, matrix, row * 128, column * 128)
                return before + own.steps

            return lax.fori_loop(0, ceil_div(used[0] * rows * columns - block, blocks), item, jnp.int32(0))

        def load_item(own: _Job, before: Array, _: Array, row: Array, column: Array) -> None:
            @pl.loop(0, own.steps)
            def _(k: Array) -> None:
                slot = claim(free, _SLOTS, before + k)

                def copy(table: Ref, first: Array, down: bool, start: Array, size: int, into: Ref) -> None:
                    if down:
                        part = table.at[pl.ds(first + k * _RUN, _RUN), pl.ds(start, size)]
                    else:
                        part = table.at[pl.ds(first + start, size), pl.ds(k * _RUN, _RUN)]
                    plgpu.copy_gmem_to_smem(part, into, full.at[slot])

                for half in range(2):
                    copy(left, own.left, down[0], row + 64 * half, 64, a.at[slot, half])
                copy(right, own.right, down[1], column, 128, b.at[slot])

        def compute_item(own: _Job, before: Array, matrix: Array, row: Array, column: Array) -> None:
            def accumulate(acc: Ref) -> Array:
                @pl.loop(before, before + own.steps)
                def _(step: Array) -> None:
                    slot = lax.rem(step, _SLOTS)
                    plgpu.barrier_wait(full.at[slot])
                    x, y = a.at[slot, wg], b.at[slot]
                    plgpu.wgmma(acc, x.transpose((1, 0)) if down[0] else x, y if down[1] else y.transpose((1, 0)))
                    plgpu.wgmma_wait(1)
                    arrive_if(step > before, free.at[lax.rem(step + _SLOTS - 1, _SLOTS)])

                return acc[...]

            total = pl.run_scoped(accumulate, accumulator(128))
            arrive_if(jnp.asarray(own.steps) > 0, free.at[lax.rem(before + own.steps + _SLOTS - 1, _SLOTS)])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            staging[wg] = total.astype(jnp.bfloat16)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging.at[wg], out.at[matrix, pl.ds(row + 64 * wg, 64), pl.ds(column, 128)])

        @pl.when(wg == 2)
        def _() -> None:
            drain(free, _SLOTS, each_item(load_item))

        @pl.when(wg < 2)
        def _() -> None:
            each_item(compute_item)
            plgpu.wait_smem_to_gmem(0)

    scratch = [
        operand((_SLOTS, 2, 64, _RUN), jnp.bfloat16),
        operand((_SLOTS, _RUN, 128) if down[1] else (_SLOTS, 128, _RUN), jnp.bfloat16),
        operand((2, 64, 128), jnp.bfloat16),
        plgpu.Barrier(num_arrivals=3, num_barriers=_SLOTS),
        plgpu.Barrier(num_arrivals=2, num_barriers=_SLOTS),
    ]
    kernel = launch(body, jax.ShapeDtypeStruct(shape, jnp.bfloat16), scratch, blocks, 3, "grouped_matmul")
    return kernel(lax.collapse(left, 0, 2), lax.collapse(right, 0, 2), used, tables)
