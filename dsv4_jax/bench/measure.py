"""Checks one workload against its golden, and times both."""

import functools
import importlib
import statistics
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

# The best rates that an H100 SXM was measured to reach: in a copy, and in an 8192³ matmul of each type.
BYTES_PER_SECOND = 3.04e12
BF16_FLOPS = 791e12
FP8_FLOPS = 1503e12

_RUNS = 11
_FLUSH_VALUES = 1 << 26  # 256 MiB of float32, five times the L2 cache.

Results = dict[str, Any]
"""What a benchmark reports, in JSON's types."""


class Profiler(Protocol):
    """Traces one call, writes the trace, and returns the µs of each op. `part` tells a benchmark's traces apart."""

    def __call__(self, call: Callable[[], Any], part: str = "") -> dict[str, float]: ...


def relative_error(got: PyTree, want: PyTree) -> float:
    """Returns the worst over the arrays of |got - want| / |want| in the L2 norm, or NaN if any is."""

    def error(got: Array, want: Array) -> Array:
        got = got.astype(jnp.float32).ravel()
        want = want.astype(jnp.float32).ravel()
        return jnp.linalg.norm(got - want) / jnp.linalg.norm(want)

    return float(jnp.stack(jax.tree.leaves(jax.tree.map(error, got, want))).max())


class Workload(NamedTuple):
    """A call of an op, with what to expect of it."""

    run: Callable[..., PyTree]
    """Takes `args`, and `backend` by name."""
    args: tuple[PyTree, ...]
    floor: float
    """The seconds that its arithmetic or its bytes take at least."""
    tolerance: float
    """The most that `error` may give."""
    error: Callable[[PyTree, PyTree], float] = relative_error
    """Takes the kernel's result and the golden's."""
    wall: bool = False
    """Whether it is timed by the clock, with the launches and the gaps between kernels."""

    def jitted(self, backend: str) -> Callable[..., PyTree]:
        """Returns `run` on that backend."""
        return jax.jit(functools.partial(self.run, backend=backend))


def measure(name: str, workload: Workload) -> Results:
    """Times a workload on the kernels and on the goldens. A kernel that gives a wrong result is not timed.

    Args:
        name: The benchmark's, for the error.
        workload: What to run.

    Returns:
        `us`, `xla_us`, `floor_us` and `error`.
    """
    on_kernels = workload.jitted("pallas")
    on_goldens = workload.jitted("xla")
    error = workload.error(on_kernels(*workload.args), on_goldens(*workload.args))
    if not error <= workload.tolerance:  # So that NaN fails too.
        raise ValueError(f"{name} is wrong: it is {error:.2g} from its golden, past {workload.tolerance:.2g}")
    time = wall_time if workload.wall else device_time
    return {
        "us": round(time(on_kernels, *workload.args), 1),
        "xla_us": round(time(on_goldens, *workload.args), 1),
        "floor_us": round(1e6 * workload.floor, 1),
        "error": error,
    }


def trace(workload: Workload, profile: Profiler) -> dict[str, float]:
    """Returns the µs of each op in a call of the kernels. After any trace, `device_time` would abort the process."""
    call = functools.partial(workload.jitted("pallas"), *workload.args)
    jax.block_until_ready(call())
    return profile(call)


def seconds_of_calls(call: Callable[[], object], count: int) -> list[float]:
    """Times each of so many calls by the clock, until its result is ready."""
    return timeit.repeat(lambda: jax.block_until_ready(call()), repeat=count, number=1)


def wall_time(function: Callable[..., PyTree], *args: PyTree) -> float:
    """Returns the µs from a call until its result is ready, as the median of several calls."""
    seconds = seconds_of_calls(lambda: function(*args), _RUNS)
    return 1e6 * statistics.median(seconds)


def device_time(function: Callable[..., PyTree], *args: PyTree) -> float:
    """Returns the summed µs of a call's kernels, as the median of several calls."""
    return statistics.median(_summed_kernel_time(function, *args) for _ in range(_RUNS))


def _summed_kernel_time(function: Callable[..., PyTree], *args: PyTree) -> float:
    """The µs of one call's kernels by CUPTI. The call starts with none of its inputs in the L2 cache."""
    # The public profiler makes a call of its own first, which would leave the inputs in the cache.
    cupti = importlib.import_module("jax.experimental.mosaic.gpu.profiler").mosaic_gpu_lib._mosaic_gpu_ext
    _read_all(jnp.ones(_FLUSH_VALUES, jnp.float32)).block_until_ready()
    cupti._cupti_init()
    try:
        jax.block_until_ready(function(*args))
    finally:
        timings = cupti._cupti_get_timings(False)
    return sum(1e3 * ms for _, ms in timings)


_read_all = jax.jit(jnp.sum)
