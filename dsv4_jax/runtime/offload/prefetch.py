"""Copies an offloaded layer's experts to the device, whole, while the layers before it compute.

That pays for a long run of tokens, which hits nearly every expert. For a short one, the MoE fetches those that it hits.

Each copy waits for a `trigger`: the streams that enter the offloaded layer before it. The backward pass copies the
experts again, and there the trigger is the gradient that enters the offloaded layer after it. Outside `jit`, the copy
is queued at that point. Inside, barriers keep the copies from filling the memory, but XLA hides little of their time.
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
from dsv4_jax.runtime.offload import placement

_MIN_TOKENS_AN_EXPERT = 16
"""With so many on average, hardly any expert is left out."""
_FORWARD = 1
_BACKWARD = -1
"""The direction of a pass: what takes a block's number to that of the next."""


class ExpertPrefetcher:
    """For one pass of `num_tokens` through `blocks`. Outside `jit`, the first `ahead` copies start at once."""

    def __init__(self, blocks: Iterable[Block], num_tokens: int, ahead: int = 2) -> None:
        self._copies = _Copies([block for block in blocks if _is_prefetched(block, num_tokens)])
        self._number = -1
        """That of the latest offloaded block, among the offloaded ones."""
        self._trigger: Streams | None = None
        if self._copies.blocks and not _checks.tracing():
            self._copies.start(range(ahead))

    def run[R](self, function: Callable[..., R], block: Block, *inputs: Any) -> R:
        """Returns `function(block, *inputs)`, with the block's experts on the device. Call it for each block in turn.

        `function` closes over no array. The first leaf of the inputs, and that of the result, are the streams.
        """
        if not self._copies.blocks:
            return function(block, *inputs)
        if placement.is_offloaded(block):
            self._number += 1
        weights, structure = jax.tree.flatten(block)  # Only once, as it is slow.
        trigger = self._trigger
        if trigger is None:
            trigger = lax.stop_gradient(jax.tree.leaves(inputs)[0])

        # Calling a custom VJP takes as long as a layer computes, so it is left out where nothing is traced.
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((weights, inputs, trigger)))
        run = _run_differentiable if traced else _run
        result, self._trigger = run(_Call(function, structure, self._copies, self._number), weights, inputs, trigger)
        return result


def _is_prefetched(block: Block, num_tokens: int) -> bool:
    config = block.spec.config
    tokens_an_expert = num_tokens * config.num_experts_per_tok / config.n_routed_experts
    return placement.is_offloaded(block) and tokens_an_expert >= _MIN_TOKENS_AN_EXPERT


def to_device(codes: list[Array]) -> list[Array]:
    """Starts a copy from pinned host memory."""
    # On a CPU, jax 0.12 refuses the copy to a sharding for most arrays.
    if _checks.tracing() or not placement.has_device_memory():
        return jax.device_put(codes, jax.memory.Space.Device)
    # A copy to a sharding has a stream of its own. One to a memory space would queue with the kernels.
    return jax.device_put(codes, codes[0].sharding.with_memory_kind("device"))


class _Arrival(NamedTuple):
    weights: list[Array]
    """The block's, all on the device."""
    operands: Any
    """Those that were given, whose first leaf now depends on the copy."""
    trigger: Streams
    """For the next copy."""


class _Copies:
    """The copies of one pass. The backward pass keeps this, so it holds no tracer: a cycle would tie up memory."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self._started: dict[int, list[Array]] = {}
        self._last_output: Array | None = None
        """What came out of the latest offloaded block. Once it is ready, that block's copy is free."""

    def start(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if 0 <= number < len(self.blocks) and number not in self._started:
                on_host = [leaf for leaf in jax.tree.leaves(self.blocks[number].ffn) if in_host_memory(leaf)]
                self._started[number] = to_device(on_host)

    def wait(self, number: int, direction: int, weights: list[Array], operands: Any, trigger: Streams) -> _Arrival:
        """Puts the copy of block `number` in place of its weights in host memory, and starts the next copy."""
        (streams, *other_operands), structure = jax.tree.flatten(operands)
        tracing = _checks.tracing()
        if not tracing and self._last_output is None:
            self._last_output = streams
        on_host = [weight for weight in weights if in_host_memory(weight)]
        if not on_host:
            return _Arrival(weights, operands, trigger)

        if tracing:
            on_host, _ = lax.optimization_barrier((on_host, trigger))
            copies, streams = lax.optimization_barrier((to_device(on_host), streams))
        else:
            copies = self._take(number, direction)
        arriving = iter(copies)
        weights = [next(arriving) if in_host_memory(weight) else weight for weight in weights]
        return _Arrival(weights, jax.tree.unflatten(structure, [streams, *other_operands]), streams)

    def _take(self, number: int, direction: int) -> list[Array]:
        jax.block_until_ready(self._last_output)  # The blocks after that one may still compute.
        self._last_output = None
        self.start([number, number + direction])
        if number + direction == len(self.blocks):  # The backward pass begins with this copy.
            return self._started[number]
        return self._started.pop(number)


class _Call(NamedTuple):
    """What is static in running one block."""

    function: Callable[..., Any]
    block_structure: Any
    copies: _Copies
    number: int


def _run(call: _Call, weights: list[Array], inputs: tuple[Any, ...], trigger: Streams) -> tuple[Any, Streams]:
    arrival = call.copies.wait(call.number, _FORWARD, weights, inputs, trigger)
    block = jax.tree.unflatten(call.block_structure, arrival.weights)
    return call.function(block, *arrival.operands), arrival.trigger


class _Saved(NamedTuple):
    """What the backward pass computes the block again from. The experts among the weights are in host memory."""

    weights: list[Array]
    inputs: tuple[Any, ...]
    differentiated: list[tuple[()] | None]
    """For each leaf of those two, () if it needs a gradient. As structure and not as data, this stays static."""


def _run_forward(call: _Call, *args: Any) -> tuple[tuple[Any, Streams], _Saved]:
    differentiated = [() if leaf.perturbed else None for leaf in jax.tree.leaves(args[:2])]
    weights, inputs, trigger = custom_vjp_primal_tree_values(args)
    return _run(call, weights, inputs, trigger), _Saved(weights, inputs, differentiated)


def _run_backward(call: _Call, saved: _Saved, cotangents: tuple[Any, Any]) -> tuple[Any, Any, Streams]:
    """The trigger's cotangent is no gradient: it carries the backward pass's trigger to the block before."""
    d_result, trigger = cotangents
    d_result = jax.tree.map(_instantiated, d_result)
    if isinstance(trigger, SymbolicZero):
        trigger = jax.tree.leaves(d_result)[0]
    arrival = call.copies.wait(call.number, _BACKWARD, saved.weights, d_result, trigger)
    saved = saved._replace(weights=arrival.weights)
    d_weights, d_inputs = _recomputed_vjp(call.function, call.block_structure, saved, arrival.operands)
    return d_weights, d_inputs, arrival.trigger


@functools.partial(jax.jit, static_argnums=(0, 1))
def _recomputed_vjp(function: Callable[..., Any], block_structure: Any, saved: _Saved, d_result: Any) -> Any:
    """The cotangents of the weights and of the inputs, with None for the leaves that need none."""
    leaves, structure = jax.tree.flatten((saved.weights, saved.inputs))

    def recompute(variables: list[Array | None]) -> Any:
        merged = [leaf if variable is None else variable for variable, leaf in zip(variables, leaves, strict=True)]
        weights, inputs = jax.tree.unflatten(structure, merged)
        return function(jax.tree.unflatten(block_structure, weights), *inputs)

    variables = [None if mark is None else leaf for leaf, mark in zip(leaves, saved.differentiated, strict=True)]
    _, vjp = jax.vjp(recompute, variables)
    (d_variables,) = vjp(d_result)
    return jax.tree.unflatten(structure, d_variables)


def _instantiated(cotangent: Any) -> Any:
    """Zeros in place of a symbolic zero."""
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    aval: Any = cotangent.aval
    zeros = np.zeros if aval.dtype == jax.dtypes.float0 else jnp.zeros
    return zeros(aval.shape, aval.dtype)


_run_differentiable = jax.custom_vjp(_run, nondiff_argnums=(0,))
_run_differentiable.defvjp(_run_forward, _run_backward, symbolic_zeros=True)
