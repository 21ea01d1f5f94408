"""Tokenizers of bytes, which need no model."""

import functools

import tokenizers

import dsv4_jax as dsv4
from dsv4_jax.text.vocabulary import TokenizerFiles, learn

START, END, USER, ASSISTANT, THINK, ANSWER = 0, 1, 258, 259, 260, 261
MARKERS = ("<｜User｜>", "<｜Assistant｜>", "<think>", "</think>")


@functools.cache
def _serialized():
    return learn([], 258)["tokenizer.json"].decode()


def byte_tokenizer():
    """Has the start and end tokens and the 256 bytes."""
    return tokenizers.Tokenizer.from_str(_serialized())


def tokenizer_of(inner):
    """Ours, around one of the library's."""
    return dsv4.Tokenizer(TokenizerFiles(dsv4.Config.preset("tiny"), {"tokenizer.json": inner.to_str().encode()}))


@functools.cache
def tokenizer_with(markers=MARKERS):
    """As in the release, the markers are added tokens that are not special."""
    inner = byte_tokenizer()
    inner.add_tokens(list(markers))
    return tokenizer_of(inner)


def spelled(text):
    """A token for each byte of the text."""
    inner = byte_tokenizer()
    return [token for character in text for token in inner.encode(character, add_special_tokens=False).ids]
