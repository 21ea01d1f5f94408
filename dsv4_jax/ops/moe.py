"""The experts: a SwiGLU for each token that was routed to one."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from dsv4_jax.ops import dispatch, linear
from dsv4_jax.ops.linear import Weight
from dsv4_jax.ops.routing import Routing
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, Format, Packed, as_stored, exponents, fake_quantize
from dsv4_jax.quant.rows import gather


class Experts(NamedTuple):
    """One expert's weights, or those of many, stacked."""

    w1: Weight
    w3: Weight
    w2: Weight


def swiglu(gate: Float[Array, "..."], up: Float[Array, "..."], limit: float) -> Float32[Array, "..."]:
    """silu(min(gate, limit)) · clip(up, ±limit). The gate has no lower clamp."""
    gate, up, limit = as_stored(gate), as_stored(up), limit or jnp.inf
    return jax.nn.silu(jnp.minimum(gate, limit)) * jnp.clip(up, -limit, limit)


def _gated_golden(x: Array, w1: Weight, w3: Weight, limit: float, inputs: Format | None, backend: str = "xla") -> Array:
    gate, up = (linear.linear(x, w, inputs, backend) for w in (w1, w3))
    return swiglu(gate, up, limit).astype(x.dtype)


def _gated_kernel(x: Array, w1: Packed, w3: Packed, limit: float, inputs: Format | None) -> Array:
    from pallas_kernels.gemm import gemv

    del inputs
    return gemv.matmul(x, [linear.stack_of(w1), linear.stack_of(w3)], quantize_input=True, swiglu_limit=limit)


def gated(
    x: Float[Array, "t d"], w1: Weight, w3: Weight, limit: float, inputs: Format | None, backend: str
) -> Float[Array, "t inner"]:
    """swiglu(w1 x, w3 x), which for a few tokens is one kernel."""
    if x.ndim != 2 or len(x) > linear.FEW or linear.unsupported_reason(x, w1) or inputs != FP8_ACTIVATIONS:
        return _gated_golden(x, w1, w3, limit, inputs, backend)
    return dispatch.run("linear", backend, None, _gated_kernel, _gated_golden, x, w1, w3, limit=limit, inputs=inputs)


def _expert(x: Array, weight: Array, w: Experts, limit: float, inputs: Format | None) -> Array:
    hidden = weight[:, None] * swiglu(linear.golden(x, w.w1, inputs), linear.golden(x, w.w3, inputs), limit)
    return linear.golden(hidden.astype(x.dtype), w.w2, inputs)


@functools.partial(jax.jit, static_argnames=("limit", "inputs"))
def golden(
    x: Float[Array, "t d"], routing: Routing, experts: Experts, limit: float, inputs: Format | None
) -> Float32[Array, "t d"]:
    """Σ w2(weight · swiglu(w1 x, w3 x)) over each token's experts.

    The (token, expert) pairs are sorted into tiles of one expert each. There are tiles enough for any
    routing, and one expert is dequantized at a time.
    """
    (tokens, k), count = routing.experts.shape, experts.w1.shape[0]
    pairs = tokens * k
    size = min(256, 1 << (3 * pairs // (2 * count)).bit_length())
    tiles = min(pairs, pairs // size + count)

    chosen = jnp.where(routing.experts < 0, count, routing.experts).ravel()
    load = jnp.bincount(chosen, length=count + 1)
    padded = -(-load // size) * size
    order = jnp.argsort(chosen)
    shift = jnp.cumsum(padded - load) - (padded - load)  # The padding that comes before each expert.
    place = jnp.zeros(pairs, jnp.int32).at[order].set(jnp.arange(pairs) + shift[chosen[order]])
    place = jnp.where(chosen < count, place, tiles * size)
    pair_at = jnp.full(tiles * size, -1).at[place].set(jnp.arange(pairs), mode="drop")

    def run(pair: Int[Array, " size"]) -> Array:
        own = Experts(*(w[chosen[pair[0]]] for w in experts))
        return _expert(gather(x, pair // k), gather(routing.weights.ravel(), pair), own, limit, inputs)

    @jax.checkpoint
    def tile(pair: Int[Array, " size"]) -> Array:
        return lax.cond(pair[0] >= 0, run, lambda _: jnp.zeros((size, x.shape[1]), x.dtype), pair)

    outputs = lax.collapse(lax.map(tile, pair_at.reshape(tiles, size)), 0, 2)
    return as_stored(gather(outputs, place.reshape(tokens, k))).sum(axis=1)


def unsupported_reason(experts: Experts, inputs: Format | None) -> str | None:
    _, inner, hidden = experts.w1.shape
    if isinstance(experts.w1, Packed):
        multiple = 1024 // experts.w1.format.bits
        if inputs not in (FP8_ACTIVATIONS, None):
            return "the kernel takes inputs that are rounded to FP8 in blocks of 128, or not at all"
    else:
        multiple = 128
        if experts.w1.dtype != jnp.bfloat16:
            return f"the kernel takes packed or bfloat16 weights, not {experts.w1.dtype}"
    if inner % multiple or hidden % multiple:
        return f"the kernel takes widths that are multiples of {multiple}, not {hidden} and {inner}"
    return None


def _matrices(experts: Experts) -> list[Any]:
    from pallas_kernels.gemm.operands import QuantizedWeights

    return [QuantizedWeights(w.codes, exponents(w.scales)) if isinstance(w, Packed) else w for w in experts]


def kernel(
    x: Float[Array, "t d"], routing: Routing, experts: Experts, limit: float, inputs: Format | None
) -> Float32[Array, "t d"]:
    from pallas_kernels.moe import inference

    if not isinstance(experts.w1, Packed) or inputs is None:
        return _forward(x, routing, experts, limit, inputs)[0]
    return inference.routed_experts(
        x, functools.partial(fake_quantize, format=inputs), *routing, _matrices(experts), limit
    )


def _hidden(gate: Array, up: Array, weight: Array, limit: float, inputs: Format | None) -> Array:
    return fake_quantize((weight[..., None] * swiglu(gate, up, limit)).astype(gate.dtype), inputs)


def _forward(x: Array, routing: Routing, experts: Experts, limit: float, inputs: Format | None) -> tuple[Array, Any]:
    from pallas_kernels.moe import training

    hidden = functools.partial(_hidden, limit=limit, inputs=inputs)
    return training.forward(fake_quantize(x, inputs), *routing, _matrices(experts), hidden)


def _backward(args: Any, saved: Any, d_y: Array, limit: float, inputs: Format | None) -> tuple[Any, ...]:
    from pallas_kernels.moe import training

    (x, routing, experts), hidden = args, functools.partial(_hidden, limit=limit, inputs=inputs)
    own = fake_quantize(x, inputs), routing.weights, _matrices(experts), hidden
    d_x, d_weights, d_experts = training.backward(*own, saved, d_y.astype(x.dtype))
    return d_x, Routing(cast(Any, None), d_weights), d_experts and Experts(*d_experts)


def routed_experts(
    x: Float[Array, "t d"], routing: Routing, experts: Experts, limit: float, inputs: Format | None, backend: str
) -> Float32[Array, "t d"]:
    why, gradient = unsupported_reason(experts, inputs), dispatch.Gradient(_forward, _backward)
    args = x, routing, experts
    return dispatch.run("moe", backend, why, kernel, golden, *args, gradient=gradient, limit=limit, inputs=inputs)
