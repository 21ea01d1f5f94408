"""The producer that fills the rings of `dequant_gemm`, and how the consumers wait for it."""

import functools
from typing import NamedTuple

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import target
from pallas_kernels.gemm.dequant_tiling import Inputs, Item, Rings, Tiling
from pallas_kernels.gemm.operands import BLOCK
from pallas_kernels.mosaic import gather, pipeline, ptx
from pallas_kernels.mosaic.types import Scalar


class Stage(NamedTuple):
    """A stage of weights that has landed."""

    slot: Scalar
    first_exponent: Scalar
    """Where its FP4 exponents start among the 16 that came with each row."""


def produce(tiling: Tiling, inputs: Inputs, rings: Rings) -> None:
    """Runs the producer warpgroup, which loads the weights by TMA and gathers the tokens, for all the block's items."""
    if tiling.consumers == 2:
        plgpu.set_max_registers(24, action="decrease")
    gather.init(rings.x_landed)

    def rows_of(part_number: Scalar) -> pl.Slice:
        return pl.Slice(part_number * tiling.part_rows, tiling.part_rows)

    def load_weights(item: Item, stage: Scalar) -> None:
        slot = pipeline.acquire(rings.weights_free, tiling.weight_slots, item.earlier_stages + stage)
        full = rings.weights_full.at[slot]
        for index, box in enumerate(tiling.boxes(inputs.weights, item, stage)):
            codes = box.matrix.codes.at[item.expert, rows_of(box.down), pl.ds(box.across * BLOCK, BLOCK)]
            if tiling.prefetches_pairs_of_boxes and not target.interpreting():
                pair = box.matrix.codes.at[item.expert, rows_of(box.down), pl.ds(box.across * BLOCK, 2 * BLOCK)]
                pl.when(box.across & 1 == 0)(functools.partial(plgpu.async_prefetch, pair))
            plgpu.copy_gmem_to_smem(codes, rings.codes.at[slot, index], full)
            if tiling.bits == 4:
                exponents = box.matrix.exponents.at[item.expert, rows_of(box.down), pl.ds((box.across >> 1) * 16, 16)]
                plgpu.copy_gmem_to_smem(exponents, rings.exponents.at[slot, index], full)

    def load_tokens(item: Item, stage: Scalar, j: Scalar) -> None:
        """Gathers step j of a stage, 64 tokens at a time. That is a long tile's half j, or else the j-th inputs."""
        first_token = j * tiling.x_rows if tiling.is_long else 0
        first_input = stage * tiling.stage_depth + (0 if tiling.is_long else j * tiling.x_depth)
        firsts = range(0, tiling.x_rows, 64)
        rows = [tiling.rows_of_tokens(inputs.tiles, item, first_token + first) for first in firsts]
        table = inputs.x.values.at[:, pl.ds(first_input, tiling.x_depth)]
        stride = inputs.x.values.shape[1]
        slot = pipeline.acquire(rings.x_free, tiling.x_slots, tiling.x_step(item, stage, j))
        for first, numbers in zip(firsts, rows, strict=True):
            tile = rings.x.at[slot, :, pl.ds(first, min(64, tiling.x_rows - first))]
            pl.when(item.size > first_token + first)(functools.partial(gather.start, tile, table, numbers, stride))
        gather.arrive_when_landed(rings.x_landed, slot)
        if target.interpreting():
            plgpu.barrier_arrive(rings.x_full.at[slot])

    def load_item(item: Item) -> None:
        if tiling.in_fp8:
            for part in tiling.parts(inputs.weights, item):  # For `dequant_fp8.survey`.
                ptx.prefetch(part.matrix.exponents.at[item.expert, rows_of(part.number)])

        @pl.loop(0, tiling.stages)
        def _(stage: Scalar) -> None:
            load_weights(item, stage)
            pl.loop(0, tiling.x_steps)(functools.partial(load_tokens, item, stage))

    tiling.for_each_item(inputs.tiles, load_item)
    stages = tiling.item_count(inputs.tiles) * tiling.stages
    pipeline.drain(rings.weights_free, tiling.weight_slots, stages)
    pipeline.drain(rings.x_free, tiling.x_slots, stages * tiling.x_steps)


def await_weights(tiling: Tiling, rings: Rings, item: Item, stage: Scalar) -> Stage:
    """Waits for a stage of an item's weights."""
    slot = lax.rem(item.earlier_stages + stage, tiling.weight_slots)
    plgpu.barrier_wait(rings.weights_full.at[slot])
    across = item.column if tiling.transposed else stage
    return Stage(slot, first_exponent=(across & 1) * 8)


def await_tokens(tiling: Tiling, rings: Rings, step: Scalar) -> Scalar:
    """Waits for a step of tokens, and returns its slot. A proxy fence follows, which also covers earlier loads."""
    slot = lax.rem(step, tiling.x_slots)
    if target.interpreting():
        plgpu.barrier_wait(rings.x_full.at[slot])
    gather.wait(rings.x_landed, slot, lax.div(step, tiling.x_slots))
    return slot
