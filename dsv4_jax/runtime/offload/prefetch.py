"""For a long run of tokens, one offloaded layer's experts arrive whole while the layers before it compute.

Each copy starts at its `turn`: when the streams enter the offloaded layer before it. The backward pass copies the
experts again, and there the turn is the gradient that enters the offloaded layer after it. Outside `jit`, the copy
is queued at that place. Inside, barriers keep the copies from filling the memory, but XLA hides little of their time.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array

from dsv4_jax import _checks
from dsv4_jax.layers.block import Block
from dsv4_jax.ops.fetch import in_host_memory
from dsv4_jax.ops.mhc import Streams
from dsv4_jax.runtime.offload import placement as offload

_EACH = 16
"""With so many tokens to an expert, hardly any expert is left out."""


class Queue:
    """For one pass of `tokens` through `layers`. Outside `jit`, the first `ahead` copies start at once."""

    def __init__(self, layers: Iterable[Block], tokens: int, ahead: int = 2) -> None:
        self._link = _Link([layer for layer in layers if _arrives_whole(layer, tokens)])
        self._place, self._turn = -1, None
        if self._link.layers and not _checks.tracing():
            self._link.start(range(ahead))

    def run(self, function: Callable[..., Any], layer: Block, *inputs: Any) -> Any:
        """`function(layer, *inputs)`, which closes over no array. The first input and result are the streams."""
        if not self._link.layers:
            return function(layer, *inputs)
        self._place += offload.is_offloaded(layer)
        weights, structure = jax.tree.flatten(layer)  # Once, as that is slow.
        args = weights, inputs, lax.stop_gradient(jax.tree.leaves(inputs)[0]) if self._turn is None else self._turn
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args))
        run = _streamed if traced else _primal  # Calling a custom VJP takes as long as a layer computes.
        result, self._turn = run(_Call(function, structure, self._link, self._place), *args)
        return result


def _arrives_whole(layer: Block, tokens: int) -> bool:
    c = layer.spec.config
    return offload.is_offloaded(layer) and tokens * c.num_experts_per_tok >= _EACH * c.n_routed_experts


class _Link:
    """The copies themselves. The backward pass keeps this, so it holds no tracer: a cycle would tie up memory."""

    def __init__(self, layers: list[Block]) -> None:
        self.layers = layers
        self._copies: dict[int, list[Array]] = {}
        self._after: Array | None = None
        """What came out of the latest offloaded layer."""

    def start(self, places: Iterable[int]) -> None:
        for i in places:
            if 0 <= i < len(self.layers) and i not in self._copies:
                self._copies[i] = to_device(list(filter(in_host_memory, jax.tree.leaves(self.layers[i].ffn))))

    def arrived(self, place: int, direction: int, weights: list[Array], waiting: Any, turn: Streams) -> tuple[Any, ...]:
        """A layer's weights on the device; `waiting`, whose first array waits for them; and the next turn."""
        (first, *rest), structure = jax.tree.flatten(waiting)
        if not (tracing := _checks.tracing()) and self._after is None:
            self._after = first
        if not (codes := list(filter(in_host_memory, weights))):
            return weights, waiting, turn
        if tracing:
            codes, first = lax.optimization_barrier((to_device(lax.optimization_barrier((codes, turn))[0]), first))
        else:
            jax.block_until_ready(self._after)  # So that its experts are freed. Later layers may still compute.
            self.start([place, place + direction])
            last = place + direction == len(self.layers)  # The backward pass begins with it.
            codes, self._after = list(self._copies[place]) if last else self._copies.pop(place), None
        weights = [codes.pop(0) if in_host_memory(x) else x for x in weights]
        return weights, jax.tree.unflatten(structure, [first, *rest]), first


class _Call(NamedTuple):
    function: Callable[..., Any]
    structure: Any
    link: _Link
    place: int


def to_device(codes: list[Array]) -> list[Array]:
    if _checks.tracing() or not offload.apart():  # On a CPU, jax 0.12 refuses the copy below for most arrays.
        return jax.device_put(codes, jax.memory.Space.Device)
    # A copy to a sharding has a stream of its own. One to a memory space would queue with the kernels.
    return jax.device_put(codes, codes[0].sharding.with_memory_kind("device"))


def _primal(call: _Call, weights: list[Array], inputs: Any, turn: Streams) -> tuple[Any, Streams]:
    weights, inputs, turn = call.link.arrived(call.place, 1, weights, inputs, turn)
    return call.function(jax.tree.unflatten(call.structure, weights), *inputs), turn


def _forward(call: _Call, *args: Any) -> tuple[Any, Any]:
    wanted = [() if x.perturbed else None for x in jax.tree.leaves(args[:2])]  # As structure, so that it stays static.
    weights, inputs, turn = custom_vjp_primal_tree_values(args)
    return _primal(call, weights, inputs, turn), (weights, inputs, wanted)


def _backward(call: _Call, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    (weights, inputs, wanted), (d_result, turn) = saved, cotangents
    d_result = jax.tree.map(_filled, d_result)
    turn = jax.tree.leaves(d_result)[0] if isinstance(turn, SymbolicZero) else turn
    weights, d_result, turn = call.link.arrived(call.place, -1, weights, d_result, turn)
    return *_pulled_back(call.function, call.structure, (weights, inputs), wanted, d_result), turn


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pulled_back(function: Callable[..., Any], layer: Any, args: Any, wanted: list[Any], d_result: Any) -> Any:
    leaves, structure = jax.tree.flatten(args)

    def again(own: list[Array | None]) -> Any:
        weights, inputs = structure.unflatten(y if x is None else x for x, y in zip(own, leaves, strict=True))
        return function(layer.unflatten(weights), *inputs)

    _, pull = jax.vjp(again, [None if mark is None else x for x, mark in zip(leaves, wanted, strict=True)])
    return structure.unflatten(*pull(d_result))


def _filled(d: Any) -> Any:
    if not isinstance(d, SymbolicZero):
        return d
    like: Any = d.aval
    return (np if like.dtype == jax.dtypes.float0 else jnp).zeros(like.shape, like.dtype)


_streamed = jax.custom_vjp(_primal, nondiff_argnums=(0,))
_streamed.defvjp(_forward, _backward, symbolic_zeros=True)
