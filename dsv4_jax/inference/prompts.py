"""Turns what a caller gives as a prompt into token ids, and refuses one that cannot fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from dsv4_jax import _checks
from dsv4_jax.config.config import Config
from dsv4_jax.runtime.tokens import check_vocabulary
from dsv4_jax.text.tokenizer import Tokenizer

MAX_TEXT_BYTES = 16 * 2**20
"""The longest text that is tokenized at once, in UTF-8. Tokenizing needs many times a text's size in memory."""


class Limit(NamedTuple):
    """A bound on the tokens of a request, under the name that the user knows it by."""

    name: str
    tokens: int

    @staticmethod
    def of_positions(config: Config) -> "Limit":
        """The model's own."""
        return Limit("max_position_embeddings", config.max_position_embeddings)

    def __str__(self) -> str:
        return f"{self.name} = {self.tokens}"


def prompt_tokens(
    name: str, prompt: Any, tokenizer: Callable[[], Tokenizer], vocab_size: int, limit: Limit
) -> Int32[np.ndarray, " length"]:
    """Checks a prompt, and tokenizes it if it is text.

    Args:
        name: What errors call the prompt.
        prompt: Text, or token ids.
        tokenizer: Gives the tokenizer. Only text needs one.
        vocab_size: The model's.
        limit: A text that could not fit this is refused before it is tokenized.

    Returns:
        The token ids, in an array of their own.
    """
    if isinstance(prompt, str):
        check_text_length(name, prompt, tokenizer(), limit)
        prompt = tokenizer().encode(prompt)
    tokens = np.asarray(_checks.integers(name, prompt, ("length",)))
    check_vocabulary(tokens, vocab_size)
    return tokens.astype(np.int32)


def check_text_length(name: str, text: str, tokenizer: Tokenizer, limit: Limit) -> None:
    """Refuses, without tokenizing it, a text that passes `limit` even if each of its tokens is the longest there is."""
    # The first test spares a short text the search of the vocabulary.
    if len(text) > limit.tokens and len(text) > limit.tokens * tokenizer.max_token_length:
        raise ValueError(
            f"{name} has {len(text):,} characters, and a token at most {tokenizer.max_token_length}: "
            f"that passes {limit}"
        )
    if len(text) > MAX_TEXT_BYTES or len(text.encode()) > MAX_TEXT_BYTES:
        raise ValueError(f"{name} is longer than the limit of {MAX_TEXT_BYTES:,} bytes")


def check_length(name: str, length: int, max_new_tokens: int, *limits: Limit) -> None:
    """Refuses a prompt of `length` tokens that passes one of the limits once its new tokens are added."""
    for limit in limits:
        if length + max_new_tokens > limit.tokens:
            raise ValueError(f"{name} has {length} tokens: with max_new_tokens = {max_new_tokens} that passes {limit}")
