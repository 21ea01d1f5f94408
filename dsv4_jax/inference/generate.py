"""Continues prompts."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int, PRNGKeyArray

from dsv4_jax import _checks
from dsv4_jax.cache.state import Cache
from dsv4_jax.inference import shapes
from dsv4_jax.inference.sampling import sample
from dsv4_jax.model.model import Model


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]] | Any,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    draft_tokens: int = 0,
    *,
    top_p: float = 1.0,
    seed: int = 0,
) -> list[list[int]]:
    """The new tokens of each prompt. A row stops at the config's EOS token, and includes it.

    A temperature of 0 is greedy. A row's random numbers depend on `seed` and its place in `prompts` alone.
    `draft_tokens` must be 0.
    """
    config = model.config
    max_new_tokens = _checks.integer("max_new_tokens", max_new_tokens, 0)
    temperature, top_p = _checks.number("temperature", temperature), _checks.number("top_p", top_p)
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
    if _checks.integer("draft_tokens", draft_tokens, 0):
        model._require_mtp()
        raise ValueError("draft_tokens must be 0: speculative decoding is not supported yet")
    key = jax.random.key(np.uint32(_checks.integer("seed", seed, 0, 2**32 - 1)))
    rows = [np.asarray(_checks.integers(f"prompt {i}", row, ("length",))) for i, row in enumerate(prompts)]
    for i, row in enumerate(rows):
        model._check_vocabulary(row, True)
        if len(row) + max_new_tokens > config.max_position_embeddings:
            raise ValueError(
                f"prompt {i} has {len(row)} tokens: with max_new_tokens = {max_new_tokens} that passes "
                f"max_position_embeddings = {config.max_position_embeddings}"
            )
    if not max_new_tokens:
        return [[] for _ in rows]

    settings, new = (temperature or None, top_p if top_p < 1 else None), []
    for first in range(0, len(rows), shapes.MOST_ROWS):
        new += _generate(model, rows[first : first + shapes.MOST_ROWS], first, max_new_tokens, key, settings)
    return new


def _generate(
    model: Model,
    prompts: list[np.ndarray],
    first: int,
    max_new_tokens: int,
    key: PRNGKeyArray,
    settings: tuple[float | None, float | None],
) -> list[list[int]]:
    count = shapes.power_of_two(len(prompts))
    cache = shapes.cache_for(model, count, max(map(len, prompts)) + max_new_tokens)
    logits = jnp.zeros((count, model.config.vocab_size), jnp.float32)
    for tokens, lengths in shapes.chunks([*prompts, *[()] * (count - len(prompts))]):
        logits, cache = _advance(model, tokens, lengths, logits, cache)

    new: list[list[int]] = [[] for _ in prompts]
    running = np.arange(count) < len(prompts)
    for step in range(max_new_tokens):
        tokens = np.asarray(sample(logits, _keys(key, first + np.arange(count), step), *settings))
        for row in np.flatnonzero(running):
            if tokens[row] < 0:
                raise ValueError(f"the logits of prompt {first + row} are NaN: check the weights")
            new[row].append(int(tokens[row]))
        running &= ~np.isin(tokens, model.config._stop_tokens)
        if not running.any() or step == max_new_tokens - 1:
            break
        logits, cache = _advance(model, tokens[:, None], running.astype(np.int32), logits, cache)
    return new


@jax.jit
def _keys(key: PRNGKeyArray, rows: Int[np.ndarray, " b"], step: int) -> PRNGKeyArray:
    return jax.vmap(lambda row: jax.random.fold_in(jax.random.fold_in(key, row), step))(rows)


@functools.partial(jax.jit, donate_argnames="cache")
def _advance(
    model: Model,
    tokens: Int[np.ndarray, "b s"],
    lengths: Int[np.ndarray, " b"],
    logits: Float32[Array, "b v"],
    cache: Cache,
) -> tuple[Float32[Array, "b v"], Cache]:
    """A row with no new token keeps its logits."""
    new, cache = model.extend(tokens, cache, lengths, last_only=True)
    return jnp.where(lengths[:, None] > 0, new, logits), cache
