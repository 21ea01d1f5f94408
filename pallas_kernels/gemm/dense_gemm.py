"""x Wᵀ in bfloat16, with the same bits for any number of tokens. It is for a long `wo_a`, and batch invariance.

Each result is one float32 accumulator, to which wgmma adds 16 inputs at a time, from the first to the last. No sum is
split, so the tile changes no bit. A few tokens occupy the chip by taking narrow tiles.

Tiling: a persistent block takes tiles of 128 tokens by 256 outputs, or smaller ones down to 64 by 16 if those would be
    too few. It sums over the inputs in steps of 64, or with small tiles of up to 256. Of a tile that has fewer than 64
    tokens only those are loaded, and its other rows hold anything.
Warps: the last warpgroup is the producer, which fills a ring of steps by TMA. The one or two others are consumers, and
    each takes 64 tokens. A consumer keeps one step's wgmma in flight, and frees a slot once the next has been issued.
    It stores its results while the producer loads the next tile's first steps: those of a tile of 128 tokens by TMA,
    through a staging buffer, and others straight from its registers.
Budget: up to 224 KiB of shared memory: 32 for any staging, and the rest for the ring, which has 3 to 9 slots. A
    consumer's sum takes up to 128 registers a thread, of the 168 that each of three warpgroups has.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float

from pallas_kernels import target
from pallas_kernels.gemm.raster import Raster
from pallas_kernels.mosaic import pipeline, wgmma
from pallas_kernels.mosaic.launch import KernelName, block_index, launch, warpgroup_index
from pallas_kernels.mosaic.layouts import store, swizzled_smem
from pallas_kernels.mosaic.sizes import ceil_div, div_rem, pad_rows_for_tma, pad_to, round_up
from pallas_kernels.mosaic.types import Ref, Scalar

_SHARED_BYTES = 224 * 1024
_STAGED_ROW_BYTES = 256


class _Shape(NamedTuple):
    """The shape of a tile."""

    consumers: int
    outputs: int
    depth: int
    """The inputs in a step."""

    @property
    def tokens(self) -> int:
        return 64 * self.consumers

    @property
    def is_staged(self) -> bool:
        """Whether the results leave by TMA, which is faster for a large tile but takes longer to start."""
        return self.consumers == 2

    @property
    def slots(self) -> int:
        ring_bytes = _SHARED_BYTES - (self.tokens * _STAGED_ROW_BYTES if self.is_staged else 0)
        return min(9, ring_bytes // (2 * (self.tokens + self.outputs) * self.depth))


_SHAPES = (
    _Shape(consumers=2, outputs=256, depth=64),
    _Shape(consumers=2, outputs=128, depth=64),
    _Shape(consumers=1, outputs=64, depth=256),
    _Shape(consumers=1, outputs=32, depth=256),
    _Shape(consumers=1, outputs=16, depth=256),
)


class _Scratch(NamedTuple):
    x: Ref
    weights: Ref
    full: Ref
    free: Ref
    staging: Ref


def matmul(
    x: BFloat16[Array, "t groups in"], weight: BFloat16[Array, "out in"], dtype: DTypeLike
) -> Float[Array, "t out"]:
    """Multiplies each group of inputs by its own run of the weight's rows.

    Args:
        x: The tokens. A plain linear has one group.
        weight: The groups' matrices, one below the other. Any sizes will do.
        dtype: The result's type, float32 or bfloat16.

    Returns:
        The groups' results, side by side.
    """
    tokens, groups, _ = x.shape
    out = len(weight) // groups
    runs = pad_to(pad_to(weight.reshape(groups, out, -1), 1, _SHAPES[-1].outputs), 2, 64)
    _, run_length, width = runs.shape
    shape = _choose_shape(tokens, groups, run_length)
    shape = shape._replace(depth=math.gcd(shape.depth, width))
    height = min(shape.tokens, round_up(tokens, 8))
    x = pad_rows_for_tma(lax.collapse(pad_to(x, 2, 64), 1), height)
    steps = width // shape.depth
    tiles_down = pl.cdiv(tokens, height)
    raster = Raster.of(tiles_down, run_length // shape.outputs, bytes_of_tokens=2 * shape.tokens * width)
    tiles_per_group = tiles_down * raster.across
    tiles = groups * tiles_per_group
    blocks = min(tiles, target.multiprocessors())

    def body(x: Ref, weights: Ref, result: Ref, smem: _Scratch) -> None:
        block = block_index()
        warpgroup = warpgroup_index()
        own_tiles = ceil_div(tiles - block, blocks)

        def corner(i: Scalar) -> tuple[Scalar, Scalar]:
            """Returns a tile's first token and output."""
            group, number = div_rem(block + i * blocks, tiles_per_group)
            down, across = raster.place(number)
            return down * shape.tokens, group * run_length + across * shape.outputs

        def load_step(step: Scalar) -> None:
            i, k = div_rem(step, steps)
            first_token, first_output = corner(i)
            first_input = lax.div(first_output, run_length) * width + k * shape.depth
            slot = pipeline.acquire(smem.free, shape.slots, step)
            of_x = x.at[pl.ds(first_token, height), pl.ds(first_input, shape.depth)]
            of_weights = weights.at[pl.ds(first_output, shape.outputs), pl.ds(k * shape.depth, shape.depth)]
            plgpu.copy_gmem_to_smem(of_x, smem.x.at[slot, :height], smem.full.at[slot])
            plgpu.copy_gmem_to_smem(of_weights, smem.weights.at[slot], smem.full.at[slot])

        def free_before(step: Scalar) -> Ref:
            return smem.free.at[lax.rem(step + shape.slots - 1, shape.slots)]

        def compute_tile(i: Scalar) -> None:
            first_step = i * steps

            def accumulate(acc: Ref) -> Array:
                @pl.loop(first_step, first_step + steps)
                def _(step: Scalar) -> None:
                    slot = lax.rem(step, shape.slots)
                    plgpu.barrier_wait(smem.full.at[slot])
                    own_tokens = smem.x.at[slot, pl.ds(warpgroup * 64, 64)]
                    plgpu.wgmma(acc, own_tokens, smem.weights.at[slot].transpose((1, 0)))
                    plgpu.wgmma_wait(1)
                    pipeline.arrive_if(step > first_step, free_before(step))

                return acc[...]

            product = pl.run_scoped(accumulate, wgmma.accumulator(shape.outputs))
            plgpu.barrier_arrive(free_before(first_step + steps))
            first_token, first_output = corner(i)
            rows = pl.Slice(first_token + warpgroup * 64, 64)
            if shape.is_staged:
                _store_in_runs(result, rows, first_output, product, smem.staging.at[warpgroup])
            else:
                store(result, (rows, pl.ds(first_output, shape.outputs)), product.astype(dtype))

        @pl.when(warpgroup == shape.consumers)
        def _() -> None:
            pl.loop(0, own_tiles * steps)(load_step)
            pipeline.drain(smem.free, shape.slots, own_tiles * steps)

        @pl.when(warpgroup < shape.consumers)
        def _() -> None:
            pl.loop(0, own_tiles)(compute_tile)
            if shape.is_staged:
                plgpu.wait_smem_to_gmem(0)

    staged_columns = _STAGED_ROW_BYTES // jnp.dtype(dtype).itemsize
    scratch = _Scratch(
        x=swizzled_smem((shape.slots, shape.tokens, shape.depth), jnp.bfloat16),
        weights=swizzled_smem((shape.slots, shape.outputs, shape.depth), jnp.bfloat16),
        full=plgpu.Barrier(num_arrivals=2, num_barriers=shape.slots),
        free=plgpu.Barrier(num_arrivals=shape.consumers, num_barriers=shape.slots),
        staging=swizzled_smem((shape.consumers, 64, staged_columns), dtype) if shape.is_staged else (),
    )
    kernel = launch(
        body,
        KernelName.DENSE_GEMM,
        outputs=jax.ShapeDtypeStruct((tiles_down * shape.tokens, groups * run_length), dtype),
        blocks=blocks,
        warpgroups=shape.consumers + 1,
        scratch=[scratch],
    )
    y = kernel(x, lax.collapse(runs, 0, 2))
    return y[:tokens].reshape(tokens, groups, run_length)[:, :, :out].reshape(tokens, -1)


def _store_in_runs(result: Ref, rows: pl.Slice, first_output: Scalar, y: Float[Array, "64 n"], staging: Ref) -> None:
    """Stores `y` through `staging`, as many columns at a time as that holds."""
    columns = staging.shape[1]
    for first in range(0, y.shape[1], columns):
        destination = result.at[rows, pl.ds(first_output + first, columns)]
        pipeline.store_staged(destination, y[:, first : first + columns], staging)


def _choose_shape(tokens: int, groups: int, run_length: int) -> _Shape:
    """Returns the largest tile that is not half empty, and of which there are enough for most multiprocessors."""
    for shape in _SHAPES:
        tiles = pl.cdiv(tokens, shape.tokens) * groups * run_length // shape.outputs
        is_filled = shape.consumers == 1 or 2 * tokens > shape.tokens
        if is_filled and run_length % shape.outputs == 0 and 3 * tiles > 2 * target.multiprocessors():
            return shape
    return _SHAPES[-1]
