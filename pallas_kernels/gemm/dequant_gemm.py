"""Multiplies tiles of gathered tokens by packed weights, which stream from memory as they are stored.

The weights are wgmma's left operand, widened in registers, and the tokens its right one. So a tile may have any
multiple of 16 tokens, and short tiles waste nothing. Two warpgroups each hold two 64-row results, and a third loads.
With two matrices, the results are the gate and the up projection of the same 128 channels, and the kernel finishes the
SwiGLU and rounds it to FP8 for the next matmul.

The tokens' type decides the arithmetic: bfloat16 suits any weights, and FP8 suits FP4 weights that widen to it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.gemm import dequant_mainloop
from pallas_kernels.gemm.dequant_mainloop import Operands, Plan, Ring
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights, Tiles, Tokens
from pallas_kernels.mosaic.common import COLUMNS, Ref, by_column, by_row, ceil_div, launch, load, operand, pad_to, store
from pallas_kernels.quant import dequant, rounding


def matmul(
    x: Tokens, weight: QuantizedWeights, tiles: Tiles, sizes: tuple[int, ...]
) -> BFloat16[Array, "tiles capacity out"]:
    """A tile is computed at the least of `sizes` that holds it. Rows past its size hold anything."""
    return _run(x, [weight], tiles, sizes)[0][:, :, : weight.codes.shape[1]]


def transposed_matmul(
    x: BFloat16[Array, "rows out"], weight: QuantizedWeights, tiles: Tiles, sizes: tuple[int, ...]
) -> BFloat16[Array, "tiles capacity padded"]:
    """x W, for input gradients. `x` is not interleaved, and the result needs `widen_transposed.in_order`."""
    if weight.bits == 8:
        weight = QuantizedWeights(pad_to(weight.codes, 2, 2 * BLOCK), pad_to(weight.exponents, 2, 2))
    return _run(Tokens(x), [weight], tiles, sizes, transposed=True)[0]


def split_matmul(
    x: Tokens, weight: QuantizedWeights, tiles: Tiles, size: int, splits: int
) -> Float32[Array, "tiles splits out size"]:
    """The transposed products over equal runs of the inputs, for weights too few to occupy the chip otherwise."""
    return _run(x, [weight], tiles, (size,), splits)[0][:, :, : weight.codes.shape[1]]


def swiglu(
    x: Tokens,
    gate: QuantizedWeights,
    up: QuantizedWeights,
    tiles: Tiles,
    sizes: tuple[int, ...],
    gains: Float32[Array, "tiles capacity"],
    limit: float,
) -> Tokens:
    """gain · silu(min(gate x, limit)) · clip(up x, ±limit), rounded to FP8, in x's type, with tile after tile."""
    values, *scales = _run(x, [gate, up], tiles, sizes, gains=gains, limit=limit)
    return Tokens(lax.collapse(values, 0, 2), *scales)


def _run(
    x: Tokens,
    weights: list[QuantizedWeights],
    tiles: Tiles,
    sizes: tuple[int, ...],
    splits: int = 1,
    gains: Array | None = None,
    limit: float = 0,
    transposed: bool = False,
) -> list[Array]:
    bits, gated, out = weights[0].bits, len(weights) == 2, weights[0].codes.shape[1]
    if not gated and not transposed:
        weights = jax.tree.map(lambda part: pad_to(part, 1, 2 * part.shape[1] * BLOCK // out), weights)
    if bits == 4:  # TMA takes 16 bytes of a row at least.
        weights = [w._replace(exponents=pad_to(w.exponents, 2, 16)) for w in weights]
    _, padded, width = weights[0].codes.shape
    if transposed:
        padded, width = width * 8 // bits, padded * bits // 8
    count, columns = len(tiles.rows), padded * len(weights) // (2 * BLOCK)
    blocks = min(count * columns * splits, target.multiprocessors())
    plan = Plan(sizes, bits, x.scales is not None, gated, width // BLOCK // splits, splits, columns, blocks, transposed)

    def body(operands: Operands, gains: Ref, *refs: Ref) -> None:
        *out, ring, staging, rounded, meeting = refs
        role = lax.axis_index("wg")
        pl.when(role < 2)(lambda: _compute(plan, operands, ring, gains, limit, out, staging, rounded, meeting))
        pl.when(role == 2)(lambda: dequant_mainloop.load_all(plan, operands, ring))

    scratch = [
        Ring.of(plan, weights[0].codes.dtype, x.values.dtype),
        operand((2, max(plan.capacity, 64), 64), jnp.bfloat16),
        operand((2, 64, BLOCK), x.values.dtype) if gated and plan.fp8 else (),
        plgpu.Barrier(num_arrivals=2, num_barriers=2),
    ]
    if splits > 1:
        results = [jax.ShapeDtypeStruct((count, splits, padded, plan.capacity), jnp.float32)]
    else:
        results = [jax.ShapeDtypeStruct((count, plan.capacity, padded), x.values.dtype if gated else jnp.bfloat16)]
    if gated and plan.fp8:
        results.append(jax.ShapeDtypeStruct((count, columns, plan.capacity), jnp.float32))
    name = "streamed_swiglu" if gated else "streamed_matmul"
    return launch(body, results, scratch, blocks, 3, name)(Operands(x, weights, tiles), gains)


def _compute(
    plan: Plan,
    operands: Operands,
    ring: Ring,
    gains: Ref,
    limit: float,
    out: Sequence[Ref],
    staging: Ref,
    rounded: Ref,
    meeting: Ref,
) -> None:
    plgpu.set_max_registers(240, action="increase")
    wg = lax.axis_index("wg")

    def meet(point: int) -> None:
        plgpu.barrier_arrive(meeting.at[point])
        plgpu.barrier_wait(meeting.at[point])

    def stage(y: Array) -> None:
        y = plgpu.layout_cast(y.astype(jnp.bfloat16), plgpu.Layout.WGMMA_TRANSPOSED)
        staging.at[wg, : y.shape[1]].transpose((1, 0))[...] = y

    def compute_item(item: dequant_mainloop.Item) -> None:
        def at_size(n: int) -> None:
            results = dequant_mainloop.multiply(plan, operands, ring, item, n)
            if plan.gated:
                hidden = rounding.swiglu(results[0], results[1], limit)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                meet(0)
                stage(hidden * by_column(load(gains.at[item.tile, :n], COLUMNS), 64))
                return
            for part, y in enumerate(results):
                channels = pl.ds((2 * item.column + part) * BLOCK + wg * 64, 64)
                if plan.splits > 1:
                    store(out[0], (item.tile, item.split, channels), y)
                    continue
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                stage(y)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staging.at[wg, :n], out[0].at[item.tile, :n, channels])

        def round_out(chunk: Array) -> None:
            staged = [staging.at[half, pl.ds(chunk * 64, 64)] for half in range(2)]
            own = [ref.at[item.tile] for ref in out]
            _round_out(plan, staged, rounded.at[wg] if plan.fp8 else None, own, chunk, item.column)

        if len(plan.sizes) == 1:
            at_size(plan.capacity)
        else:
            choice = sum((item.size > n).astype(jnp.int32) for n in plan.sizes[:-1])
            lax.switch(choice, [functools.partial(at_size, n) for n in plan.sizes])
        if plan.gated:
            meet(1)
            pl.loop(wg, ceil_div(item.size, 64), step=2)(round_out)

    plan.each_item(operands.tiles, compute_item)
    plgpu.wait_smem_to_gmem(0)


def _round_out(plan: Plan, staged: list[Ref], rounded: Any, out: list[Ref], chunk: Array, column: Array) -> None:
    """Rounds 64 staged tokens to FP8, over both warpgroups' channels, and writes them."""
    layout, height = dequant.word_layout(plan.bits), min(64, plan.capacity)
    codes, scales = rounding.to_fp8(jnp.concatenate([load(ref, layout) for ref in staged], axis=1), layout)
    rows = pl.ds(chunk * 64, height)
    if plan.fp8:
        out[1][column, rows], rounded[...] = scales, dequant.interleave_fp8_registers(codes)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(rounded, out[0].at[rows, pl.ds(column * BLOCK, BLOCK)])
        return
    values = (codes.astype(jnp.float32) * plgpu.layout_cast(by_row(scales, BLOCK), layout)).astype(jnp.bfloat16)
    for half, ref in enumerate(staged):
        ref[...] = dequant.interleave_registers(values[:, half * 64 : (half + 1) * 64], plan.bits)
    plgpu.commit_smem()
    for half, ref in enumerate(staged):
        plgpu.copy_smem_to_gmem(ref.at[:height], out[0].at[rows, pl.ds(column * BLOCK + half * 64, 64)])
