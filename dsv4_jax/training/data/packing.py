"""Packs documents into rows of one length, and deals the rows out by step."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.training.data.documents import Document


class Packed(NamedTuple):
    tokens: Int32[np.ndarray, "rows length"]
    segment_ids: Int32[np.ndarray, "rows length"]
    mask: Bool[np.ndarray, "rows length"]

    def batch(self, step: int, size: int, seed: int) -> "Packed":
        """Each epoch has every row once, in an order of its own."""
        places = (divmod(place, len(self.tokens)) for place in range(step * size, (step + 1) * size))
        rows = [_order(len(self.tokens), seed, epoch)[place] for epoch, place in places]
        return Packed(*(part[rows] for part in self))

    def batches(self, size: int) -> Iterator["Packed"]:
        """All rows. The last batch is filled up with padding."""
        for start in range(0, len(self.tokens), size):
            parts = (part[start : start + size] for part in self)
            yield Packed(*(np.pad(part, ((0, size - len(part)), (0, 0))) for part in parts))

    def digest(self) -> str:
        return hashlib.sha256(b"".join(hashlib.sha256(part.data).digest() for part in self)).hexdigest()


@functools.lru_cache(2)
def _order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(rows)  # Its stream is the same in every NumPy.


def _pieces(
    documents: Sequence[Document], tokenizer: Tokenizer, end: Sequence[int], length: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Runs of tokens that fit a row, and which of them are predicted."""
    for start in range(0, len(documents), 256):
        some = documents[start : start + 256]
        prompts = tokenizer.encode_batch([document.prompt or "" for document in some])
        for document, prompt, text in zip(some, prompts, tokenizer.encode_batch([d.text for d in some]), strict=True):
            runs, predicted = [tokenizer.encode("") + prompt, [*text, *end]], [False, True]
            if document.pieces:
                runs, predicted = tokenizer.encode_pieces(document.pieces), [p.spoken for p in document.pieces]
            tokens, mask = np.fromiter(itertools.chain(*runs), np.int32), np.repeat(predicted, [*map(len, runs)])
            if document.prompt is not None and len(mask) > length:
                raise ValueError(f"{document.name} has {len(mask)} tokens, and a row {length}: raise --length")
            for first in range(0, len(mask) - 1, length - 1):  # Each piece starts with the last token of another.
                yield tokens[first : first + length], mask[first : first + length]


def pack(documents: Sequence[Document], tokenizer: Tokenizer, end: Sequence[int], length: int) -> Packed:
    """Longest first, each piece goes into the fullest row that holds it."""
    rows: list[list[tuple[np.ndarray, np.ndarray]]] = []
    room: list[tuple[int, int]] = []
    for piece in sorted(_pieces(documents, tokenizer, end, length), key=lambda piece: -len(piece[0])):
        place = bisect.bisect_left(room, (len(piece[0]), 0))
        free, row = room.pop(place) if place < len(room) else (length, len(rows))
        rows += [[]] if row == len(rows) else []
        rows[row].append(piece)
        if free - len(piece[0]) > 1:
            bisect.insort(room, (free - len(piece[0]), row))

    packed = Packed(*(np.zeros((len(rows), length), dtype) for dtype in (np.int32, np.int32, bool)))
    for row, pieces in enumerate(rows):
        start = 0
        for number, (tokens, mask) in enumerate(pieces, 1):
            stop = start + len(tokens)
            packed.tokens[row, start:stop], packed.segment_ids[row, start:stop] = tokens, number
            packed.mask[row, start + 1 : stop], start = mask[1:], stop
    return packed
