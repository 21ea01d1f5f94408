"""DeepSeek-V4's chat format, for which the release has no chat template.

A conversation is laid out as

    START  system text  { USER  question  ASSISTANT  [THINK  reasoning]  ANSWER  answer  END }

Only the last assistant turn keeps its reasoning. A prompt ends after ASSISTANT, with THINK for the model to reason
first or with ANSWER for it to answer at once. Tools, response formats and tasks are not rendered, and so are refused.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

START = "<｜begin▁of▁sentence｜>"
END = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
THINK = "<think>"
ANSWER = "</think>"
MARKERS = (USER, ASSISTANT, THINK, ANSWER)
"""The tokens that a tokenizer needs for chat, besides START and END."""

_PART_SEPARATOR = "\n\n"
"""What the format puts between the parts of one turn."""
_KEYS_BY_ROLE = {
    "system": ("role", "content"),
    "user": ("role", "content"),
    "assistant": ("role", "content", "reasoning_content", "reasoning", "weight"),
}


class Piece(NamedTuple):
    """A run of a conversation that is tokenized by itself."""

    text: str
    marker: bool = False
    """Whether it is one of the format's own tokens. If not it stays text, whatever it spells."""
    spoken: bool = False
    """Whether training predicts it: the model writes it, in a turn whose weight is not 0."""


class Reply(NamedTuple):
    """What the model wrote before and after `</think>`."""

    reasoning: str
    answer: str


class _Message(NamedTuple):
    role: str
    content: str
    reasoning: str
    trained: bool


def pieces(messages: Any, thinking: bool, ends_with: Literal["user", "assistant"]) -> Iterator[Piece]:
    """Lays a conversation out as markers and text.

    Args:
        messages: Mappings with a "role" and a "content", which is a string or a list of text parts. An assistant's
            may also have "reasoning_content" (or "reasoning"), and a "weight" of 0 that keeps it out of training.
        thinking: Whether a prompt asks the model to reason first.
        ends_with: The role of the last message: "user" for a prompt, and "assistant" for training data.

    Yields:
        The pieces, in order.

    Raises:
        ValueError: The roles are out of order, or a message holds something that would not be rendered.
    """
    conversation = _parse_conversation(messages, ends_with)
    yield Piece(START, marker=True)
    for index, message in enumerate(conversation):
        is_last = index == len(conversation) - 1
        if message.role == "system":
            yield Piece(message.content)
        elif message.role == "user":
            yield Piece(USER, marker=True)
            yield Piece(message.content)
            yield Piece(ASSISTANT, marker=True)
            if is_last:
                yield Piece(THINK if thinking else ANSWER, marker=True)
        else:
            yield from _assistant_pieces(message, keep_reasoning=is_last)


def _assistant_pieces(message: _Message, keep_reasoning: bool) -> Iterator[Piece]:
    """The turn's first marker ends the prompt, so the model does not write that one."""
    if keep_reasoning and message.reasoning:
        yield Piece(THINK, marker=True)
        yield Piece(message.reasoning, spoken=message.trained)
        yield Piece(ANSWER, marker=True, spoken=message.trained)
    else:
        yield Piece(ANSWER, marker=True)
    yield Piece(message.content, spoken=message.trained)
    yield Piece(END, marker=True, spoken=message.trained)


def _parse_conversation(messages: Any, ends_with: str) -> list[_Message]:
    is_list = isinstance(messages, list | tuple)
    if not is_list or not messages or not all(isinstance(message, Mapping) for message in messages):
        raise ValueError('messages must be a list of objects, each with "role" and "content"')

    conversation = []
    role = "system" if messages[0].get("role") == "system" else "user"
    for index, message in enumerate(messages):
        if message.get("role") != role:
            raise ValueError(
                f'message {index} must have the role "{role}", not {message.get("role")!r:.80}: '
                "any system message comes first, and then user and assistant take turns"
            )
        conversation.append(_parse_message(message, index))
        role = "assistant" if role == "user" else "user"
    if conversation[-1].role != ends_with:
        raise ValueError(f'the last message must have the role "{ends_with}"')
    return conversation


def _parse_message(message: Mapping[str, Any], index: int) -> _Message:
    role = message["role"]
    for key, value in message.items():
        # A key without a value asks for nothing. Tables and API clients write those, as in `"tool_calls": null`.
        if value and key not in _KEYS_BY_ROLE[role]:
            raise ValueError(f'message {index} has "{key}", which is not supported for the role "{role}"')

    weight = message.get("weight")
    if weight not in (None, 0, 1):
        raise ValueError(f'"weight" of message {index} must be 0 or 1, got {weight!r:.80}')
    content = _parse_content(message.get("content"), f'"content" of message {index}')
    return _Message(role, content, _parse_reasoning(message, index), trained=weight != 0)


def _parse_content(content: Any, name: str) -> str:
    if not isinstance(content, list | tuple):
        return _checked_text(content, name)
    texts = []
    for part in content:
        part_type = part.get("type") if isinstance(part, Mapping) else None
        if part_type != "text":
            got = f"a part of type {part_type!r:.80}" if part_type else f"{part!r:.80}"
            raise ValueError(f'{name} may only list parts such as {{"type": "text", "text": "Hi"}}, got {got}')
        texts.append(_checked_text(part.get("text"), f'"text" in {name}'))
    return _PART_SEPARATOR.join(texts)


def _parse_reasoning(message: Mapping[str, Any], index: int) -> str:
    """DeepSeek's API calls it "reasoning_content", and vLLM's "reasoning"."""
    keys = [key for key in ("reasoning_content", "reasoning") if message.get(key)]
    texts = {_checked_text(message[key], f'"{key}" of message {index}') for key in keys}
    if len(texts) > 1:
        raise ValueError(f'"reasoning_content" and "reasoning" of message {index} differ: give one of them')
    return texts.pop() if texts else ""


def _checked_text(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{name} must be a string")
    text.encode()  # Raises a ValueError that names a lone surrogate.
    return text
