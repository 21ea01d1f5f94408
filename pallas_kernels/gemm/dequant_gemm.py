"""Multiplies tiles of gathered tokens by FP4 or FP8 weights, which stream from memory as they are stored.

The weights are wgmma's left operand, dequantized in registers, and the tokens its right one. So a tile may have any
multiple of 8 tokens, and is computed at the least of the compiled `sizes` that holds it. The tokens' type decides the
arithmetic: bfloat16 suits any weights, and FP8 suits FP4 weights whose scales are within `dequant.FP8_SPAN`. Either way
the inputs are summed in one order, whatever the tile. In FP8 the kernel finds the range of each row's scales itself,
and reports the tiles whose weights do not suit it.

Tiling: a persistent block takes item after item. An item is one tile of tokens against two parts of 128 rows of
    weights: 256 neighbouring outputs, or the same 128 outputs of w1 and of w3. FP8 weights that would make too few
    items go one part at a time. The sum over the inputs goes in stages of 128 bytes of each row, and the tokens follow
    in steps of 128 or 256 inputs.
Warps: warpgroup 2 is the producer. It fills one ring with stages of weights by TMA, and another with steps of tokens
    by `gather`. Warpgroups 0 and 1 are consumers, and each takes 64 rows of both parts. In bfloat16, a consumer
    dequantizes its next operand while the tensor cores multiply the last. In FP8 it converts a whole stage of one part
    while they work for the other consumer. It then transposes its results through `staging`, and they leave by TMA.

        producer ── weights_full, x_landed ──> consumers ── weights_free, x_free ──> producer

Budget: a consumer has 240 registers a thread, of which as many as the tile has tokens hold its two sums, and in FP8
    half as many again hold one product. The producer has 24. With FP4 weights, shared memory is in KiB:

        capacity   weights   tokens   staging   in all, with 1 for the gather's barriers
        16         4 × 36    4 × 8    4         181
        64         4 × 36    3 × 16   16        209
        112        3 × 36    3 × 28   28        221

    FP8 weights take 32 KiB a stage, which leaves room for 128 tokens. `dequant_tiling` has the sizes, and
    `dequant_mainloop` the loop.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Bool, Float32

from pallas_kernels import target
from pallas_kernels.gemm import dequant_mainloop
from pallas_kernels.gemm.dequant_tiling import Inputs, Item, Rings, Tiling, allocate_rings
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights, Tiles, Tokens
from pallas_kernels.mosaic.launch import KernelName, launch, warpgroup_index
from pallas_kernels.mosaic.layouts import store, swizzled_smem
from pallas_kernels.mosaic.sizes import pad_to
from pallas_kernels.mosaic.types import Ref
from pallas_kernels.quant import dequant, dequant_transposed
from pallas_kernels.quant.rounding import inverse_scale_of


class Result(NamedTuple):
    """What `matmul` returns."""

    products: list[BFloat16[Array, "tiles capacity out"]]
    """x Wᵀ for each stack, tile by tile. Rows past a tile's size hold anything."""
    fits_fp8: Bool[Array, " tiles"] | None
    """For tokens in FP8: whether all rows of the tile's weights convert exactly. If not, its products are wrong."""


class _Outputs(NamedTuple):
    products: list[Ref]
    octaves: Ref | tuple[()]
    """In FP8, [tiles, columns, 128]: how far apart the scales of a row are, in the part where that is further."""


def matmul(x: Tokens, weights: list[QuantizedWeights], tiles: Tiles, sizes: tuple[int, ...]) -> Result:
    """Multiplies each tile of tokens by its matrix.

    Args:
        x: The tokens.
        weights: A stack of matrices; or two of one shape, for which the tokens are loaded once.
        tiles: Each tile's tokens and matrix.
        sizes: Ascending numbers of tokens. A tile is computed at the least that holds it, and the last is the capacity.
    """
    outputs = _run(x, weights, tiles, sizes)
    products = [product[:, :, : weights[0].codes.shape[1]] for product in outputs.products]
    if x.scales is None:
        return Result(products, None)
    return Result(products, jnp.max(jnp.asarray(outputs.octaves), axis=(1, 2)) <= dequant.FP8_SPAN)


def transposed_matmul(
    x: BFloat16[Array, "rows out"], weight: QuantizedWeights, tiles: Tiles, sizes: tuple[int, ...]
) -> BFloat16[Array, "tiles capacity padded"]:
    """Multiplies by the matrices untransposed, for input gradients.

    Args:
        x: The cotangents, which are not interleaved.
        weight: The stack of matrices.
        tiles, sizes: As for `matmul`.

    Returns:
        x W, padded to a multiple of 256 columns.
    """
    if weight.bits == 8:
        weight = QuantizedWeights(pad_to(weight.codes, 2, 2 * BLOCK), pad_to(weight.exponents, 2, 2))
    return _run(Tokens(x), [weight], tiles, sizes, transposed=True).products[0]


def split_k_matmul(
    x: Tokens, weight: QuantizedWeights, tiles: Tiles, capacity: int, splits: int
) -> Float32[Array, "tiles splits out capacity"]:
    """Multiplies over equal runs of the inputs separately, for weights too few to occupy the chip otherwise.

    Args:
        x, tiles: As for `matmul`.
        weight: The stack of matrices.
        capacity: The tokens of a tile.
        splits: How many runs, which must divide the number of stages.

    Returns:
        Each run's W xᵀ, for the caller to sum.
    """
    return _run(x, [weight], tiles, (capacity,), splits=splits).products[0][:, :, : weight.codes.shape[1]]


# This is the slowest kernel to lower. With `jit`, calls with the same shapes share that work.
@functools.partial(jax.jit, static_argnames=("sizes", "splits", "transposed"))
def _run(
    x: Tokens,
    weights: list[QuantizedWeights],
    tiles: Tiles,
    sizes: tuple[int, ...],
    *,
    splits: int = 1,
    transposed: bool = False,
) -> _Outputs:
    """Pads the weights to whole items, and launches the kernel in any of its forms."""
    bits = weights[0].bits
    paired = len(weights) == 2
    if not paired and not transposed:
        unpadded = weights[0].codes.shape[1]
        weights = jax.tree.map(lambda array: pad_to(array, 1, 2 * BLOCK * array.shape[1] // unpadded), weights)
    if bits == 4:  # TMA takes 16 bytes of a row at least. Copies of the last exponent keep the row's range.
        padding = ((0, 0), (0, 0), (0, -weights[0].exponents.shape[2] % 16))
        weights = [matrix._replace(exponents=jnp.pad(matrix.exponents, padding, "edge")) for matrix in weights]
    if x.scales is not None:
        next_scales = jnp.pad(x.scales[:, 1:], ((0, 0), (0, 1)), constant_values=1)
        ratios = x.scales * inverse_scale_of(lax.bitcast_convert_type(next_scales, jnp.int32) >> 23)
        x = x._replace(scales=ratios[tiles.rows].swapaxes(1, 2))
    _, rows, row_bytes = weights[0].codes.shape
    row_values = row_bytes * 8 // bits
    out, depth = (row_values, rows) if transposed else (rows, row_values)
    tile_count = len(tiles.rows)
    all_parts = tile_count * splits * out // BLOCK
    has_few_parts = bits == 8 and not paired and not transposed and all_parts <= target.multiprocessors()
    parts_per_item = 1 if has_few_parts else 2
    columns = len(weights) * out // (parts_per_item * BLOCK)
    tiling = Tiling(
        sizes=sizes,
        bits=bits,
        in_fp8=x.scales is not None,
        paired=paired,
        parts_per_item=parts_per_item,
        transposed=transposed,
        stages=depth * bits // 8 // BLOCK // splits,
        splits=splits,
        columns=columns,
        blocks=min(tile_count * columns * splits, target.multiprocessors()),
    )

    def body(inputs: Inputs, products: list[Ref], octaves: Ref, rings: Rings, staging: Ref) -> None:
        outputs = _Outputs(products, octaves)
        warpgroup = warpgroup_index()
        pl.when(warpgroup < 2)(lambda: _consume(tiling, inputs, rings, staging, outputs))
        pl.when(warpgroup == 2)(lambda: dequant_mainloop.produce(tiling, inputs, rings))

    if splits > 1:
        output = jax.ShapeDtypeStruct((tile_count, splits, out, tiling.capacity), jnp.float32)
    else:
        output = jax.ShapeDtypeStruct((tile_count, tiling.capacity, out), jnp.bfloat16)
    octaves = jax.ShapeDtypeStruct((tile_count, columns, BLOCK), jnp.int32) if tiling.in_fp8 else ()
    rings = allocate_rings(tiling, weights[0].codes.dtype, x.values.dtype)
    staging = swizzled_smem((2, tiling.capacity, 64), jnp.bfloat16)
    kernel = launch(
        body,
        KernelName.DEQUANT_GEMM,
        outputs=([output] * len(weights), octaves),
        blocks=tiling.blocks,
        warpgroups=3,
        scratch=[rings, staging],
    )
    return _Outputs(*kernel(Inputs(x, weights, tiles)))


def _consume(tiling: Tiling, inputs: Inputs, rings: Rings, staging: Ref, outputs: _Outputs) -> None:
    """Runs a consumer warpgroup: each item's main loop, and then its epilogue."""
    plgpu.set_max_registers(240, action="increase")
    warpgroup = warpgroup_index()

    def write(item: Item, products: Sequence[Float32[Array, "64 size"]], size: int) -> None:
        if tiling.transposed:
            (output,) = outputs.products
            destination = output.at[item.tile, :, pl.ds(item.column * 2 * BLOCK, 2 * BLOCK)]
            dequant_transposed.store_in_order(destination, products, tiling.bits, stride=output.shape[2])
            return
        for y, (output, output_block) in zip(products, tiling.parts(outputs.products, item), strict=True):
            channels = pl.ds(output_block * BLOCK + warpgroup * 64, 64)
            if tiling.splits > 1:
                store(output, (item.tile, item.split, channels), y)
                continue
            by_token = staging.at[warpgroup, :size]
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            by_token.transpose((1, 0))[...] = plgpu.layout_cast(y.astype(jnp.bfloat16), plgpu.Layout.WGMMA_TRANSPOSED)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(by_token, output.at[item.tile, :size, channels])

    def compute_item(item: Item) -> None:
        ranges = []
        if tiling.in_fp8:
            ranges = dequant_mainloop.exponent_ranges(tiling, inputs, item)
            octaves = jnp.maximum(*(of_part.largest - of_part.least for of_part in ranges))
            store(outputs.octaves, (item.tile, item.column, pl.ds(warpgroup * 64, 64)), octaves)

        def compute_at(size: int) -> None:
            write(item, dequant_mainloop.multiply(tiling, inputs, rings, item, ranges, size), size)

        if len(tiling.sizes) == 1:
            compute_at(tiling.capacity)
        else:
            sizes_too_small = sum((item.size > size).astype(jnp.int32) for size in tiling.sizes[:-1])
            lax.switch(sizes_too_small, [functools.partial(compute_at, size) for size in tiling.sizes])

    tiling.for_each_item(inputs.tiles, compute_item)
    plgpu.wait_smem_to_gmem(0)
