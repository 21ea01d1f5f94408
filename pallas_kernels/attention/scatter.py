"""Adds the rows of a result in wgmma's layout to rows of a table in global memory, which many blocks share.

The table's columns are in the order in which threads hold them, so that each writes whole sectors. Float32 sums depend
on the order of arrival. With a `unit`, the table counts units in 64-bit integers instead, and those do not.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32, Shaped

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import MATRIX, ROWS, Ref


def unit_for(bound: Float32[Array, ""]) -> Float32[Array, " 1"]:
    """For sums that stay within ±`bound`."""
    return jnp.maximum(bound, 2.0**-60)[None] * 2.0**-61


def empty(rows: int, columns: int, unit: Array | None) -> Shaped[Array, "rows words"]:
    return jnp.zeros((rows, columns), jnp.float32) if unit is None else jnp.zeros((rows, 2 * columns), jnp.int32)


def read(table: Shaped[Array, "rows words"], unit: Array | None) -> Float32[Array, "rows columns"]:
    if unit is None:
        return table.reshape(-1, 4, 2, 2).swapaxes(1, 2).reshape(table.shape)
    low, high = table[:, 0::2], table[:, 1::2]
    sums = ((high + (low < 0)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)) * unit
    return sums.reshape(-1, 2, 4).swapaxes(1, 2).reshape(sums.shape)


def add(table: Ref, rows: Int32[Array, " 64"], first: Array, x: Float32[Array, "64 n"], unit: Array | None) -> None:
    """Adds `x[r]` to row `rows[r]`, from column `first` on, unless that row is negative."""
    width = x.shape[1]
    if target.interpreting():
        assert unit is None
        held = x.reshape(-1, 2, 4, 2).swapaxes(1, 2).reshape(x.shape)
        wide = lax.dynamic_update_slice_in_dim(jnp.zeros((64, table.shape[1])), held, first, 1)
        table[...] = table[...].at[rows].add(wide, mode="drop", wrap_negative_indices=False)
        return
    operands = ptx.Global(table, written=True), first, ptx.Registers(rows, ROWS), ptx.Registers(x, MATRIX)
    if unit is None:
        ptx.asm(_in_float32(width, 4 * table.shape[1]), *operands)
    else:
        ptx.asm(_in_units(width, 4 * table.shape[1]), *operands, 1 / unit)


def _held(half: int, group: int) -> list[str]:
    """The four values that a thread holds of 16 columns, in one of its two rows."""
    return [f"${4 + 8 * group + 2 * half + i}" for i in (0, 1, 4, 5)]


def _in_float32(width: int, row_bytes: int) -> str:
    """Neighbouring rows trade half their values, so that each instruction adds whole lines of 128 bytes."""
    text = """
        .reg .b32 t, other, row<2>, x<4>, y<4>; .reg .b64 base, at<2>; .reg .pred odd, real<2>;
        mov.u32 t, %tid.x; and.b32 t, t, 7; setp.ge.u32 odd, t, 4;
        mad.wide.u32 base, t, 16, $0; mad.wide.u32 base, $1, 4, base;"""
    text += ".reg .b64 policy; createpolicy.fractional.L2::evict_last.b64 policy, 0.8;"  # L2 keeps only so much.
    for half in range(2):
        text += f"""
            shfl.sync.bfly.b32 other, ${2 + half}, 4, 31, -1;
            selp.b32 row0, other, ${2 + half}, odd; selp.b32 row1, ${2 + half}, other, odd;"""
        for i in range(2):
            text += f"setp.ge.s32 real{i}, row{i}, 0; mad.wide.u32 at{i}, row{i}, {row_bytes}, base;"
        for line in range(width // 32):
            for i, (low, high) in enumerate(zip(_held(half, 2 * line), _held(half, 2 * line + 1), strict=True)):
                text += f"""
                    selp.b32 x{i}, {low}, {high}, odd; shfl.sync.bfly.b32 x{i}, x{i}, 4, 31, -1;
                    selp.b32 y{i}, {high}, x{i}, odd; selp.b32 x{i}, x{i}, {low}, odd;"""
            text += f"""
                @real0 red.global.add.L2::cache_hint.v4.f32 [at0+{128 * line}], {{x0, x1, x2, x3}}, policy;
                @real1 red.global.add.L2::cache_hint.v4.f32 [at1+{128 * line}], {{y0, y1, y2, y3}}, policy;"""
    return text


def _in_units(width: int, row_bytes: int) -> str:
    text = """
        .reg .b32 t; .reg .b64 base, at, units; .reg .pred real; .reg .f32 scaled;
        mov.u32 t, %tid.x; and.b32 t, t, 3; mad.wide.u32 base, t, 8, $0; mad.wide.u32 base, $1, 8, base;"""
    for half in range(2):
        text += f"\nsetp.ge.s32 real, ${2 + half}, 0; mad.wide.u32 at, ${2 + half}, {row_bytes}, base;"
        for group, i in np.ndindex(width // 16, 4):
            text += f"""
                mul.f32 scaled, {_held(half, group)[i]}, ${4 + width // 2}; cvt.rni.s64.f32 units, scaled;
                @real red.global.add.u64 [at+{128 * group + 32 * i}], units;"""
    return text
