"""Documents, the texts that training keeps apart, and where a text may be cut."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dsv4_jax.text import chat

_WORD_BOUNDARY = re.compile(r"(?<=\S)(?= \S)|(?<=\S\n)(?=\S)")
"""Before a lone space, or after a lone line end. Neither DeepSeek's tokenizer nor a learnt one merges across these."""
_MIN_CHUNK = 1 << 13
_MAX_CHUNK = 1 << 16
"""In characters. The tokenizer takes over 100 bytes of memory for each character that it is given at once."""
_MIN_PART = 1 << 20
"""In characters. A text that is much longer is never in memory whole."""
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
    lead: str | None = None
    """For a later part of a long text, the words before it. Their last token takes the place of the start token."""
    goes_on: bool = False
    """Whether another part of the text follows, so that this one gets no end token."""

    def size(self) -> int:
        """The bytes of what is predicted."""
        return len(self.text.encode())


def text_parts(name: str, blocks: Iterable[str]) -> Iterator[Document]:
    """A plain text as one document or, if it is long, as several that together have the tokens of the whole.

    Args:
        name: The text's.
        blocks: The text, cut anywhere.
    """
    rest = ""
    lead = None
    for block in blocks:
        rest += block
        start = 0
        while len(rest) - start > _MIN_PART + _MAX_CHUNK:
            stop = _next_boundary(rest, start + _MIN_PART, start + _MIN_PART + _MAX_CHUNK)
            part = rest[start:stop]
            yield Document(name if lead is None else f"a part of {name}", part, lead=lead, goes_on=True)
            lead = part[-_MAX_WORD:]
            start = stop
        rest = rest[start:]
    yield Document(name if lead is None else f"a part of {name}", rest, lead=lead)


def start_of_end(text: str, share: float) -> int:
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
        stop = _next_boundary(text, start + _MIN_CHUNK, start + _MAX_CHUNK)
        yield text[start:stop]
        start = stop


def _next_boundary(text: str, earliest: int, latest: int) -> int:
    boundary = _WORD_BOUNDARY.search(text, earliest, latest)
    return boundary.start() if boundary else latest
