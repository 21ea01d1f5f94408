"""What attention does to its queries first and to its output last, on tiles in wgmma's layout."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import MATRIX, ROWS
from pallas_kernels.quant import dequant


class Angles(NamedTuple):
    cos: Any
    """[tokens, 32], as is `sin`."""
    sin: Any


def turned(
    x: BFloat16[Array, "64 64"], angles: Angles, first: Array, together: int, back: bool = False
) -> BFloat16[Array, "64 64"]:
    """Turns adjacent pairs. The rows are those of so many tokens, from `first` on."""
    last = angles.cos.shape[0] - 1
    if target.interpreting():
        cos, sin = (own[...][jnp.minimum(first + jnp.arange(64) * together // 64, last)] for own in angles)
        a, b, sin = x[:, 0::2].astype(jnp.float32), x[:, 1::2].astype(jnp.float32), -sin if back else sin
        return lax.collapse(jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=2), 1).astype(x.dtype)
    text = """
        .reg .b32 t, row, a, b, u, v, c<8>, s<8>; .reg .b64 at, from; mov.u32 t, %tid.x; bfe.u32 row, t, 2, 3;
        bfe.u32 a, t, 5, 2; mad.lo.u32 row, a, 16, row; and.b32 t, t, 3;"""
    for half in range(2):
        if together > 4 or not half:  # Else both of a thread's rows are one token's.
            text += f"""
                add.u32 a, row, {8 * half}; div.u32 a, a, {64 // together}; add.u32 a, a, $34; min.u32 a, a, {last};
                mad.lo.u32 a, a, 32, t; mad.wide.u32 at, a, 4, $32; mad.wide.u32 from, a, 4, $33;"""
            for i in range(8):
                text += f"\nld.global.nc.b32 c{i}, [at+{16 * i}]; ld.global.nc.b32 s{i}, [from+{16 * i}];"
            text += "".join(f"neg.f32 s{i}, s{i};" for i in range(8 * back))
        for i in range(8):
            text += f"""
                shl.b32 a, ${16 + 2 * i + half}, 16; and.b32 b, ${16 + 2 * i + half}, -65536;
                mul.f32 u, b, s{i}; neg.f32 u, u; fma.rn.f32 u, a, c{i}, u; mul.f32 v, b, c{i};
                fma.rn.f32 v, a, s{i}, v; cvt.rn.bf16x2.f32 ${2 * i + half}, v, u;"""
    return ptx.asm(text, ptx.Registers(x, MATRIX), *map(ptx.Global, angles), first, returns=dequant.matrix(64))


def scaled(x: BFloat16[Array, "64 64"], factors: Float32[Array, " 64"]) -> BFloat16[Array, "64 64"]:
    """Each row by its factor, with no float32 copy: two bfloat16 terms hold 16 bits of a factor."""
    if target.interpreting():
        return (x * factors[:, None]).astype(x.dtype)
    text = ".reg .b32 t, high<2>, low<2>;"
    for half in range(2):
        text += f"""
            cvt.rn.bf16x2.f32 high{half}, ${32 + half}, ${32 + half}; shl.b32 t, high{half}, 16;
            sub.f32 t, ${32 + half}, t; cvt.rn.bf16x2.f32 low{half}, t, t;"""
    for word, (_, half) in enumerate(np.ndindex(8, 2)):
        text += f"\nmul.rn.bf16x2 t, ${16 + word}, low{half}; fma.rn.bf16x2 ${word}, ${16 + word}, high{half}, t;"
    return ptx.asm(text, ptx.Registers(x, MATRIX), ptx.Registers(factors, ROWS), returns=dequant.matrix(64), pure=True)
