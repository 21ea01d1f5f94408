"""Moves between the values of a vector that one warpgroup holds, each thread an equal run of it."""

from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32, Shaped

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import Ref

Vector = Shaped[Array, " d"]
"""Of 32-bit values."""


def layout(size: int) -> Any:
    return plgpu.Layout.WG_STRIDED((size,), vec_size=size // 128)


def like(size: int, dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((size,), dtype, layout(size))


def exchange(x: Vector, mask: int, through: Ref | None = None) -> Vector:
    """`x[i ^ mask]`. Between warps it needs one value a thread, and 128 words of shared memory to go through."""
    run = len(x) // 128
    if target.interpreting():
        return x[jnp.arange(len(x)) ^ mask]
    if through is None:
        assert mask // run < 32
        move = "shfl.sync.bfly.b32 ${}, ${}, " + f"{mask // run}, 31, -1;" if mask >= run else "mov.b32 ${}, ${};"
        text, shared = "\n".join(move.format(i, run + (i ^ mask % run)) for i in range(run)), ()
    else:
        text, shared = (
            f"""
            .reg .b32 t, at; mov.u32 t, %tid.x; mad.lo.u32 at, t, 4, $2; bar.sync 0; st.shared.b32 [at], $1; bar.sync 0;
            xor.b32 t, t, {mask}; mad.lo.u32 at, t, 4, $2; ld.shared.b32 $0, [at];""",
            (ptx.Shared(through),),
        )
    return ptx.asm(text, ptx.Registers(x, layout(len(x))), *shared, returns=like(len(x), x.dtype))


def greatest_of_warp(x: Int32[Array, " 128"]) -> Int32[Array, " 128"]:
    if target.interpreting():
        return jnp.repeat(x.reshape(4, 32).max(axis=1), 32)
    return ptx.asm("redux.sync.max.s32 $0, $1, -1;", ptx.Registers(x, layout(128)), returns=like(128, x.dtype))


def reciprocal(x: Shaped[Array, " 128"]) -> Shaped[Array, " 128"]:
    """In one instruction, for normal numbers."""
    if target.interpreting():
        return 1 / x
    return ptx.asm("rcp.approx.ftz.f32 $0, $1;", ptx.Registers(x, layout(128)), returns=like(128, x.dtype), pure=True)


def lookup(table: Ref, index: Int32[Array, " d"], step: int = 0, terms: int = 1) -> Vector:
    """Σ `table[index + step · n]` for n below `terms`, in global memory, flattened. Of float32, int32 or bytes."""
    run, size = len(index) // 128, table.dtype.itemsize
    dtype = jnp.int32 if size == 1 else table.dtype
    if target.interpreting():
        return table[...].ravel()[index + step * jnp.arange(terms)[:, None]].astype(dtype).sum(axis=0)
    text = ".reg .b64 at; .reg .f32 term;"
    for i in range(run):
        text += f"\nmad.wide.u32 at, ${run + 1 + i}, {size}, ${run}; ld.global.nc.u{8 * size} ${i}, [at];"
        for n in range(1, terms):
            text += f"\nld.global.nc.f32 term, [at+{4 * step * n}]; add.f32 ${i}, ${i}, term;"
    operands = ptx.Global(table), ptx.Registers(index, layout(len(index)))
    return ptx.asm(text, *operands, returns=like(len(index), dtype))


def scatter(out: Ref, index: Int32[Array, " 128"], x: Shaped[Array, " 128"]) -> None:
    """`out[index] = x`, flattened, but for negative places. `out` has x's type, or bfloat16."""
    if target.interpreting():
        (order,) = jnp.nonzero(index >= 0, size=128)

        @pl.loop(0, (index >= 0).sum())
        def _(i: Array) -> None:
            out[jnp.unravel_index(index[order[i]], out.shape)] = x[order[i]].astype(out.dtype)

        return
    size = out.dtype.itemsize
    text = f".reg .b64 at; .reg .b16 h; .reg .pred own; setp.ge.s32 own, $1, 0; mad.wide.u32 at, $1, {size}, $0;"
    text += "@own st.global.b32 [at], $2;" if size == 4 else "cvt.rn.bf16.f32 h, $2; @own st.global.b16 [at], h;"
    ptx.asm(text, ptx.Global(out, written=True), *(ptx.Registers(own, layout(128)) for own in (index, x)))


def either(below: Ref, otherwise: Ref, sign: Int32[Array, ""]) -> Vector:
    """Loads `below` if `sign` is negative, with no branch to hold up later loads. For 128 or 512 float32."""
    if target.interpreting():
        return jnp.where(sign < 0, below[...], otherwise[...])
    run = below.shape[0] // 128
    fetch = "ld.global.nc.f32 $0" if run == 1 else "ld.global.nc.v4.f32 {$0, $1, $2, $3}"
    text = f"""
        .reg .b32 t; .reg .b64 at; mov.u32 t, %tid.x; slct.b64.s32 at, ${run + 1}, ${run}, ${run + 2};
        mad.wide.u32 at, t, {4 * run}, at; {fetch}, [at];"""
    return ptx.asm(text, ptx.Global(below), ptx.Global(otherwise), sign, returns=like(128 * run, jnp.float32))


def put(out: Ref, x: Int32[Array, " d"], first: int = 0, step: int = 1, count: int | None = None) -> None:
    """The bits of `out[j]` become the low bits of `x[first + step · j]`. `step` is a power of two."""
    run, size, count = len(x) // 128, out.dtype.itemsize, count or out.shape[0]
    if target.interpreting():
        out[:count] = x[first::step][:count].astype(f"int{8 * size}").view(out.dtype)
        return
    text = ".reg .b32 i, rest; .reg .b64 at; .reg .pred own;"
    for i in range(0, run, step):
        text += f"""
            mov.u32 i, %tid.x; mad.lo.s32 i, i, {run}, {i - first}; and.b32 rest, i, {step - 1};
            setp.eq.u32 own, rest, 0; shr.u32 i, i, {step.bit_length() - 1}; setp.lt.and.u32 own, i, {count}, own;
            mad.wide.u32 at, i, {size}, $0; @own st.global.b{8 * size} [at], ${1 + i};"""
    ptx.asm(text, ptx.Global(out, written=True), ptx.Registers(x, layout(len(x))))
