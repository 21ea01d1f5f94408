"""Products that each warp makes by itself with mma.sync, from operands that go from memory straight to registers.

A `Fragment` is 8 rows by 128 columns for each warp. Lane l holds 32 values of row l / 4, so four neighbours hold a row.
Which columns a lane holds does not matter, as long as both operands agree.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from pallas_kernels import target
from pallas_kernels.mosaic import ptx, vectors
from pallas_kernels.mosaic.types import PerThread, Ref
from pallas_kernels.quant import interleave, rounding, unpack

Fragment = Array
"""A vector of the threads' words. In the interpreter it is their values, as [128 threads, 32]."""
Products = Float32[Array, " 512"]
"""16 rows by 8 tokens for each warp, whose i-th is of row i / 16 + 8 · (i / 2 % 2), token i / 4 % 4 · 2 + i % 2."""
_WORDS = 16
"""What a thread holds of a fragment in bfloat16."""


def load(table: Ref, first: PerThread, offsets: Sequence[int], streaming: bool = False) -> Fragment:
    """Loads 16 bytes from each of several places, in each thread.

    Args:
        table: In global memory, taken as flat.
        first: Each thread's first element.
        offsets: The places, in elements after that.
        streaming: Whether the data is read only once. It then skips the L1 cache, and L2 fetches 256 bytes at a time.

    Returns:
        What was loaded, in the order of `offsets`.
    """
    itemsize = table.dtype.itemsize
    if target.interpreting():
        places = [first[:, None] + offset + jnp.arange(16 // itemsize) for offset in offsets]
        return table[...].ravel()[jnp.concatenate(places, axis=1)]
    hints = ".L1::no_allocate.L2::256B" if streaming else ""
    text = f"""
        .reg .b64 address;
        mad.wide.u32 address, $first, {itemsize}, $table;"""
    for i, offset in enumerate(offsets):
        words = ptx.vector("out", range(4 * i, 4 * i + 4))
        text += f"\nld.global.nc{hints}.v4.b32 {words}, [address+{itemsize * offset}];"
    result = vectors.register_type(128 * 4 * len(offsets), jnp.int32)
    return ptx.asm(text, table=ptx.Global(table), first=vectors.operand(first), returns=result)


def dequantize(codes: Fragment, exponent: PerThread, bits: int) -> Fragment:
    """Turns codes of 4 or 8 `bits` into bfloat16 that is too small by `unpack.UNIT`, under each thread's `exponent`."""
    if target.interpreting():
        values = unpack.fp4_values(codes) if bits == 4 else codes.astype(jnp.float32)
        return values * rounding.scale_of(exponent)[:, None] / unpack.UNIT
    unpack_word = unpack.fp4_word if bits == 4 else unpack.fp8_word
    pairs = 16 // bits  # In a word of codes.
    text = unpack.DECLARATIONS + unpack.set_factor("$exponent", bits)
    for i in range(_WORDS // pairs):
        text += unpack_word(f"$codes[{i}]", [f"$out[{pairs * i + j}]" for j in range(pairs)])
    return _to_fragment(text, codes=codes, exponent=exponent)


def interleave_for_fp4(x: Fragment) -> Fragment:
    """Pairs the values j and j + 4 of every 8, as `dequantize` does with FP4."""
    if target.interpreting():
        return x
    text = ""
    for run, j in np.ndindex(4, 4):
        low = 4 * run + j // 2
        text += f"prmt.b32 $out[{4 * run + j}], $x[{low}], $x[{low + 2}], {interleave.PAIR_SELECTORS[j % 2]};\n"
    return _to_fragment(text, x=x)


def fp8_exponent(x: Fragment) -> PerThread:
    """Returns the exponent of the scale under which each thread's row of 128 activations is rounded to FP8."""
    amax = _thread_amax(x)
    for mask in (1, 2):
        amax = jnp.maximum(amax, vectors.shuffle_xor(amax, mask))
    return rounding.scale_exponent(amax, rounding.FP8_MAX, rounding.FP8_AMAX_FLOOR)


def round_to_fp8(x: Fragment) -> Fragment:
    """Rounds each row of 128 activations to FP8 under a scale of its own, and keeps the result in bfloat16."""
    exponent = fp8_exponent(x)
    if target.interpreting():
        scale = rounding.scale_of(exponent)[:, None]
        return (x / scale).astype(jnp.float8_e4m3fn).astype(jnp.float32) * scale
    # Adding 24 times a value's power of two leaves room for just three bits of its fraction, and subtracting that again
    # is exact. Below 2^-6 of the scale FP8 is subnormal, and its steps get no finer.
    text = """
        .reg .b32 power, plus_24, minus_24;
        mov.b32 plus_24, 0x41C041C0;
        mov.b32 minus_24, 0xC1C0C1C0;"""
    for i in range(_WORDS):
        text += f"""
            and.b32 power, $x[{i}], 0x7F807F80;
            max.bf16x2 power, power, $least_normal;
            fma.rn.bf16x2 $out[{i}], power, plus_24, $x[{i}];
            fma.rn.bf16x2 $out[{i}], power, minus_24, $out[{i}];"""
    return _to_fragment(text, x=x, least_normal=(exponent - 6) * unpack.EXPONENT_TO_PAIR)


def add_product(acc: Products, upper: Fragment, lower: Fragment, x: Fragment) -> Products:
    """Returns `acc` plus the product of 16 rows of weights, 8 `upper` and 8 `lower`, with the 8 tokens `x`."""
    if target.interpreting():
        weights = jnp.stack([upper, lower]).astype(jnp.float32).reshape(2, 4, 8, 128)
        tokens = x.astype(jnp.float32).reshape(4, 4, 2, 128)
        return acc + jnp.einsum("hwrk,wqck->wrqhc", weights, tokens).ravel()
    out = ptx.vector("out", range(4))
    text = "".join(f"mov.b32 $out[{i}], $acc[{i}];\n" for i in range(4))
    for i in range(0, _WORDS, 2):
        left = f"{{$upper[{i}], $lower[{i}], $upper[{i + 1}], $lower[{i + 1}]}}"
        right = ptx.vector("x", (i, i + 1))
        text += f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {out}, {left}, {right}, {out};\n"
    return ptx.asm(
        text,
        acc=vectors.operand(acc),
        upper=vectors.operand(upper),
        lower=vectors.operand(lower),
        x=vectors.operand(x),
        returns=vectors.register_type(512, jnp.float32),
    )


def _thread_amax(x: Fragment) -> Float32[Array, " 128"]:
    """Returns the largest magnitude among each thread's values."""
    if target.interpreting():
        return jnp.abs(x).max(axis=1).astype(jnp.float32)
    text = """
        .reg .b32 low_half;
        mov.b32 $out, $x[0];"""
    for i in range(1, _WORDS):
        text += f"\nmax.xorsign.abs.bf16x2 $out, $out, $x[{i}];"
    text += """
        shl.b32 low_half, $out, 16;
        max.xorsign.abs.bf16x2 $out, $out, low_half;
        and.b32 $out, $out, 0x7FFF0000;"""
    return ptx.asm(text, x=vectors.operand(x), returns=vectors.register_type(128, jnp.float32), pure=True)


def _to_fragment(text: str, **inputs: Array) -> Fragment:
    """Emits PTX that computes a bfloat16 fragment from vectors, and does nothing else."""
    operands = {name: vectors.operand(x) for name, x in inputs.items()}
    return ptx.asm(text, returns=vectors.register_type(128 * _WORDS, jnp.int32), pure=True, **operands)
