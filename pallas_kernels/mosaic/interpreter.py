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

from pallas_kernels import target


def _store(acc: Any, value: Any) -> None:
    swap_p.bind(acc, value, tree=jax.tree.structure(()))


def _wgmma(acc: Any, a: Any, b: Any) -> None:
    """The interpreter's own takes no register operand, and hides its reads from the race detector."""
    a, b = (x[...].astype(acc.dtype) for x in (a, b))
    plgpu.commit_smem()  # The real reads need no fence before a TMA copy overwrites what they read.
    _store(acc, acc[...] + jnp.matmul(a, b))


def _shared_only(check: Callable[..., None]) -> Callable[..., None]:
    """Accumulators are private, but the interpreter reuses their names from block to block."""
    registers = list(plgpu.MemorySpace).index(plgpu.MemorySpace.REGS)

    def checked(self: Any, thread: Any, clock: Any, buffer_key: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(buffer_key, "memory_space_id", None) != registers:
            check(self, thread, clock, buffer_key, *args, **kwargs)

    return checked


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Trace and run inside this. Fails on a race."""
    # Each warpgroup can block one of XLA's threads, which number as the cores do.
    if int(os.environ.get("PJRT_NPROC") or os.cpu_count() or 1) < 8:
        raise ValueError("with under 8 threads the interpreter can hang: set PJRT_NPROC=8 before JAX starts")
    detector = gpu_callbacks.GPURaceDetectionState  # pyright: ignore[reportPrivateImportUsage]
    checks: dict[str, Any] = {name: _shared_only(getattr(detector, name)) for name in ("check_read", "check_write")}
    with (
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(primitives, "wgmma_accumulator_store", _store),
        mock.patch.object(plgpu, "wgmma", _wgmma),
        mock.patch.multiple(detector, **checks),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
        target.interpreter(True),
    ):
        yield
        jax.effects_barrier()
    if gpu_callbacks.get_races().races_found:
        raise RuntimeError("the interpreter found a race")
