"""Tokenizes documents, on all cores and in bounded memory."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.training.data.documents import Document, chunks

_MAX_THREADS = 16
_TEXTS_AT_ONCE = 1024
_CHARACTERS_AT_ONCE = 1 << 18
"""About how much text the tokenizer's threads share at a time."""


class Encoded(NamedTuple):
    """A document's tokens."""

    document: Document
    tokens: Int32[np.ndarray, " length"]
    mask: Bool[np.ndarray, " length"]
    """True at the tokens that are predicted."""

    @staticmethod
    def of_runs(document: Document, runs: Sequence[Sequence[int] | np.ndarray], predicted: Sequence[bool]) -> "Encoded":
        """Joins runs of tokens, of which each is `predicted` as a whole or not at all."""
        tokens = np.concatenate([np.asarray(run, np.int32) for run in runs])
        return Encoded(document, tokens, np.repeat(predicted, [len(run) for run in runs]))


def encode(documents: Iterable[Document], tokenizer: Tokenizer, markers: bool = False) -> Iterator[Encoded]:
    """Tokenizes documents. Each starts with the tokenizer's start token and ends with its end token, if it has them.

    Args:
        documents: What to tokenize.
        tokenizer: The model's.
        markers: Whether texts, prompts and completions are formatted, so that `<｜User｜>` and the like stand for their
            tokens. They then get no second start or end token. In a chat's messages, markers always stay text.

    Yields:
        The tokens of each document, in order.
    """
    # The tokenizer frees the interpreter while it works, so some batches are read and packed while others are in it.
    threads = min((os.cpu_count() or 1) + 1, _MAX_THREADS)
    tokenizer.encode_batch([], False)  # It sets itself up on first use, which each thread would do again.
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[concurrent.futures.Future[list[Encoded]]] = collections.deque()
        for batch in _bounded_batches(documents, lambda document: len(document.text) + len(document.prompt or "")):
            pending.append(pool.submit(_encode_documents, batch, tokenizer, markers))
            if len(pending) > threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _encode_documents(documents: list[Document], tokenizer: Tokenizer, markers: bool) -> list[Encoded]:
    plain = [document for document in documents if not document.pieces]
    givens = iter(_encode_texts([document.prompt or document.lead or "" for document in plain], tokenizer, markers))
    texts = iter(_encode_texts([document.text for document in plain], tokenizer, markers))
    encoded = []
    for document in documents:
        if document.pieces:
            runs = tokenizer.encode_pieces(document.pieces)
            encoded.append(Encoded.of_runs(document, runs, [piece.spoken for piece in document.pieces]))
            continue
        given = next(givens)
        text = next(texts)
        if document.lead is None:
            start = _unless_spelled(tokenizer.bos_id, given[:1] if len(given) else text[:1], markers)
        else:
            start = []
            given = given[-1:]
        end = [] if document.goes_on else _unless_spelled(tokenizer.eos_id, text[-1:], markers)
        encoded.append(Encoded.of_runs(document, [start, given, text, end], [False, False, True, True]))
    return encoded


def _unless_spelled(token: int | None, edge: np.ndarray, markers: bool) -> list[int]:
    """The start or end token to add to a text whose first or last token is `edge`."""
    if token is None or (markers and token in edge):
        return []
    return [token]


def _encode_texts(texts: Sequence[str], tokenizer: Tokenizer, markers: bool) -> list[np.ndarray]:
    parts = [[np.zeros(0, np.int32)] for _ in texts]
    numbered_chunks = ((index, chunk) for index, text in enumerate(texts) for chunk in chunks(text))
    for batch in _bounded_batches(numbered_chunks, lambda numbered: len(numbered[1])):
        token_lists = tokenizer.encode_batch([chunk for _, chunk in batch], markers)
        for (index, _), tokens in zip(batch, token_lists, strict=True):
            parts[index].append(np.array(tokens, np.int32))
    return [np.concatenate(text_parts) for text_parts in parts]


def _bounded_batches[T](items: Iterable[T], characters_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += characters_of(item)
        if characters >= _CHARACTERS_AT_ONCE or len(batch) == _TEXTS_AT_ONCE:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch
