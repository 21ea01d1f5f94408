"""x Wᵀ for a few tokens, where reading the weights takes the time and every further launch shows.

A block takes 16 or 32 rows of the weights. Its warps share the columns, 128 at a time, and sum their products at the
end. They round the tokens to FP8 as they read them. With two matrices the block finishes the SwiGLU.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32, Int32

from pallas_kernels import target
from pallas_kernels.gemm import mma_sync
from pallas_kernels.gemm.mma_sync import Each, Held
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights
from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.common import Ref, anew, iota, largest_divisor, launch
from pallas_kernels.quant import dequant, rounding

Weight = QuantizedWeights | BFloat16[Array, "experts out in"]


class Picked(NamedTuple):
    """Which rows of the result are of which expert. Each row of the input serves an equal run of them."""

    rows: Int32[Array, "tiles 8"]
    """-1 is none."""
    expert: Int32[Array, " tiles"]
    """-1 is none."""
    gains: Float32[Array, " tiles"] | None = None
    """For each row of a SwiGLU."""


def matmul(
    x: BFloat16[Array, "rows in"],
    weights: Sequence[Weight],
    picked: Picked | None = None,
    quantize_input: bool = False,
    swiglu_limit: float = 0,
    dtype: DTypeLike = jnp.bfloat16,
) -> Float[Array, "results out"]:
    """Without `picked`, row i is of expert i % experts, and no expert has more than 16. Rows of none hold anything."""
    bits, gated = weights[0].bits if isinstance(weights[0], QuantizedWeights) else 16, len(weights) == 2
    (experts, out, _), width = jax.tree.leaves(weights)[0].shape, x.shape[1]
    tiles, results = (experts, len(x)) if picked is None else (len(picked.rows),) * 2
    eights, steps = 1 if picked else pl.cdiv(len(x), 8 * experts), width // BLOCK
    parts, warpgroups, passes = _shape(tiles, out, steps, bits, gated, eights)
    each, turns = parts // len(weights), pl.cdiv(steps, 4 * warpgroups)
    height = 16 * each
    across = out // (height * passes)

    def body(x: Ref, weights: Any, picked: Any, result: Ref, sums: Ref, summed: Ref) -> None:
        block, wg = lax.axis_index("block"), lax.axis_index("wg") if warpgroups > 1 else 0
        tile, top = lax.div(block, across), lax.rem(block, across) * height * passes
        expert, thread = tile if picked is None else picked.expert[tile], iota(128, vectors.layout(128))

        def row_of(slot: Each) -> Each:
            if picked is not None:
                return vectors.lookup(picked.rows.at[tile], slot)
            return jnp.where(slot * experts + tile < results, slot * experts + tile, -1)

        rows = [jnp.maximum(row_of((thread >> 2 & 7) + 8 * i), 0) for i in range(eights)]
        starts = [lax.div(row, results // x.shape[0]) * width for row in rows]

        def step_of(turn: Any, warp: Array = thread >> 5) -> Each:
            return (turn * warpgroups + wg) * 4 + warp

        def fetch(turn: Any, first: Array) -> list[Any]:
            step = jnp.minimum(step_of(turn), steps - 1)
            own = [(w, first + 16 * j) for j in range(each) for w in weights]
            return [[_fetch(w, expert, row + 8 * half, step, thread) for half in range(2)] for w, row in own]

        def tokens_of(turn: Any) -> list[Held]:
            tokens = [
                _tokens(x, start + jnp.minimum(step_of(turn), steps - 1) * BLOCK, thread, bits) for start in starts
            ]
            tokens = [mma_sync.rounded(held) if quantize_input else held for held in tokens]
            return [mma_sync.in_order_of_fp4(held) if bits == 4 else held for held in tokens]

        def multiply(turn: Any, codes: list[Any], tokens: list[Held], totals: list[Array]) -> list[Array]:
            pairs = [
                [held if bits == 16 else mma_sync.widened(held[0], held[1], bits) for held in pair] for pair in codes
            ]
            operands = itertools.product(tokens, pairs)
            new = [
                mma_sync.add_product(total, a, b, held) for total, (held, (a, b)) in zip(totals, operands, strict=True)
            ]
            inside = step_of(turn, iota(512, vectors.layout(512)) >> 7) < steps
            return [jnp.where(inside, *both) for both in zip(new, totals, strict=True)] if steps % 4 else new

        def finish(n: Array) -> None:
            def total(part: int) -> Array:
                own = (sums[n * len(weights) + part, i // 4, pl.ds(i % 4 * 128, 128)] for i in range(4 * warpgroups))
                return functools.reduce(jnp.add, own) * (1 if bits == 16 else dequant.UNIT)

            rest, run = lax.div(n, each), lax.rem(n, each)
            row, y = row_of(8 * lax.rem(rest, eights) + (thread >> 1 & 6) + (thread & 1)), total(0)
            if gated:
                y = rounding.swiglu(y, total(1), swiglu_limit)
                y *= 1 if picked is None else vectors.lookup(picked.gains, jnp.maximum(row, 0))
            column = top + lax.div(rest, eights) * height + 16 * run + (thread >> 4) + (thread & 2) * 4
            vectors.scatter(result, jnp.where(row >= 0, row * out + column, -1), y)

        @pl.when(expert >= 0)
        def _() -> None:
            zeros = [plgpu.layout_cast(jnp.zeros(512, jnp.float32), vectors.layout(512))] * (eights * parts)

            def keep(i: Any, totals: list[Array]) -> None:
                for n, total in enumerate(totals):
                    sums[i * len(totals) + n, wg] = total

            if passes > 1:
                codes, tokens = fetch(0, top), tokens_of(0)

                def one_pass(i: Array, codes: list[Any]) -> list[Any]:
                    following = fetch(0, top + (i + 1) * height)
                    keep(i, multiply(0, codes, tokens, zeros))
                    return following

                codes = lax.fori_loop(0, anew(passes - 1, block), one_pass, codes)
                keep(passes - 1, multiply(0, codes, tokens, zeros))
            else:
                keep(0, lax.fori_loop(0, turns, lambda i, old: multiply(i, fetch(i, top), tokens_of(i), old), zeros))
            plgpu.barrier_arrive(summed)
            plgpu.barrier_wait(summed)
            pl.loop(wg, passes * eights * each, step=warpgroups)(finish)

    sums = plgpu.SMEM((passes * eights * parts, warpgroups, 512), jnp.float32)
    scratch, name = (
        [sums, plgpu.Barrier(num_arrivals=warpgroups)],
        ("direct_experts" if picked else "direct_matmul") + "_swiglu" * gated,
    )
    kernel = launch(body, jax.ShapeDtypeStruct((results, out), dtype), scratch, tiles * across, warpgroups, name)
    return kernel(x, list(weights), picked)


def _shape(tiles: int, out: int, steps: int, bits: int, gated: bool, eights: int) -> tuple[int, int, int]:
    """A block's runs of 16 rows, its warpgroups, and how many times it goes on to further rows with the same tokens.

    More rows share the work on the tokens. Fewer leave room for more warps, and so for more loads in flight.
    """
    if tiles == 1 and steps <= 8:  # A warp has one run of the columns, and can keep its tokens.
        most = min(8, pl.cdiv(out // 16, 2 * target.multiprocessors())) if eights > 1 else 1
        return 1 + gated, pl.cdiv(steps, 4), largest_divisor(out // 16, most)
    parts = 2 if gated or tiles > 1 or (eights > 1 and bits == 8 and out >= 4096) else 1
    blocks = tiles * out // (16 * parts) * (1 + gated)
    most = 4 if bits == 16 and eights == 1 else min(4, pl.cdiv(4 * target.multiprocessors(), blocks))
    return parts, largest_divisor(pl.cdiv(steps, 4), most), 1


def _tokens(x: Ref, first: Each, thread: Each, bits: int) -> Held:
    """The columns that `_fetch` takes."""
    run = 128 // bits
    return mma_sync.fetch(x, first + (thread & 3) * run, [i // run * 4 * run + i % run for i in range(0, 32, 8)])


def _fetch(weight: Any, expert: Array, first: Array, step: Each, thread: Each) -> Any:
    """128 columns of 8 rows, and their exponents if they have any. Four threads read 64 bytes in a row."""
    codes, row = jax.tree.leaves(weight)[0], first + (thread >> 2 & 7)
    run, bits = 16 // codes.dtype.itemsize, weight.bits if isinstance(weight, QuantizedWeights) else 16
    place = row * codes.shape[2] + (step * bits + (thread & 3)) * run
    held = mma_sync.fetch(codes.at[expert], place, range(0, bits * run, 4 * run), once=True)
    if bits == 16:
        return held
    blocks = weight.exponents.shape[2]
    place = row * blocks + 4 * step + (thread & 3) if bits == 4 else (first >> 7) * blocks + step
    return held, vectors.lookup(weight.exponents.at[expert], place)
