"""Text to tokens and back, through a checkpoint's tokenizer.json.

A *marker* is any of the tokenizer's added tokens, such as the start token, `<｜User｜>` or `<think>`. The release flags
only some of them as special, but one rule holds for all: text that spells a marker stays text, unless the caller says
that the text is a formatted prompt.
"""

import functools
import json
import logging
import operator
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from dsv4_jax import _checks
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.config.config import Config
from dsv4_jax.model import Model
from dsv4_jax.text import chat

_BOUNDARY_TOKENS = (chat.START, chat.END)
BYTES = len(_BOUNDARY_TOKENS) + 256
"""The least size of a vocabulary."""
_TOKENIZER_FILE = "tokenizer.json"
_GENERATION_FILE = "generation_config.json"


def files_of(model: Model) -> dict[str, bytes]:
    """The tokenizer and the other small files of a model.

    Args:
        model: One with random weights has a tokenizer of bytes, if its vocabulary has room for one.

    Returns:
        The content of each file, by name.
    """
    if model._files is not None:
        return dict(model._files.contents)
    if model.config.vocab_size < BYTES:
        return {}
    return learn([], model.config.vocab_size)


def learn(texts: Iterable[str], size: int, for_chat: bool = False) -> dict[str, bytes]:
    """Learns a byte-level BPE, in which token 0 starts a text and token 1 ends it.

    Args:
        texts: What the merges are learnt from.
        size: The most tokens of the vocabulary.
        for_chat: Whether to keep room for the chat format's markers. They come last, and otherwise are added only if
            the merges leave room.

    Returns:
        The content of each of the tokenizer's files, by name.
    """
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size - len(chat.MARKERS) if for_chat else size,
        special_tokens=list(_BOUNDARY_TOKENS),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    if tokenizer.get_vocab_size() + len(chat.MARKERS) <= size:
        tokenizer.add_special_tokens(list(chat.MARKERS))
    return {_TOKENIZER_FILE: tokenizer.to_str().encode()}


def eos_ids(config: Config, files: Mapping[str, bytes]) -> tuple[int, ...]:
    """The tokens that end generation.

    Args:
        config: The model's.
        files: The checkpoint's small files, by name.

    Returns:
        The `eos_token_id` of config.json, and then those that generation_config.json adds.
    """
    try:
        generation_config = json.loads(files.get(_GENERATION_FILE, b"{}"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{_GENERATION_FILE} is not valid JSON: {error}") from None
    if not isinstance(generation_config, dict):
        raise ValueError(f"{_GENERATION_FILE} must hold a JSON object")

    tokens = []
    for listed in (config.eos_token_id, generation_config.get("eos_token_id")):
        if isinstance(listed, list | tuple):
            tokens.extend(listed)
        elif listed is not None:
            tokens.append(listed)
    for token in tokens:  # The config has checked its own.
        _checks.integer(f"eos_token_id in {_GENERATION_FILE}", token, 0, config.vocab_size - 1)
    return tuple(dict.fromkeys(tokens))


class Tokenizer:
    """The tokenizer that came with a model.

    Args:
        model: A model, or a checkpoint as `load` takes it, of which no weights are read.

    Attributes:
        bos_id: The token that starts a text, or None if the tokenizer has none.
        eos_id: The token that ends a text, or None. If several do, it is the first.
        vocab_size: The number of tokens, markers included. The model's embedding may have more rows.

    Example:
        >>> tokenizer = Tokenizer("demo")
        >>> tokenizer.decode(tokenizer.encode("def main("))
        'def main('
    """

    def __init__(self, model: Model | str | os.PathLike[str]) -> None:
        config, files = _config_and_files(model)
        if _TOKENIZER_FILE not in files:
            raise ValueError(f"the model has no {_TOKENIZER_FILE}, so it takes token ids and no text")
        try:
            self._with_markers = tokenizers.Tokenizer.from_str(files[_TOKENIZER_FILE].decode("utf-8-sig"))
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(f"{_TOKENIZER_FILE} cannot be read: {error}") from None
        self._with_markers.no_padding()
        self._with_markers.no_truncation()
        self._markers = self._with_markers.get_added_tokens_decoder()

        has_bos = config.bos_token_id in self._markers and self._markers[config.bos_token_id].special
        self.bos_id: int | None = config.bos_token_id if has_bos else None
        self.eos_id: int | None = next(iter(eos_ids(config, files)), None)
        self.vocab_size: int = self._with_markers.get_vocab_size()
        self._max_token_id = max(self.vocab_size, config.vocab_size) - 1

    def encode(self, text: str, markers: bool = False, bos: bool = True) -> list[int]:
        """Tokenizes a text.

        Args:
            text: The text.
            markers: Whether the text is a formatted prompt, in which `<｜User｜>` and the like stand for their tokens.
                By default they stay text, and a warning is logged.
            bos: Whether to put the start token first, if the tokenizer has one. A formatted prompt that starts with
                it gets no second one.

        Returns:
            The token ids.
        """
        if not isinstance(text, str):
            raise ValueError(f"text must be a str, got {type(text).__name__}")
        text.encode()  # Raises a ValueError that names a lone surrogate, which a stray byte in an argument becomes.
        if not markers and (marker := self.find_marker(text)):
            logging.getLogger("dsv4_jax").warning(
                "The text spells %s, which stays text. For a formatted prompt, use encode(markers=True) or --markers.",
                marker,
            )
        (tokens,) = self.encode_batch([text], markers)
        if not bos or self.bos_id is None or (markers and tokens[:1] == [self.bos_id]):
            return tokens
        return [self.bos_id, *tokens]

    def encode_batch(self, texts: list[str], markers: bool = False) -> list[list[int]]:
        """Tokenizes texts on all cores. It adds no start token, and logs no warning.

        Args:
            texts: The texts.
            markers: As for `encode`.

        Returns:
            The token ids of each text.
        """
        tokenizer = self._with_markers if markers else self._without_markers
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], *, thinking: bool = False) -> list[int]:
        """Builds the prompt for the assistant's reply to a conversation.

        Args:
            messages: Each has a "role" and a "content", and the last is the user's. Markers in them stay text.
            thinking: Whether the model is to reason before it answers.

        Returns:
            The token ids.
        """
        pieces = list(chat.pieces(messages, thinking, ends_with="user"))
        return [token for tokens in self.encode_pieces(pieces) for token in tokens]

    def encode_pieces(self, pieces: Sequence[chat.Piece]) -> list[list[int]]:
        """Tokenizes a conversation that `chat.pieces` has laid out.

        Args:
            pieces: Its markers and its runs of text.

        Returns:
            The token ids of each piece.
        """
        texts = iter(self.encode_batch([piece.text for piece in pieces if not piece.marker]))
        return [[self.marker_id(piece.text)] if piece.marker else next(texts) for piece in pieces]

    def decode(self, tokens: Iterable[int]) -> str:
        """Turns tokens into text.

        Args:
            tokens: Token ids.

        Returns:
            Their text, without the special tokens.
        """
        return self._with_markers.decode(self._checked_ids(tokens))

    def decode_reply(self, tokens: Iterable[int], *, thinking: bool = False) -> chat.Reply:
        """Splits what the model wrote after a prompt from `encode_chat`.

        Args:
            tokens: The new tokens.
            thinking: As it was for the prompt.

        Returns:
            The `reasoning` and the `answer`. A reply that was cut short while it reasoned has no answer.
        """
        tokens = self._checked_ids(tokens)
        end_of_reasoning = self.marker_id(chat.ANSWER)
        if not thinking:
            return chat.Reply(reasoning="", answer=self.decode(tokens))
        cut = tokens.index(end_of_reasoning) if end_of_reasoning in tokens else len(tokens)
        return chat.Reply(reasoning=self.decode(tokens[:cut]), answer=self.decode(tokens[cut + 1 :]))

    def find_marker(self, text: str) -> str | None:
        """The first marker that `text` spells, or None."""
        match = self._marker_pattern.search(text) if self._markers else None
        return match[0] if match else None

    def marker_id(self, marker: str) -> int:
        """The token id of one of the chat format's markers. Raises if the tokenizer lacks it."""
        token = self._with_markers.token_to_id(marker)
        if token is None:
            raise ValueError(f"this model was not made for chat: its tokenizer has no {marker}")
        return token

    def _checked_ids(self, tokens: Iterable[int]) -> list[int]:
        try:
            ids = [operator.index(token) for token in tokens]
        except TypeError:
            raise ValueError(f"tokens must be one sequence of token ids, got {reprlib.repr(tokens)}") from None
        return [_checks.integer("each token id", token, 0, self._max_token_id) for token in ids]

    @functools.cached_property
    def _without_markers(self) -> tokenizers.Tokenizer:
        """The same tokenizer without its added tokens, for which all text is plain."""
        content = json.loads(self._with_markers.to_str())
        return tokenizers.Tokenizer.from_str(json.dumps(content | {"added_tokens": []}))

    @functools.cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(re.escape(marker.content) for marker in self._markers.values()))

    def _incremental(self) -> Callable[[int], str]:
        """From one token after another to the text that it completes."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._with_markers, token) or ""


def _config_and_files(model: Model | str | os.PathLike[str]) -> tuple[Config, dict[str, bytes]]:
    if isinstance(model, Model):
        return model.config, files_of(model)
    if not isinstance(model, str | os.PathLike):
        raise ValueError(f"Tokenizer takes a Model, a checkpoint's folder or a hub id, got {type(model).__name__}")
    source = Source(model)
    config = source.config()
    paths = {name: source.find(name) for name in (_TOKENIZER_FILE, _GENERATION_FILE)}
    return config, {name: path.read_bytes() for name, path in paths.items() if path}
