"""Multiplies tiles of gathered tokens by FP4 or FP8 weights, which stream from memory as they are stored.

The weights are wgmma's left operand, dequantized in registers, and the tokens its right one. So a tile may have any
multiple of 16 tokens up to 128, and is computed at the least of the compiled `sizes` that holds it. The tokens' type
decides the arithmetic: bfloat16 suits any weights, and FP8 suits FP4 weights whose scales are within
`dequant.FP8_SPAN`.

Tiling: a persistent block takes item after item. An item is one tile of tokens against two parts of 128 rows of
    weights: 256 neighbouring outputs, or for a SwiGLU the same 128 outputs of w1 and of w3. The sum over the inputs
    goes in stages of 128 bytes of each row, and the tokens follow in steps of 128 or 256 inputs.
Warps: warpgroup 2 is the producer. It fills one ring with stages of weights by TMA, and another with steps of tokens
    by `gather`. Warpgroups 0 and 1 are consumers, and each takes 64 rows of both parts. A consumer dequantizes its next
    operand while the tensor cores multiply the last, except in FP8 above 112 tokens, where the registers do not
    suffice. It then transposes its results through `staging`, and they leave by TMA. After a SwiGLU the consumers first
    meet, since a token's FP8 scale covers the outputs of both. In FP8, `x_full` says that the tokens' scales are there.

        producer ── weights_full, x_landed, x_full ──> consumers ── weights_free, x_free ──> producer

Budget: a consumer has 240 registers a thread, of which as many as the tile has tokens hold its two sums, and in FP8
    half as many again hold one product. The producer has 24. With FP4 weights, shared memory is in KiB:

        capacity   type       weights   tokens    staging   in all, with 1 for the gather's barriers
        16         bfloat16   4 × 36    4 × 8     16        193
        64         bfloat16   4 × 36    3 × 16    16        209
        128        bfloat16   2 × 36    3 × 32    32        201
        128        FP8        3 × 36    4 × 16.5  32        207, and 16 more for a SwiGLU's codes

    FP8 weights take 32 KiB a stage. `dequant_tiling` has the sizes, and `dequant_mainloop` the loop.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.gemm import dequant_mainloop
from pallas_kernels.gemm.dequant_tiling import Inputs, Item, Rings, Tiling, allocate_rings
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights, Tiles, Tokens
from pallas_kernels.gemm.swiglu import swiglu
from pallas_kernels.mosaic.launch import KernelName, launch, warpgroup_index
from pallas_kernels.mosaic.layouts import PER_COLUMN, by_column, by_row, load, store, swizzled_smem
from pallas_kernels.mosaic.sizes import ceil_div, pad_to
from pallas_kernels.mosaic.types import Ref, Scalar
from pallas_kernels.quant import interleave, rounding


class _Outputs(NamedTuple):
    values: Ref
    scales: Ref | None = None
    """Only a SwiGLU in FP8 has them."""


class _Scratch(NamedTuple):
    rings: Rings
    staging: Ref
    """Each consumer's 64 outputs, token by token."""
    staged_codes: Ref
    """After a SwiGLU in FP8: each consumer's 64 tokens, quantized."""
    meeting: Ref
    """Two barriers at which the consumers wait for each other: `_STAGING_FREE` and `_STAGING_FULL`."""


_STAGING_FREE = 0
_STAGING_FULL = 1


def matmul(
    x: Tokens, weight: QuantizedWeights, tiles: Tiles, sizes: tuple[int, ...]
) -> BFloat16[Array, "tiles capacity out"]:
    """Multiplies each tile of tokens by its matrix.

    Args:
        x: The tokens.
        weight: The stack of matrices.
        tiles: Each tile's tokens and matrix.
        sizes: Ascending numbers of tokens. A tile is computed at the least that holds it, and the last is the capacity.

    Returns:
        x Wᵀ, tile by tile. Rows past a tile's size hold anything.
    """
    return _run(x, [weight], tiles, sizes).values[:, :, : weight.codes.shape[1]]


def transposed_matmul(
    x: BFloat16[Array, "rows out"], weight: QuantizedWeights, tiles: Tiles, sizes: tuple[int, ...]
) -> BFloat16[Array, "tiles capacity padded"]:
    """Multiplies by the matrices untransposed, for input gradients.

    Args:
        x: The cotangents, which are not interleaved.
        weight: As for `matmul`, and so are `tiles` and `sizes`.

    Returns:
        x W, padded to a multiple of 256 columns, which need `dequant_transposed.restore_order`.
    """
    if weight.bits == 8:
        weight = QuantizedWeights(pad_to(weight.codes, 2, 2 * BLOCK), pad_to(weight.exponents, 2, 2))
    return _run(Tokens(x), [weight], tiles, sizes, transposed=True).values


def split_k_matmul(
    x: Tokens, weight: QuantizedWeights, tiles: Tiles, capacity: int, splits: int
) -> Float32[Array, "tiles splits out capacity"]:
    """Multiplies over equal runs of the inputs separately, for weights too few to occupy the chip otherwise.

    Args:
        x: As for `matmul`, and so are `weight` and `tiles`.
        capacity: The tokens of a tile.
        splits: How many runs, which must divide the number of stages.

    Returns:
        Each run's W xᵀ, for the caller to sum.
    """
    return _run(x, [weight], tiles, (capacity,), splits=splits).values[:, :, : weight.codes.shape[1]]


def swiglu_matmul(
    x: Tokens,
    w1: QuantizedWeights,
    w3: QuantizedWeights,
    tiles: Tiles,
    sizes: tuple[int, ...],
    topk_weights: Float32[Array, "tiles capacity"],
    limit: float,
) -> Tokens:
    """Computes the first half of an expert: topk_weight · swiglu(x w1ᵀ, x w3ᵀ), rounded to FP8.

    Args:
        x: As for `matmul`, and so are `tiles` and `sizes`.
        w1: The gate projections.
        w3: The up projections.
        topk_weights: The routing weight of each token of each tile.
        limit: The SwiGLU's clamp, or 0 for none.

    Returns:
        The input of `matmul` with w2: in the type of `x`, interleaved, and with tile after tile as its rows.
    """
    outputs = _run(x, [w1, w3], tiles, sizes, topk_weights=topk_weights, limit=limit)
    return Tokens(lax.collapse(outputs.values, 0, 2), outputs.scales)


# This is the slowest kernel to lower. With `jit`, calls with the same shapes, such as w1's and w3's, share that work.
@functools.partial(jax.jit, static_argnames=("sizes", "splits", "limit", "transposed"))
def _run(
    x: Tokens,
    weights: list[QuantizedWeights],
    tiles: Tiles,
    sizes: tuple[int, ...],
    *,
    splits: int = 1,
    topk_weights: Array | None = None,
    limit: float = 0,
    transposed: bool = False,
) -> _Outputs:
    """Pads the weights to whole items, and launches the kernel in any of its forms."""
    bits = weights[0].bits
    gated = len(weights) == 2
    if not gated and not transposed:
        unpadded = weights[0].codes.shape[1]
        weights = jax.tree.map(lambda array: pad_to(array, 1, 2 * BLOCK * array.shape[1] // unpadded), weights)
    if bits == 4:  # TMA takes 16 bytes of a row at least.
        weights = [matrix._replace(exponents=pad_to(matrix.exponents, 2, 16)) for matrix in weights]
    _, rows, row_bytes = weights[0].codes.shape
    row_values = row_bytes * 8 // bits
    out, depth = (row_values, rows) if transposed else (rows, row_values)
    tile_count = len(tiles.rows)
    columns = out // (BLOCK if gated else 2 * BLOCK)
    tiling = Tiling(
        sizes=sizes,
        bits=bits,
        in_fp8=x.scales is not None,
        gated=gated,
        transposed=transposed,
        stages=depth * bits // 8 // BLOCK // splits,
        splits=splits,
        columns=columns,
        blocks=min(tile_count * columns * splits, target.multiprocessors()),
    )
    writes_fp8 = gated and tiling.in_fp8

    def body(inputs: Inputs, topk_weights: Ref, *refs: Ref) -> None:
        *outputs, smem = refs
        warpgroup = warpgroup_index()
        pl.when(warpgroup < 2)(lambda: _consume(tiling, inputs, smem, topk_weights, limit, _Outputs(*outputs)))
        pl.when(warpgroup == 2)(lambda: dequant_mainloop.produce(tiling, inputs, smem.rings))

    if splits > 1:
        outputs = [jax.ShapeDtypeStruct((tile_count, splits, out, tiling.capacity), jnp.float32)]
    else:
        outputs = [jax.ShapeDtypeStruct((tile_count, tiling.capacity, out), x.values.dtype if gated else jnp.bfloat16)]
    if writes_fp8:
        outputs.append(jax.ShapeDtypeStruct((tile_count, columns, tiling.capacity), jnp.float32))
    scratch = _Scratch(
        rings=allocate_rings(tiling, weights[0].codes.dtype, x.values.dtype),
        staging=swizzled_smem((2, max(tiling.capacity, 64), 64), jnp.bfloat16),
        staged_codes=swizzled_smem((2, 64, BLOCK), x.values.dtype) if writes_fp8 else (),
        meeting=plgpu.Barrier(num_arrivals=2, num_barriers=2),
    )
    name = KernelName.DEQUANT_GEMM_SWIGLU if gated else KernelName.DEQUANT_GEMM
    kernel = launch(body, name, outputs=outputs, blocks=tiling.blocks, warpgroups=3, scratch=[scratch])
    return _Outputs(*kernel(Inputs(x, weights, tiles), topk_weights))


def _consume(
    tiling: Tiling, inputs: Inputs, smem: _Scratch, topk_weights: Ref, limit: float, outputs: _Outputs
) -> None:
    """Runs a consumer warpgroup: each item's main loop, and then its epilogue."""
    plgpu.set_max_registers(240, action="increase")
    warpgroup = warpgroup_index()

    def meet(point: int) -> None:
        plgpu.barrier_arrive(smem.meeting.at[point])
        plgpu.barrier_wait(smem.meeting.at[point])

    def put_in_staging(y: Float32[Array, "64 size"]) -> None:
        y = plgpu.layout_cast(y.astype(jnp.bfloat16), plgpu.Layout.WGMMA_TRANSPOSED)
        smem.staging.at[warpgroup, : y.shape[1]].transpose((1, 0))[...] = y

    def write_products(item: Item, products: Sequence[Array], size: int) -> None:
        for part, y in enumerate(products):
            channels = pl.ds((2 * item.column + part) * BLOCK + warpgroup * 64, 64)
            if tiling.splits > 1:
                store(outputs.values, (item.tile, item.split, channels), y)
            else:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                put_in_staging(y)
                plgpu.commit_smem()
                destination = outputs.values.at[item.tile, :size, channels]
                plgpu.copy_smem_to_gmem(smem.staging.at[warpgroup, :size], destination)

    def stage_swiglu(item: Item, products: Sequence[Array], size: int) -> None:
        hidden = swiglu(products[0], products[1], limit)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        meet(_STAGING_FREE)
        put_in_staging(hidden * by_column(load(topk_weights.at[item.tile, :size], PER_COLUMN), 64))

    def compute_item(item: Item) -> None:
        def compute_at(size: int) -> None:
            products = dequant_mainloop.multiply(tiling, inputs, smem.rings, item, size)
            epilogue = stage_swiglu if tiling.gated else write_products
            epilogue(item, products, size)

        if len(tiling.sizes) == 1:
            compute_at(tiling.capacity)
        else:
            sizes_too_small = sum((item.size > size).astype(jnp.int32) for size in tiling.sizes[:-1])
            lax.switch(sizes_too_small, [functools.partial(compute_at, size) for size in tiling.sizes])
        if tiling.gated:
            meet(_STAGING_FULL)

            @pl.loop(warpgroup, ceil_div(item.size, 64), step=2)
            def _(chunk: Scalar) -> None:
                _quantize_and_write(tiling, smem, warpgroup, item, chunk, outputs)

    tiling.for_each_item(inputs.tiles, compute_item)
    plgpu.wait_smem_to_gmem(0)


def _quantize_and_write(
    tiling: Tiling, smem: _Scratch, warpgroup: Scalar, item: Item, chunk: Scalar, outputs: _Outputs
) -> None:
    """Rounds the `chunk`-th 64 staged tokens to FP8, over both consumers' outputs, and writes them interleaved."""
    halves = [smem.staging.at[half, pl.ds(chunk * 64, 64)] for half in range(2)]
    layout = interleave.word_layout(tiling.bits)
    quantized = rounding.quantize_fp8(jnp.concatenate([load(half, layout) for half in halves], axis=1), layout)
    height = min(64, tiling.capacity)
    tokens = pl.ds(chunk * 64, height)
    destination = outputs.values.at[item.tile]
    if outputs.scales is not None:
        codes = interleave.registers_for_fp8(quantized.codes)
        outputs.scales.at[item.tile][item.column, tokens] = quantized.scales
        staged_codes = smem.staged_codes.at[warpgroup]
        staged_codes[...] = codes
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged_codes, destination.at[tokens, pl.ds(item.column * BLOCK, BLOCK)])
        return
    values = quantized.codes.astype(jnp.float32) * plgpu.layout_cast(by_row(quantized.scales, BLOCK), layout)
    values = values.astype(jnp.bfloat16)
    for i, half in enumerate(halves):
        half[...] = interleave.registers_for_bfloat16(values[:, i * 64 : (i + 1) * 64], tiling.bits)
    plgpu.commit_smem()
    for i, half in enumerate(halves):
        plgpu.copy_smem_to_gmem(half.at[:height], destination.at[tokens, pl.ds(item.column * BLOCK + i * 64, 64)])
