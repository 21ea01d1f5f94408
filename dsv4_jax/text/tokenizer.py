"""Text to tokens and back, through a checkpoint's tokenizer.json."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from dsv4_jax.model import Model
from dsv4_jax.text import chat

_MARKERS = (chat.START, chat.END)
BYTES = len(_MARKERS) + 256
"""The least size of a vocabulary."""


def files_of(model: Model) -> dict[str, bytes]:
    """A model with random weights has a tokenizer of bytes, if its vocabulary has room for one."""
    if model._files is not None:
        return dict(model._files.contents)
    return learn([], model.config.vocab_size) if model.config.vocab_size >= BYTES else {}


def learn(texts: Iterable[str], size: int, for_chat: bool = False) -> dict[str, bytes]:
    """The files of a byte-level BPE of up to `size` tokens. Token 0 starts a text, and token 1 ends it.

    The chat format's markers come last: `for_chat` keeps room for them, and otherwise they take what the texts leave.
    """
    tokenizer, alphabet = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size - for_chat * len(chat.MARKERS),
        special_tokens=list(_MARKERS),
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    if tokenizer.get_vocab_size() + len(chat.MARKERS) <= size:
        tokenizer.add_special_tokens(list(chat.MARKERS))
    return {"tokenizer.json": tokenizer.to_str().encode()}


class Tokenizer:
    """The tokenizer that came with `model`."""

    def __init__(self, model: Model) -> None:
        content = files_of(model).get("tokenizer.json")
        if content is None:
            raise ValueError("the model has no tokenizer.json, so it takes token ids and no text")
        try:
            self._inner = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(f"tokenizer.json cannot be read: {error}") from None
        self._inner.no_padding()
        self._inner.no_truncation()
        self._inner.encode_special_tokens = True
        bos, added = model.config.bos_token_id, self._inner.get_added_tokens_decoder()
        self._start = [bos] if bos is not None and bos in added and added[bos].special else []

    def encode(self, text: str) -> list[int]:
        """The start token, if the tokenizer has one, and then the text. Special tokens in it stay text."""
        if not isinstance(text, str):
            raise ValueError(f"text must be a str, got {type(text).__name__}")
        text.encode()  # Names a lone surrogate, which is what a stray byte in an argument becomes.
        return self._start + self._inner.encode(text, add_special_tokens=False).ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], *, thinking: bool = False) -> list[int]:
        """The prompt for the reply to messages with a "role" and a "content". Markers in their text stay text."""
        pieces = list(chat.pieces(messages, thinking, ends_with="user"))
        return [token for tokens in self._encode_pieces(pieces) for token in tokens]

    def decode_reply(self, tokens: Iterable[int], *, thinking: bool = False) -> chat.Reply:
        """The `reasoning` and the `answer`. A reply that was cut short while it reasoned has no answer."""
        tokens, end = [int(token) for token in tokens], self._marker(chat.ANSWER)
        if not thinking:
            return chat.Reply("", self.decode(tokens))
        cut = tokens.index(end) if end in tokens else len(tokens)
        return chat.Reply(self.decode(tokens[:cut]), self.decode(tokens[cut + 1 :]))

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        """On all cores, and without start tokens."""
        return [encoding.ids for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def _encode_pieces(self, pieces: Sequence[chat.Piece]) -> list[list[int]]:
        encode = functools.partial(self._literal.encode, add_special_tokens=False)
        return [[self._marker(piece.text)] if piece.marker else encode(piece.text).ids for piece in pieces]

    def _marker(self, text: str) -> int:
        if (token := self._inner.token_to_id(text)) is None:
            raise ValueError(f"this model was not made for chat: its tokenizer has no {text}")
        return token

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """One for which every added token is text. The release does not mark its chat markers as special."""
        content = json.loads(self._inner.to_str())
        content["added_tokens"] = [token | {"special": True} for token in content["added_tokens"]]
        literal = tokenizers.Tokenizer.from_str(json.dumps(content))
        literal.encode_special_tokens = True
        return literal

    def decode(self, tokens: Iterable[int]) -> str:
        """Leaves special tokens out."""
        return self._inner.decode([int(token) for token in tokens])

    def _incremental(self) -> Callable[[int], str]:
        """From one token after another to the text that it completes."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._inner, token) or ""
