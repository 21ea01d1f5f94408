"""How well a model predicts a text."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int

from dsv4_jax import _checks, _progress
from dsv4_jax.cache.kv_cache import Cache
from dsv4_jax.config.config import Config
from dsv4_jax.inference import shapes
from dsv4_jax.model import Model, init_cache
from dsv4_jax.ops import logprobs
from dsv4_jax.runtime.tokens import check_vocabulary
from dsv4_jax.startup.options import CUBLAS_FIRST_CHOICE
from dsv4_jax.text.tokenizer import Tokenizer

_CHUNK_SIZES = (32, 256, 1024)
"""The tokens of one forward pass. With the release's vocabulary, the logits of the longest take half a gigabyte."""
_MAX_EXPONENT = 700
"""`math.exp` overflows a little above this."""


class Score(NamedTuple):
    """The fields are the keys of `dsv4 score --json`."""

    perplexity: float
    bits_per_byte: float
    tokens: int
    """How many tokens were predicted."""
    bytes: int
    """How many bytes of UTF-8 those stand for."""


class TokenizedText(NamedTuple):
    """A text to score. Every token but the first is predicted."""

    tokens: Int[np.ndarray, " length"]
    predicted_bytes: int
    """The bytes of UTF-8 that the predicted tokens stand for."""


def tokenize_for_scoring(text: str, tokenizer: Tokenizer, markers: bool) -> TokenizedText:
    """Tokenizes a text as `Tokenizer.encode` does, and refuses one that leaves nothing to predict."""
    tokens = tokenizer.encode(text, markers)
    if len(tokens) < 2:
        raise ValueError("the text is too short to score: it leaves no token to predict")
    predicted_bytes = len(text.encode()) - _unpredicted_bytes(text, tokens[0], tokenizer, markers)
    return TokenizedText(np.array(tokens, np.int32), predicted_bytes)


def checked_context(config: Config, context: int | None) -> int:
    """Returns `context`, or for None the model's limit. Raises if it is past that."""
    max_position = config.max_position_embeddings
    return _checks.integer("context", max_position if context is None else context, 1, max_position)


def score_tokens(model: Model, text: TokenizedText, context: int) -> Score:
    """Measures how well a model predicts a text.

    Args:
        model: The model.
        text: From `tokenize_for_scoring`.
        context: The model starts afresh after so many tokens.

    Returns:
        The score.
    """
    check_vocabulary(text.tokens, model.config.vocab_size)
    num_predicted = len(text.tokens) - 1
    # Each window starts with the last token of the one before, so that every token is predicted once.
    windows = (text.tokens[start : start + context + 1] for start in range(0, num_predicted, context))
    with _progress.task("Scoring", num_predicted, "tokens") as task:
        nats = sum(_window_loss(model, window, task) for window in windows)
    if not math.isfinite(nats):
        raise ValueError("the logits are not finite: check the weights")
    return Score(
        perplexity=math.exp(min(nats / num_predicted, _MAX_EXPONENT)),
        bits_per_byte=nats / math.log(2) / text.predicted_bytes,
        tokens=num_predicted,
        bytes=text.predicted_bytes,
    )


def _unpredicted_bytes(text: str, first_token: int, tokenizer: Tokenizer, markers: bool) -> int:
    """The bytes of the text that its first token stands for. A start token that was put before it stands for none."""
    special = tokenizer.special_tokens.get(first_token)
    if special is not None:
        return len(special.encode()) if markers and text.startswith(special) else 0
    first = tokenizer.decode([first_token])
    return len(first.encode()) if text.startswith(first) else 1  # Else the token is a part of a character.


def _window_loss(model: Model, tokens: Int[np.ndarray, " length"], task: _progress.Task) -> float:
    """The summed cross-entropy, in nats, of all tokens but the first. They go through a KV cache in chunks."""
    num_predicted = len(tokens) - 1
    cache = init_cache(model, 1, shapes.padded_max_len(model, num_predicted))
    chunk_size = next((size for size in _CHUNK_SIZES if size >= num_predicted), _CHUNK_SIZES[-1])
    nats = 0.0
    for start in range(0, num_predicted, chunk_size):
        chunk = tokens[start : start + chunk_size + 1]
        padded = np.pad(chunk, (0, chunk_size + 1 - len(chunk)))[None]
        loss, cache = _chunk_loss(model, padded[:, :-1], np.array([len(chunk) - 1]), padded[:, 1:], cache)
        nats += float(loss)
        task.advance(len(chunk) - 1)
    return nats


@functools.partial(jax.jit, donate_argnames="cache", compiler_options=CUBLAS_FIRST_CHOICE)
def _chunk_loss(
    model: Model,
    tokens: Int[np.ndarray, "1 s"],
    lengths: Int[np.ndarray, " 1"],
    targets: Int[np.ndarray, "1 s"],
    cache: Cache,
) -> tuple[Float32[Array, ""], Cache]:
    logits, cache = model.extend(tokens, cache, lengths)
    token_mask = jnp.arange(tokens.shape[1]) < lengths[0]
    return -logprobs.of_tokens(logits[0], jnp.asarray(targets[0])).sum(where=token_mask), cache
