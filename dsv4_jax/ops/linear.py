"""y = x Wᵀ, for a weight that may be packed."""

import functools

import jax
from jaxtyping import Array, Float

from dsv4_jax.formats.blocks import Format, Packed, dequantize, fake_quantize
from dsv4_jax.ops.common import einsum

Weight = Packed | Float[Array, "... out in"]


@functools.partial(jax.jit, static_argnames="inputs")
def golden(x: Float[Array, "... in"], weight: Weight, inputs: Format | None) -> Float[Array, "... out"]:
    """`x` is first rounded to the format `inputs`."""
    return einsum("...i,oi->...o", fake_quantize(x, inputs), dequantize(weight, x.dtype)).astype(x.dtype)


@jax.jit
def grouped_golden(x: Float[Array, "t groups in"], weight: Weight) -> Float[Array, "t out"]:
    """Each group of inputs goes through its own run of the weight's rows. `x` is not rounded."""
    blocks = dequantize(weight, x.dtype).reshape(x.shape[1], -1, x.shape[2])
    return einsum("tgi,goi->tgo", x, blocks).astype(x.dtype).reshape(len(x), -1)
