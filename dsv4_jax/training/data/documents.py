"""Documents, the texts that training keeps apart: how they are held out, and how they are cut for the tokenizer."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dsv4_jax.text import chat

_WORD_BOUNDARY = re.compile(r"(?<=\S)(?= \S)|(?<=\S\n)(?=\S)")
"""Before a lone space, or after a lone line end. Neither DeepSeek's tokenizer nor a learnt one merges across these."""
_MIN_CHUNK = 1 << 13
_MAX_CHUNK = 1 << 16
"""In characters. The tokenizer takes over 100 bytes of memory for each character that it is given at once."""
_MAX_WORD = 64
"""How many characters the start of a held-out part may move, so that no word or marker is cut."""


class Document(NamedTuple):
    """A text, a prompt with its completion, or a chat."""

    name: str
    """Its file, and for a record also its place there."""
    text: str
    """What is predicted. For a chat it is what the assistant says, without the markers."""
    prompt: str | None = None
    """What is given and not predicted. A document with a prompt, even an empty one, is never cut."""
    pieces: tuple[chat.Piece, ...] = ()
    """For a chat, all of it in order."""

    def size(self) -> int:
        """The bytes of what is predicted."""
        return len(self.text.encode())


class Split(NamedTuple):
    """The documents to train on, and those that are held out."""

    training: list[Document]
    validation: list[Document]


def split(documents: Sequence[Document], share: float) -> Split:
    """Holds out a share of the predicted bytes, whatever the documents' sizes.

    Documents are taken in the order of a hash of their content, so neither their names nor their order matter, and
    equal documents stay on one side. The first plain text that is too long to be held out whole gives its end.

    Args:
        documents: They are not empty.
        share: From 0 to 0.5.

    Returns:
        Both sides. Something is always left to train on.
    """
    copies_by_digest: dict[bytes, list[Document]] = {}
    for document in documents:
        digest = hashlib.sha256(f"{document.prompt}\0{document.text}".encode()).digest()
        copies_by_digest.setdefault(digest, []).append(document)
    groups = [copies_by_digest[digest] for digest in sorted(copies_by_digest)]

    bytes_left = share * _size(documents)
    kept: list[list[Document]] = []
    validation: list[Document] = []
    for copies in groups:
        size = _size(copies)
        if size <= bytes_left:
            validation += copies
            bytes_left -= size
        elif bytes_left > 0 and copies[0].prompt is None and len(copies[0].text) > 1:
            cut = _start_of_end(copies[0].text, bytes_left / size)
            kept.append([Document(copy.name, copy.text[:cut]) for copy in copies])
            validation += [Document(f"the end of {copy.name}", copy.text[cut:]) for copy in copies]
            bytes_left = 0
        else:
            kept.append(copies)

    if share and not validation and len(kept) > 1:  # Each record is more than the share.
        validation = min(kept, key=_size)
        kept.remove(validation)
    return Split([document for copies in kept for document in copies], validation)


def _size(documents: Sequence[Document]) -> int:
    return sum(document.size() for document in documents)


def _start_of_end(text: str, share: float) -> int:
    """Where the last `share` of `text` starts. Both sides have at least one character."""
    cut = min(max(round(len(text) * (1 - share)), 1), len(text) - 1)
    leeway = min(_MAX_WORD, (len(text) - cut) // 2)
    boundary = _WORD_BOUNDARY.search(text, cut, cut + leeway)
    return boundary.start() if boundary else cut


def chunks(text: str) -> Iterator[str]:
    """Cuts a text into parts that the tokenizer can take one at a time, with the same tokens as for the whole.

    Only a very long run without a space or a line end is cut where a token might have spanned the cut.
    """
    start = 0
    while start < len(text):
        boundary = _WORD_BOUNDARY.search(text, start + _MIN_CHUNK, start + _MAX_CHUNK)
        stop = boundary.start() if boundary else start + _MAX_CHUNK
        yield text[start:stop]
        start = stop
