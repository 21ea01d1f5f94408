"""Gathers 64 rows of the FP8 cache into an attention tile of two swizzled 64 × 256 halves, and dequantizes them there.

A row is 7 runs of 64 codes and a run of 64 rotary dims. Four lanes share a row, and each takes 16 values of each run,
which in bfloat16 fill two chunks of 16 bytes. The lane copies its codes into the first of its chunks, and the row's
exponents into the second chunk of the first run. Later it dequantizes just what it copied, so no thread waits for
another and no other shared memory is needed.
"""

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels import target
from pallas_kernels.attention.sources import FP8Rows
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.layouts import PER_ROW
from pallas_kernels.mosaic.types import Ref
from pallas_kernels.quant import unpack
from pallas_kernels.quant.rounding import scale_of

_CODE_RUNS = 7
_ROTARY_RUN = 7

# Points `chunk0` and `chunk1` at this lane's two chunks of the first run of its upper row.
_LOCATE_CHUNKS = """
    .reg .b32 thread, quad_lane, row, warp, chunk, chunk0, chunk1;
    mov.u32 thread, %tid.x;
    and.b32 quad_lane, thread, 3;
    bfe.u32 row, thread, 2, 3;
    bfe.u32 warp, thread, 5, 2;
    mad.lo.u32 chunk0, warp, 8192, $tile;
    mad.lo.u32 chunk0, row, 128, chunk0;
    shl.b32 chunk, quad_lane, 1;
    xor.b32 chunk, chunk, row;
    mad.lo.u32 chunk0, chunk, 16, chunk0;
    xor.b32 chunk1, chunk0, 16;"""


def _offset(row: int, run: int) -> int:
    """Returns how many bytes further on the chunks of a run are, in a lane's upper (0) or lower (1) row."""
    half, atom = divmod(run, 4)
    return half * 32768 + row * 4096 + atom * 1024


def start(tile: Ref, table: FP8Rows, rows: Int32[Array, " 64"]) -> None:
    """Starts the copies.

    Args:
        tile: [2, 64, 256] of bfloat16, a `swizzled_smem`.
        table: The cache, in global memory.
        rows: Row numbers in the `PER_ROW` layout. A negative one gives zeros.
    """
    if target.interpreting():
        codes, exponents, rotary = (part[...][rows] for part in table)
        scales = jnp.repeat(scale_of(exponents[:, :_CODE_RUNS].astype(jnp.int32)), 64, axis=1)
        values = jnp.concatenate([(codes.astype(jnp.float32) * scales).astype(rotary.dtype), rotary], axis=1)
        tile[...] = jnp.where(rows[:, None] >= 0, values, 0).reshape(64, 2, 256).swapaxes(0, 1)
        return
    text = f"""{_LOCATE_CHUNKS}
        .reg .b32 number, size;
        .reg .b64 from;
        .reg .pred exists;"""
    for row in range(2):
        text += f"""
            setp.ge.s32 exists, $rows[{row}], 0;
            max.s32 number, $rows[{row}], 0;
            selp.b32 size, 8, 0, exists;  // cp.async fills what it does not read with zeros.
            mad.wide.u32 from, number, 8, $exponents;
            cp.async.ca.shared.global [chunk1+{_offset(row, 0)}], [from], 8, size;
            shl.b32 size, size, 1;
            mad.wide.u32 from, number, 128, $rotary;
            mad.wide.u32 from, quad_lane, 32, from;
            cp.async.ca.shared.global [chunk0+{_offset(row, _ROTARY_RUN)}], [from], 16, size;
            cp.async.ca.shared.global [chunk1+{_offset(row, _ROTARY_RUN)}], [from+16], 16, size;
            mad.wide.u32 from, number, 448, $codes;
            mad.wide.u32 from, quad_lane, 16, from;"""
        for run in range(_CODE_RUNS):
            text += f"\ncp.async.cg.shared.global [chunk0+{_offset(row, run)}], [from+{64 * run}], 16, size;"
    ptx.asm(
        text,
        tile=ptx.Shared(tile, swizzled=True),
        codes=ptx.Global(table.codes),
        exponents=ptx.Global(table.exponents),
        rotary=ptx.Global(table.rotary),
        rows=ptx.Registers(rows, PER_ROW),
    )


def finish(tile: Ref) -> None:
    """Waits for the copies that `start` began into `tile`, and dequantizes them in place."""
    if target.interpreting():
        plgpu.commit_smem()
        return
    text = f"""{_LOCATE_CHUNKS}{unpack.DECLARATIONS}
        .reg .b32 exponents<2>, exponent, codes<4>, values<4>, scale, two_to_120;
        mov.b32 two_to_120, 0x7B807B80;
        cp.async.wait_all;"""
    for row, run in np.ndindex(2, _CODE_RUNS):
        offset = _offset(row, run)
        if run == 0:
            text += f"\nld.shared.v2.b32 {{exponents0, exponents1}}, [chunk1+{offset}];"
        text += f"""
            ld.shared.v4.b32 {{codes0, codes1, codes2, codes3}}, [chunk0+{offset}];
            bfe.u32 exponent, exponents{run // 4}, {8 * (run % 4)}, 8;
            mul.lo.u32 scale, exponent, {unpack.EXPONENT_TO_PAIR};"""
        for chunk in range(2):
            for i in range(4):  # With two multiplications the values come out whole, and not short of `unpack.UNIT`.
                text += unpack.fp8_pair(f"codes{2 * chunk + i // 2}", i % 2)
                text += f"""
                    mul.rn.bf16x2 pair, pair, two_to_120;
                    mul.rn.bf16x2 values{i}, pair, scale;"""
            text += f"\nst.shared.v4.b32 [chunk{chunk}+{offset}], {{values0, values1, values2, values3}};"
    ptx.asm(text, tile=ptx.Shared(tile, swizzled=True))
