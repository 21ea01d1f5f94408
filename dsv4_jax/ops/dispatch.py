"""Decides between an op's kernel and its golden, and can say why.

The choice is a pure function of the backend that was asked for, the arguments' shapes and types, and the device.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike
from jaxtyping import PyTree

from dsv4_jax import _device
from pallas_kernels import target

BACKENDS = ("auto", "pallas", "xla")


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which version of an op runs, and why. `dsv4.explain` returns these."""

    op: str
    backend: str
    """Either "pallas" or "xla"."""
    reason: str


def choose(op: str, backend: str, unsupported_reason: str | None, device: str | None) -> Choice:
    """Applies the rule: "auto" takes the kernel where it can run, "pallas" insists on it, and "xla" never takes it.

    Args:
        op: The op's name in `explain` and in errors.
        backend: One of `BACKENDS`.
        unsupported_reason: Why the kernel cannot take these shapes and types, or None if it can.
        device: Why no kernel can run on this device, or None if they can.

    Returns:
        The choice.
    """
    if backend == "xla":
        return Choice(op, "xla", 'backend="xla" was asked for')
    reason = unsupported_reason or device
    if reason is None:
        return Choice(op, "pallas", "the kernel fits")
    if backend == "pallas":
        raise ValueError(f'backend="pallas" has no kernel for {op}: {reason}')
    return Choice(op, "xla", reason)


def unsupported_dtype(dtype: DTypeLike, *arrays: Any, what: str | None = None) -> str | None:
    """Serves the ops' rules: returns a reason if any of `arrays` has another type than the kernel takes.

    Args:
        dtype: The type that the kernel takes.
        *arrays: Anything that has a `dtype`.
        what: Their name in the reason. The op's main input needs none.
    """
    for array in arrays:
        if array.dtype != dtype:
            wanted = jnp.dtype(dtype) if what is None else f"{what} in {jnp.dtype(dtype)}"
            return f"the kernel takes {wanted}, not {jnp.dtype(array.dtype)}"
    return None


class Gradient(NamedTuple):
    """A kernel's own VJP. Both functions also take the op's static arguments, by name."""

    forward: Callable[..., tuple[PyTree, PyTree]]
    """Takes the arguments. Returns the result, and what to save for `backward` besides the arguments."""
    backward: Callable[..., tuple[PyTree, ...]]
    """Takes the arguments' tuple, the saved values and the cotangent. Returns the arguments' cotangents; None is 0."""


def run(
    op: str,
    backend: str,
    unsupported_reason: str | None,
    kernel: Callable[..., PyTree],
    golden: Callable[..., PyTree],
    *args: PyTree,
    gradient: Gradient | None = None,
    **static: Any,
) -> Any:
    """Runs the version of an op that `choose` picks.

    Args:
        op: The op's name in `explain` and in errors.
        backend: One of `BACKENDS`.
        unsupported_reason: What the op's rule says of `args`.
        kernel: The version for Hopper.
        golden: The version in `jax.numpy`, with the same signature.
        *args: The op's arrays.
        gradient: The kernel's VJP. Without it the kernel has that of `golden`.
        **static: The op's other arguments, which must be hashable.

    Returns:
        `kernel(*args, **static)` or `golden(*args, **static)`.
    """
    choice = choose(op, backend, unsupported_reason, _unsupported_device(backend))
    if _recorder.value is not None:
        _recorder.value.choices.append(choice)
    if choice.backend == "xla":
        with _recorder(None):  # A golden may call other ops with backend="xla", which no user asked for.
            return golden(*args, **static)

    def bind(function: Callable[..., PyTree]) -> _Partial:
        return _Partial(function, tuple(static.items()))

    if gradient is not None:
        gradient = Gradient(bind(gradient.forward), bind(gradient.backward))
    return _differentiable_kernel(bind(kernel), bind(golden), gradient, *args)


@dataclasses.dataclass(frozen=True)
class _Partial:
    """A `functools.partial` that compares by value, so that jit traces it once."""

    function: Callable[..., PyTree]
    static: tuple[tuple[str, Any], ...]

    def __call__(self, *args: PyTree) -> Any:
        return self.function(*args, **dict(self.static))


# Recording the choices, for `explain`.


class _Recorder:
    """Holds a list, and unlike one has a hash."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []


_recorder = jax.make_user_context(None)  # Part of jit's cache key, so a new recorder has every function traced anew.


@contextlib.contextmanager
def recording() -> Iterator[list[Choice]]:
    """Yields a list that gains the choice of each op that is traced inside the `with`."""
    recorder = _Recorder()
    with _recorder(recorder):
        yield recorder.choices


# Keeping kernels off other devices.


def _unsupported_device(backend: str) -> str | None:
    device = _device.default_device()
    # A machine without a GPU can still compile for one, so there the refusal waits for lowering.
    may_compile_for_a_gpu = target.assumed.value or (backend == "pallas" and device.platform == "cpu")
    if may_compile_for_a_gpu or target.is_hopper(device):
        return None
    return _needs_hopper(device.device_kind)


def _needs_hopper(device: str) -> str:
    return f"the kernels need a Hopper GPU (H100 or H200), and this is {device}"


def _refuse_lowering(*_: Any) -> NoReturn:
    raise ValueError(f'backend="pallas": {_needs_hopper(jax.default_backend())}')


_on_gpu = Primitive("on_gpu")  # The identity, which lowers for a GPU alone.
_on_gpu.def_abstract_eval(lambda x: x)
batching.primitive_batchers[_on_gpu] = lambda args, axes: (_on_gpu.bind(*args), axes[0])
mlir.register_lowering(_on_gpu, _refuse_lowering)
mlir.register_lowering(_on_gpu, lambda _, x: [x], platform="cuda")


@functools.partial(jax.jit, static_argnums=0)
def _launch(kernel: Callable[..., PyTree], *args: PyTree) -> Any:
    """Calls a kernel. If it is lowered for another device, the error is ours, and not one from deep inside Pallas."""
    if not target.interpreting():
        args = jax.tree.map(_on_gpu.bind, args)
    return kernel(*args)


# Giving kernels a gradient.


class _Residuals(NamedTuple):
    args: tuple[PyTree, ...]
    saved: PyTree


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _differentiable_kernel(kernel: _Partial, golden: _Partial, gradient: Gradient | None, *args: PyTree) -> Any:
    return _launch(kernel, *args)


def _forward(kernel: _Partial, golden: _Partial, gradient: Gradient | None, *args: PyTree) -> tuple[PyTree, _Residuals]:
    if gradient is None:
        return _launch(kernel, *args), _Residuals(args, None)
    result, saved = _launch(gradient.forward, *args)
    return result, _Residuals(args, saved)


def _backward(
    kernel: _Partial, golden: _Partial, gradient: Gradient | None, residuals: _Residuals, cotangent: PyTree
) -> tuple[PyTree, ...]:
    if gradient is None:
        _, pullback = jax.vjp(golden, *residuals.args)
        return pullback(cotangent)
    return _call_jitted(gradient.backward, residuals.args, residuals.saved, cotangent)


@functools.partial(jax.jit, static_argnums=0)
def _call_jitted(function: Callable[..., PyTree], *args: PyTree) -> Any:
    """Traces `function` once for all the layers that call it with the same shapes."""
    return function(*args)


_differentiable_kernel.defvjp(_forward, _backward)
