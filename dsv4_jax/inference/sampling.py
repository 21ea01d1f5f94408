"""From logits to tokens, by the Gumbel-max trick."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int, PRNGKeyArray

_MIN_TEMPERATURE = 1e-30
"""Greedy rows in a batch that samples are divided by this, and get no noise."""


class Sampled(NamedTuple):
    """A token for each row of logits."""

    tokens: Int[Array, " b"]
    logprobs: Float32[Array, " b"]
    """Under the model's own distribution: at temperature 1 and without `top_p`."""


class SamplingParams(NamedTuple):
    """How to sample from each row of logits."""

    keys: PRNGKeyArray
    temperature: Float32[Array, " b"]
    top_p: Float32[Array, " b"]


class _NucleusSearch(NamedTuple):
    candidates: Int[Array, " b"]
    any_rejected: Bool[Array, ""]


@jax.vmap
def keys_of(seed: Int[Array, ""], stream: Int[Array, ""], index: Int[Array, ""]) -> PRNGKeyArray:
    """The random key of a request's new token number `index`. It takes vectors, with an entry for each token.

    The key depends on nothing that happened before, so batching, eviction and drafts do not change a sample.
    """
    request_key = jax.random.fold_in(jax.random.key(seed.astype(jnp.uint32)), stream)
    return jax.random.fold_in(request_key, index)


@jax.jit
def sample(
    logits: Float32[Array, "b v"],
    keys: PRNGKeyArray,
    temperature: Float32[Array, " b"] | None,
    top_p: Float32[Array, " b"] | None,
) -> Sampled:
    """Takes the best token of each row after Gumbel noise is added.

    So with one key, two similar distributions mostly give the same token, and that is why drafts get accepted.

    Args:
        logits: The logits.
        keys: A random key for each row.
        temperature: 0 makes a row greedy, and None all rows.
        top_p: The mass of each row's nucleus. None leaves the search for it out.

    Returns:
        The tokens and their log-probabilities.
    """
    shifted = logits - logits.max(axis=1, keepdims=True)
    if temperature is None:
        tokens = jnp.argmax(logits, axis=1)
    else:
        scaled = shifted / jnp.maximum(temperature, _MIN_TEMPERATURE)[:, None]
        noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:]))(keys)
        noisy = scaled + jnp.where(temperature[:, None] > 0, noise, 0)
        tokens = jnp.argmax(noisy, axis=1) if top_p is None else _best_of_nucleus(noisy, scaled, top_p)
    chosen = jnp.take_along_axis(shifted, tokens[:, None], axis=1)[:, 0]
    return Sampled(tokens.astype(jnp.int32), chosen - jnp.log(jnp.exp(shifted).sum(axis=1)))


def sample_as_needed(logits: Float32[Array, "b v"], params: SamplingParams) -> Sampled:
    """As `sample`, but it pays for the noise, and for the nucleus, only if some row asks for them."""
    keys, temperature, top_p = params
    greedy = functools.partial(sample, logits, keys, None, None)
    with_noise = functools.partial(sample, logits, keys, temperature, None)
    with_nucleus = functools.partial(sample, logits, keys, temperature, top_p)
    is_random = temperature > 0
    branch = is_random.any().astype(jnp.int32) + (is_random & (top_p < 1)).any()
    return jax.lax.switch(branch, [greedy, with_noise, with_nucleus])


def _best_of_nucleus(
    noisy: Float32[Array, "b v"], logits: Float32[Array, "b v"], top_p: Float32[Array, " b"]
) -> Int[Array, " b"]:
    """The token with the greatest noisy logit among those of the nucleus, found without a sort.

    A token is in the nucleus if the likelier tokens together hold less than `top_p`. If the candidate is not, neither
    is any less likely token, so the best of the likelier ones is tried next.
    """
    probabilities = jax.nn.softmax(logits)

    def try_candidates(search: _NucleusSearch) -> _NucleusSearch:
        is_likelier = logits > jnp.take_along_axis(logits, search.candidates[:, None], axis=1)
        mass_above = probabilities.sum(axis=1, where=is_likelier)
        is_rejected = (mass_above >= top_p) & (mass_above > 0) & (top_p < 1)
        best_likelier = jnp.argmax(jnp.where(is_likelier, noisy, -jnp.inf), axis=1)
        return _NucleusSearch(jnp.where(is_rejected, best_likelier, search.candidates), is_rejected.any())

    first = _NucleusSearch(jnp.argmax(noisy, axis=1), any_rejected=jnp.bool(True))
    return jax.lax.while_loop(lambda search: search.any_rejected, try_candidates, first).candidates
