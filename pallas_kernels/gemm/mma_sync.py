"""Products that each warp makes on its own, from operands that go from memory straight to registers.

Thread t of a warp holds 32 values of row t / 4 of each operand, so four neighbours hold 128 of a row. Which ones does
not matter while both operands agree. A `Held` is the threads' words; in the interpreter it is their values.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from pallas_kernels import target
from pallas_kernels.mosaic import ptx, vectors
from pallas_kernels.mosaic.common import Ref
from pallas_kernels.quant import dequant, rounding

Held = Any
Each = Int32[Array, " 128"]
"""A number for each thread."""
Products = Float32[Array, " 512"]
"""16 rows by 8 tokens for each warp. Number i is of row i / 16 + 8 · (i / 2 % 2) and token i / 4 % 4 · 2 + i % 2."""


def _asm(text: str, *operands: Any, words: int, dtype: Any = jnp.int32, pure: bool = True) -> Array:
    held = (x if isinstance(x, ptx.Global) else ptx.Registers(x, vectors.layout(len(x))) for x in operands)
    return ptx.asm(text, *held, returns=vectors.like(128 * words, dtype), pure=pure)


def fetch(table: Ref, first: Each, offsets: Sequence[int], once: bool = False) -> Held:
    """16 bytes from each of these places after `first`, in the flattened table. What is read `once` is not cached."""
    size = table.dtype.itemsize
    if target.interpreting():
        places = [first[:, None] + offset + jnp.arange(16 // size) for offset in offsets]
        return table[...].ravel()[jnp.concatenate(places, axis=1)]
    words, hint = 4 * len(offsets), ".L1::no_allocate.L2::256B" * once
    text = f".reg .b64 at; mad.wide.u32 at, ${words + 1}, {size}, ${words};"
    for i, offset in enumerate(offsets):
        four = ", ".join(f"${4 * i + j}" for j in range(4))
        text += f"\nld.global.nc{hint}.v4.b32 {{{four}}}, [at+{size * offset}];"
    return _asm(text, ptx.Global(table), first, words=words, pure=False)


def widened(codes: Held, exponent: Each, bits: int) -> Held:
    """FP4 or FP8 as bfloat16, too small by `dequant.UNIT`."""
    if target.interpreting():
        values = dequant.fp4_values(codes) if bits == 4 else codes.astype(jnp.float32)
        return values * rounding.power(exponent)[:, None] / dequant.UNIT
    text = dequant.TEMPORARIES + dequant.factor_of(f"${16 + bits}", bits)
    for i in range(bits):
        if bits == 4:
            text += dequant.fp4_pairs(f"${16 + i}", [4 * i + j for j in range(4)])
        else:
            text += dequant.fp8_pairs(f"${16 + i}", 2 * i)
    return _asm(text, codes, exponent, words=16)


def in_order_of_fp4(x: Held) -> Held:
    if target.interpreting():
        return x
    text = "".join(
        f"\nprmt.b32 ${4 * i + j}, ${16 + 4 * i + j // 2}, ${18 + 4 * i + j // 2}, {(0x5410, 0x7632)[j % 2]};"
        for i, j in np.ndindex(4, 4)
    )
    return _asm(text, x, words=16)


def rounded(x: Held) -> Held:
    """To FP8 under one scale for each 128, in bfloat16.

    Adding 24 times a value's power of two leaves room for three bits of its fraction, and subtracting that is exact.
    """
    if target.interpreting():
        amax = jnp.abs(x).max(axis=1).astype(jnp.float32)
    else:
        text = ".reg .b32 t; mov.b32 $0, $1;" + "".join(f"max.xorsign.abs.bf16x2 $0, $0, ${i};" for i in range(2, 17))
        text += "shl.b32 t, $0, 16; max.xorsign.abs.bf16x2 $0, $0, t; and.b32 $0, $0, 0x7FFF0000;"
        amax = _asm(text, x, words=1, dtype=jnp.float32)
    for mask in (1, 2):
        amax = jnp.maximum(amax, vectors.exchange(amax, mask))
    exponent = rounding.exponent(amax, rounding.FP8_LARGEST, rounding.FP8_FLOOR)
    if target.interpreting():
        scale = rounding.power(exponent)[:, None]
        return (x / scale).astype(jnp.float8_e4m3fn).astype(jnp.float32) * scale
    text = ".reg .b32 t, up, down; mov.b32 up, 0x41C041C0; mov.b32 down, 0xC1C0C1C0;"
    for i in range(16):
        text += f"""
            and.b32 t, ${16 + i}, 0x7F807F80; max.bf16x2 t, t, $32;
            fma.rn.bf16x2 ${i}, t, up, ${16 + i}; fma.rn.bf16x2 ${i}, t, down, ${i};"""
    return _asm(text, x, (exponent - 6) * 0x00800080, words=16)  # Below 2^-6 of the scale, FP8 is subnormal.


def add_product(total: Products, upper: Held, lower: Held, x: Held) -> Products:
    """`upper` and `lower` are 8 rows of weights each, and `x` is 8 tokens."""
    if target.interpreting():
        upper, lower, x = (own.astype(jnp.float32).reshape(4, 8, 128) for own in (upper, lower, x))
        products = jnp.einsum("hwrk,wqck->wrqhc", jnp.stack([upper, lower]), x.reshape(4, 4, 2, 128))
        return total + products.ravel()
    text = "".join(f"mov.b32 ${i}, ${4 + i};" for i in range(4))
    for i in range(0, 16, 2):
        text += f"""
            mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {{$0, $1, $2, $3}},
                {{${8 + i}, ${24 + i}, ${9 + i}, ${25 + i}}}, {{${40 + i}, ${41 + i}}}, {{$0, $1, $2, $3}};"""
    return _asm(text, total, upper, lower, x, words=4, dtype=jnp.float32, pure=False)
