"""The MoE's experts, each a SwiGLU with a clamp.

    swiglu(gate, up) = silu(min(gate, limit)) · clip(up, ±limit)
    y = Σₑ w2[e] (weight[e] · swiglu(w1[e] x, w3[e] x))             over the token's routed experts

The routing weight comes before w2, as in the reference, and so before the rounding of w2's input. No token is dropped,
however skewed the load.
"""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int, PyTree

from dsv4_jax.ops import dispatch, invariant_linear, linear
from dsv4_jax.ops.invariance import elementwise
from dsv4_jax.ops.linear import Weight
from dsv4_jax.ops.routing import Routing
from dsv4_jax.quant.formats import (
    FP8_ACTIVATIONS,
    FP8_WEIGHTS,
    MXFP4,
    Format,
    Packed,
    as_stored,
    exponents,
    fake_quantize,
)
from dsv4_jax.quant.rows import gather

Hidden = Float[Array, "t d"]


class Experts(NamedTuple):
    """One expert's weights, or those of many, stacked."""

    w1: Weight
    """The gate projection."""
    w3: Weight
    """The up projection."""
    w2: Weight
    """The down projection."""


# The golden.


def swiglu(
    gate: Float[Array, "..."], up: Float[Array, "..."], limit: float, invariant: bool = False
) -> Float32[Array, "..."]:
    """Returns silu(min(gate, limit)) · clip(up, ±limit). The gate has no lower clamp, and a limit of 0 is none."""
    if invariant:
        return elementwise(swiglu, 2)(gate, up, limit=limit)
    gate = as_stored(gate)
    up = as_stored(up)
    limit = limit or jnp.inf
    return jax.nn.silu(jnp.minimum(gate, limit)) * jnp.clip(up, -limit, limit)


@functools.partial(jax.jit, static_argnames=("limit", "inputs", "invariant"))
def golden(
    x: Hidden, routing: Routing, experts: Experts, limit: float, inputs: Format | None, invariant: bool = False
) -> Float32[Array, "t d"]:
    """Returns y by the equations at the top of this file.

    It loops over tiles of (token, expert) pairs that share their expert, so only one expert is dequantized at a time.
    """
    tokens, k = routing.experts.shape
    tiling = _tile_by_expert(routing.experts, expert_count=experts.w1.shape[0])

    def run_expert(pairs: Int[Array, " tile"]) -> Hidden:
        expert = Experts(*(stack[tiling.expert_of_pair[pairs[0]]] for stack in experts))
        weight = gather(routing.weights.ravel(), pairs)
        return _expert(gather(x, pairs // k), weight, expert, limit, inputs, invariant)

    def skip(pairs: Int[Array, " tile"]) -> Hidden:
        return jnp.zeros((len(pairs), x.shape[1]), x.dtype)

    @jax.checkpoint
    def run_tile(pairs: Int[Array, " tile"]) -> Hidden:
        return lax.cond(pairs[0] >= 0, run_expert, skip, pairs)

    by_slot = lax.collapse(lax.map(run_tile, tiling.pair_in_slot), 0, 2)
    by_pair = as_stored(gather(by_slot, tiling.slot_of_pair.reshape(tokens, k)))
    return functools.reduce(jnp.add, jnp.unstack(by_pair, axis=1))  # The best expert first, as in the kernels.


def _expert(
    x: Hidden, weight: Float32[Array, " t"], expert: Experts, limit: float, inputs: Format | None, invariant: bool
) -> Hidden:
    def project(x: Array, matrix: Weight) -> Array:
        if invariant:
            return invariant_linear.quantized(x, invariant_linear.Weights(matrix), inputs, "xla")
        return linear.golden(x, matrix, inputs)

    activation = weight[:, None] * swiglu(project(x, expert.w1), project(x, expert.w3), limit, invariant)
    return project(activation.astype(x.dtype), expert.w2)


class _Tiling(NamedTuple):
    """The (token, expert) pairs, sorted into tiles of one expert each. Pair p belongs to token p // k."""

    expert_of_pair: Int[Array, " pairs"]
    slot_of_pair: Int[Array, " pairs"]
    """A pair with no expert has an empty slot, or points past the last."""
    pair_in_slot: Int[Array, "tiles tile"]
    """-1 for padding."""


def _tile_by_expert(chosen: Int[Array, "t k"], expert_count: int) -> _Tiling:
    pairs = chosen.size
    # A tile for each pair needs no sort. A decode step then has the same bits, however many experts are fetched.
    if pairs <= expert_count:
        own_slots = jnp.arange(pairs)
        return _Tiling(chosen.ravel(), own_slots, jnp.where(chosen.ravel() < 0, -1, own_slots)[:, None])
    # The power of two above 1.5 times the mean load, so that most experts need one tile.
    tile_size = min(256, 1 << (3 * pairs // (2 * expert_count)).bit_length())
    tiles = min(pairs, pairs // tile_size + expert_count)  # Enough for any routing.
    slots = tiles * tile_size

    expert_of_pair = jnp.where(chosen < 0, expert_count, chosen).ravel()  # Pairs with no expert sort last.
    load = jnp.bincount(expert_of_pair, length=expert_count + 1)
    padding = -(-load // tile_size) * tile_size - load
    padding_before = jnp.cumsum(padding) - padding
    order = jnp.argsort(expert_of_pair)
    sorted_slots = jnp.arange(pairs) + padding_before[expert_of_pair[order]]
    slot_of_pair = jnp.zeros(pairs, jnp.int32).at[order].set(sorted_slots)
    slot_of_pair = jnp.where(expert_of_pair < expert_count, slot_of_pair, slots)
    pair_in_slot = jnp.full(slots, -1).at[slot_of_pair].set(jnp.arange(pairs), mode="drop")
    return _Tiling(expert_of_pair, slot_of_pair, pair_in_slot.reshape(tiles, tile_size))


# The dispatch rule.


def unsupported_reason(x: Hidden, routing: Routing, experts: Experts, inputs: Format | None) -> str | None:
    """Returns why the kernels cannot take these arguments, or None if they can."""
    if reason := (
        dispatch.unsupported_dtype(jnp.bfloat16, x)
        or dispatch.unsupported_dtype(jnp.int32, routing.experts, what="the experts' numbers")
        or dispatch.unsupported_dtype(jnp.float32, routing.weights, what="routing weights")
    ):
        return reason
    storages = [stack.format if isinstance(stack, Packed) else stack.dtype for stack in experts]
    if len(set(storages)) > 1:
        return f"the kernel takes w1, w3 and w2 in one format, not in {', '.join(map(str, storages))}"
    storage = storages[0]
    if isinstance(storage, Format):
        if storage not in (MXFP4, FP8_WEIGHTS):
            return f"the kernel takes weights that are packed as released, not in {storage}"
        if inputs not in (FP8_ACTIVATIONS, None):
            return "the kernel takes inputs that are rounded to FP8 in blocks of 128, or not at all"
        multiple = 128 * 8 // storage.bits  # It reads 128 bytes of a row at a time.
    else:
        if storage != jnp.bfloat16:
            return f"the kernel takes packed or bfloat16 weights, not {storage}"
        multiple = 128
    _, inner, hidden = experts.w1.shape
    if inner % multiple or hidden % multiple:
        return f"the kernel takes widths that are multiples of {multiple}, not {hidden} and {inner}"
    return None


# The kernels.


def kernel(
    x: Hidden, routing: Routing, experts: Experts, limit: float, inputs: Format | None, invariant: bool = False
) -> Float32[Array, "t d"]:
    """Returns what `golden` does."""
    from pallas_kernels.moe.forward import few_pairs, few_pairs_limit

    is_few = routing.experts.size <= few_pairs_limit() and not invariant
    if isinstance(experts.w1, Packed) and inputs is not None and is_few:
        return few_pairs(x, routing.experts, routing.weights, _for_kernels(experts), limit)
    y, _ = forward(x, routing, experts, limit, inputs, invariant)
    return y


def forward(
    x: Hidden, routing: Routing, experts: Experts, limit: float, inputs: Format | None, invariant: bool = False
) -> tuple[Float32[Array, "t d"], PyTree]:
    """Returns what `golden` does, and what `gradients` needs."""
    from pallas_kernels.moe.forward import bfloat16_experts, quantized_experts

    weights = _for_kernels(experts)
    if isinstance(experts.w1, Packed):
        return quantized_experts(x, routing.experts, routing.weights, weights, limit, inputs is not None)
    w2_input = functools.partial(_w2_input, limit=limit, inputs=inputs)
    return bfloat16_experts(fake_quantize(x, inputs), routing.experts, routing.weights, weights, w2_input)


def _for_kernels(experts: Experts) -> list[Any]:
    """Packed stacks get E8M0 bytes for scales, and those in bfloat16 stay as they are."""
    from pallas_kernels.gemm.operands import QuantizedWeights

    return [
        QuantizedWeights(stack.codes, exponents(stack.scales)) if isinstance(stack, Packed) else stack
        for stack in experts
    ]


# Their VJP.


def _w2_input(gate: Array, up: Array, weight: Array, limit: float, inputs: Format | None) -> Array:
    """The elementwise work between the products, whose gradient is left to XLA."""
    return fake_quantize((weight[..., None] * swiglu(gate, up, limit)).astype(gate.dtype), inputs)


def gradients(
    x: Hidden,
    routing: Routing,
    experts: Experts,
    saved: PyTree,
    d_y: Float32[Array, "t d"],
    limit: float,
    inputs: Format | None,
) -> tuple[Hidden, Routing, Experts]:
    """Pulls `d_y` back through `forward`. Packed weights get the gradient of their values, in bfloat16."""
    from pallas_kernels.moe import backward

    w2_input = functools.partial(_w2_input, limit=limit, inputs=inputs)
    d_x, d_weights, d_stacks = backward.gradients(
        fake_quantize(x, inputs), *routing, _for_kernels(experts), w2_input, saved, d_y.astype(x.dtype)
    )
    return d_x, Routing(experts=cast(Array, None), weights=d_weights), Experts(*d_stacks)


def _backward(
    args: tuple[Hidden, Routing, Experts],
    saved: PyTree,
    d_y: Array,
    limit: float,
    inputs: Format | None,
    invariant: bool,
) -> tuple[Hidden, Routing, Experts | None]:
    d_x, d_routing, d_experts = gradients(*args, saved, d_y, limit, inputs)
    return d_x, d_routing, None if isinstance(args[2].w1, Packed) else d_experts


# The op.


def routed_experts(
    x: Hidden,
    routing: Routing,
    experts: Experts,
    limit: float,
    inputs: Format | None,
    backend: str,
    invariant: bool = False,
) -> Float32[Array, "t d"]:
    """Runs each token through its routed experts, and sums their results.

    Args:
        x: The tokens.
        routing: Their experts and weights.
        experts: The stacked weights, packed or not.
        limit: The SwiGLU's clamp, or 0 for none.
        inputs: The format that the input of each linear is rounded to, or None.
        backend: One of `dispatch.BACKENDS`.
        invariant: Whether the result is batch-invariant.

    Returns:
        The sum, in float32.
    """
    reason = unsupported_reason(x, routing, experts, inputs)
    gradient = dispatch.Gradient(forward, _backward)
    args = (x, routing, experts)
    static = dict(limit=limit, inputs=inputs, invariant=invariant)
    return dispatch.run("moe", backend, reason, kernel, golden, *args, gradient=gradient, **static)


# The first half of the shared expert. Its kernel's VJP is that of its golden.


def gated(
    x: Hidden, w1: Weight, w3: Weight, limit: float, inputs: Format | None, backend: str
) -> Float[Array, "t inner"]:
    """Computes swiglu(w1 x, w3 x). For a few tokens that is one kernel, and else it is two linears.

    Args:
        x: The tokens.
        w1: The gate projection, packed or not.
        w3: The up projection, packed or not.
        limit: The SwiGLU's clamp, or 0 for none.
        inputs: The format that `x` is rounded to, or None.
        backend: One of `dispatch.BACKENDS`.

    Returns:
        The input of w2, in the type of `x`.
    """
    has_few_tokens = x.ndim == 2 and len(x) <= linear.FEW
    if not has_few_tokens or any(linear.unsupported_reason(x, weight, inputs) for weight in (w1, w3)):
        return _gated_unfused(x, w1, w3, limit, inputs, backend)
    return dispatch.run("linear", backend, None, _gated_kernel, _gated_unfused, x, w1, w3, limit=limit, inputs=inputs)


def rounded_swiglu(gate: Hidden, up: Hidden, limit: float, invariant: bool = False) -> Hidden:
    """Returns `swiglu` in the type of its inputs."""
    if invariant:
        return elementwise(rounded_swiglu, 2)(gate, up, limit=limit)
    return swiglu(gate, up, limit).astype(gate.dtype)


def _gated_unfused(
    x: Hidden, w1: Weight, w3: Weight, limit: float, inputs: Format | None, backend: str = "xla"
) -> Float[Array, "t inner"]:
    """With the default backend, this is the golden of `gated`."""
    return rounded_swiglu(linear.linear(x, w1, inputs, backend), linear.linear(x, w3, inputs, backend), limit)


def _gated_kernel(x: Hidden, w1: Packed, w3: Packed, limit: float, inputs: Format) -> Float[Array, "t inner"]:
    from pallas_kernels.gemm import gemv

    return gemv.matmul(x, [linear.stack_of(w1), linear.stack_of(w3)], quantize_input=True, swiglu_limit=limit)
