"""Continues a list of prompts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsv4_jax import _checks
from dsv4_jax.inference import shapes
from dsv4_jax.inference.engine import Engine, checked_drafts
from dsv4_jax.inference.request import Settings, check_length, checked_sampling
from dsv4_jax.model import Model

_MOST_REQUESTS = 256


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
    `draft_tokens` is as in `Engine`.
    """
    config, draft_tokens = model.config, checked_drafts(model, draft_tokens)
    max_new_tokens = _checks.integer("max_new_tokens", max_new_tokens, 0)
    sampling = checked_sampling(temperature, top_p, seed)
    rows = [np.asarray(_checks.integers(f"prompt {i}", row, ("length",))) for i, row in enumerate(prompts)]
    for i, row in enumerate(rows):
        model._check_vocabulary(row, True)
        check_length(f"prompt {i}", len(row), max_new_tokens, max_position_embeddings=config.max_position_embeddings)
    if not max_new_tokens or not rows:
        return [[] for _ in rows]

    engine = engine_for(model, len(rows), max(map(len, rows)) + max_new_tokens, draft_tokens)
    settings = Settings(max_new_tokens, *sampling, stop_tokens=frozenset(config._stop_tokens))
    requests = [engine._queue(row, dataclasses.replace(settings, stream=i)) for i, row in enumerate(rows)]
    engine.run()
    for i, request in enumerate(requests):
        if request.finish_reason == "nan":
            raise ValueError(f"the logits of prompt {i} are NaN: check the weights")
    return [request.tokens for request in requests]


def engine_for(model: Model, requests: int, length: int, draft_tokens: int) -> Engine:
    """With its sizes rounded up, so that few shapes compile."""
    count, max_len = min(shapes.power_of_two(requests), _MOST_REQUESTS), shapes.max_len(model, length)
    prefixes = min(count, 32) if count > 1 else 0
    return Engine(model, max_requests=count, max_len=max_len, draft_tokens=draft_tokens, prefixes=prefixes)
