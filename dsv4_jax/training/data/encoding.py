"""Tokenizes documents, in bounded memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.training.data.documents import Document, chunks

_DOCUMENTS_AT_ONCE = 256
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
    for batch in itertools.batched(documents, _DOCUMENTS_AT_ONCE):
        plain = [document for document in batch if not document.pieces]
        prompts = iter(_encode_texts([document.prompt or "" for document in plain], tokenizer, markers))
        texts = iter(_encode_texts([document.text for document in plain], tokenizer, markers))
        for document in batch:
            if document.pieces:
                runs = tokenizer.encode_pieces(document.pieces)
                yield Encoded.of_runs(document, runs, [piece.spoken for piece in document.pieces])
                continue
            prompt = next(prompts)
            text = next(texts)
            start = _unless_spelled(tokenizer.bos_id, prompt[:1] if len(prompt) else text[:1], markers)
            end = _unless_spelled(tokenizer.eos_id, text[-1:], markers)
            yield Encoded.of_runs(document, [start, prompt, text, end], [False, False, True, True])


def _unless_spelled(token: int | None, edge: np.ndarray, markers: bool) -> list[int]:
    """The start or end token to add to a text whose first or last token is `edge`."""
    if token is None or (markers and token in edge):
        return []
    return [token]


def _encode_texts(texts: Sequence[str], tokenizer: Tokenizer, markers: bool) -> list[np.ndarray]:
    parts = [[np.zeros(0, np.int32)] for _ in texts]
    for batch in _chunk_batches(texts):
        token_lists = tokenizer.encode_batch([chunk for _, chunk in batch], markers)
        for (index, _), tokens in zip(batch, token_lists, strict=True):
            parts[index].append(np.array(tokens, np.int32))
    return [np.concatenate(text_parts) for text_parts in parts]


def _chunk_batches(texts: Sequence[str]) -> Iterator[list[tuple[int, str]]]:
    """The chunks of all texts, each with the index of its text, in batches of bounded size."""
    batch = []
    characters = 0
    for index, text in enumerate(texts):
        for chunk in chunks(text):
            batch.append((index, chunk))
            characters += len(chunk)
            if characters >= _CHARACTERS_AT_ONCE:
                yield batch
                batch = []
                characters = 0
    if batch:
        yield batch
