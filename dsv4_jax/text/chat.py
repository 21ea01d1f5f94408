"""DeepSeek-V4's chat format, which its release does not spell out."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

START, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT, THINK, ANSWER = MARKERS = "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"


class Piece(NamedTuple):
    text: str
    marker: bool = False
    """Whether it is one of the format's own tokens. If not it stays text, whatever it spells."""
    spoken: bool = False
    """Whether the model writes it."""


class Reply(NamedTuple):
    reasoning: str
    answer: str


def pieces(messages: Any, thinking: bool, ends_with: str) -> Iterator[Piece]:
    """A chat that ends with "user" is a prompt. If it ends with "assistant", the last turn keeps its reasoning."""
    _check(messages, ends_with)
    yield Piece(START, marker=True)
    for number, message in enumerate(messages, 1):
        text, last = message["content"], number == len(messages)
        if message["role"] == "system":
            yield Piece(text)
        elif message["role"] == "user":
            yield from (Piece(USER, marker=True), Piece(text), Piece(ASSISTANT, marker=True))
            if last:
                yield Piece(THINK if thinking else ANSWER, marker=True)
        else:
            if reasoning := last and message.get("reasoning_content"):
                yield from (Piece(THINK, marker=True), Piece(reasoning, spoken=True))
            yield Piece(ANSWER, marker=True, spoken=bool(reasoning))
            yield from (Piece(text, spoken=True), Piece(END, marker=True, spoken=True))


def _check(messages: Any, ends_with: str) -> None:
    if not isinstance(messages, list | tuple) or not messages or not all(isinstance(m, Mapping) for m in messages):
        raise ValueError('messages must be a list of objects, each with "role" and "content"')
    system = messages[0].get("role") == "system"
    for i, message in enumerate(messages):
        role = "system" if i < system else ("user", "assistant")[(i - system) % 2]
        if message.get("role") != role:
            raise ValueError(
                f'message {i} must have the role "{role}", not {message.get("role")!r}: '
                "any system message comes first, and then user and assistant take turns"
            )
        if message.get("tool_calls"):
            raise ValueError(f"message {i} has tool_calls, which are not supported")
        for key, text in (
            ("content", message.get("content")),
            ("reasoning_content", message.get("reasoning_content") or ""),
        ):
            if not isinstance(text, str):
                raise ValueError(f'"{key}" of message {i} must be a string')
            text.encode()  # Names a lone surrogate.
    if messages[-1]["role"] != ends_with:
        raise ValueError(f'the last message must have the role "{ends_with}"')
