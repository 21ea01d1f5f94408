"""Workloads of the routed experts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dsv4_jax.bench.measure import BYTES, FP8_FLOPS, Workload
from dsv4_jax.config.config import Config
from dsv4_jax.layers.linear import packed_normal
from dsv4_jax.ops import moe
from dsv4_jax.ops.routing import route
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, MXFP4

# The FP8 tensor cores sum with about 14 bits, an error near 3e-4 of a gate. That moves about one hidden value in 200
# to the neighbouring FP8, 9% away, which makes 6e-3.
_TOLERANCE = 1.2e-2


def routed(tokens: int, skew: float = 0.0) -> Workload:
    """From the router's logits to the combined output. With a skew, a few experts get most of the tokens."""
    c, keys = Config.preset("flash"), jax.random.split(jax.random.key(0), 6)
    count, hidden, inner, k = c.n_routed_experts, c.hidden_size, c.moe_intermediate_size, c.num_experts_per_tok
    shapes = (count, inner, hidden), (count, inner, hidden), (count, hidden, inner)
    experts = moe.Experts(*(packed_normal(keys[i], s[2] ** -0.5, s, MXFP4) for i, s in enumerate(shapes)))
    x, bias = jax.random.normal(keys[3], (tokens, hidden), jnp.bfloat16), jnp.zeros(count)
    logits = jax.random.normal(keys[4], (tokens, count)) + skew * jax.random.normal(keys[5], (count,))

    def run(x: Array, logits: Array, bias: Array, experts: moe.Experts, backend: str) -> Array:
        routing = route(logits, bias, k, c.routed_scaling_factor, backend)
        return moe.routed_experts(x, routing, experts, c.swiglu_limit, FP8_ACTIVATIONS, backend).astype(x.dtype)

    hit, weights = len(jnp.unique(route(logits, bias, k, 1, "xla").experts)), 3 * hidden * inner
    floor = max(2 * tokens * k * weights / FP8_FLOPS, hit * weights * 17 / 32 / BYTES)
    return Workload(run, (x, logits, bias, experts), floor, _TOLERANCE)
