"""Reads a user's text file: a prompt, a text to score, or training data."""

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Reads a UTF-8 file or pipe. A byte order mark is dropped, and line ends become "\\n".

    Args:
        path: The file.
        max_bytes: A longer file is refused, and no more of it is read than shows that.

    Returns:
        The text.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is a folder, is too long, is not UTF-8, or holds a NUL.
    """
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if path.is_dir():
        raise ValueError(f"{path} is a folder, not a text file")
    with path.open("rb") as file:
        content = file.read(-1 if max_bytes is None else max_bytes + 1)
    if max_bytes is not None and len(content) > max_bytes:
        raise ValueError(f"{path} is longer than the limit of {max_bytes:,} bytes")

    return "".join(decode_blocks([content], str(path)))


def decode_blocks(blocks: Iterable[bytes], name: str) -> Iterator[str]:
    """Decodes the file `name` by the rules of `read_text`, a block of its bytes at a time."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    position = 0
    for block in itertools.chain(filter(None, blocks), [b""]):
        unfinished_character, _ = decoder.getstate()
        start = position - len(unfinished_character)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            raise ValueError(f"{name} is not UTF-8 text ({error.reason} at byte {start + error.start})") from None
        # UTF-16 of Latin letters is valid UTF-8, with a NUL after each letter.
        if b"\0" in block:
            nul = position + block.index(b"\0")
            raise ValueError(f"{name} is not UTF-8 text (a NUL at byte {nul}, as in UTF-16 or a binary file)")
        yield line_ends.decode(text.removeprefix("\ufeff") if start == 0 else text, final=not block)
        position += len(block)
