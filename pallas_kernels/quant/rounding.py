"""Power-of-two scales inside a kernel, by the rule of the released arithmetic."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import MATRIX, by_row

FP8_LARGEST, FP8_FLOOR = 448.0, 1e-4


def exponent(amax: Float32[Array, "..."], largest: float, floor: float) -> Int32[Array, "..."]:
    """127 + ceil(log2(max(amax, floor) / largest))"""
    ratio = lax.bitcast_convert_type(jnp.maximum(amax, floor) * (1 / largest), jnp.int32)
    return jnp.minimum(jnp.maximum((ratio + 0x7FFFFF) >> 23, 1), 253)


def power(exponent: Int32[Array, "..."]) -> Float32[Array, "..."]:
    return lax.bitcast_convert_type(exponent << 23, jnp.float32)


def to_bfloat16(x: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Rounds a vector, or a matrix in wgmma's layout."""
    if target.interpreting():
        return lax.reduce_precision(x, 8, 7)
    if x.ndim == 1:
        return x.astype(jnp.bfloat16).astype(jnp.float32)
    # The casts would convert the values one by one, at an eighth of the rate.
    count = x.size // 128
    text = ".reg .b32 pair;" + "".join(
        f"\ncvt.rn.bf16x2.f32 pair, ${count + i + 1}, ${count + i};"
        f"shl.b32 ${i}, pair, 16; and.b32 ${i + 1}, pair, -65536;"
        for i in range(0, count, 2)
    )
    return ptx.asm(text, ptx.Registers(x, MATRIX), returns=plgpu.ShapeDtypeStruct(x.shape, x.dtype, MATRIX), pure=True)


def swiglu(gate: Float32[Array, "..."], up: Float32[Array, "..."], limit: float) -> Float32[Array, "..."]:
    """silu(min(gate, limit)) · clip(up, ±limit), of products that are first rounded to bfloat16."""
    gate, up = to_bfloat16(gate), to_bfloat16(up)
    if limit:
        gate, up = jnp.minimum(gate, limit), jnp.minimum(jnp.maximum(up, -limit), limit)
    return gate * (1 / (1 + jnp.exp(-gate))) * up


def to_fp8(x: BFloat16[Array, "64 128"], layout: Any) -> tuple[Array, Float32[Array, " 64"]]:
    """The codes of a linear's input, and each row's scale."""
    x = x.astype(jnp.float32)
    own = exponent(jnp.abs(x).max(axis=1), FP8_LARGEST, FP8_FLOOR)
    return (x * plgpu.layout_cast(by_row(power(254 - own), 128), layout)).astype(jnp.float8_e4m3fn), power(own)


def to_fp4(x: Float32[Array, "..."]) -> tuple[Float32[Array, "..."], Int32[Array, "..."]]:
    """Values within ±6 rounded to E2M1, ties to even, and their codes. Hopper has no such cast."""
    size, code, value = jnp.abs(x), jnp.zeros_like(x, jnp.int32), jnp.zeros_like(x)
    grid = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
    for n in range(1, 8):
        midway = (grid[n - 1] + grid[n]) / 2
        reached = size > midway if n % 2 else size >= midway
        code, value = jnp.where(reached, n, code), jnp.where(reached, float(grid[n]), value)
    negative = lax.bitcast_convert_type(x, jnp.int32) < 0
    return jnp.where(negative, -value, value), jnp.where(negative, code + 8, code)
