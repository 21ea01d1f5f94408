"""Text to tokens and back, through a checkpoint's tokenizer.json."""

from collections.abc import Iterable

import tokenizers

from dsv4_jax.model.model import Model

_MARKERS = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>")
BYTES = len(_MARKERS) + 256
"""The least size of a vocabulary."""


def files_of(model: Model) -> dict[str, bytes]:
    """A model with random weights has a tokenizer of bytes, if its vocabulary has room for one."""
    if model._files is not None:
        return dict(model._files.contents)
    return learn([], BYTES) if model.config.vocab_size >= BYTES else {}


def learn(texts: Iterable[str], size: int) -> dict[str, bytes]:
    """The files of a byte-level BPE of up to `size` tokens. Token 0 starts a text, and token 1 ends it."""
    tokenizer, alphabet = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=list(_MARKERS), initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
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

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        """On all cores, and without start tokens."""
        return [encoding.ids for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Iterable[int]) -> str:
        """Leaves special tokens out."""
        return self._inner.decode([int(token) for token in tokens])
