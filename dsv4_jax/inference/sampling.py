"""From logits to tokens."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int, PRNGKeyArray


def nucleus(logits: Float32[Array, " v"], top_p: float | Array) -> Float32[Array, " v"]:
    """-inf for all but the fewest best tokens whose probabilities reach `top_p`, and those tied with them."""
    ranked = jnp.sort(logits, descending=True)
    probabilities = jax.nn.softmax(ranked)
    kept = jnp.sum(jnp.cumsum(probabilities[:-1]) < top_p)
    return jnp.where(logits >= ranked[kept], logits, -jnp.inf)


@jax.jit
def sample(
    logits: Float32[Array, "b v"], keys: PRNGKeyArray, temperature: float | None, top_p: float | None
) -> Int[Array, " b"]:
    """Greedy without a temperature. A row with a NaN gives -1."""

    def one(logits: Array, key: Array) -> Array:
        if temperature is None:
            return jnp.argmax(logits)
        logits = (logits - logits.max()) / jnp.maximum(temperature, 1e-30)
        return jax.random.categorical(key, logits if top_p is None else nucleus(logits, top_p))

    return jnp.where(jnp.isnan(logits).any(axis=1), -1, jax.vmap(one)(logits, keys)).astype(jnp.int32)
