"""The workload of the FP8 linear."""

import functools

import jax
import jax.numpy as jnp

from dsv4_jax.bench.measure import BYTES_PER_SECOND, FP8_FLOPS, Workload
from dsv4_jax.layers.linear import packed_normal
from dsv4_jax.ops.linear import FEW, linear
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, FP8_WEIGHTS, quantize

_TOLERANCE = 2e-3  # Half a bfloat16 step, if every result were rounded the other way.


def queries(tokens: int, width: int = 1024, out: int = 32768) -> Workload:
    """Returns `wq_b`, the queries' up projection, of an input that is quantized already."""
    x = quantize(jax.random.normal(jax.random.key(0), (tokens, width), jnp.bfloat16), FP8_ACTIVATIONS)
    if tokens <= FEW:  # The GEMV takes bfloat16, and rounds it as it reads it.
        x = x.dequantize(jnp.bfloat16)
    weight = packed_normal(jax.random.key(1), width**-0.5, (out, width), FP8_WEIGHTS)

    flops = 2 * tokens * width * out
    bytes_moved = width * out + 2 * tokens * out  # The weights in FP8, and the result in bfloat16.
    floor = max(flops / FP8_FLOPS, bytes_moved / BYTES_PER_SECOND)
    return Workload(functools.partial(linear, inputs=FP8_ACTIVATIONS), (x, weight), floor, _TOLERANCE)
