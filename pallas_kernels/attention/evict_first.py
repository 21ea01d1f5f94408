"""Loads and stores of bfloat16 that is touched once, and so should be the first to leave the L2 cache."""

import numpy as np
from jaxtyping import Array, BFloat16

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.layouts import bfloat16_tile
from pallas_kernels.mosaic.types import Ref

_PROLOGUE = f"""{ptx.EVICT_FIRST}
    .reg .b32 thread, warp, lane;
    mov.u32 thread, %tid.x;
    bfe.u32 warp, thread, 5, 2;
    and.b32 lane, thread, 31;"""


def load(source: Ref, stride: int) -> BFloat16[Array, "64 64"]:
    """Loads 64 × 64 values from global memory, whose rows are `stride` values apart, into the `WGMMA` layout."""
    if target.interpreting():
        return source[...]
    row_bytes = 2 * stride
    text = f"""{_PROLOGUE}
        .reg .b32 row, quad_lane;
        .reg .b64 address;
        shr.u32 row, lane, 2;
        mad.lo.u32 row, warp, 16, row;
        mad.wide.u32 address, row, {row_bytes}, $source;
        and.b32 quad_lane, lane, 3;
        mad.wide.u32 address, quad_lane, 4, address;"""
    for group, row in np.ndindex(8, 2):
        offset = 16 * group + 8 * row * row_bytes
        text += f"\nld.global.nc.L2::cache_hint.b32 $out[{2 * group + row}], [address+{offset}], policy;"
    return ptx.asm(text, source=ptx.Global(source), returns=bfloat16_tile(64))


def store(tile: Ref, destination: Ref, stride: int) -> None:
    """Copies a tile out of shared memory. Each warp takes 16 rows, and writes one with each instruction.

    Args:
        tile: 64 × 256, a `swizzled_smem`.
        destination: 64 × 256, in global memory.
        stride: How many values apart its rows are.
    """
    if target.interpreting():
        destination[...] = tile[...]
        return
    row_bytes = 2 * stride
    text = f"""{_PROLOGUE}
        .reg .b32 atom, chunk, base, from, word<4>;
        .reg .b64 to;
        shr.u32 atom, lane, 3;
        mad.lo.u32 base, atom, 1024, $tile;
        mad.lo.u32 base, warp, 8192, base;
        and.b32 chunk, lane, 7;
        mad.lo.u32 base, chunk, 16, base;
        mad.wide.u32 to, warp, {16 * row_bytes}, $destination;
        mad.wide.u32 to, lane, 16, to;"""
    for row in range(16):
        atom_down, row_in_atom = divmod(row, 8)
        text += f"""
            xor.b32 from, base, {row_in_atom * 16};
            ld.shared.v4.b32 {{word0, word1, word2, word3}}, [from+{atom_down * 4096 + row_in_atom * 128}];
            st.global.L2::cache_hint.v4.b32 [to+{row * row_bytes}], {{word0, word1, word2, word3}}, policy;"""
    ptx.asm(text, tile=ptx.Shared(tile, swizzled=True), destination=ptx.Global(destination, written=True))
