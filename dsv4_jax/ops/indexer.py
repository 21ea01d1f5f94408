"""Scores the compressed rows that a token sees, and picks the best."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsv4_jax.formats.blocks import as_stored
from dsv4_jax.formats.rows import take
from dsv4_jax.ops.common import einsum, map_tokens
from dsv4_jax.ops.keys import Keys, row_numbers

Queries = Float[Array, "t heads d"]
Weights = Float[Array, "t heads"]


def _token_scores(keys: Keys, q: Array, weights: Array, start: Array, count: Array) -> Float[Array, " width"]:
    def against(k: Array) -> Array:
        logits = jax.nn.relu(einsum("kd,hd->kh", k, q))
        return (logits * weights.astype(jnp.float32)).sum(axis=1).astype(q.dtype)

    if len(keys.rows) == keys.width:  # Tokens share one table, which saves gathering it for each.
        scores = jnp.roll(against(take(keys.rows, jnp.arange(keys.width))), -start)
    else:
        scores = against(take(keys.rows, row_numbers(start, count, None, keys.width)))
    return jnp.where(jnp.arange(keys.width) < count, scores, -jnp.inf)


@jax.jit
def scores(q: Queries, weights: Weights, keys: Keys) -> Float[Array, "t width"]:
    """Σₕ weights[h] · relu(q[h] · k), in the type of q; -inf for keys that the token does not see."""
    score = functools.partial(_token_scores, keys)
    return map_tokens(score, keys.width * q.shape[2], q, weights, keys.start, keys.count)


@functools.partial(jax.jit, static_argnames="k")
def top_k(scores: Float[Array, "... n"], k: int) -> Int[Array, "... k"]:
    """The places of the k best scores above -inf, ascending, and then -1. Of equal scores the first wins."""
    n, scores = scores.shape[-1], as_stored(scores)
    best, places = lax.top_k(jnp.where(scores == 0, 0, scores), k)  # top_k ranks -0 below 0.
    places = jnp.sort(jnp.where(best > -jnp.inf, places, n), axis=-1)
    return jnp.where(places < n, places, -1)


@functools.partial(jax.jit, static_argnames="k")
def golden(q: Queries, weights: Weights, keys: Keys, k: int) -> Int[Array, "t k"]:
    """`top_k` of `scores`, without ever holding all scores."""

    def select(*token: Array) -> Array:
        return top_k(_token_scores(keys, *token), k)

    return map_tokens(select, keys.width * q.shape[2], q, weights, keys.start, keys.count)
