"""The main loop of `dequant_gemm`: the producer that fills the rings, and the consumers' products in either type."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels import target
from pallas_kernels.gemm.dequant_tiling import Inputs, Item, Part, Rings, Tiling
from pallas_kernels.gemm.operands import BLOCK
from pallas_kernels.mosaic import gather, pipeline, ptx, wgmma
from pallas_kernels.mosaic.launch import warpgroup_index
from pallas_kernels.mosaic.layouts import PER_COLUMN, PER_ROW, WGMMA, by_column, by_row, load, zeros
from pallas_kernels.mosaic.types import Index, Ref, Scalar
from pallas_kernels.quant import dequant, dequant_transposed, unpack
from pallas_kernels.quant.rounding import scale_of


class _Stage(NamedTuple):
    """A stage of weights that has landed."""

    slot: Scalar
    first_exponent: Scalar
    """Where its FP4 exponents start among the 16 that came with each row."""


def produce(tiling: Tiling, inputs: Inputs, rings: Rings) -> None:
    """Runs the producer warpgroup, which loads the weights by TMA and gathers the tokens, for all the block's items."""
    plgpu.set_max_registers(24, action="decrease")
    gather.init(rings.x_landed)

    def load_weights(item: Item, stage: Scalar, slot: Scalar) -> None:
        for index, part in enumerate(tiling.parts(inputs.weights, item)):
            box = tiling.box(item, index, part, stage)
            rows = pl.ds(box.down * BLOCK, BLOCK)
            full = rings.weights_full.at[slot]
            codes = part.matrix.codes.at[item.expert, rows, pl.ds(box.across * BLOCK, BLOCK)]
            plgpu.copy_gmem_to_smem(codes, rings.codes.at[slot, index], full)
            if tiling.bits == 4:
                exponents = part.matrix.exponents.at[item.expert, rows, pl.ds((box.across >> 1) * 16, 16)]
                plgpu.copy_gmem_to_smem(exponents, rings.exponents.at[slot, index], full)

    def load_tokens(item: Item, rows: dict[int, Array], run: Scalar, slot: Scalar) -> None:
        """Gathers the `run`-th `x_depth` inputs of the tile's tokens, 64 tokens at a time."""
        table = inputs.x.values.at[:, pl.ds(run * tiling.x_depth, tiling.x_depth)]
        stride = inputs.x.values.shape[1]
        for first, numbers in rows.items():
            tile = rings.x.at[slot, :, pl.ds(first, min(64, tiling.capacity - first))]
            pl.when(item.size > first)(functools.partial(gather.start, tile, table, numbers, stride))
        gather.arrive_when_landed(rings.x_landed, slot)
        if target.interpreting():
            plgpu.barrier_arrive(rings.x_full.at[slot])

    def load_item(item: Item) -> None:
        firsts = range(0, tiling.capacity, 64)
        if tiling.in_fp8:
            for part in tiling.parts(inputs.weights, item):  # For `exponent_ranges`.
                ptx.prefetch(part.matrix.exponents.at[item.expert, pl.ds(part.output_block * BLOCK, BLOCK)])
        rows = {first: load(inputs.tiles.rows.at[item.tile, pl.ds(first, 64)], PER_ROW) for first in firsts}

        @pl.loop(0, tiling.stages)
        def _(k: Scalar) -> None:
            weight_slot = pipeline.acquire(rings.weights_free, tiling.weight_slots, item.earlier_stages + k)
            stage = item.split * tiling.stages + k
            load_weights(item, stage, weight_slot)

            @pl.loop(0, tiling.x_steps)
            def _(j: Scalar) -> None:
                x_slot = pipeline.acquire(rings.x_free, tiling.x_slots, _x_step(tiling, item, k, j))
                load_tokens(item, rows, stage * tiling.x_steps + j, x_slot)

    tiling.for_each_item(inputs.tiles, load_item)
    stages = tiling.item_count(inputs.tiles) * tiling.stages
    pipeline.drain(rings.weights_free, tiling.weight_slots, stages)
    pipeline.drain(rings.x_free, tiling.x_slots, stages * tiling.x_steps)


def exponent_ranges(tiling: Tiling, inputs: Inputs, item: Item) -> list[dequant.ExponentRange]:
    """Returns those of a consumer's 64 rows of each part, which products in FP8 need before their first stage."""
    ranges = []
    for part in tiling.parts(inputs.weights, item):
        rows = pl.ds(part.output_block * BLOCK + warpgroup_index() * 64, 64)
        ranges.append(dequant.exponent_range(part.matrix.exponents.at[item.expert, rows]))
    return ranges


def multiply(
    tiling: Tiling, inputs: Inputs, rings: Rings, item: Item, ranges: list[dequant.ExponentRange], size: int
) -> list[Float32[Array, "64 size"]]:
    """Runs a consumer through one item, and returns its 64 rows of each part times the tile's first `size` tokens."""
    if tiling.in_fp8:
        row_max_exponents = [of_part.largest for of_part in ranges]
        return _multiply_in_fp8(tiling, row_max_exponents, inputs.x.scales.at[item.tile], rings, item, size)
    parts = tiling.parts(inputs.weights, item)
    in_bfloat16 = functools.partial(_multiply_in_bfloat16, tiling, parts, rings, item)
    return pl.run_scoped(in_bfloat16, *(wgmma.accumulator(size) for _ in parts))


def _x_step(tiling: Tiling, item: Item, k: Index, j: Index) -> Scalar:
    """Returns how far the tokens' ring has advanced at step j of the item's stage k."""
    return (item.earlier_stages + k) * tiling.x_steps + j


def _await_weights(tiling: Tiling, rings: Rings, item: Item, k: Scalar) -> _Stage:
    slot = lax.rem(item.earlier_stages + k, tiling.weight_slots)
    plgpu.barrier_wait(rings.weights_full.at[slot])
    across = item.column if tiling.transposed else item.split * tiling.stages + k
    return _Stage(slot, first_exponent=(across & 1) * 8)


def _await_tokens(tiling: Tiling, rings: Rings, step: Scalar) -> None:
    slot = lax.rem(step, tiling.x_slots)
    if target.interpreting():
        plgpu.barrier_wait(rings.x_full.at[slot])
    gather.wait(rings.x_landed, slot, lax.div(step, tiling.x_slots))


def _multiply_in_bfloat16(tiling: Tiling, parts: list[Part], rings: Rings, item: Item, *accs: Ref) -> list[Array]:
    """The scales go into the weights, so the tensor cores accumulate the whole sum, 64 inputs with each wgmma."""
    size = accs[0].shape[1]
    rows = pl.ds(warpgroup_index() * 64, 64)
    runs_per_step = tiling.x_depth // 64

    def load_fp8_exponents(k: Scalar) -> list[Scalar]:
        """Loads each part's one exponent of stage k from global memory, which is done a stage ahead."""
        if tiling.bits == 4:
            return []
        stage = item.split * tiling.stages + jnp.minimum(k, tiling.stages - 1)
        boxes = [tiling.box(item, index, part, stage) for index, part in enumerate(parts)]
        return [
            part.matrix.exponents[item.expert, box.down, box.across].astype(jnp.int32)
            for part, box in zip(parts, boxes, strict=True)
        ]

    def dequantized(stage: _Stage, run: int, fp8_exponents: list[Scalar]) -> Iterator[Array]:
        """Yields each part's operand for the stage's `run`-th 64 inputs, and makes it only when it is asked for."""
        if tiling.transposed and tiling.bits == 4:
            where = (stage.slot, run // 2, pl.ds(run % 2 * 64, 64))
            codes = rings.codes.at[where]
            yield from dequant_transposed.fp4_to_bfloat16(codes, rings.exponents.at[where], stage.first_exponent)
            return
        for part in range(len(parts)):
            if tiling.transposed:
                codes = rings.codes.at[stage.slot, part, pl.ds(run * 64, 64)]
                yield dequant_transposed.fp8_to_bfloat16(codes, fp8_exponents[part])
            elif tiling.bits == 8:
                codes = rings.codes.at[stage.slot, part, rows]
                yield dequant.fp8_to_bfloat16(codes, fp8_exponents[part], jnp.int32(run))
            else:
                codes = rings.codes.at[stage.slot, part, rows]
                exponents = rings.exponents.at[stage.slot, part, rows]
                yield dequant.fp4_to_bfloat16(codes, exponents, jnp.int32(run), stage.first_exponent)

    def multiply_stage(k: Scalar, fp8_exponents: list[Scalar]) -> list[Scalar]:
        next_exponents = load_fp8_exponents(k + 1)
        stage = _await_weights(tiling, rings, item, k)
        for j, run in np.ndindex(tiling.x_steps, runs_per_step):
            step = _x_step(tiling, item, k, j)
            for part, left in enumerate(dequantized(stage, j * runs_per_step + run, fp8_exponents)):
                opens_step = run == 0 and part == 0
                if opens_step:
                    _await_tokens(tiling, rings, step)
                right = rings.x.at[lax.rem(step, tiling.x_slots), 0, :size, pl.ds(run * 64, 64)]
                plgpu.wgmma(accs[part], left, right.transpose((1, 0)))
                plgpu.wgmma_wait(1)  # This product runs on while the next operand is dequantized.
                if opens_step:  # The previous step's last product is now done.
                    has_previous = (k > 0) | (j > 0)
                    previous_slot = lax.rem(step + tiling.x_slots - 1, tiling.x_slots)
                    pipeline.arrive_if(has_previous, rings.x_free.at[previous_slot])
        pipeline.release(rings.weights_free.at[stage.slot])
        return next_exponents

    lax.fori_loop(0, tiling.stages, multiply_stage, load_fp8_exponents(jnp.int32(0)))
    results = [acc[...] * unpack.UNIT for acc in accs]
    last_step = (item.earlier_stages + tiling.stages) * tiling.x_steps - 1
    plgpu.barrier_arrive(rings.x_free.at[lax.rem(last_step, tiling.x_slots)])
    return results


def _multiply_in_fp8(
    tiling: Tiling, row_max_exponents: list[Array], scale_ratios: Ref, rings: Rings, item: Item, size: int
) -> list[Array]:
    """The tensor cores keep only 14 bits of a sum, so each stage's product is added in float32.

    The sums are kept in units of the current span's scale, and change to the next span's at its end.
    """
    first_row = warpgroup_index() * 64
    spans = scale_ratios.shape[0]
    stages_per_span = tiling.stages // spans

    def add_stage(k: Scalar, sums: list[Array]) -> list[Array]:
        stage = _await_weights(tiling, rings, item, k)
        step = _x_step(tiling, item, k, 0)
        x_slot = lax.rem(step, tiling.x_slots)
        tokens = rings.x.at[x_slot, 0, :size]

        def convert(part: int) -> Array:
            where = (stage.slot, part, pl.ds(first_row, 64))
            codes = rings.codes.at[where]
            return dequant.fp4_to_fp8(codes, rings.exponents.at[where], stage.first_exponent, row_max_exponents[part])

        left = convert(0)
        _await_tokens(tiling, rings, step)
        # The barrier and the branch keep this sum ahead of the next product, which then reuses its registers.
        first_sum = lax.optimization_barrier(sums[0] + wgmma.product(left, tokens))
        left = convert(1)
        ptx.end_basic_block()
        release_weights = functools.partial(pipeline.release, rings.weights_free.at[stage.slot])
        product, _ = wgmma.product_overlapping(left, tokens, release_weights)
        plgpu.barrier_arrive(rings.x_free.at[x_slot])
        return [first_sum, sums[1] + product]

    def add_span(span: Scalar, sums: list[Array]) -> list[Array]:
        first_stage = span * stages_per_span
        sums = lax.fori_loop(0, stages_per_span, lambda k, sums: add_stage(first_stage + k, sums), sums)
        ratio = by_column(load(scale_ratios.at[span, :size], PER_COLUMN), 64)
        return [part_sum * ratio for part_sum in sums]

    zero = zeros((64, size), WGMMA)
    sums = lax.fori_loop(0, spans, add_span, [zero, zero])
    return [
        unscaled_sum * by_row(scale_of(exponent) * dequant.FP8_UNIT, size)
        for unscaled_sum, exponent in zip(sums, row_max_exponents, strict=True)
    ]
