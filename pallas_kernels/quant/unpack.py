"""Pieces of PTX that turn a word of FP4 or FP8 codes into pairs of bfloat16. This is exact.

Hopper has no such cast. A code's sign, exponent and fraction are moved into those of a bfloat16, which leaves its value
too small by the difference of the formats' biases: by 2^126 for FP4 and 2^120 for FP8. One multiplication by `factor`
then makes up for that and applies the block's scale. For `factor` to fit bfloat16, results stay too small by `UNIT`,
which the kernel multiplies back in after its sum. So scales from 2^-93 to 2^33 are exact, and a larger one gives inf.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int8

from pallas_kernels.quant.rounding import scale_of

UNIT = 2.0**32
EXPONENT_TO_PAIR = 0x00800080
"""An exponent times this is a pair of bfloat16 that both equal its scale."""
DECLARATIONS = "\n.reg .b32 factor, pair, shifted, clamped;"
"""The registers that the pieces use. A statement needs this once, before any of them."""
_FACTOR_BIAS = {4: 126 - 32, 8: 120 - 32}


def set_factor(exponent: str, bits: int) -> str:
    """Returns PTX that sets `factor` for codes of 4 or 8 `bits`, from the register `exponent`."""
    bias = _FACTOR_BIAS[bits]
    return f"""
        min.u32 clamped, {exponent}, {255 - bias};
        mad.lo.u32 factor, clamped, {EXPONENT_TO_PAIR}, {bias * EXPONENT_TO_PAIR};"""


def fp4_word(word: str, results: Sequence[str]) -> str:
    """Returns PTX that dequantizes the 8 codes in the register `word`. `results[j]` gets its nibbles j and j + 4."""
    text = f"\nshr.u32 shifted, {word}, 8;"
    for j, result in enumerate(results):
        mask, two_shifts = (0x000F000F, 0x1040) if j % 2 == 0 else (0x00F000F0, 0x0104)
        text += f"""
            and.b32 pair, {word if j < 2 else "shifted"}, {mask};
            mul.lo.u32 pair, pair, {two_shifts};  // Copies each nibble to bits 12 to 15, and to bits 6 to 9.
            and.b32 pair, pair, 0x81C081C0;       // Keeps the first copy's sign and the rest of the second.
            mul.rn.bf16x2 {result}, pair, factor;"""
    return text


def fp8_word(word: str, results: Sequence[str], strided: bool = False) -> str:
    """Returns PTX that dequantizes the 4 codes in the register `word` into two `results`, paired as by `fp8_pair`."""
    text = ""
    for j, result in enumerate(results):
        text += fp8_pair(word, j, strided)
        text += f"\nmul.rn.bf16x2 {result}, pair, factor;"
    return text


def fp8_pair(word: str, j: int, strided: bool = False) -> str:
    """Returns PTX that leaves two FP8 codes in `pair`, as bfloat16 values that are too small by 2^120.

    Args:
        word: The register that has four codes.
        j: Which pair, 0 or 1.
        strided: Whether the pair is the bytes j and j + 2, and not 2j and 2j + 1.
    """
    selectors = (0xA280, 0xB391) if strided else (0x9180, 0xB3A2)
    return f"""
        prmt.b32 pair, {word}, 0, {selectors[j]};  // Extends each byte's sign to 16 bits.
        shl.b32 pair, pair, 4;
        and.b32 pair, pair, 0x87F087F0;"""


def fp4_values(codes: Int8[Array, "rows bytes"]) -> Float32[Array, "rows 2*bytes"]:
    """Returns the unscaled values of packed FP4 codes, low nibble first, for the interpreter's twins."""
    nibbles = lax.collapse(jnp.stack([codes & 15, codes >> 4 & 15], axis=2).astype(jnp.int32), 1)
    unsigned = nibbles & 7
    normal = scale_of(126 + unsigned // 2) * (1 + unsigned % 2 / 2)
    return jnp.where(unsigned < 2, unsigned / 2, normal) * jnp.where(nibbles < 8, 1, -1)
