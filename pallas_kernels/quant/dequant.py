"""Dequantizes 64 rows of weights or keys in registers, where they become wgmma's left operand. This is exact.

The columns come out in another order than they are stored in, so the other operand must go through `interleave`.
Results in bfloat16 are too small by `unpack.UNIT`.

Where the codes are in shared memory, `tile` is 64 swizzled rows of 128 bytes. With FP4 that is 8 blocks of 32 values.
TMA copies no less than 16 bytes of a row, so `exponents` has 16 for each row, and this tile's 8 start at
`first_exponent`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Int8, Int32, Shaped

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.layouts import PER_ROW, bfloat16_tile
from pallas_kernels.mosaic.types import Ref, Scalar
from pallas_kernels.quant import interleave, unpack
from pallas_kernels.quant.rounding import scale_of

FP8_SPAN = 11
"""A row of FP4 fits normal FP8 numbers under one scale if none of its exponents is further below its largest."""
FP8_UNIT = 2.0**-6
"""That one scale is the row's largest times this."""


class FP4Words(NamedTuple):
    """64 rows of 128 FP4 values in registers. Each of a row's four threads holds one block of 32.

    In the interpreter these are the rows' bytes as they are stored.
    """

    codes: Int32[Array, "64 16"]
    exponents: Int32[Array, " 64"]
    """Each row's four, in one word."""


FP4_WORD_TYPES = {
    "codes": plgpu.ShapeDtypeStruct((64, 16), jnp.int32, interleave.word_layout(8)),
    "exponents": plgpu.ShapeDtypeStruct((64,), jnp.int32, PER_ROW),
}

# Word 2i + r is this thread's 4 bytes of the i-th next chunk of 16, in its upper (r = 0) or lower row.
_LOAD_WORDS = """
    ldmatrix.sync.aligned.m8n8.x4.shared.b16 {word0, word1, word2, word3}, [address];
    xor.b32 address, address, 32;"""
# The lower row's exponents are 128 bytes further on.
_LOCATE_EXPONENTS = """
    .reg .b32 exponent_address, exponents<2>;
    bfe.u32 row, thread, 2, 3;
    mad.lo.u32 row, warp, 16, row;
    mad.lo.u32 exponent_address, row, 16, $exponents;
    add.u32 exponent_address, exponent_address, $first_exponent;"""


def _locate_codes(run_bytes: int) -> str:
    """Returns PTX that points `address` at the 16 bytes of run `$run` of `$tile` that this lane names to ldmatrix."""
    return f"""{unpack.DECLARATIONS}
        .reg .b32 thread, warp, row, chunk, swizzle, offset, address, word<4>;
        mov.u32 thread, %tid.x;
        bfe.u32 warp, thread, 5, 2;
        and.b32 row, thread, 15;
        mad.lo.u32 row, warp, 16, row;
        mad.lo.u32 address, row, 128, $tile;
        bfe.u32 chunk, thread, 4, 1;
        and.b32 swizzle, thread, 7;
        xor.b32 chunk, chunk, swizzle;
        mad.lo.u32 address, chunk, 16, address;
        shl.b32 offset, $run, {run_bytes.bit_length() - 1};
        xor.b32 address, address, offset;"""


def fp4_to_bfloat16(tile: Ref, exponents: Ref, run: Scalar, first_exponent: Scalar) -> BFloat16[Array, "64 64"]:
    """Dequantizes the `run`-th 64 of the 256 columns of an FP4 tile in shared memory."""
    if target.interpreting():
        codes = lax.dynamic_slice_in_dim(tile[...], run * 32, 32, 1)
        return _plain_fp4(codes, lax.dynamic_slice_in_dim(exponents[...], first_exponent + 2 * run, 2, 1))
    text = _locate_codes(32) + _LOAD_WORDS + _LOCATE_EXPONENTS
    text += """
        .reg .b32 exponent;
        mad.lo.u32 exponent_address, $run, 2, exponent_address;
        ld.shared.u16 exponents0, [exponent_address];
        ld.shared.u16 exponents1, [exponent_address+128];"""
    for block, row in np.ndindex(2, 2):
        text += f"\nbfe.u32 exponent, exponents{row}, {8 * block}, 8;"
        text += unpack.set_factor("exponent", 4)
        text += unpack.fp4_word(f"word{2 * block + row}", [f"$out[{8 * block + 2 * j + row}]" for j in range(4)])
    return ptx.asm(
        text,
        tile=ptx.Shared(tile, swizzled=True),
        run=run,
        exponents=ptx.Shared(exponents),
        first_exponent=first_exponent,
        returns=bfloat16_tile(64),
    )


def fp8_to_bfloat16(tile: Ref, exponent: Scalar, run: Scalar) -> BFloat16[Array, "64 64"]:
    """Dequantizes the `run`-th 64 of the 128 columns of an FP8 tile in shared memory, all under one `exponent`."""
    if target.interpreting():
        codes = lax.dynamic_slice_in_dim(tile[...], run * 64, 64, 1)
        return _plain(codes.astype(jnp.float32), exponent, 8)
    text = _locate_codes(64) + unpack.set_factor("$exponent", 8)
    for chunk in range(4):
        if chunk % 2 == 0:
            text += _LOAD_WORDS
        for row in range(2):
            results = [f"$out[{4 * chunk + 2 * j + row}]" for j in range(2)]
            text += unpack.fp8_word(f"word{2 * (chunk % 2) + row}", results)
    return ptx.asm(text, tile=ptx.Shared(tile, swizzled=True), run=run, exponent=exponent, returns=bfloat16_tile(64))


def fp4_to_fp8(
    tile: Ref, exponents: Ref, run: Scalar, first_exponent: Scalar, row_max_exponent: Int32[Array, " 64"]
) -> Shaped[Array, "64 128"]:
    """Converts the `run`-th 128 of the 256 columns of an FP4 tile in shared memory to FP8, under one scale a row.

    That scale is `FP8_UNIT` times the one of `row_max_exponent`, the largest in the whole row of the weights.
    """
    if target.interpreting():
        of_run = lax.dynamic_slice_in_dim(exponents[...], first_exponent + 4 * run, 4, 1).astype(jnp.int32)
        factors = jnp.repeat(scale_of(127 + of_run - row_max_exponent[:, None]) / FP8_UNIT, 32, axis=1)
        values = unpack.fp4_values(lax.dynamic_slice_in_dim(tile[...], run * 64, 64, 1))
        return interleave.for_fp8((values * factors).astype(jnp.float8_e4m3fn))
    each_byte = 0x01010101
    text = _locate_codes(64) + _LOCATE_EXPONENTS
    text += """
        .reg .b32 octaves<2>, block_octaves, table_low, table_high, magnitudes, even_signs, signs;
        mad.lo.u32 exponent_address, $run, 4, exponent_address;"""
    for row in range(2):  # Each byte of `octaves` says how far a block's scale is above the least that is allowed.
        text += f"""
            ld.shared.b32 exponents{row}, [exponent_address+{128 * row}];
            mad.lo.u32 octaves{row}, $row_max_exponent[{row}], {-each_byte}, exponents{row};
            add.u32 octaves{row}, octaves{row}, {FP8_SPAN * each_byte};"""
    for block, row in np.ndindex(4, 2):
        word = f"word{2 * (block % 2) + row}"
        if block % 2 == 0 and row == 0:
            text += _LOAD_WORDS
        # The table lists the FP8 codes of the eight FP4 magnitudes under this block's scale. An octave adds 8 to each
        # but zero. Then prmt looks up four codes at once, with their nibbles as its selector.
        text += f"""
            prmt.b32 block_octaves, octaves{row}, 0, {0x4440 + block};
            mad.lo.u32 table_low, block_octaves, 0x08080800, 0x14100800;
            mad.lo.u32 table_high, block_octaves, 0x08080808, 0x24201C18;
            and.b32 magnitudes, {word}, 0x77777777;
            shl.b32 even_signs, {word}, 4;  // Each byte's top bit is now the sign of its low nibble."""
        for half, sign_selector in enumerate((0x5140, 0x7362)):
            result = f"$out[{4 * block + 2 * half + row}]"
            if half == 1:
                text += "\nshr.u32 magnitudes, magnitudes, 16;"
            text += f"""
                prmt.b32 {result}, table_low, table_high, magnitudes;
                prmt.b32 signs, even_signs, {word}, {sign_selector};
                lop3.b32 {result}, {result}, signs, 0x80808080, 0xF8;  // a | (b & c)"""
    return ptx.asm(
        text,
        tile=ptx.Shared(tile, swizzled=True),
        run=run,
        exponents=ptx.Shared(exponents),
        first_exponent=first_exponent,
        row_max_exponent=ptx.Registers(row_max_exponent, PER_ROW),
        returns=interleave.fp8_tile(128),
    )


def fp4_words_to_bfloat16(words: FP4Words) -> BFloat16[Array, "64 128"]:
    """Dequantizes FP4 that is in registers. The i-th 32 columns of the result come from word i of each block."""
    if target.interpreting():
        values = _plain_fp4(words.codes, words.exponents).reshape(64, 4, 4, 4, 2)
        return values.transpose(0, 3, 2, 1, 4).reshape(64, 128)
    text = f"""{unpack.DECLARATIONS}
        .reg .b32 thread, block, first_bit, exponent;
        mov.u32 thread, %tid.x;
        and.b32 block, thread, 3;
        shl.b32 first_bit, block, 3;"""
    for row in range(2):
        text += f"\nbfe.u32 exponent, $exponents[{row}], first_bit, 8;"
        text += unpack.set_factor("exponent", 4)
        for i in range(4):
            text += unpack.fp4_word(f"$codes[{4 * row + i}]", [f"$out[{8 * i + 2 * j + row}]" for j in range(4)])
    return ptx.asm(
        text,
        codes=ptx.Registers(words.codes, FP4_WORD_TYPES["codes"].layout),
        exponents=ptx.Registers(words.exponents, FP4_WORD_TYPES["exponents"].layout),
        returns=bfloat16_tile(128),
    )


def _plain_fp4(codes: Int8[Array, "64 bytes"], exponents: Shaped[Array, "64 blocks"]) -> BFloat16[Array, "64 k"]:
    return _plain(unpack.fp4_values(codes), jnp.repeat(exponents, 32, axis=1), 4)


def _plain(values: Array, exponents: Array, bits: int) -> BFloat16[Array, "64 k"]:
    """Scales and reorders values as the PTX does, for the interpreter."""
    scaled = values * scale_of(exponents.astype(jnp.int32)) / unpack.UNIT
    return interleave.for_bfloat16(scaled.astype(jnp.bfloat16), bits)
