"""Chooses each token's experts, and weighs them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int

from dsv4_jax.ops import dispatch


class Routing(NamedTuple):
    experts: Int[Array, "t k"]
    """-1 is no expert."""
    weights: Float32[Array, "t k"]


def golden(logits: Float32[Array, "t e"], bias: Float32[Array, " e"], k: int, total: float) -> Routing:
    experts = lax.top_k(lax.stop_gradient(jnp.sqrt(jax.nn.softplus(logits)) + bias), k)[1]
    return Routing(experts, routing_weights(logits, experts, total))


def kernel(logits: Float32[Array, "t e"], bias: Float32[Array, " e"], k: int, total: float) -> Routing:
    from pallas_kernels.moe import routing

    return Routing(*routing.route(logits, bias, k, total))


_GRADIENT = dispatch.Gradient(
    lambda *args, **static: (routing := kernel(*args, **static), routing.experts),
    lambda args, experts, d, k, total: (
        *jax.vjp(lambda logits: routing_weights(logits, experts, total), args[0])[1](d.weights),
        None,
    ),
)


def route(logits: Float32[Array, "t e"], bias: Float32[Array, " e"], k: int, total: float, backend: str) -> Routing:
    """The top k of score + bias, where score = sqrt(softplus(logit)), and their `routing_weights`."""
    return dispatch.run("routing", backend, None, kernel, golden, logits, bias, gradient=_GRADIENT, k=k, total=total)


@jax.jit
def routing_weights(logits: Float32[Array, "t e"], experts: Int[Array, "t k"], total: float) -> Float32[Array, "t k"]:
    """The chosen experts' scores, scaled to sum to `total`."""
    return total * shares(jnp.take_along_axis(logits, experts, axis=1))


def shares(logits: Float32[Array, "t n"]) -> Float32[Array, "t n"]:
    """Scores that sum to 1. From their logarithms: softplus underflows for very negative logits, giving 0 / 0."""
    log_softplus = jnp.where(logits < -20, logits, jnp.log(jax.nn.softplus(jnp.maximum(logits, -30))))
    return jax.nn.softmax(log_softplus / 2, axis=1)
