"""x Wᵀ for FP8 inputs and weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Shaped

from pallas_kernels import target
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights
from pallas_kernels.mosaic.common import (
    MATRIX,
    ROWS,
    Ref,
    by_row,
    ceil_div,
    claim,
    launch,
    load,
    operand,
    pad_to,
    product,
)
from pallas_kernels.quant.rounding import power

_TOKENS = 256
_SLOTS = 4


def matmul(
    codes: Shaped[Array, "t in"], scales: Float32[Array, "in/128 t"], weight: QuantizedWeights
) -> BFloat16[Array, "t out"]:
    """FP8 by FP8, with each run of 128 products scaled and then summed in float32. For long batches.

    A persistent block takes tiles of 256 tokens by 128 outputs. One warpgroup loads, and two compute in turn.
    A pair of blocks takes the same tokens, and each loads half of them for both.
    """
    (tokens, _), (_, outputs, width) = codes.shape, weight.codes.shape
    codes, scales = pad_to(codes, 0, _TOKENS), pad_to(scales, 1, _TOKENS)
    steps, down, across = width // BLOCK, len(codes) // _TOKENS, outputs // BLOCK
    pairs = across % 2 == 0 and down * across > target.multiprocessors()
    across, shared = across // (1 + pairs), "pair" if pairs else None
    blocks = min(down * across, target.multiprocessors() // (1 + pairs))

    def body(
        codes: Ref, scales: Ref, weight: Any, out: Ref, x: Ref, w: Ref, staging: Ref, full: Ref, free: Ref
    ) -> None:
        block, wg = lax.axis_index("block"), lax.axis_index("wg")
        count = ceil_div(down * across - block, blocks)

        def tile(i: Array) -> tuple[Array, Array]:
            number = block + i * blocks
            column = lax.div(number, down)
            return lax.rem(number, down) * _TOKENS, 2 * column + lax.axis_index("pair") if pairs else column

        @pl.when(wg == 2)
        def _() -> None:
            plgpu.set_max_registers(24, action="decrease")

            @pl.loop(0, count * steps + _SLOTS)  # The last rounds leave no phase unobserved.
            def _(step: Array) -> None:
                (row, column), inputs = tile(lax.div(step, steps)), pl.ds(lax.rem(step, steps) * BLOCK, BLOCK)
                slot = claim(free, _SLOTS, step)

                @pl.when(step < count * steps)
                def _() -> None:
                    own = weight.codes.at[0, pl.ds(column * BLOCK, BLOCK), inputs]
                    plgpu.copy_gmem_to_smem(own, w.at[slot], full[0].at[slot])
                    for half in range(2):
                        own = codes.at[pl.ds(row + half * 128, 128), inputs]
                        plgpu.copy_gmem_to_smem(own, x.at[slot, half], full[half].at[slot], collective_axes=shared)

        def factors(i: Array, k: Array) -> Any:
            """Loaded a step ahead of their use."""
            row, column = tile(jnp.minimum(i, count - 1))
            halves = [load(scales.at[k, pl.ds(row + half * 128 + wg * 64, 64)], ROWS) for half in range(2)]
            return halves, weight.exponents[0, column, k].astype(jnp.int32)

        def write(i: Array, half: int, total: Array) -> None:
            (row, column), own = tile(i), staging.at[wg]
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            own[...] = total.astype(jnp.bfloat16)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(own, out.at[pl.ds(row + half * 128 + wg * 64, 64), pl.ds(column * BLOCK, BLOCK)])

        def compute(i: Array, first: Any) -> Any:
            def step(k: Array, carry: Any, last: bool = False) -> Any:
                (totals, (halves, exponent)), slot = carry, lax.rem(i * steps + k, _SLOTS)
                following = factors(i + 1, jnp.int32(0)) if last else factors(i, k + 1)
                new = []
                for half, (total, scale) in enumerate(zip(totals, halves, strict=True)):
                    factor = lax.optimization_barrier(scale * power(exponent))
                    # A wait of its own also keeps ptxas from starting both products at once, which would spill.
                    plgpu.barrier_wait(full[half].at[slot])
                    part = product(x.at[slot, half, pl.ds(wg * 64, 64)], w.at[slot])
                    if half:
                        plgpu.barrier_arrive(free.at[slot])
                    total += part * by_row(factor, BLOCK)
                    new.append(lax.optimization_barrier(total))
                    if last:  # So that the first half leaves while the second is multiplied.
                        write(i, half, total)
                return new, following

            zeros = plgpu.layout_cast(jnp.zeros((64, BLOCK), jnp.float32), MATRIX)
            carry = lax.fori_loop(0, steps - 1, step, ([zeros, zeros], first))
            return step(jnp.int32(steps - 1), carry, last=True)[1]

        @pl.when(wg < 2)
        def _() -> None:
            plgpu.set_max_registers(240, action="increase")
            lax.fori_loop(0, count, compute, factors(jnp.int32(0), jnp.int32(0)))
            plgpu.wait_smem_to_gmem(0)

    free = functools.partial(plgpu.ClusterBarrier, collective_axes=("pair",)) if pairs else plgpu.Barrier
    scratch = [
        operand((_SLOTS, 2, _TOKENS // 2, BLOCK), codes.dtype),
        operand((_SLOTS, BLOCK, BLOCK), codes.dtype),
        operand((2, 64, BLOCK), jnp.bfloat16),
        (plgpu.Barrier(num_arrivals=2, num_barriers=_SLOTS), plgpu.Barrier(num_barriers=_SLOTS)),
        free(num_arrivals=2, num_barriers=_SLOTS),
    ]
    result = jax.ShapeDtypeStruct((len(codes), outputs), jnp.bfloat16)
    return launch(body, result, scratch, blocks, 3, "block_scaled", pairs)(codes, scales, weight)[:tokens]
