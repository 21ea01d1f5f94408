"""Reads a user's text file: a prompt, a text to score, or training data."""

import io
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

    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start})") from None
    # UTF-16 of Latin letters is valid UTF-8, with a NUL after each letter.
    if "\0" in text:
        position = content.index(b"\0")
        raise ValueError(f"{path} is not UTF-8 text (a NUL at byte {position}, as in UTF-16 or a binary file)")
    return text
