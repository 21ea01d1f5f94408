"""Checks of the token ids that users give.

Ids on the host are checked at once, with a ValueError. Traced ids cannot be, so a row with a bad one gives NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from numpy.typing import ArrayLike

from dsv4_jax import _checks
from dsv4_jax.context.packed import sequence_starts


class PackedTokens(NamedTuple):
    """Whole sequences: each run of equal segment ids in a row is one, and 0 is padding."""

    tokens: Int[Array, "b s"]
    segment_ids: Int[Array, "b s"]


class SanitizedTokens(NamedTuple):
    tokens: Int[Array, " t"]
    """One flat run, with 0 for padding and for ids outside the vocabulary."""
    failed: Bool[Array, " b"]
    """The rows that held such an id where they are not padding."""


def checked_sequences(tokens: ArrayLike, segment_ids: ArrayLike | None, vocab_size: int) -> PackedTokens:
    """Checks a batch. Without `segment_ids`, each row is one sequence."""
    checked_tokens = _checks.integers("tokens", tokens, ("batch", "length"))
    if segment_ids is None:
        segment_ids = np.ones(checked_tokens.shape, np.int32)
    checked_ids = _checks.integers("segment_ids", segment_ids, checked_tokens.shape)
    check_vocabulary(checked_tokens, vocab_size, checked_ids != 0)
    return PackedTokens(jnp.asarray(checked_tokens), jnp.asarray(checked_ids))


def check_vocabulary(tokens: ArrayLike, vocab_size: int, token_mask: ArrayLike = True) -> None:
    """Raises if a token that is not padding lies outside the vocabulary. Traced tokens pass."""
    if on_host := _checks.on_host(tokens, token_mask):
        tokens, token_mask = on_host
        outside = tokens[_outside_vocabulary(tokens, token_mask, vocab_size)]
        if outside.size:
            raise ValueError(f"token {outside[0]} is outside the vocabulary of {vocab_size}")


@jax.jit
def sanitize_tokens(tokens: Int[Array, "b s"], token_mask: Bool[Array, "b s"], vocab_size: int) -> SanitizedTokens:
    """Makes every token safe to embed, and flags the rows whose logits must become NaN."""
    tokens = tokens.astype(jnp.int32)
    outside = _outside_vocabulary(tokens, token_mask, vocab_size)
    return SanitizedTokens(jnp.where(token_mask & ~outside, tokens, 0).ravel(), outside.any(axis=1))


def next_tokens(tokens: Int[Array, " t"], segment_ids: Int[Array, "b s"]) -> Int[Array, " t"]:
    """The token after each token, for MTP. A sequence's last token gets 0, and not the next sequence's first."""
    return jnp.roll(jnp.where(sequence_starts(segment_ids).ravel(), 0, tokens), -1)


def _outside_vocabulary[A: (Array, np.ndarray)](tokens: A, token_mask: A, vocab_size: int) -> A:
    return token_mask & ((tokens < 0) | (tokens >= vocab_size))
