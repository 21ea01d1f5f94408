"""Packs tokenized documents into rows of one length."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from dsv4_jax.training.data.encoding import Encoded

_WINDOW_TOKENS = 1 << 20
_MIN_WINDOW_ROWS = 64


class PackedRows(NamedTuple):
    """Rows that each hold one or more sequences: the arguments of `train_step` and `evaluate`."""

    tokens: Int32[np.ndarray, "rows length"]
    segment_ids: Int32[np.ndarray, "rows length"]
    """Numbers the sequences of a row from 1. Padding has 0."""
    mask: Bool[np.ndarray, "rows length"]
    """True at the tokens that are predicted."""


def pack_in_windows(documents: Iterable[Encoded], length: int) -> Iterator[PackedRows]:
    """`pack_rows` for any amount of data. It packs a window of documents at a time, which wastes about a row."""
    window_tokens = max(_WINDOW_TOKENS, _MIN_WINDOW_ROWS * length)
    window = []
    tokens = 0
    for document in documents:
        window.append(document)
        tokens += len(document.tokens)
        if tokens >= window_tokens:
            yield pack_rows(window, length)
            window = []
            tokens = 0
    yield pack_rows(window, length)


def pack_rows(documents: Iterable[Encoded], length: int) -> PackedRows:
    """Packs by best fit: longest first, each sequence goes into the fullest row that has room for it.

    Args:
        documents: A plain text that is longer than a row is cut. Any other document that long is refused.
        length: The tokens in a row.

    Returns:
        Rows in which each token that is to be predicted is predicted once, after its own predecessor.
    """
    sequences = [sequence for document in documents for sequence in _cut_to_rows(document, length)]
    sequences.sort(key=lambda sequence: -len(sequence.tokens))

    rows: list[list[Encoded]] = []
    open_rows: list[tuple[int, int]] = []  # The free tokens and the index of each row that has room, sorted.
    for sequence in sequences:
        best_fit = bisect.bisect_left(open_rows, (len(sequence.tokens), 0))
        if best_fit < len(open_rows):
            free, row = open_rows.pop(best_fit)
        else:
            free = length
            row = len(rows)
            rows.append([])
        rows[row].append(sequence)
        free -= len(sequence.tokens)
        if free > 1:  # A sequence has at least two tokens.
            bisect.insort(open_rows, (free, row))
    return _to_arrays(rows, length)


def _cut_to_rows(encoded: Encoded, length: int) -> Iterator[Encoded]:
    """Sequences that fit a row. Each starts with the last token of the one before, since a first is not predicted."""
    document, tokens, mask = encoded
    if document.prompt is not None and len(tokens) > length:
        raise ValueError(f"{document.name} has {len(tokens)} tokens, and a row {length}: raise --length")
    for start in range(0, len(tokens) - 1, length - 1):
        yield Encoded(document, tokens[start : start + length], mask[start : start + length])


def _to_arrays(rows: list[list[Encoded]], length: int) -> PackedRows:
    shape = (len(rows), length)
    packed = PackedRows(np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, bool))
    for row, sequences in enumerate(rows):
        start = 0
        for segment_id, sequence in enumerate(sequences, 1):
            stop = start + len(sequence.tokens)
            packed.tokens[row, start:stop] = sequence.tokens
            packed.segment_ids[row, start:stop] = segment_id
            packed.mask[row, start + 1 : stop] = sequence.mask[1:]
            start = stop
    return packed
