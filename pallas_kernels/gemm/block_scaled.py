"""x Wᵀ on the FP8 tensor cores, for FP8 activations and weights with block scales. For long batches.

Tiling: a persistent block takes tiles of 256 tokens by 128 outputs, and sums over the inputs in steps of 128. A step
    has one scale for each token and one for the weights, so its product is scaled and then added in float32. When tiles
    outnumber the multiprocessors, blocks work in pairs on the same tokens, and each loads half of those for both.
Warps: warpgroup 2 is the producer, which fills a ring of 4 steps by TMA. Warpgroups 0 and 1 are consumers. Each takes
    64 tokens of both halves of the tile, one half after the other, so that one consumer scales and adds while the
    tensor cores work for the other. Results leave by TMA, through a staging buffer for each consumer.
Budget: 224 KiB of shared memory: 128 for the ring's tokens, 64 for its weights and 32 for staging. A consumer has 240
    registers a thread, of which 128 hold its two sums and 64 a step's product. The producer has 24.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Shaped

from pallas_kernels import target
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights
from pallas_kernels.mosaic import pipeline, wgmma
from pallas_kernels.mosaic.launch import PAIR_AXIS, KernelName, block_index, launch, warpgroup_index
from pallas_kernels.mosaic.layouts import PER_ROW, WGMMA, by_row, load, swizzled_smem, zeros
from pallas_kernels.mosaic.sizes import ceil_div, pad_to
from pallas_kernels.mosaic.types import Ref, Scalar
from pallas_kernels.quant.rounding import scale_of

_TOKENS = 256
_HALF = _TOKENS // 2
_SLOTS = 4


class _Scratch(NamedTuple):
    x: Ref
    weights: Ref
    staging: Ref
    full: tuple[Ref, Ref]
    """For each half of the tokens. The first also counts the weights."""
    free: Ref


class _Tile(NamedTuple):
    first_token: Scalar
    column: Scalar
    """Which 128 outputs."""


class _Scales(NamedTuple):
    """What one step's products are multiplied by."""

    of_tokens: list[Float32[Array, " 64"]]
    """For each half."""
    weight_exponent: Scalar


class _Carry(NamedTuple):
    sums: list[Float32[Array, "64 128"]]
    """For each half."""
    scales: _Scales


@dataclasses.dataclass(frozen=True)
class _Work:
    """The tiles that fall to one block, or to one pair of blocks."""

    block: Scalar
    blocks: int
    tiles: Scalar
    """How many this block has."""
    tiles_down: int
    steps: int
    """Of each tile."""
    in_pairs: bool

    def tile(self, i: Scalar) -> _Tile:
        """Returns this block's i-th tile. Neighbouring blocks take the same weights, which they then find in L2."""
        number = self.block + i * self.blocks
        column = lax.div(number, self.tiles_down)
        first_token = lax.rem(number, self.tiles_down) * _TOKENS
        return _Tile(first_token, 2 * column + lax.axis_index(PAIR_AXIS) if self.in_pairs else column)


def matmul(
    codes: Shaped[Array, "t in"], scales: Float32[Array, "in/128 t"], weight: QuantizedWeights
) -> BFloat16[Array, "t out"]:
    """Multiplies quantized activations by FP8 weights.

    Args:
        codes: The activations in FP8, as `activations.to_fp8` gives them.
        scales: Their scales, transposed.
        weight: A stack of one FP8 matrix, whose sides are multiples of 128.

    Returns:
        x Wᵀ.
    """
    tokens = len(codes)
    _, out, width = weight.codes.shape
    codes = pad_to(codes, 0, _TOKENS)
    scales = pad_to(scales, 1, _TOKENS)
    tiles_down = len(codes) // _TOKENS
    tiles_across = out // BLOCK
    in_pairs = tiles_across % 2 == 0 and tiles_down * tiles_across > target.multiprocessors()
    cluster_size = 2 if in_pairs else 1
    tiles = tiles_down * tiles_across // cluster_size
    blocks = min(tiles, target.multiprocessors() // cluster_size)

    def body(codes: Ref, scales: Ref, weight: Ref, result: Ref, smem: _Scratch) -> None:
        block = block_index()
        warpgroup = warpgroup_index()
        work = _Work(block, blocks, ceil_div(tiles - block, blocks), tiles_down, width // BLOCK, in_pairs)
        pl.when(warpgroup == 2)(lambda: _produce(work, smem, codes, weight.codes))
        pl.when(warpgroup < 2)(lambda: _consume(work, smem, warpgroup, scales, weight.exponents, result))

    if in_pairs:  # A copy lands in both blocks, so the consumers of both must have left the slot.
        free = plgpu.ClusterBarrier(collective_axes=(PAIR_AXIS,), num_arrivals=2, num_barriers=_SLOTS)
    else:
        free = plgpu.Barrier(num_arrivals=2, num_barriers=_SLOTS)
    scratch = _Scratch(
        x=swizzled_smem((_SLOTS, 2, _HALF, BLOCK), codes.dtype),
        weights=swizzled_smem((_SLOTS, BLOCK, BLOCK), codes.dtype),
        staging=swizzled_smem((2, 64, BLOCK), jnp.bfloat16),
        full=(plgpu.Barrier(num_arrivals=2, num_barriers=_SLOTS), plgpu.Barrier(num_barriers=_SLOTS)),
        free=free,
    )
    kernel = launch(
        body,
        KernelName.BLOCK_SCALED_GEMM,
        outputs=jax.ShapeDtypeStruct((len(codes), out), jnp.bfloat16),
        blocks=blocks,
        warpgroups=3,
        scratch=[scratch],
        in_pairs=in_pairs,
    )
    return kernel(codes, scales, weight)[:tokens]


def _produce(work: _Work, smem: _Scratch, x: Ref, weights: Ref) -> None:
    plgpu.set_max_registers(24, action="decrease")

    @pl.loop(0, work.tiles * work.steps + _SLOTS)  # The last steps copy nothing, and drain the ring.
    def _(step: Scalar) -> None:
        tile = work.tile(lax.div(step, work.steps))
        inputs = pl.ds(lax.rem(step, work.steps) * BLOCK, BLOCK)
        slot = pipeline.acquire(smem.free, _SLOTS, step)

        @pl.when(step < work.tiles * work.steps)
        def _() -> None:
            outputs = pl.ds(tile.column * BLOCK, BLOCK)
            plgpu.copy_gmem_to_smem(weights.at[0, outputs, inputs], smem.weights.at[slot], smem.full[0].at[slot])
            for half in range(2):
                plgpu.copy_gmem_to_smem(
                    x.at[pl.ds(tile.first_token + half * _HALF, _HALF), inputs],
                    smem.x.at[slot, half],
                    smem.full[half].at[slot],
                    collective_axes=PAIR_AXIS if work.in_pairs else None,
                )


def _consume(work: _Work, smem: _Scratch, warpgroup: Scalar, x_scales: Ref, exponents: Ref, result: Ref) -> None:
    plgpu.set_max_registers(240, action="increase")

    def tokens_of(tile: _Tile, half: int) -> pl.Slice:
        return pl.Slice(tile.first_token + half * _HALF + warpgroup * 64, 64)

    def load_scales(i: Scalar, k: Scalar) -> _Scales:
        """Scales go straight from global memory to registers, a step ahead of their use."""
        tile = work.tile(jnp.minimum(i, work.tiles - 1))
        of_tokens = [load(x_scales.at[k, tokens_of(tile, half)], PER_ROW) for half in range(2)]
        return _Scales(of_tokens, exponents[0, tile.column, k].astype(jnp.int32))

    def write(i: Scalar, half: int, running_sum: Array) -> None:
        tile = work.tile(i)
        staging = smem.staging.at[warpgroup]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staging[...] = running_sum.astype(jnp.bfloat16)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, result.at[tokens_of(tile, half), pl.ds(tile.column * BLOCK, BLOCK)])

    def compute_tile(i: Scalar, first_scales: _Scales) -> _Scales:
        def step(k: Scalar, carry: _Carry, is_last: bool = False) -> _Carry:
            slot = lax.rem(i * work.steps + k, _SLOTS)
            next_scales = load_scales(i + 1, jnp.int32(0)) if is_last else load_scales(i, k + 1)
            sums = []
            for half in range(2):
                # The optimization barriers pin this half's arithmetic on either side of its own product.
                factor = carry.scales.of_tokens[half] * scale_of(carry.scales.weight_exponent)
                factor = lax.optimization_barrier(factor)
                # A wait of its own also keeps ptxas from starting both products at once, which would spill.
                plgpu.barrier_wait(smem.full[half].at[slot])
                product = wgmma.product(smem.x.at[slot, half, pl.ds(warpgroup * 64, 64)], smem.weights.at[slot])
                if half == 1:
                    plgpu.barrier_arrive(smem.free.at[slot])
                running_sum = carry.sums[half] + product * by_row(factor, BLOCK)
                sums.append(lax.optimization_barrier(running_sum))
                if is_last:  # So that the first half leaves while the second is multiplied.
                    write(i, half, running_sum)
            return _Carry(sums, next_scales)

        zero = zeros((64, BLOCK), WGMMA)
        carry = lax.fori_loop(0, work.steps - 1, step, _Carry([zero, zero], first_scales))
        return step(jnp.int32(work.steps - 1), carry, is_last=True).scales

    lax.fori_loop(0, work.tiles, compute_tile, load_scales(jnp.int32(0), jnp.int32(0)))
    plgpu.wait_smem_to_gmem(0)
