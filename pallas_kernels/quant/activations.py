"""Rounds a linear's input to FP8, with a scale for each 128, in one pass."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, BFloat16, Float32, Shaped

from pallas_kernels.mosaic.common import Ref, launch, load, pad_to, store
from pallas_kernels.quant import dequant, rounding


@functools.partial(jax.jit, static_argnames="interleaved")  # So that XLA sees two linears' calls as one.
def to_fp8(
    x: BFloat16[Array, "t d"], interleaved: bool = False
) -> tuple[Shaped[Array, "t d"], Float32[Array, "d/128 t"]]:
    """The codes, in the order of `dequant.interleave_fp8` if asked, and the scales, transposed."""
    tokens, runs, layout = len(x), x.shape[1] // 128, dequant.word_layout(4)
    x = pad_to(x, 0, 64)

    def body(x: Ref, codes: Ref, scales: Ref) -> None:
        tile, run = lax.div(lax.axis_index("block"), runs), lax.rem(lax.axis_index("block"), runs)
        rows, columns = pl.ds(tile * 64, 64), pl.ds(run * 128, 128)
        own, scale = rounding.to_fp8(load(x.at[rows, columns], layout), layout)
        store(scales, (run, rows), scale)
        store(codes, (rows, columns), dequant.interleave_fp8_registers(own) if interleaved else own)

    results = jax.ShapeDtypeStruct(x.shape, jnp.float8_e4m3fn), jax.ShapeDtypeStruct((runs, len(x)), jnp.float32)
    codes, scales = launch(body, results, (), len(x) // 64 * runs, 1, "to_fp8")(x)
    return codes[:tokens], scales[:, :tokens]
