"""Runs the kernels on a CPU, in Pallas's interpreter, whose gaps are filled here through JAX's private modules."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax._src.state.primitives import swap_p
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import target
from pallas_kernels.mosaic.types import Ref


def _store_accumulator(acc: Ref, value: Array) -> None:
    """Stands in for `acc[...] = value`, which the interpreter lacks."""
    swap_p.bind(acc, value, tree=jax.tree.structure(()))


def _wgmma(acc: Ref, left: Ref | Array, right: Ref) -> None:
    """Stands in for the interpreter's wgmma, which takes no register operand and hides its reads from the detector."""
    left_values = left[...].astype(acc.dtype)
    right_values = right[...].astype(acc.dtype)
    plgpu.commit_smem()  # The real reads need no fence before a TMA copy overwrites what they read.
    _store_accumulator(acc, acc[...] + jnp.matmul(left_values, right_values))


def _skipping_registers(check: Callable[..., None]) -> Callable[..., None]:
    """Exempts accumulators from a race check. They are private, but the interpreter reuses their names among blocks."""
    registers = list(plgpu.MemorySpace).index(plgpu.MemorySpace.REGS)

    def checked(self: Any, thread: Any, clock: Any, buffer_key: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(buffer_key, "memory_space_id", None) != registers:
            check(self, thread, clock, buffer_key, *args, **kwargs)

    return checked


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """A context in which kernels are traced for the interpreter, and run on the CPU.

    Raises:
        ValueError: If XLA has too few threads for the interpreter.
        RuntimeError: On leaving, if a kernel had a race.
    """
    # Each warpgroup can block one of XLA's threads, which number as the cores do.
    if int(os.environ.get("PJRT_NPROC") or os.cpu_count() or 1) < 8:
        raise ValueError("with under 8 threads the interpreter can hang: set PJRT_NPROC=8 before JAX starts")
    detector = gpu_callbacks.GPURaceDetectionState  # pyright: ignore[reportPrivateImportUsage]
    with (
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(primitives, "wgmma_accumulator_store", _store_accumulator),
        mock.patch.object(plgpu, "wgmma", _wgmma),
        mock.patch.object(detector, "check_read", _skipping_registers(detector.check_read)),
        mock.patch.object(detector, "check_write", _skipping_registers(detector.check_write)),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
        target.interpreter(True),
    ):
        yield
        jax.effects_barrier()
    if gpu_callbacks.get_races().races_found:
        raise RuntimeError("the interpreter found a race")
