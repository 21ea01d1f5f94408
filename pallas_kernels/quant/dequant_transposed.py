"""`widen` for products that sum over the weights' rows, as input gradients do.

The two computing warpgroups take 64 rows of 128 bytes, each warp 16 of the bytes. A transposing ldmatrix gives a thread
two bytes from each of two rows, so the rows keep their order and the columns do not: see `in_order`.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Int32, Shaped

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import Ref, swizzled
from pallas_kernels.quant import dequant
from pallas_kernels.quant.rounding import power

Operand = BFloat16[Array, "64 64"]


def in_order(y: Shaped[Array, "... columns"], bits: int) -> Shaped[Array, "... columns"]:
    """Results that come part by part, then warp by warp, in the order of the weights' columns."""
    runs, order = ((2, 8, 2, 8), (0, 2, 4, 1, 3)) if bits == 4 else ((2, 8), (0, 2, 1))
    return y.reshape(-1, *runs).transpose(order).reshape(y.shape)


def fp4(tile: Ref, scales: Ref, first_scale: Array) -> tuple[Operand, Operand]:
    """This warpgroup's operands of both parts. The tile's exponents start at `first_scale` of each row's 16."""
    if target.interpreting():
        exponents = jnp.repeat(lax.dynamic_slice_in_dim(scales[...], first_scale, 8, 1), 32, axis=1)
        own = _own(dequant.fp4_values(tile[...]), exponents).reshape(4, 8, 2, 2, 64).transpose(2, 0, 3, 1, 4)
        return own[0].reshape(64, 64), own[1].reshape(64, 64)
    # A warp's bytes are one block. Lane l makes the factors of rows 2l and 2l + 1, and hands them round.
    text = f"""{_fetch("$32")} .reg .b32 at, own;
        mad.lo.u32 at, lane, 32, $33; add.u32 at, at, $34; add.u32 at, at, warp; and.b32 lane, lane, 3;
        ld.shared.u8 u, [at]; {dequant.factor_of("u", 4)} mov.b32 own, factor;
        ld.shared.u8 u, [at+16]; {dequant.factor_of("u", 4)} prmt.b32 own, own, factor, 0x5410;"""
    for j in range(8):
        text += f"\nadd.u32 at, lane, {4 * j}; shfl.sync.idx.b32 factor, own, at, 31, -1;"
        text += dequant.fp4_pairs(f"w{j}", [2 * j, 2 * j + 1, 16 + 2 * j, 17 + 2 * j])
    operands = ptx.Shared(tile, swizzled(tile.dtype)), ptx.Shared(scales), first_scale
    return ptx.asm(text, *operands, returns=(dequant.matrix(64),) * 2)


def fp8(tile: Ref, exponent: Int32[Array, ""]) -> Operand:
    if target.interpreting():
        return _own(tile[...].astype(jnp.float32), exponent).reshape(4, 8, 2, 64).swapaxes(1, 2).reshape(64, 64)
    text = _fetch("$16") + dequant.factor_of("$17", 8)
    text += "".join(dequant.fp8_pairs(f"w{j}", 2 * j, apart=True) for j in range(8))
    return ptx.asm(text, ptx.Shared(tile, swizzled(tile.dtype)), exponent, returns=dequant.matrix(64))


def _own(values: Array, exponents: Array) -> BFloat16[Array, "columns 64"]:
    columns = (values * power(exponents.astype(jnp.int32)) / dequant.UNIT).astype(jnp.bfloat16).T
    return columns.reshape(2, -1, 64)[lax.axis_index("wg")]


def _fetch(tile: str) -> str:
    """Word `w<j>` is from the j-th 8 rows."""
    return f"""
        {dequant.TEMPORARIES} .reg .b32 lane, warp, row, w<8>;
        mov.u32 lane, %tid.x; bfe.u32 warp, lane, 5, 3; and.b32 lane, lane, 31; and.b32 t, lane, 7; xor.b32 t, t, warp;
        mad.lo.u32 row, lane, 128, {tile}; mad.lo.u32 row, t, 16, row;
        ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{w0, w1, w2, w3}}, [row];
        ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{w4, w5, w6, w7}}, [row+4096];"""
