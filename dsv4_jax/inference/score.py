"""How well a model predicts a text."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int

from dsv4_jax import _checks
from dsv4_jax.cache.kv_cache import Cache
from dsv4_jax.inference import shapes
from dsv4_jax.model import Model, init_cache
from dsv4_jax.text.tokenizer import Tokenizer

_CHUNKS = 32, 256, 1024  # The logits of the longest take half a gigabyte.


class Score(NamedTuple):
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int


def score(model: Model, text: str, context: int | None = None) -> Score:
    """Scores every token but the first. A text longer than `context` tokens is cut into runs of that length."""
    tokenizer, most = Tokenizer(model), model.config.max_position_embeddings
    context = _checks.integer("context", most if context is None else context, 1, most)
    tokens = np.array(tokenizer.encode(text), np.int64)
    if len(tokens) < 2:
        raise ValueError("the text is too short to score: it leaves no token to predict")
    model._check_vocabulary(tokens, True)

    nats = 0.0
    for start in range(0, len(tokens) - 1, context):
        run = tokens[start : start + context + 1]
        cache = init_cache(model, 1, shapes.max_len(model, len(run) - 1))
        size = next((size for size in _CHUNKS if size >= len(run) - 1), _CHUNKS[-1])
        for first in range(0, len(run) - 1, size):
            real = run[first : first + size + 1]
            chunk = np.pad(real, (0, size + 1 - len(real)))[None]
            loss, cache = _loss(model, chunk[:, :-1], np.array([len(real) - 1]), chunk[:, 1:], cache)
            nats += float(loss)
    if not math.isfinite(nats):
        raise ValueError("the logits are not finite: check the weights")
    # The start token has no bytes. Without one, the first token's are not predicted.
    unscored = tokenizer.decode(tokens[:1])
    size = len(text.encode()) - (len(unscored.encode()) if text.startswith(unscored) else 1)
    count = len(tokens) - 1
    return Score(math.exp(min(nats / count, 700)), nats / math.log(2) / size, count, size)


@functools.partial(jax.jit, donate_argnames="cache")
def _loss(
    model: Model,
    tokens: Int[np.ndarray, "1 s"],
    lengths: Int[np.ndarray, " 1"],
    targets: Int[np.ndarray, "1 s"],
    cache: Cache,
) -> tuple[Float32[Array, ""], Cache]:
    logits, cache = model.extend(tokens, cache, lengths)
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], axis=2)[..., 0]
    return -chosen.sum(where=jnp.arange(tokens.shape[1]) < lengths[:, None]), cache
