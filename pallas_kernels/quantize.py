"""Power-of-two scales inside a kernel, by the rule of the released arithmetic."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

FP8_LARGEST, FP8_FLOOR = 448.0, 1e-4


def exponent(amax: Float32[Array, "..."], largest: float, floor: float) -> Int32[Array, "..."]:
    """127 + ceil(log2(max(amax, floor) / largest))"""
    ratio = lax.bitcast_convert_type(jnp.maximum(amax, floor) * (1 / largest), jnp.int32)
    return jnp.minimum(jnp.maximum((ratio + 0x7FFFFF) >> 23, 1), 253)


def power(exponent: Int32[Array, "..."]) -> Float32[Array, "..."]:
    return lax.bitcast_convert_type(exponent << 23, jnp.float32)


def to_bfloat16(x: Float32[Array, "..."]) -> Float32[Array, "..."]:
    return x.astype(jnp.bfloat16).astype(jnp.float32)
