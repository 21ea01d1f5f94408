"""Multiplies tiles of gathered tokens by FP4 or FP8 weights, which stream from memory as they are stored.

The weights are wgmma's left operand, dequantized in registers, and the tokens its right one. So a tile may have any
multiple of 8 tokens, and is computed at the least of the compiled `sizes` that holds it. The tokens' type decides the
arithmetic: `dequant_bfloat16` takes any weights, and `dequant_fp8` those in FP4. Either way the inputs are summed in
one order, whatever the tile.

Tiling: a persistent block takes item after item. An item is one tile of tokens against two parts of 128 rows of
    weights: 256 neighbouring outputs, or the same 128 outputs of w1 and of w3. A long tile goes one part at a time,
    which is converted once for both its halves. So do FP8 weights that would make too few items, and if need be their
    parts have 64 rows. The sum over the inputs goes in stages of 128 or 256 inputs, and the tokens follow in steps.
Warps: the last warpgroup is the producer. It fills one ring with stages of weights by TMA, and another with steps of
    tokens by `gather`. The one or two others are consumers, and each takes 64 rows of each part. A consumer transposes
    its results through `staging`, and they leave by TMA.

        producer ── weights_full, x_landed ──> consumers ── weights_free, x_free ──> producer

Budget: a consumer has 240 registers a thread, of which up to 128 hold its two sums, and in FP8 half as many again hold
    one product. The producer has 24. With FP4 weights and tokens in FP8, shared memory is in KiB:

        capacity   weights   tokens   staging   in all, with the tokens' scales and the gather's barriers
        16         4 × 36    4 × 4    4         166
        64         4 × 36    3 × 16   16        210
        112        3 × 36    3 × 28   28        222
        224        4 × 18    4 × 28   28        215

    FP8 weights take 32 KiB a stage, which leaves room for 128 tokens. `dequant_tiling` has the sizes, and
    `dequant_rings` the producer.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.gemm import dequant_bfloat16, dequant_fp8, dequant_rings
from pallas_kernels.gemm.dequant_tiling import MOST_COLUMNS, Inputs, Item, Rings, Tiling, allocate_rings
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights, Tiles, Tokens
from pallas_kernels.mosaic.launch import KernelName, launch, warpgroup_index
from pallas_kernels.mosaic.layouts import swizzled_smem
from pallas_kernels.mosaic.sizes import div_rem, pad_to
from pallas_kernels.mosaic.types import Ref
from pallas_kernels.quant import dequant_transposed


def matmul(
    x: Tokens, weights: list[QuantizedWeights], tiles: Tiles, sizes: tuple[int, ...], abreast: int = 1
) -> list[BFloat16[Array, "tiles/abreast capacity abreast*out"]]:
    """Multiplies each tile of tokens by its matrix.

    Args:
        x: The tokens.
        weights: A stack of matrices; or two of one shape, for which the tokens are loaded once.
        tiles: Each tile's tokens and matrix.
        sizes: Ascending numbers of tokens. A tile is computed at the least that holds it, and the last is the capacity.
        abreast: So many tiles that follow each other have their results side by side.

    Returns:
        x Wᵀ for each stack, tile by tile. Rows past a tile's size hold anything.
    """
    if len(weights) == 2 and sizes[-1] == 2 * MOST_COLUMNS:  # A long tile's item has only one part.
        return [matmul(x, [stack], tiles, sizes, abreast)[0] for stack in weights]
    out = weights[0].codes.shape[1]
    by_tile = [y.reshape(*y.shape[:2], abreast, -1) for y in _run(x, weights, tiles, sizes, abreast=abreast)]
    return [lax.collapse(y[..., :out], 2) for y in by_tile]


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
    return _run(Tokens(x), [weight], tiles, sizes, transposed=True)[0]


# This is the slowest kernel to lower. With `jit`, calls with the same shapes share that work.
@functools.partial(jax.jit, static_argnames=("sizes", "abreast", "transposed"))
def _run(
    x: Tokens,
    weights: list[QuantizedWeights],
    tiles: Tiles,
    sizes: tuple[int, ...],
    *,
    abreast: int = 1,
    transposed: bool = False,
) -> list[Array]:
    """Pads the weights to whole items, and launches the kernel in any of its forms."""
    bits = weights[0].bits
    paired = len(weights) == 2
    if not paired and not transposed:
        unpadded = weights[0].codes.shape[1]
        weights = jax.tree.map(lambda array: pad_to(array, 1, 2 * BLOCK * array.shape[1] // unpadded), weights)
    if bits == 4:  # TMA takes 16 bytes of a row at least. Copies of the last exponent keep the row's range.
        padding = ((0, 0), (0, 0), (0, -weights[0].exponents.shape[2] % 16))
        weights = [matrix._replace(exponents=jnp.pad(matrix.exponents, padding, "edge")) for matrix in weights]
    matrices, rows, row_bytes = weights[0].codes.shape
    row_values = row_bytes * 8 // bits
    out, depth = (row_values, rows) if transposed else (rows, row_values)
    tile_count = len(tiles.rows)
    in_fp8 = x.scales is not None
    tiling = Tiling(sizes, bits, in_fp8, paired, transposed, depth=depth, out=out, matrices=matrices, abreast=abreast)
    tiling = _with_items_to_suit(tiling, tile_count)

    def body(inputs: Inputs, outputs: list[Ref], rings: Rings, staging: Ref) -> None:
        warpgroup = warpgroup_index()
        pl.when(warpgroup < tiling.consumers)(lambda: _consume(tiling, inputs, rings, staging, outputs))
        pl.when(warpgroup == tiling.consumers)(lambda: dequant_rings.produce(tiling, inputs, rings))

    output = jax.ShapeDtypeStruct((tile_count // abreast, tiling.capacity, abreast * out), jnp.bfloat16)
    rings = allocate_rings(tiling, weights[0].codes.dtype, x.values.dtype)
    staging = swizzled_smem((tiling.consumers, tiling.x_rows, 64), jnp.bfloat16)
    kernel = launch(
        body,
        KernelName.DEQUANT_GEMM,
        outputs=[[output] * len(weights)],
        blocks=tiling.blocks(tile_count),
        warpgroups=tiling.consumers + 1,
        scratch=[rings, staging],
    )
    return kernel(Inputs(x, weights, tiles))[0]


def _with_items_to_suit(tiling: Tiling, tile_count: int) -> Tiling:
    """Makes the items smaller for long tiles, and where they would leave half of the chip idle."""
    if tiling.is_long:
        return dataclasses.replace(tiling, parts_per_item=1)
    if tiling.bits == 4 or tiling.paired or tiling.transposed or tiling.depth % (2 * BLOCK):
        return tiling
    for smaller in ({"parts_per_item": 1}, {"consumers": 1}):
        if 2 * tile_count * tiling.columns <= target.multiprocessors():
            tiling = dataclasses.replace(tiling, **smaller)
    return tiling


def _consume(tiling: Tiling, inputs: Inputs, rings: Rings, staging: Ref, outputs: list[Ref]) -> None:
    """Runs a consumer warpgroup: each item's main loop, and then its epilogue."""
    if tiling.consumers == 2:
        plgpu.set_max_registers(240, action="increase")
    warpgroup = warpgroup_index()

    def write(item: Item, products: Sequence[Float32[Array, "64 tokens"]]) -> None:
        if tiling.transposed:
            (output,) = outputs
            destination = output.at[item.tile, :, pl.ds(item.column * 2 * BLOCK, 2 * BLOCK)]
            dequant_transposed.store_in_order(destination, products, tiling.bits, stride=output.shape[2])
            return
        down, across = div_rem(item.tile, tiling.abreast)
        places = itertools.product(tiling.parts(outputs, item), range(0, tiling.capacity, tiling.x_rows))
        for y, ((output, part_number), first_token) in zip(products, places, strict=False):
            tokens = y.shape[1]
            by_token = staging.at[warpgroup, :tokens]
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            by_token.transpose((1, 0))[...] = plgpu.layout_cast(y.astype(jnp.bfloat16), plgpu.Layout.WGMMA_TRANSPOSED)
            plgpu.commit_smem()
            first_channel = across * tiling.out + part_number * tiling.part_rows + warpgroup * 64
            plgpu.copy_smem_to_gmem(by_token, output.at[down, pl.ds(first_token, tokens), pl.ds(first_channel, 64)])

    def compute_item(item: Item) -> None:
        chosen = sum((item.size > size).astype(jnp.int32) for size in tiling.sizes[:-1])
        ways: list[Callable[[], list[Array]]]
        if tiling.in_fp8:
            consumer = dequant_fp8.survey(tiling, inputs, rings, item)
            ways = [functools.partial(consumer.multiply, size) for size in tiling.sizes]
            ways.append(consumer.multiply_in_passes)
            chosen = jnp.maximum(chosen, consumer.needs_passes.astype(jnp.int32) * len(tiling.sizes))
        else:
            multiply = functools.partial(dequant_bfloat16.multiply, tiling, inputs, rings, item)
            ways = [functools.partial(multiply, size) for size in tiling.sizes]
        lax.switch(chosen, [lambda way=way: write(item, way()) for way in ways])

    tiling.for_each_item(inputs.tiles, compute_item)
    plgpu.wait_smem_to_gmem(0)
