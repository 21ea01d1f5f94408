"""From logits to tokens, by the Gumbel-max trick."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int, PRNGKeyArray

from dsv4_jax.inference.filters import filtered
from dsv4_jax.inference.params import MAX_TOP_LOGPROBS
from dsv4_jax.ops import logprobs

_MIN_TEMPERATURE = 1e-30
"""Greedy rows in a batch that samples are divided by this, and get no noise."""


class Sampled(NamedTuple):
    """A token for each row of logits."""

    tokens: Int[Array, " b"]
    logprobs: Float32[Array, " b"]
    """Under the model's own distribution: at temperature 1, with no bias, penalty or cut."""

    # Only `sample_with_options` gives these.
    sampled_logprobs: Float32[Array, " b"] | None = None
    top_tokens: Int[Array, "b k"] | None = None
    top_logprobs: Float32[Array, "b k"] | None = None


class SamplingParams(NamedTuple):
    """How to sample from each row of logits."""

    keys: PRNGKeyArray
    temperature: Float32[Array, " b"]
    top_p: Float32[Array, " b"]


class SamplingOptions(NamedTuple):
    """What `sample_with_options` knows of each row beyond its `SamplingParams`."""

    min_p: Float32[Array, " b"]
    top_k: Int[Array, " b"]
    wants_top: Bool[Array, " b"]


class _NucleusSearch(NamedTuple):
    candidates: Int[Array, " b"]
    previous_candidates: Int[Array, " b"]


@jax.vmap
def keys_of(seed: Int[Array, ""], stream: Int[Array, ""], index: Int[Array, ""]) -> PRNGKeyArray:
    """The random key of a request's new token number `index`. It takes vectors, with an entry for each token.

    The key depends on nothing that happened before, so batching, eviction and drafts do not change a sample.
    """
    request_key = jax.random.fold_in(jax.random.key(seed.astype(jnp.uint32)), stream)
    return jax.random.fold_in(request_key, index)


@functools.partial(jax.jit, static_argnames="invariant")
def sample(
    logits: Float32[Array, "b v"],
    keys: PRNGKeyArray,
    temperature: Float32[Array, " b"] | None,
    top_p: Float32[Array, " b"] | None,
    invariant: bool = False,
) -> Sampled:
    """Takes the best token of each row after Gumbel noise is added.

    So with one key, two similar distributions mostly give the same token, and that is why drafts get accepted.

    Args:
        logits: The logits.
        keys: A random key for each row.
        temperature: 0 makes a row greedy, and None all rows.
        top_p: The mass of each row's nucleus. None leaves the search for it out.
        invariant: Whether the log-probabilities are batch-invariant.

    Returns:
        The tokens and their log-probabilities.
    """
    normalizer = logprobs.normalizer(logits, invariant=invariant)
    if temperature is None:
        tokens = jnp.argmax(logits, axis=1)
    else:
        scaled = normalizer.scaled(logits) / jnp.maximum(temperature, _MIN_TEMPERATURE)[:, None]
        noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:]))(keys)
        noisy = scaled + jnp.where(temperature[:, None] > 0, noise, 0)
        tokens = jnp.argmax(noisy, axis=1) if top_p is None else _best_of_nucleus(noisy, scaled, top_p)
    return Sampled(tokens.astype(jnp.int32), normalizer.logprobs(logprobs.logits_of(logits, tokens[:, None]))[:, 0])


def sample_as_needed(logits: Float32[Array, "b v"], params: SamplingParams, invariant: bool = False) -> Sampled:
    """As `sample`, but it pays for the noise, and for the nucleus, only if some row asks for them."""
    keys, temperature, top_p = params
    greedy = functools.partial(sample, logits, keys, None, None, invariant)
    with_noise = functools.partial(sample, logits, keys, temperature, None, invariant)
    with_nucleus = functools.partial(sample, logits, keys, temperature, top_p, invariant)
    is_random = temperature > 0
    branch = is_random.any().astype(jnp.int32) + (is_random & (top_p < 1)).any()
    return jax.lax.switch(branch, [greedy, with_noise, with_nucleus])


@functools.partial(jax.jit, static_argnames="invariant")
def sample_with_options(
    logits: Float32[Array, "b v"],
    adjusted: Float32[Array, "b v"],
    params: SamplingParams,
    options: SamplingOptions,
    invariant: bool = False,
) -> Sampled:
    """As `sample`, with the same noise. It also knows the whole distribution that it samples from, which costs more.

    Args:
        logits: The model's own, which `logprobs` and `top_logprobs` describe.
        adjusted: The same after any bias and penalty. The tokens are sampled from these.
        params: Each row's.
        options: Each row's.
        invariant: Whether the log-probabilities are batch-invariant.

    Returns:
        All fields of `Sampled`. The top tokens are zeros unless some row wants them.
    """
    is_random = params.temperature > 0
    temperature = jnp.maximum(params.temperature, _MIN_TEMPERATURE)

    def at_random() -> tuple[Array, Array]:
        top_k = jnp.where(is_random, options.top_k, 0)
        remaining = filtered(adjusted, temperature, options.min_p, top_k, jnp.where(is_random, params.top_p, 1))
        tokens = sample(remaining, params.keys, params.temperature, None).tokens
        return tokens, jnp.where(is_random, logprobs.of_tokens(remaining, tokens, temperature, invariant), 0)

    def greedily() -> tuple[Array, Array]:
        return jnp.argmax(adjusted, axis=1).astype(jnp.int32), jnp.zeros_like(temperature)

    tokens, sampled_logprobs = jax.lax.cond(is_random.any(), at_random, greedily)
    top_logits, top_tokens = where_needed(options.wants_top.any(), lambda: logprobs.top_k(logits, MAX_TOP_LOGPROBS))
    normalizer = logprobs.normalizer(logits, invariant=invariant)
    own_logprobs = normalizer.logprobs(logprobs.logits_of(logits, tokens[:, None]))[:, 0]
    return Sampled(tokens, own_logprobs, sampled_logprobs, top_tokens, normalizer.logprobs(top_logits))


def where_needed[T](is_needed: Bool[Array, ""], compute: Callable[[], T]) -> T:
    """What `compute` gives, or else zeros of the same shapes, at no cost."""
    shapes = jax.eval_shape(compute)
    return jax.lax.cond(is_needed, compute, lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes))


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
        return _NucleusSearch(jnp.where(is_rejected, best_likelier, search.candidates), search.candidates)

    def any_is_untried(search: _NucleusSearch) -> Bool[Array, ""]:
        # This must compute something, and not just read a flag. In a CUDA graph, XLA lets a loop whose condition has no
        # kernel start before its inputs are ready.
        return (search.candidates != search.previous_candidates).any()

    best = jnp.argmax(noisy, axis=1)
    first = _NucleusSearch(best, previous_candidates=jnp.full_like(best, -1))
    return jax.lax.while_loop(any_is_untried, try_candidates, first).candidates
