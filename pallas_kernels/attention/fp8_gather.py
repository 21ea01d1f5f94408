"""Gathers 64 rows of the FP8 cache into an attention tile of two 64 × 256 halves, and widens them there.

A thread copies 16 codes to the first half of the place that their bfloat16 values will take, and later widens just
those, so no thread waits for another and no other shared memory is needed.
"""

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels import target
from pallas_kernels.attention.sources import FP8Rows
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import ROWS, Ref, swizzled
from pallas_kernels.quant import dequant
from pallas_kernels.quant.rounding import power

# `even` is where this thread's first 16 bytes of a run of 64 columns go, and `odd` where its second do.
_PLACES = """
    .reg .b32 t, quarter, row, even, odd; mov.u32 t, %tid.x; and.b32 quarter, t, 3; bfe.u32 row, t, 2, 3;
    bfe.u32 t, t, 5, 2; mad.lo.u32 even, t, 8192, $0; mad.lo.u32 even, row, 128, even;
    shl.b32 t, quarter, 1; xor.b32 t, t, row; mad.lo.u32 even, t, 16, even; xor.b32 odd, even, 16;"""


def _offset(half: int, run: int) -> int:
    return run // 4 * 32768 + half * 4096 + run % 4 * 1024


def start(tile: Ref, table: FP8Rows, rows: Int32[Array, " 64"]) -> None:
    """Negative rows become zeros."""
    if target.interpreting():
        codes, exponents, rotary = (part[...][rows] for part in table)
        values = codes.astype(jnp.float32) * jnp.repeat(power(exponents[:, :7].astype(jnp.int32)), 64, axis=1)
        values = jnp.where(rows[:, None] >= 0, jnp.concatenate([values.astype(rotary.dtype), rotary], axis=1), 0)
        tile[...] = values.reshape(64, 2, 256).swapaxes(0, 1)
        return
    text = _PLACES + ".reg .b32 size; .reg .b64 from; .reg .pred real;"
    for half in range(2):
        text += f"""
            setp.ge.s32 real, ${4 + half}, 0; max.s32 row, ${4 + half}, 0; selp.b32 size, 8, 0, real;
            mad.wide.u32 from, row, 8, $2; cp.async.ca.shared.global [odd+{_offset(half, 0)}], [from], 8, size;
            shl.b32 size, size, 1; mad.wide.u32 from, row, 128, $3; mad.wide.u32 from, quarter, 32, from;
            cp.async.ca.shared.global [even+{_offset(half, 7)}], [from], 16, size;
            cp.async.ca.shared.global [odd+{_offset(half, 7)}], [from+16], 16, size;
            mad.wide.u32 from, row, 448, $1; mad.wide.u32 from, quarter, 16, from;"""
        for run in range(7):
            text += f"\ncp.async.cg.shared.global [even+{_offset(half, run)}], [from+{64 * run}], 16, size;"
    ptx.asm(text, ptx.Shared(tile, swizzled(tile.dtype)), *map(ptx.Global, table), ptx.Registers(rows, ROWS))


def finish(tile: Ref) -> None:
    """Waits for the copies, and widens them."""
    if target.interpreting():
        plgpu.commit_smem()
        return
    text = _PLACES + ".reg .b32 e<2>, w<4>, v<4>, scale, unit; mov.b32 unit, 0x7B807B80; cp.async.wait_all;"
    for half, run in np.ndindex(2, 7):
        at = _offset(half, run)
        text += f"\nld.shared.v2.b32 {{e0, e1}}, [odd+{at}];" * (run == 0)
        text += f"""
            ld.shared.v4.b32 {{w0, w1, w2, w3}}, [even+{at}];
            bfe.u32 scale, e{run // 4}, {8 * (run % 4)}, 8; mul.lo.u32 scale, scale, 0x00800080;"""
        for chunk, place in enumerate(("even", "odd")):
            for i in range(4):  # `unit` is 2^120.
                text += dequant.fp8_pair(f"w{2 * chunk + i // 2}", i % 2)
                text += f" mul.rn.bf16x2 t, t, unit; mul.rn.bf16x2 v{i}, t, scale;"
            text += f"\nst.shared.v4.b32 [{place}+{at}], {{v0, v1, v2, v3}};"
    ptx.asm(text, ptx.Shared(tile, swizzled(tile.dtype)))
