"""Quantizes a linear's input to FP8, with a scale for each 128 channels of a token, in one pass.

Tiling: a block takes 64 tokens by 128 channels.
Warps: one warpgroup. Four neighbouring lanes hold a token's channels, so its largest magnitude takes two shuffles.
Budget: 2 KiB of shared memory, which Mosaic sets aside for reductions. A thread holds 64 values, in as many registers
    while they are float32.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16, Shaped

from pallas_kernels.mosaic.launch import KernelName, block_index, launch
from pallas_kernels.mosaic.layouts import load, store
from pallas_kernels.mosaic.sizes import pad_to
from pallas_kernels.mosaic.types import Ref
from pallas_kernels.quant import interleave, rounding


@jax.jit  # So that XLA sees two linears' calls as one.
def to_fp8(x: BFloat16[Array, "t d"]) -> tuple[Shaped[Array, "padded_t d"], BFloat16[Array, "d/128 padded_t"]]:
    """Quantizes activations.

    Args:
        x: The activations, whose width is a multiple of 128.

    Returns:
        The E4M3 codes, and the scales, which are powers of two. Those are transposed, so that a tile's tokens are
        neighbours. Tokens of zeros fill both up to a multiple of 64.
    """
    blocks_across = x.shape[1] // 128
    layout = interleave.word_layout(4)
    x = pad_to(x, 0, 64)

    def body(x: Ref, codes: Ref, scales: Ref) -> None:
        down = lax.div(block_index(), blocks_across)
        across = lax.rem(block_index(), blocks_across)
        rows = pl.ds(down * 64, 64)
        columns = pl.ds(across * 128, 128)
        tile = rounding.quantize_fp8(load(x.at[rows, columns], layout), layout)
        store(scales, (across, rows), tile.scales.astype(scales.dtype))
        store(codes, (rows, columns), tile.codes)

    outputs = (
        jax.ShapeDtypeStruct(x.shape, jnp.float8_e4m3fn),
        jax.ShapeDtypeStruct((blocks_across, len(x)), jnp.bfloat16),
    )
    kernel = launch(body, KernelName.QUANTIZE_ACTIVATIONS, outputs=outputs, blocks=len(x) // 64 * blocks_across)
    return kernel(x)
