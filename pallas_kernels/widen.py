"""Widens FP4 or FP8 codes, with their scales, to bfloat16 in registers, as wgmma's left operand. This is exact.

A thread takes whole 32-bit words of codes, so the columns come out in another order than they are stored in. The
other operand must be in that order too: see `interleave`.

The codes' bits are moved into place, which leaves each value too small by a fixed power of two, and one multiplication
applies that and the scale. For their product to fit bfloat16, results stay too small by `UNIT`. So scales from 2^-93
to 2^33 are exact, and a larger one gives inf.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Int32, Shaped

from pallas_kernels import ptx, target
from pallas_kernels.common import MATRIX, ROWS, Ref, swizzled
from pallas_kernels.quantize import power

UNIT = 2.0**32
_BIAS = {4: 126 - 32, 8: 120 - 32}


def interleave(x: Shaped[Array, "... k"], bits: int) -> Shaped[Array, "... k"]:
    """Reorders the last axis as widening codes of so many bits does."""
    runs, order = ((4, 2, 4), (0, 3, 1, 2)) if bits == 4 else ((4, 2, 2), (0, 2, 1, 3))
    return x.reshape(-1, *runs).transpose(order).reshape(x.shape)


def word_layout(bits: int) -> Any:
    """A thread holds the columns whose codes would make one word."""
    run = 32 // bits
    tiling = plgpu.Tiling(((64, 4 * run), (16, 4 * run), (8, 4 * run), (run,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1)


def interleave_registers(x: BFloat16[Array, "64 k"], bits: int) -> BFloat16[Array, "64 k"]:
    """`interleave`, from `word_layout` to wgmma's layout. No value changes threads."""
    if target.interpreting():
        return interleave(x, bits)
    count, words, text = x.shape[1] // 4, 16 // bits, ""
    for out in range(count):
        (tile, j), half = divmod(out // 2, words), out % 2
        first = count + (2 * tile + half) * words
        if bits == 4:
            text += f"prmt.b32 ${out}, ${first + j // 2}, ${first + 2 + j // 2}, {(0x5410, 0x7632)[j % 2]};\n"
        else:
            text += f"mov.b32 ${out}, ${first + j};\n"
    return ptx.asm(text, ptx.Registers(x, word_layout(bits)), returns=_matrix(x.shape[1]), pure=True)


def from_tile(tile: Ref, scales: Ref | Array, column: Array, first_scale: Array, bits: int) -> BFloat16[Array, "64 64"]:
    """The `column`-th run of 64 values of 64 swizzled rows of 128 bytes.

    FP4 takes 16 exponents for each row, of which this tile's start at `first_scale`. FP8 takes one exponent for all.
    """
    if target.interpreting():
        codes = lax.dynamic_slice_in_dim(tile[...], column * 8 * bits, 8 * bits, 1)
        if bits == 8:
            return _plain(codes.astype(jnp.float32), scales, bits)
        return _plain_fp4(codes, lax.dynamic_slice_in_dim(scales[...], first_scale + 2 * column, 2, 1))
    text = f"""
        {_TEMPORARIES} .reg .b32 lane, warp, at, row, w<4>, s0, s1;
        mov.u32 lane, %tid.x; bfe.u32 warp, lane, 5, 2; and.b32 row, lane, 15; mad.lo.u32 row, warp, 16, row;
        mad.lo.u32 row, row, 128, $16; bfe.u32 at, lane, 4, 1; and.b32 t, lane, 7; xor.b32 at, at, t;
        mad.lo.u32 row, at, 16, row; shl.b32 at, $17, {5 if bits == 4 else 6}; xor.b32 row, row, at;"""
    fetch = "\nldmatrix.sync.aligned.m8n8.x4.shared.b16 {w0, w1, w2, w3}, [row]; xor.b32 row, row, 32;"
    if bits == 4:
        text += f"{fetch} bfe.u32 at, lane, 2, 3; mad.lo.u32 at, warp, 16, at; mad.lo.u32 at, at, 16, $18;"
        text += "add.u32 at, at, $19; mad.lo.u32 at, $17, 2, at;"
        text += "ld.shared.u16 s0, [at]; ld.shared.u16 s1, [at+128];"
        for block, half in np.ndindex(2, 2):
            text += f"bfe.u32 t, s{half}, {8 * block}, 8; {_factor('t', bits)}"
            text += _fp4(f"w{2 * block + half}", [8 * block + 2 * j + half for j in range(4)])
        operands = ptx.Shared(scales), first_scale
    else:
        text += _factor("$18", bits)
        for run, half in np.ndindex(4, 2):
            text += fetch * (run % 2 == half == 0) + _fp8(f"w{2 * (run % 2) + half}", 4 * run + half)
        operands = (scales,)
    return ptx.asm(text, ptx.Shared(tile, swizzled(tile.dtype)), column, *operands, returns=_matrix(64))


WORDS = plgpu.ShapeDtypeStruct((64, 16), jnp.int32, word_layout(8)), plgpu.ShapeDtypeStruct((64,), jnp.int32, ROWS)
"""64 rows of 128 FP4 codes, of which each of four threads holds one block, and the word of each row's exponents."""


def from_words(codes: Array, exponents: Array) -> BFloat16[Array, "64 128"]:
    """The i-th run of 32 columns is made of the i-th word of each block."""
    if target.interpreting():
        values = _plain_fp4(codes, exponents).reshape(64, 4, 4, 4, 2)
        return values.transpose(0, 3, 2, 1, 4).reshape(64, 128)
    text = f"{_TEMPORARIES} .reg .b32 at; mov.u32 at, %tid.x; and.b32 at, at, 3; shl.b32 at, at, 3;"
    for half in range(2):
        text += f"bfe.u32 t, ${40 + half}, at, 8; {_factor('t', 4)}"
        for i in range(4):
            text += _fp4(f"${32 + 4 * half + i}", [8 * i + 2 * j + half for j in range(4)])
    operands = (ptx.Registers(x, kind.layout) for x, kind in zip((codes, exponents), WORDS, strict=True))
    return ptx.asm(text, *operands, returns=_matrix(128))


def _plain_fp4(codes: Shaped[Array, "64 bytes"], exponents: Shaped[Array, "64 blocks"]) -> BFloat16[Array, "64 k"]:
    nibbles = lax.collapse(jnp.stack([codes & 15, codes >> 4 & 15], axis=2).astype(jnp.int32), 1)
    size = nibbles & 7
    values = jnp.where(size < 2, size / 2, power(126 + size // 2) * (1 + size % 2 / 2)) * (1 - nibbles // 8 * 2)
    return _plain(values, jnp.repeat(exponents, 32, axis=1), 4)


def _plain(values: Array, exponents: Int32[Array, "..."], bits: int) -> Array:
    return interleave((values * power(exponents.astype(jnp.int32)) / UNIT).astype(jnp.bfloat16), bits)


def _matrix(columns: int) -> Any:
    return plgpu.ShapeDtypeStruct((64, columns), jnp.bfloat16, MATRIX)


_TEMPORARIES = ".reg .b32 t, u, factor;"


def _factor(exponent: str, bits: int) -> str:
    """A pair of bfloat16 powers of two."""
    bias, pair = _BIAS[bits], 0x00800080
    return f"\nmin.u32 t, {exponent}, {255 - bias}; mad.lo.u32 factor, t, {pair}, {bias * pair};"


def _fp4(word: str, results: list[int]) -> str:
    """Result j pairs nibbles j and j + 4. A product copies a nibble to both the sign's place and the exponent's."""
    text = f"\nshr.u32 u, {word}, 8;"
    for j, result in enumerate(results):
        mask, copies = (0x000F000F, 0x1040) if j % 2 == 0 else (0x00F000F0, 0x0104)
        text += f"""
            and.b32 t, {word if j < 2 else "u"}, {mask}; mul.lo.u32 t, t, {copies}; and.b32 t, t, 0x81C081C0;
            mul.rn.bf16x2 ${result}, t, factor;"""
    return text


def _fp8(word: str, first: int) -> str:
    return "".join(f"{fp8_pair(word, pair)} mul.rn.bf16x2 ${first + 2 * pair}, t, factor;" for pair in range(2))


def fp8_pair(word: str, pair: int) -> str:
    """Leaves two codes of a word in `t`, as bfloat16 values that are too small by 2^120."""
    return f"\nprmt.b32 t, {word}, 0, {(0x9180, 0xB3A2)[pair]}; shl.b32 t, t, 4; and.b32 t, t, 0x87F087F0;"
