"""x Wᵀ for a few tokens, with the bits of `to_fp8` and `block_scaled`, but in one launch and without padding.

Each 128 inputs are multiplied on the FP8 tensor cores, scaled, and added in float32 from the first to the last, as they
are there. But here the weights are wgmma's left operand, so the tokens take only 8 or 16 columns.

Tiling: a persistent block takes tiles of 64 outputs, and sums over the inputs in steps of up to 512.
Warps: warpgroup 4 is the producer, which fills a ring with steps of the weights by TMA. Meanwhile the other four
    quantize all of x into shared memory, each 32 blocks of 128 inputs at a time. Warpgroup 0 then goes on as the
    consumer, and stores its results straight from its registers.
Budget: up to 128 KiB of shared memory for the tokens' codes and 4 for their scales. The ring has 2 to 4 slots of 32. A
    thread holds 16 registers of x while it quantizes, and then up to 32 of a step's products and 8 of the sum.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.gemm import mma_sync
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights
from pallas_kernels.mosaic import pipeline, ptx, vectors, wgmma
from pallas_kernels.mosaic.launch import KernelName, block_index, launch, warpgroup_index
from pallas_kernels.mosaic.layouts import PER_COLUMN, WGMMA, by_column, load, swizzled_smem, zeros
from pallas_kernels.mosaic.sizes import ceil_div, div_rem, round_up
from pallas_kernels.mosaic.types import PerThread, Ref, Scalar
from pallas_kernels.quant.rounding import inverse_scale_of, scale_of

_MOST_TOKENS = 16
_MOST_CODE_BYTES = 128 * 1024
_SHARED_BYTES = 221 * 1024
"""For the codes and the ring."""
_OUTPUTS = 64
_QUANTIZERS = 4
_BLOCKS_AT_A_TIME = 32
"""Four neighbouring lanes hold a block."""


class _Scratch(NamedTuple):
    codes: Ref
    """[in / 128, tokens, 128]. The tokens are a multiple of 8, and those past the last hold anything."""
    scales: Ref
    weights: Ref
    quantized: Ref
    full: Ref
    free: Ref


def fits(tokens: int, width: int) -> bool:
    """Returns whether `matmul` takes so many tokens of that width."""
    return tokens <= _MOST_TOKENS and round_up(tokens, 8) * width <= _MOST_CODE_BYTES


def matmul(x: BFloat16[Array, "t in"], weight: QuantizedWeights) -> BFloat16[Array, "t out"]:
    """Rounds activations to FP8, and multiplies them by FP8 weights.

    Args:
        x: The activations, which must `fit`.
        weight: A stack of one FP8 matrix, whose sides are multiples of 128.

    Returns:
        x Wᵀ.
    """
    tokens, width = x.shape
    out = weight.codes.shape[1]
    columns = round_up(tokens, 8)
    depth = math.gcd(4, width // BLOCK)
    step_width = depth * BLOCK
    steps = width // step_width
    slots = min(4, (_SHARED_BYTES - columns * width) // (_OUTPUTS * step_width))
    tiles = out // _OUTPUTS
    blocks = min(tiles, target.multiprocessors())

    def body(x: Ref, weight: Ref, result: Ref, smem: _Scratch) -> None:
        block = block_index()
        warpgroup = warpgroup_index()
        own_tiles = ceil_div(tiles - block, blocks)

        def first_output(i: Scalar) -> Scalar:
            return (block + i * blocks) * _OUTPUTS

        def load_step(step: Scalar) -> None:
            i, k = div_rem(step, steps)
            slot = pipeline.acquire(smem.free, slots, step)
            box = weight.codes.at[0, pl.ds(first_output(i), _OUTPUTS), pl.ds(k * step_width, step_width)]
            plgpu.copy_gmem_to_smem(box, smem.weights.at[slot], smem.full.at[slot])

        def compute_tile(i: Scalar) -> None:
            exponents = weight.exponents.at[0, lax.div(first_output(i), BLOCK)]

            def add_step(k: Scalar, running_sum: Array) -> Array:
                slot = lax.rem(i * steps + k, slots)
                operands = []
                factors = []
                for j in range(depth):
                    place = k * depth + j
                    operands.append((smem.weights.at[slot, :, pl.ds(j * BLOCK, BLOCK)], smem.codes.at[place]))
                    weight_scale = scale_of(exponents[place].astype(jnp.int32))
                    factors.append(load(smem.scales.at[place], PER_COLUMN) * weight_scale)
                plgpu.barrier_wait(smem.full.at[slot])
                products = wgmma.products(operands)
                plgpu.barrier_arrive(smem.free.at[slot])
                for product, factor in zip(products, factors, strict=True):
                    running_sum += product * by_column(factor, _OUTPUTS)
                return running_sum

            y = lax.fori_loop(0, steps, add_step, zeros((_OUTPUTS, columns), WGMMA))
            _store_transposed(result, first_output(i), y)

        @pl.when(warpgroup == _QUANTIZERS)
        def _() -> None:
            pl.loop(0, own_tiles * steps)(load_step)
            pipeline.drain(smem.free, slots, own_tiles * steps)

        @pl.when(warpgroup < _QUANTIZERS)
        def _() -> None:
            _quantize(x, smem, warpgroup)
            plgpu.commit_smem()
            plgpu.barrier_arrive(smem.quantized)

        @pl.when(warpgroup == 0)
        def _() -> None:
            plgpu.barrier_wait(smem.quantized)
            pl.loop(0, own_tiles)(compute_tile)

    scratch = _Scratch(
        codes=swizzled_smem((width // BLOCK, columns, BLOCK), jnp.float8_e4m3fn),
        scales=plgpu.SMEM((width // BLOCK, columns), jnp.float32),
        weights=swizzled_smem((slots, _OUTPUTS, step_width), jnp.float8_e4m3fn),
        quantized=plgpu.Barrier(num_arrivals=_QUANTIZERS),
        full=plgpu.Barrier(num_barriers=slots),
        free=plgpu.Barrier(num_barriers=slots),
    )
    kernel = launch(
        body,
        KernelName.BLOCK_SCALED_GEMM_FEW,
        outputs=jax.ShapeDtypeStruct((tokens, out), jnp.bfloat16),
        blocks=blocks,
        warpgroups=_QUANTIZERS + 1,
        scratch=[scratch],
    )
    return kernel(x, weight)


def _quantize(x: Ref, smem: _Scratch, warpgroup: Scalar) -> None:
    """Puts this warpgroup's share of the blocks of `x` into shared memory."""
    count = x.size // BLOCK
    thread = vectors.iota(128)

    @pl.loop(warpgroup * _BLOCKS_AT_A_TIME, count, step=_QUANTIZERS * _BLOCKS_AT_A_TIME)
    def _(first: Scalar) -> None:
        number = jnp.minimum(first + (thread >> 2), count - 1)  # Spare lanes repeat the last block.
        values = mma_sync.load(x, number * BLOCK + (thread & 3) * 32, offsets=range(0, 32, 8))
        token, place = div_rem(number, x.shape[1] // BLOCK)
        _store_in_fp8(smem, place, token, values, mma_sync.fp8_exponent(values))


def _store_in_fp8(
    smem: _Scratch, place: PerThread, token: PerThread, values: mma_sync.Fragment, exponent: PerThread
) -> None:
    """Rounds each thread's 32 values under its `exponent`, and stores them as its quarter of a block."""
    scale = scale_of(exponent)
    inverse = inverse_scale_of(exponent)
    if target.interpreting():
        codes = (values * inverse[:, None]).astype(jnp.float8_e4m3fn).reshape(-1, BLOCK)

        @pl.loop(0, len(codes))
        def _(i: Scalar) -> None:
            smem.codes[place[4 * i], token[4 * i]] = codes[i]
            smem.scales[place[4 * i], token[4 * i]] = scale[4 * i]

        return
    text = """
        .reg .b32 low, high, word<8>, chunk, swizzle, address;
        .reg .b16 pair<2>;"""
    for i in range(16):
        text += f"""
            shl.b32 low, $values[{i}], 16;
            and.b32 high, $values[{i}], 0xFFFF0000;
            mul.f32 low, low, $inverse;
            mul.f32 high, high, $inverse;
            cvt.rn.satfinite.e4m3x2.f32 pair{i % 2}, high, low;"""
        if i % 2:
            text += f"\nmov.b32 word{i // 2}, {{pair0, pair1}};"
    text += """
        mov.u32 chunk, %tid.x;
        and.b32 chunk, chunk, 3;
        shl.b32 chunk, chunk, 1;  // The first of this thread's two chunks of 16 bytes.
        and.b32 swizzle, $row, 7;
        xor.b32 chunk, chunk, swizzle;
        mad.lo.u32 address, $row, 128, $codes;
        mad.lo.u32 address, chunk, 16, address;
        st.shared.v4.b32 [address], {word0, word1, word2, word3};
        xor.b32 address, address, 16;
        st.shared.v4.b32 [address], {word4, word5, word6, word7};
        mad.lo.u32 address, $row, 4, $scales;
        st.shared.b32 [address], $scale;"""
    row = place * smem.codes.shape[1] + token
    ptx.asm(
        text,
        codes=ptx.Shared(smem.codes, swizzled=True),
        scales=ptx.Shared(smem.scales),
        row=vectors.operand(row),
        values=vectors.operand(values),
        inverse=vectors.operand(inverse),
        scale=vectors.operand(scale),
    )


def _store_transposed(result: Ref, first_output: Scalar, y: Float32[Array, "64 columns"]) -> None:
    """Rounds the columns of `y` that are tokens, and stores each as 64 outputs of its row of the result."""
    tokens, out = result.shape
    if target.interpreting():
        result[:, pl.ds(first_output, _OUTPUTS)] = y.T[:tokens].astype(result.dtype)
        return
    text = f"""
        .reg .b32 thread, warp, token, place;
        .reg .b16 rounded;
        .reg .b64 address;
        .reg .pred exists;
        mov.u32 thread, %tid.x;
        bfe.u32 warp, thread, 5, 2;
        bfe.u32 place, thread, 2, 3;
        mad.lo.u32 place, warp, 16, place;
        add.u32 place, place, $first_output;
        and.b32 token, thread, 3;
        shl.b32 token, token, 1;  // The first of this thread's.
        mad.lo.u32 place, token, {out}, place;
        mad.wide.u32 address, place, 2, $result;"""
    for group, row, column in np.ndindex(y.shape[1] // 8, 2, 2):
        later = 8 * group + column
        text += f"""
            setp.lt.s32 exists, token, {tokens - later};
            cvt.rn.bf16.f32 rounded, $y[{4 * group + 2 * row + column}];
            @exists st.global.b16 [address+{2 * (later * out + 8 * row)}], rounded;"""
    ptx.asm(text, result=ptx.Global(result, written=True), first_output=first_output, y=ptx.Registers(y, WGMMA))
