"""The records in JSON text, one at a time: those of JSON Lines, or the elements of an array."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

MAX_RECORD = 1 << 26
"""In characters."""
_LONGEST_TOKEN = 16
"""JSON that is cut inside a token, such as `false` or an escape, fails at most so many characters before the cut."""

_DECODER = json.JSONDecoder()
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # Files that were concatenated keep their byte order marks.
_BEFORE_FIRST_OBJECT = re.compile(r"[\s\ufeff]*\[?\s*(?=\{)")
_COMMENTS_AND_FENCES = re.compile(r"(?:\s*(?://|#|```).*\n)*")
_FIRST_KEY = re.compile(r'\{\s*"([^"]*)"\s*:')


def starts_with_record(text: str, field_names: Collection[str], after_comments: bool = False) -> bool:
    """Whether `text` starts with a record, or with a JSON array whose first element is one.

    Args:
        text: The start of a file.
        field_names: An object that has one of these keys is a record.
        after_comments: Whether lines of comments and Markdown's code fence may come first. `read_values` refuses those
            by their line, which is better than to train on the records as raw JSON.
    """
    comments = _COMMENTS_AND_FENCES.match(text) if after_comments else None
    before = _BEFORE_FIRST_OBJECT.match(text, comments.end() if comments else 0)
    if before is None:
        return False
    try:
        first, _ = _DECODER.raw_decode(text, before.end())
    except (ValueError, RecursionError):
        # A damaged record is to be refused by `read_values`, and not trained on as text.
        first_key = _FIRST_KEY.match(text, before.end())
        return first_key is not None and first_key[1] in ("prompt", *field_names)
    return any(isinstance(first.get(name), str | list) for name in field_names)


def read_values(file_name: str, blocks: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Reads values that follow each other, or that make up one array.

    Args:
        file_name: For the values' names, and for errors.
        blocks: The file's text, cut anywhere.

    Yields:
        Each value with its name, such as "a.jsonl:3" for the third line, or "a.json[2]" for an array's third.
    """
    reader = _Reader(blocks)
    if not reader.take("["):
        while reader.next_character():
            name = f"{file_name}:{reader.line}"
            yield name, reader.value(name)
        return

    for index in itertools.count():
        if reader.take("]"):
            break
        name = f"{file_name}[{index}]"
        if index and not reader.take(","):
            raise ValueError(f"{name} is not valid JSON: Expecting ',' or ']' at line {reader.line}")
        yield name, reader.value(name)
    if reader.next_character():
        raise ValueError(f"{file_name}:{reader.line} follows a JSON array: give one array, or records without one")


class _Reader:
    """A place in a text, of which it holds only the part around that place."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.line = 1
        self._blocks = blocks
        self._text = ""
        self._position = 0
        self._dropped_columns = 0  # How much of the first line of `_text` came before it.

    def next_character(self) -> str:
        """Moves past any blanks, and returns the character there, or "" at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        """Moves past `character` if that is next."""
        is_next = self.next_character() == character
        if is_next:
            self._position += 1
        return is_next

    def value(self, name: str) -> Any:
        """Parses the next value, which errors call `name`."""
        self.next_character()
        while True:
            try:
                value, stop = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # The error is not kept: in a cycle with this frame, it would keep the text alive.
                message = f"{name} is not valid JSON: {error.msg.removesuffix(' at')} at {self._place_of(error)}"
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{name} is not valid JSON: {error}") from None
            else:
                self._move_to(stop)
                return value

            if ran_out and len(self._text) - self._position >= MAX_RECORD:
                raise ValueError(f"{name} is longer than the limit of {MAX_RECORD:,} characters for a record")
            if not ran_out or not self._read_more():
                raise ValueError(message)

    def _place_of(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._position, error.pos)
        column = error.colno + self._dropped_columns if error.lineno == 1 else error.colno
        return f"line {line}, column {column}"

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drops what is behind, and doubles what is ahead, so that a long record is parsed only a few times."""
        last_line_end = self._text.rfind("\n", 0, self._position)
        if last_line_end < 0:
            self._dropped_columns += self._position
        else:
            self._dropped_columns = self._position - last_line_end - 1
        ahead = self._text[self._position :]
        added = []
        characters = 0
        for block in self._blocks:
            added.append(block)
            characters += len(block)
            if characters > min(len(ahead), MAX_RECORD - len(ahead)):
                break
        self._text = "".join([ahead, *added])
        self._position = 0
        return characters > 0
