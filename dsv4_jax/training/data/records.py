"""Training records in JSON: texts, prompts with their completions, and chats."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dsv4_jax.text import chat
from dsv4_jax.training.data.documents import Document

FIELDS = ("text", "completion", "messages")
"""The keys that hold what is predicted. A record has one of them."""
_UNSUPPORTED_KEYS = ("tools", "functions", "response_format")
"""They would be part of the prompt, and the chat format does not render them."""

_DECODER = json.JSONDecoder()
_BLANKS = re.compile(r"[\s\ufeff]*")  # Files that were concatenated keep their byte order marks.
_BEFORE_FIRST_OBJECT = re.compile(r"[\s\ufeff]*\[?\s*(?=\{)")
_COMMENTS_AND_FENCES = re.compile(r"(?:\s*(?://|#|```).*\n)*")
_RECORD_OPENING = re.compile(r'\{\s*"(text|prompt|completion|messages)"\s*:')


def starts_with_record(text: str, after_comments: bool = False) -> bool:
    """Whether `text` starts with a record, or with a JSON array whose first element is one.

    With `after_comments`, lines of comments and Markdown's code fence may come first. `parse` refuses those by their
    line, which is better than to train on the records as raw JSON.
    """
    comments = _COMMENTS_AND_FENCES.match(text) if after_comments else None
    before = _BEFORE_FIRST_OBJECT.match(text, comments.end() if comments else 0)
    if before is None:
        return False
    try:
        first, _ = _DECODER.raw_decode(text, before.end())
    except (ValueError, RecursionError):
        # A damaged record is to be refused by `parse`, and not trained on as text.
        return _RECORD_OPENING.match(text, before.end()) is not None
    return any(isinstance(first.get(field), str | list) for field in FIELDS)


def parse(file_name: str, text: str, field: str | None = None) -> Iterator[Document]:
    """Reads records that follow each other, as in JSON Lines, or that make up a JSON array.

    Args:
        file_name: For the documents' names, and for errors.
        text: The file's content.
        field: Which of `FIELDS` to take from a record that has several. Without it, such a record is refused.

    Yields:
        A document for each record.
    """
    for name, record in _json_values(file_name, text):
        try:
            yield _to_document(name, record, field)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None


def _json_values(file_name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Each record with its name, such as "a.jsonl:3" for the third line, or "a.json[2]" for an array's third."""
    line = 1
    start = 0
    end = 0
    while True:
        previous_start = start
        start = _skip_blanks(text, end)
        if start == len(text):
            return
        line += text.count("\n", previous_start, start)
        name = f"{file_name}:{line}"
        try:
            value, stop = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"{name} is not valid JSON: {error.msg.removesuffix(' at')} at {where}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from None

        is_whole_file = end == 0 and _skip_blanks(text, stop) == len(text)
        if is_whole_file and isinstance(value, list):
            yield from ((f"{file_name}[{index}]", element) for index, element in enumerate(value))
        else:
            yield name, value
        end = stop


def _skip_blanks(text: str, position: int) -> int:
    blanks = _BLANKS.match(text, position)
    assert blanks is not None  # It matches the empty string too.
    return blanks.end()


def _to_document(name: str, record: Any, chosen_field: str | None) -> Document:
    # Tables that are exported as JSON give every record every key, with null where it has no value.
    fields = [field for field in FIELDS if isinstance(record, dict) and record.get(field) is not None]
    if chosen_field in fields:
        field = chosen_field
    elif len(fields) == 1:
        field = fields[0]
    elif fields:
        raise ValueError(f'it has both "{fields[0]}" and "{fields[1]}": choose one with --field')
    else:
        raise ValueError('a record has either "text", or "prompt" and "completion", or "messages"')

    if field == chosen_field == "text":  # The user has said that the text is all, whatever else the record has.
        return Document(name, _string(record, "text"))
    for key in _UNSUPPORTED_KEYS:
        if record.get(key):
            raise ValueError(f'"{key}" is not supported')
    if field == "messages":
        return _chat_document(name, record)  # Some data sets repeat the first message as "prompt".
    if record.get("system"):
        raise ValueError(f'"system" goes with "messages", and not with "{field}"')
    if field == "completion":
        return Document(name, _string(record, "completion"), prompt=_string(record, "prompt"))
    if record.get("prompt"):
        raise ValueError('it has both "text" and "prompt": call the text "completion", or give --field text')
    return Document(name, _string(record, "text"))


def _chat_document(name: str, record: dict[str, Any]) -> Document:
    messages = record["messages"]
    if record.get("system") and isinstance(messages, list) and messages:
        system = {"role": "system", "content": record["system"]}
        has_system_message = isinstance(messages[0], dict) and messages[0].get("role") == "system"
        if not has_system_message:
            messages = [system, *messages]
        elif messages[0].get("content") != system["content"]:
            raise ValueError('"system" differs from the system message in "messages": give one of them')

    pieces = tuple(chat.pieces(messages, thinking=False, ends_with="assistant"))
    text = "".join(piece.text for piece in pieces if piece.spoken and not piece.marker)
    prompt = "".join(piece.text for piece in pieces if not piece.spoken and not piece.marker)
    return Document(name, text, prompt, pieces)


def _string(record: dict[str, Any], key: str) -> str:
    value = record.get(key)
    if not isinstance(value, str):
        raise ValueError(f'"{key}" must be a string')
    value.encode()  # Raises a ValueError that names a lone surrogate.
    return value
