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

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import MATRIX, ROWS, Ref, swizzled
from pallas_kernels.quant.rounding import power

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
    return ptx.asm(text, ptx.Registers(x, word_layout(bits)), returns=matrix(x.shape[1]), pure=True)


def from_tile(tile: Ref, scales: Ref | Array, column: Array, first_scale: Array, bits: int) -> BFloat16[Array, "64 64"]:
    """The `column`-th run of 64 values of 64 swizzled rows of 128 bytes.

    FP4 takes 16 exponents for each row, of which this tile's start at `first_scale`. FP8 takes one exponent for all.
    """
    if target.interpreting():
        codes = lax.dynamic_slice_in_dim(tile[...], column * 8 * bits, 8 * bits, 1)
        if bits == 8:
            return _plain(codes.astype(jnp.float32), scales, bits)
        return _plain_fp4(codes, lax.dynamic_slice_in_dim(scales[...], first_scale + 2 * column, 2, 1))
    text = _places(5 if bits == 4 else 6)
    if bits == 4:
        text += _FETCH + _EXPONENTS
        text += "mad.lo.u32 at, $17, 2, at;"
        text += "ld.shared.u16 s0, [at]; ld.shared.u16 s1, [at+128];"
        for block, half in np.ndindex(2, 2):
            text += f"bfe.u32 t, s{half}, {8 * block}, 8; {factor_of('t', bits)}"
            text += fp4_pairs(f"w{2 * block + half}", [8 * block + 2 * j + half for j in range(4)])
        operands = ptx.Shared(scales), first_scale
    else:
        text += factor_of("$18", bits)
        for run, half in np.ndindex(4, 2):
            text += _FETCH * (run % 2 == half == 0) + fp8_pairs(f"w{2 * (run % 2) + half}", 4 * run + half, step=2)
        operands = (scales,)
    return ptx.asm(text, ptx.Shared(tile, swizzled(tile.dtype)), column, *operands, returns=matrix(64))


FP8_SPAN, FP8_UNIT = 11, 2.0**-6
"""FP4 widens to normal FP8 numbers under one scale, which is `FP8_UNIT` times the largest, if no scale is more than
`FP8_SPAN` octaves below that."""


def interleave_fp8(x: Shaped[Array, "... k"]) -> Shaped[Array, "... k"]:
    """Reorders the last axis as `fp8_from_tile` does."""
    return x.reshape(-1, 4, 2, 4).swapaxes(1, 2).reshape(x.shape)


def interleave_fp8_registers(x: Shaped[Array, "64 k"]) -> Shaped[Array, "64 k"]:
    """`interleave_fp8`, from `word_layout(4)` to wgmma's layout for bytes."""
    if target.interpreting():
        return interleave_fp8(x)
    count = x.shape[1] // 8
    text = "".join(f"mov.b32 ${i}, ${count + (i & ~3 | i >> 1 & 1 | i << 1 & 2)};" for i in range(count))
    return ptx.asm(text, ptx.Registers(x, word_layout(4)), returns=_bytes(x.shape[1]), pure=True)


def fp8_from_tile(tile: Ref, scales: Ref, column: Array, first_scale: Array, top: Int32[Array, " 64"]) -> Array:
    """The `column`-th run of 128 FP4 values as FP8, for rows whose largest exponents are `top`. See `from_tile`."""
    if target.interpreting():
        exponents = lax.dynamic_slice_in_dim(scales[...], first_scale + 4 * column, 4, 1).astype(jnp.int32)
        factors = jnp.repeat(power(127 + exponents - top[:, None]) / FP8_UNIT, 32, axis=1)
        values = fp4_values(lax.dynamic_slice_in_dim(tile[...], column * 64, 64, 1))
        return interleave_fp8((values * factors).astype(jnp.float8_e4m3fn))
    text = _places(6) + _EXPONENTS + "mad.lo.u32 at, $17, 4, at; .reg .b32 low, high;"
    for half in range(2):
        text += f"""
            ld.shared.b32 s{half}, [at+{128 * half}];
            mad.lo.u32 s{half}, ${20 + half}, {-0x01010101}, s{half};
            add.u32 s{half}, s{half}, {FP8_SPAN * 0x01010101};"""
    # `low` and `high` list the eight magnitudes under this block's scale, and the codes pick from them.
    for block, half in np.ndindex(4, 2):
        word = f"w{2 * (block % 2) + half}"
        text += _FETCH * (block % 2 == half == 0)
        text += f"""
            prmt.b32 t, s{half}, 0, {0x4440 + block}; mad.lo.u32 low, t, 0x08080800, 0x14100800;
            mad.lo.u32 high, t, 0x08080808, 0x24201C18; and.b32 u, {word}, 0x77777777; shl.b32 factor, {word}, 4;"""
        for upper, signs in enumerate((0x5140, 0x7362)):
            result = f"${4 * block + 2 * upper + half}"
            text += f"""{"shr.u32 u, u, 16;" * upper}
                prmt.b32 {result}, low, high, u; prmt.b32 t, factor, {word}, {signs};
                lop3.b32 {result}, {result}, t, 0x80808080, 0xF8;"""
    operands = ptx.Shared(tile, swizzled(tile.dtype)), column, ptx.Shared(scales), first_scale, ptx.Registers(top, ROWS)
    return ptx.asm(text, *operands, returns=_bytes(128))


def _bytes(columns: int) -> Any:
    return plgpu.ShapeDtypeStruct((64, columns), jnp.float8_e4m3fn, plgpu.Layout.WGMMA_8BIT)


WORDS = plgpu.ShapeDtypeStruct((64, 16), jnp.int32, word_layout(8)), plgpu.ShapeDtypeStruct((64,), jnp.int32, ROWS)
"""64 rows of 128 FP4 codes, of which each of four threads holds one block, and the word of each row's exponents."""


def from_words(codes: Array, exponents: Array) -> BFloat16[Array, "64 128"]:
    """The i-th run of 32 columns is made of the i-th word of each block."""
    if target.interpreting():
        values = _plain_fp4(codes, exponents).reshape(64, 4, 4, 4, 2)
        return values.transpose(0, 3, 2, 1, 4).reshape(64, 128)
    text = f"{TEMPORARIES} .reg .b32 at; mov.u32 at, %tid.x; and.b32 at, at, 3; shl.b32 at, at, 3;"
    for half in range(2):
        text += f"bfe.u32 t, ${40 + half}, at, 8; {factor_of('t', 4)}"
        for i in range(4):
            text += fp4_pairs(f"${32 + 4 * half + i}", [8 * i + 2 * j + half for j in range(4)])
    operands = (ptx.Registers(x, kind.layout) for x, kind in zip((codes, exponents), WORDS, strict=True))
    return ptx.asm(text, *operands, returns=matrix(128))


def fp4_values(codes: Shaped[Array, "64 bytes"]) -> Array:
    nibbles = lax.collapse(jnp.stack([codes & 15, codes >> 4 & 15], axis=2).astype(jnp.int32), 1)
    size = nibbles & 7
    return jnp.where(size < 2, size / 2, power(126 + size // 2) * (1 + size % 2 / 2)) * (1 - nibbles // 8 * 2)


def _plain_fp4(codes: Shaped[Array, "64 bytes"], exponents: Shaped[Array, "64 blocks"]) -> BFloat16[Array, "64 k"]:
    return _plain(fp4_values(codes), jnp.repeat(exponents, 32, axis=1), 4)


def _plain(values: Array, exponents: Int32[Array, "..."], bits: int) -> Array:
    return interleave((values * power(exponents.astype(jnp.int32)) / UNIT).astype(jnp.bfloat16), bits)


def matrix(columns: int) -> Any:
    return plgpu.ShapeDtypeStruct((64, columns), jnp.bfloat16, MATRIX)


TEMPORARIES = ".reg .b32 t, u, factor;"
_FETCH = "\nldmatrix.sync.aligned.m8n8.x4.shared.b16 {w0, w1, w2, w3}, [row]; xor.b32 row, row, 32;"
"""A word of each of this thread's two rows, from the next 16 bytes and from those after them."""
_EXPONENTS = "bfe.u32 at, lane, 2, 3; mad.lo.u32 at, warp, 16, at; mad.lo.u32 at, at, 16, $18; add.u32 at, at, $19;"


def _places(shift: int) -> str:
    """Points `row` at byte `$17 << shift` of the row of the tile $16 that this thread names to ldmatrix."""
    return f"""
        {TEMPORARIES} .reg .b32 lane, warp, at, row, w<4>, s0, s1;
        mov.u32 lane, %tid.x; bfe.u32 warp, lane, 5, 2; and.b32 row, lane, 15; mad.lo.u32 row, warp, 16, row;
        mad.lo.u32 row, row, 128, $16; bfe.u32 at, lane, 4, 1; and.b32 t, lane, 7; xor.b32 at, at, t;
        mad.lo.u32 row, at, 16, row; shl.b32 at, $17, {shift}; xor.b32 row, row, at;"""


def factor_of(exponent: str, bits: int) -> str:
    """A pair of bfloat16 powers of two."""
    bias, pair = _BIAS[bits], 0x00800080
    return f"\nmin.u32 t, {exponent}, {255 - bias}; mad.lo.u32 factor, t, {pair}, {bias * pair};"


def fp4_pairs(word: str, results: list[int]) -> str:
    """Result j pairs nibbles j and j + 4. A product copies a nibble to both the sign's place and the exponent's."""
    text = f"\nshr.u32 u, {word}, 8;"
    for j, result in enumerate(results):
        mask, copies = (0x000F000F, 0x1040) if j % 2 == 0 else (0x00F000F0, 0x0104)
        text += f"""
            and.b32 t, {word if j < 2 else "u"}, {mask}; mul.lo.u32 t, t, {copies}; and.b32 t, t, 0x81C081C0;
            mul.rn.bf16x2 ${result}, t, factor;"""
    return text


def fp8_pairs(word: str, first: int, step: int = 1, apart: bool = False) -> str:
    """Results `first` and `first + step`, scaled by `factor`."""
    return "".join(f"{fp8_pair(word, i, apart)} mul.rn.bf16x2 ${first + step * i}, t, factor;" for i in range(2))


def fp8_pair(word: str, pair: int, apart: bool = False) -> str:
    """Leaves two codes of a word in `t`, as bfloat16 values that are too small by 2^120: neighbours, or not."""
    pick = ((0xA280, 0xB391) if apart else (0x9180, 0xB3A2))[pair]
    return f"\nprmt.b32 t, {word}, 0, {pick}; shl.b32 t, t, 4; and.b32 t, t, 0x87F087F0;"
