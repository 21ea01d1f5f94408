"""Adds the rows of a tile in the `WGMMA` layout to rows of a table of sums in global memory, which all blocks share.

The table's columns are in the order in which threads hold them, so that each instruction writes whole sectors, and
`read` puts them back. Float32 sums depend on the order in which their terms arrive. With a `unit`, the table instead
counts units in 64-bit integers, and those sums do not.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32, Shaped

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.layouts import PER_ROW, WGMMA
from pallas_kernels.mosaic.types import Ref, Scalar


def unit_for(bound: Float32[Array, ""]) -> Float32[Array, " 1"]:
    """Returns a unit in which sums that stay within ±`bound` take 62 bits."""
    return jnp.maximum(bound, 2.0**-60)[None] * 2.0**-61


def zeros(rows: int, columns: int, unit: Array | None) -> Shaped[Array, "rows words"]:
    """Returns a table of `rows` × `columns` empty sums: float32, or with a `unit` pairs of int32."""
    if unit is None:
        return jnp.zeros((rows, columns), jnp.float32)
    return jnp.zeros((rows, 2 * columns), jnp.int32)


def read(table: Shaped[Array, "rows words"], unit: Array | None) -> Float32[Array, "rows columns"]:
    """Returns the sums of a `table` that was filled with `unit`, in the order of their columns. This is plain JAX."""
    if unit is None:
        return table.reshape(-1, 4, 2, 2).swapaxes(1, 2).reshape(table.shape)
    low = table[:, 0::2]
    high = table[:, 1::2] + (low < 0)  # The low word reads as signed, which takes 2^32 from it.
    sums = (high.astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)) * unit
    return sums.reshape(-1, 2, 4).swapaxes(1, 2).reshape(sums.shape)


def add(
    table: Ref, rows: Int32[Array, " 64"], first_column: Scalar, x: Float32[Array, "64 n"], unit: Array | None
) -> None:
    """Adds a tile to the sums, atomically.

    Args:
        table: The sums.
        rows: The table's row for each row of `x`, in the `PER_ROW` layout. A negative one is skipped.
        first_column: The table's column for the first of `x`.
        x: The tile, whose width is a multiple of 32.
        unit: The table's unit as a scalar, or None.
    """
    if target.interpreting():
        assert unit is None
        as_held = x.reshape(-1, 2, 4, 2).swapaxes(1, 2).reshape(x.shape)
        whole_rows = lax.dynamic_update_slice_in_dim(jnp.zeros((64, table.shape[1])), as_held, first_column, 1)
        table[...] = table[...].at[rows].add(whole_rows, mode="drop", wrap_negative_indices=False)
        return
    operands = dict(
        table=ptx.Global(table, written=True),
        first_column=first_column,
        rows=ptx.Registers(rows, PER_ROW),
        x=ptx.Registers(x, WGMMA),
    )
    row_bytes = 4 * table.shape[1]
    if unit is None:
        ptx.asm(_add_in_float32(x.shape[1], row_bytes), pure=False, **operands)
    else:
        ptx.asm(_add_in_units(x.shape[1], row_bytes), pure=False, **operands, inverse_unit=1 / unit)


def _held(row: int, run: int) -> list[str]:
    """Names the four values that a thread holds of the `run`-th 16 columns of its upper (0) or lower (1) row."""
    return [f"$x[{8 * run + 2 * row + i}]" for i in (0, 1, 4, 5)]


def _add_in_float32(width: int, row_bytes: int) -> str:
    """The lanes of an even and an odd row trade half their values, so that each instruction adds lines of 128 bytes."""
    text = """
        .reg .b32 thread, lane_of_8, partner_row, even_row, odd_row, sent, received, for_even<4>, for_odd<4>;
        .reg .b64 base, even_address, odd_address, policy;
        .reg .pred is_odd, even_exists, odd_exists;
        mov.u32 thread, %tid.x;
        and.b32 lane_of_8, thread, 7;
        setp.ge.u32 is_odd, lane_of_8, 4;
        mad.wide.u32 base, lane_of_8, 16, $table;
        mad.wide.u32 base, $first_column, 4, base;
        createpolicy.fractional.L2::evict_last.b64 policy, 0.8;  // L2 keeps only so much."""
    for row in range(2):
        text += f"""
            shfl.sync.bfly.b32 partner_row, $rows[{row}], 4, 31, -1;
            selp.b32 even_row, partner_row, $rows[{row}], is_odd;
            selp.b32 odd_row, $rows[{row}], partner_row, is_odd;
            setp.ge.s32 even_exists, even_row, 0;
            mad.wide.u32 even_address, even_row, {row_bytes}, base;
            setp.ge.s32 odd_exists, odd_row, 0;
            mad.wide.u32 odd_address, odd_row, {row_bytes}, base;"""
        for line in range(width // 32):
            for i, (left, right) in enumerate(zip(_held(row, 2 * line), _held(row, 2 * line + 1), strict=True)):
                text += f"""
                    selp.b32 sent, {left}, {right}, is_odd;
                    shfl.sync.bfly.b32 received, sent, 4, 31, -1;
                    selp.b32 for_odd{i}, {right}, received, is_odd;
                    selp.b32 for_even{i}, received, {left}, is_odd;"""
            for side in ("even", "odd"):
                values = ", ".join(f"for_{side}{i}" for i in range(4))
                address = f"{side}_address+{128 * line}"
                text += f"\n@{side}_exists red.global.add.L2::cache_hint.v4.f32 [{address}], {{{values}}}, policy;"
    return text


def _add_in_units(width: int, row_bytes: int) -> str:
    """A row's four lanes add 32 neighbouring bytes with each instruction."""
    text = """
        .reg .b32 thread, quad_lane;
        .reg .b64 base, address, units;
        .reg .pred exists;
        .reg .f32 scaled;
        mov.u32 thread, %tid.x;
        and.b32 quad_lane, thread, 3;
        mad.wide.u32 base, quad_lane, 8, $table;
        mad.wide.u32 base, $first_column, 8, base;"""
    for row in range(2):
        text += f"""
            setp.ge.s32 exists, $rows[{row}], 0;
            mad.wide.u32 address, $rows[{row}], {row_bytes}, base;"""
        for run, i in np.ndindex(width // 16, 4):
            text += f"""
                mul.f32 scaled, {_held(row, run)[i]}, $inverse_unit;
                cvt.rni.s64.f32 units, scaled;
                @exists red.global.add.u64 [address+{128 * run + 32 * i}], units;"""
    return text
