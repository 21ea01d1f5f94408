"""The rows that a run trains and validates on."""

from collections.abc import Iterator
from typing import NamedTuple

from dsv4_jax import _checks
from dsv4_jax.text import chat, vocabulary
from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.training.data.documents import Document, Split, chunks
from dsv4_jax.training.data.encoding import encode
from dsv4_jax.training.data.packing import PackedRows, pack_rows
from dsv4_jax.training.data.report import Report


class Dataset(NamedTuple):
    """Both sides of a `Split`, tokenized and packed."""

    training: PackedRows
    validation: PackedRows
    validation_bytes: int
    """The size of the held-out text that is predicted, which turns a loss into bits a byte."""

    def describe(self) -> str:
        """How many tokens each side predicts, as a sentence."""
        return f"{self.training.mask.sum():,} tokens to train on, and {self.validation.mask.sum():,} held out."


def make_dataset(documents: Split, tokenizer: Tokenizer, length: int, markers: bool, report: Report) -> Dataset:
    """Tokenizes and packs the documents.

    Args:
        documents: From `split`.
        tokenizer: The model's.
        length: The tokens in a row.
        markers: As for `encode`.
        report: Is told which documents spell a marker that stays text.

    Returns:
        The rows, of which those for training predict at least one token.
    """
    for document in [*documents.training, *documents.validation]:
        if markers or document.pieces:
            continue
        if marker := tokenizer.find_marker(document.prompt or "") or tokenizer.find_marker(document.text):
            report.add(f"{marker} stays text, without --markers, in", document.name)

    training = pack_rows(encode(documents.training, tokenizer, markers), length)
    if not training.mask.any():
        raise ValueError("the data leaves no token to predict")
    validation = pack_rows(encode(documents.validation, tokenizer, markers), length)
    return Dataset(training, validation, sum(document.size() for document in documents.validation))


def learn_tokenizer(documents: Split, vocab_size: int, markers: bool) -> dict[str, bytes]:
    """Learns a byte-level BPE from the documents that are trained on.

    Args:
        documents: From `split`.
        vocab_size: The model's.
        markers: Whether the texts are formatted chats. They, and any chats, need room for the chat format's markers.

    Returns:
        The content of each of the tokenizer's files, by name.
    """
    for_chat = markers or any(document.pieces for side in documents for document in side)
    least_size = vocabulary.BYTES + len(chat.MARKERS) if for_chat else vocabulary.BYTES
    _checks.integer("vocab_size, for a tokenizer of bytes,", vocab_size, least_size)
    return vocabulary.learn(_all_chunks(documents.training), vocab_size, for_chat)


def _all_chunks(documents: list[Document]) -> Iterator[str]:
    for document in documents:
        yield from chunks(document.prompt or "")
        yield from chunks(document.text)
