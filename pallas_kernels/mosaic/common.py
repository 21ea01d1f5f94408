"""Layouts and launch settings that the kernels share."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels import target

Ref = Any

MATRIX = plgpu.Layout.WGMMA
ROWS = MATRIX.reduce(1)
"""One value for each row of a matrix, held by the threads that hold that row."""
COLUMNS = MATRIX.reduce(0)


def swizzled(dtype: DTypeLike) -> tuple[Any, ...]:
    """How wgmma wants an operand in shared memory: tiles of 8 rows by 128 bytes."""
    tiling, swizzle = cast(Any, (plgpu.TilingTransform, plgpu.SwizzleTransform))  # They pass for abstract.
    return tiling((8, 128 // jnp.dtype(dtype).itemsize)), swizzle(128)


def accumulator(columns: int) -> Any:
    return plgpu.WGMMAAccumulatorRef((64, columns), jnp.float32)


def product_and(left: Ref | Array, right: Ref, meanwhile: Callable[[], Any]) -> tuple[Array, Any]:
    """left · rightᵀ, and the result of what ran while the tensor cores worked on it."""

    def multiply(acc: Ref) -> tuple[Array, Any]:
        plgpu.wgmma(acc, left, right.transpose((1, 0)))
        other = meanwhile()
        return acc[...], other

    return pl.run_scoped(multiply, accumulator(right.shape[0]))


def product(left: Ref | Array, right: Ref) -> Array:
    return product_and(left, right, lambda: None)[0]


def operand(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    return plgpu.SMEM(shape, dtype, transforms=swizzled(dtype))


def load(ref: Ref, layout: Any) -> Array:
    """Without the demand that no two threads meet in a bank."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, index: Any, value: Array) -> None:
    """Without the demand for whole cache lines, which jax 0.12 makes of a plain assignment."""
    if (unchecked := getattr(plgpu, "store", None)) is None or target.interpreting():
        ref[index] = value
    else:
        unchecked(ref.at[index], value, optimized=False)


def by_row(x: Array, columns: int) -> Array:
    return lax.broadcast_in_dim(x, (len(x), columns), (0,))


def by_column(x: Array, rows: int) -> Array:
    return lax.broadcast_in_dim(x, (rows, len(x)), (1,))


def iota(size: int, layout: Any) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout)


def ceil_div(a: Array, b: int) -> Array:
    """For a scalar that is not negative. `//` would pay for the sign."""
    return lax.div(a + (b - 1), b)


def anew(number: int, step: Array) -> Array:
    """`number`, hidden from the compiler, which would spend registers to unroll a loop or hoist addresses."""
    return number + (step >> 30)


def largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, number + 1) if number % n == 0 and (n == 1 or n <= most))


def pad_to(x: Array, axis: int, multiple: int, value: float = 0) -> Array:
    widths = [(0, -size % multiple if i == axis % x.ndim else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, widths, constant_values=value)


def arrive_if(condition: Array, barrier: Ref) -> None:
    """Without a branch, which between two wgmmas would serialise them."""
    if target.interpreting():
        pl.when(condition)(lambda: plgpu.barrier_arrive(barrier))
    else:
        plgpu.barrier_arrive(barrier, predicate=condition)


def claim(free: Ref, slots: int, step: Array) -> Array:
    """The slot of a ring that `step` takes, once its last user has left it."""
    slot = lax.rem(step, slots)
    pl.when(step >= slots)(lambda: plgpu.barrier_wait(free.at[slot]))
    return slot


def drain(free: Ref, slots: int, steps: Array) -> None:
    """Waits for a ring's last users, after so many steps: a kernel may leave no phase of a barrier unobserved."""
    for step in range(slots):
        claim(free, slots, steps + step)


def release(barrier: Ref) -> None:
    """Arrives after reading shared memory that a copy will overwrite, with the proxy fence that TMA needs."""
    plgpu.commit_smem()
    plgpu.barrier_arrive(barrier)


def launch(
    body: Callable[..., None],
    out: Any,
    scratch: Sequence[Any],
    blocks: int,
    warpgroups: int,
    name: str,
    pairs: bool = False,
) -> Callable[..., Any]:
    """A kernel over the axes "block" and "wg", which does all its own synchronisation.

    With `pairs`, each block is a cluster of two, along the axis "pair".
    """
    params = plgpu.CompilerParams(
        approx_math=True,
        unsafe_no_auto_barriers=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        reduction_scratch_bytes=2048 if warpgroups == 1 else 0,
    )
    return plgpu.kernel(
        body,
        out_type=out,
        scratch_types=scratch,
        compiler_params=params,
        grid=(blocks,),
        grid_names=("block",),
        cluster=(2,) * pairs,
        cluster_names=("pair",) * pairs,
        num_threads=warpgroups if warpgroups > 1 else None,
        thread_name="wg" if warpgroups > 1 else None,
        kernel_name=name,
    )
