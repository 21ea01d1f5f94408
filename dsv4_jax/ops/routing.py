"""The MoE's router: chooses each token's experts, and weighs them.

    score = √softplus(logit)
    experts = the top k of score + bias
    weight[e] = total · score[e] / Σ score[experts]

The bias balances the load. It decides who is chosen, and has no part in the weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int

from dsv4_jax.ops import dispatch

Logits = Float32[Array, "t experts"]
Bias = Float32[Array, " experts"]


class Routing(NamedTuple):
    """Each token's experts, and how much each counts."""

    experts: Int[Array, "t k"]
    """-1 is no expert."""
    weights: Float32[Array, "t k"]


# The golden.


def golden(logits: Logits, bias: Bias, k: int, total: float) -> Routing:
    """Returns the routing by the equations at the top of this file, with the best expert first."""
    _, experts = lax.top_k(lax.stop_gradient(biased_scores(logits, bias)), k)
    return Routing(experts, routing_weights(logits, experts, total))


def biased_scores(logits: Logits, bias: Bias) -> Float32[Array, "t experts"]:
    """Returns what the experts are ranked by."""
    return jnp.sqrt(jax.nn.softplus(logits)) + bias


@jax.jit
def routing_weights(logits: Logits, experts: Int[Array, "t k"], total: float) -> Float32[Array, "t k"]:
    """Returns the scores of the given experts, scaled to sum to `total`. Hash routing needs only this."""
    return total * shares(jnp.take_along_axis(logits, experts, axis=1))


def shares(logits: Float32[Array, "t n"]) -> Float32[Array, "t n"]:
    """Returns the scores divided by their sum.

    That is a softmax of their logarithms. Dividing would give 0 / 0 where softplus underflows.
    """
    # Below -20, softplus is exp to the last bit. The clamp keeps the gradient of the branch that is not taken finite.
    log_softplus = jnp.where(logits < -20, logits, jnp.log(jax.nn.softplus(jnp.maximum(logits, -30))))
    return jax.nn.softmax(log_softplus / 2, axis=1)


# The dispatch rule.


def unsupported_reason(logits: Logits, bias: Bias) -> str | None:
    """Returns why the kernel cannot take these arguments, or None if it can. It takes any shape."""
    return dispatch.unsupported_dtype(jnp.float32, logits, bias, what="logits and biases")


# The kernel.


def kernel(logits: Logits, bias: Bias, k: int, total: float) -> Routing:
    """Returns what `golden` does."""
    from pallas_kernels.moe import routing

    return Routing(*routing.route(logits, bias, k, total))


# Its VJP, which keeps the kernel's choice: in a near tie, the golden's could be another.


def _forward(logits: Logits, bias: Bias, k: int, total: float) -> tuple[Routing, Int[Array, "t k"]]:
    routing = kernel(logits, bias, k, total)
    return routing, routing.experts


def _backward(
    args: tuple[Logits, Bias], experts: Int[Array, "t k"], cotangent: Routing, k: int, total: float
) -> tuple[Logits, None]:
    logits, _ = args
    _, pullback = jax.vjp(lambda logits: routing_weights(logits, experts, total), logits)
    (d_logits,) = pullback(cotangent.weights)
    return d_logits, None


# The op.


def route(logits: Logits, bias: Bias, k: int, total: float, backend: str) -> Routing:
    """Chooses experts by their scores.

    Args:
        logits: The router's projection of each token.
        bias: Each expert's balancing bias, which gets no gradient.
        k: The experts that a token takes.
        total: What a token's weights sum to, the config's `routed_scaling_factor`.
        backend: One of `dispatch.BACKENDS`.

    Returns:
        The experts, best first, and their weights.
    """
    reason = unsupported_reason(logits, bias)
    gradient = dispatch.Gradient(_forward, _backward)
    return dispatch.run("routing", backend, reason, kernel, golden, logits, bias, gradient=gradient, k=k, total=total)
