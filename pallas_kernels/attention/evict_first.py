"""Loads and stores of bfloat16 that is touched once, and so should be the first to leave the L2 cache.

The rows in global memory are `stride` values apart.
"""

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import MATRIX, Ref, swizzled

_THREAD = ptx.EVICT_FIRST + ".reg .b32 t, warp, lane; mov.u32 t, %tid.x; bfe.u32 warp, t, 5, 2; and.b32 lane, t, 31;"


def load(source: Ref, stride: int) -> BFloat16[Array, "64 64"]:
    """Into wgmma's layout."""
    if target.interpreting():
        return source[...]
    text = f"""{_THREAD} .reg .b64 at;
        shr.u32 t, lane, 2; mad.lo.u32 t, warp, 16, t; mad.wide.u32 at, t, {2 * stride}, $16;
        and.b32 t, lane, 3; mad.wide.u32 at, t, 4, at;"""
    for word, (run, half) in enumerate(np.ndindex(8, 2)):
        text += f"\nld.global.nc.L2::cache_hint.b32 ${word}, [at+{16 * (run + half * stride)}], policy;"
    return ptx.asm(text, ptx.Global(source), returns=plgpu.ShapeDtypeStruct((64, 64), jnp.bfloat16, MATRIX))


def store(tile: Ref, out: Ref, stride: int) -> None:
    """From a wgmma operand of 64 × 256. Each warp writes a row with each instruction."""
    if target.interpreting():
        out[...] = tile[...]
        return
    text = f"""{_THREAD} .reg .b32 from, x<4>; .reg .b64 to;
        shr.u32 t, lane, 3; mad.lo.u32 from, t, 1024, $0; mad.lo.u32 from, warp, 8192, from;
        and.b32 t, lane, 7; mad.lo.u32 from, t, 16, from;
        mad.wide.u32 to, warp, {32 * stride}, $1; mad.wide.u32 to, lane, 16, to;"""
    for row in range(16):
        text += f"""
            xor.b32 t, from, {row % 8 * 16}; ld.shared.v4.b32 {{x0, x1, x2, x3}}, [t+{row // 8 * 4096 + row % 8 * 128}];
            st.global.L2::cache_hint.v4.b32 [to+{2 * stride * row}], {{x0, x1, x2, x3}}, policy;"""
    ptx.asm(text, ptx.Shared(tile, swizzled(tile.dtype)), ptx.Global(out, written=True))
