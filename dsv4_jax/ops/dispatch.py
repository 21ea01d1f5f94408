"""Decides between an op's kernel and its golden, and can say why."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from dsv4_jax import _device
from pallas_kernels import target

BACKENDS = ("auto", "pallas", "xla")


@dataclasses.dataclass(frozen=True)
class Choice:
    op: str
    backend: str
    """Either "pallas" or "xla"."""
    reason: str


def choose(op: str, backend: str, unsupported_reason: str | None, device: str | None) -> Choice:
    """`obstacle` is why the kernel cannot take these shapes and types, and `device` why it cannot run here."""
    if backend == "xla":
        return Choice(op, "xla", 'backend="xla" was asked for')
    reason = unsupported_reason or device
    if reason is None:
        return Choice(op, "pallas", "the kernel fits")
    if backend == "pallas":
        raise ValueError(f'backend="pallas" has no kernel for {op}: {reason}')
    return Choice(op, "xla", reason)


class Gradient(NamedTuple):
    """A kernel's own backward pass. Both functions also take the op's static arguments."""

    forward: Callable[..., tuple[Any, Any]]
    """From the arguments to the result, and what to save besides the arguments."""
    backward: Callable[..., tuple[Any, ...]]
    """From the arguments' tuple, the saved values and the cotangent to the arguments' cotangents. None is zero."""


def run(
    op: str,
    backend: str,
    unsupported_reason: str | None,
    kernel: Callable[..., Any],
    golden: Callable[..., Any],
    *args: Any,
    gradient: Gradient | None = None,
    **static: Any,
) -> Any:
    """`kernel(*args, **static)` with `gradient` or else that of `golden`; or `golden` itself."""
    device = _device.default_device()
    # A machine without a GPU can still compile for one, so there the refusal waits for lowering.
    deferred = target.assumed.value or (backend == "pallas" and device.platform == "cpu")
    here = None if deferred or target.is_hopper(device) else _needs_hopper(device.device_kind)
    choice = choose(op, backend, unsupported_reason, here)
    if _log.value is not None:
        _log.value.choices.append(choice)
    if choice.backend == "xla":
        return golden(*args, **static)

    def bound(function: Callable[..., Any]) -> _Bound:
        return _Bound(function, tuple(static.items()))

    return _differentiable(bound(kernel), bound(golden), gradient and Gradient(*map(bound, gradient)), *args)


@dataclasses.dataclass(frozen=True)
class _Bound:
    """A partial that compares by value, so that jit traces it once."""

    function: Callable[..., Any]
    static: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args, **dict(self.static))


def _needs_hopper(device: str) -> str:
    return f"the kernels need a Hopper GPU (H100 or H200), and this is {device}"


class _Log:
    def __init__(self) -> None:
        self.choices: list[Choice] = []


_log = jax.make_user_context(None)  # Part of jit's cache key, so a new log has every function traced anew.


@contextlib.contextmanager
def recording() -> Iterator[list[Choice]]:
    log = _Log()
    with _log(log):
        yield log.choices


def _refuse_lowering(*_: Any) -> Any:
    raise ValueError(f'backend="pallas": {_needs_hopper(jax.default_backend())}')


_on_gpu = Primitive("on_gpu")  # The identity, which lowers for a GPU alone.
_on_gpu.def_abstract_eval(lambda x: x)
batching.primitive_batchers[_on_gpu] = lambda args, axes: (_on_gpu.bind(*args), axes[0])
mlir.register_lowering(_on_gpu, _refuse_lowering)
mlir.register_lowering(_on_gpu, lambda _, x: [x], platform="cuda")


@functools.partial(jax.jit, static_argnums=0)
def _guarded(kernel: Callable[..., Any], *args: Any) -> Any:
    return kernel(*(args if target.interpreting() else jax.tree.map(_on_gpu.bind, args)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _differentiable(kernel: _Bound, golden: _Bound, gradient: Gradient | None, *args: Any) -> Any:
    del golden, gradient
    return _guarded(kernel, *args)


def _forward(kernel: _Bound, _: _Bound, gradient: Gradient | None, *args: Any) -> tuple[Any, Any]:
    result, saved = _guarded(gradient.forward, *args) if gradient else (_guarded(kernel, *args), None)
    return result, (args, saved)


def _backward(_: _Bound, golden: _Bound, gradient: Gradient | None, kept: Any, cotangent: Any) -> tuple[Any, ...]:
    args, saved = kept
    return _jitted(gradient.backward, args, saved, cotangent) if gradient else jax.vjp(golden, *args)[1](cotangent)


@functools.partial(jax.jit, static_argnums=0)
def _jitted(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


_differentiable.defvjp(_forward, _backward)
