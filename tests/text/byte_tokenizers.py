"""Tokenizers of bytes, on a model without weights."""

import functools

import jax
import tokenizers
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.model import Files
from dsv4_jax.text.tokenizer import learn

START, END, USER, ASSISTANT, THINK, ANSWER = 0, 1, 258, 259, 260, 261
MARKERS = ("<｜User｜>", "<｜Assistant｜>", "<think>", "</think>")


def byte_tokenizer():
    """Has the start and end tokens and the 256 bytes."""
    return tokenizers.Tokenizer.from_str(learn([], 258)["tokenizer.json"].decode())


@functools.cache
def tokenizer_with(markers=MARKERS):
    """As in the release, the markers are added tokens that are not special."""
    inner = byte_tokenizer()
    inner.add_tokens(list(markers))
    model = jax.eval_shape(lambda: dsv4.Model(dsv4.Config.preset("tiny").first_layers(1), rngs=nnx.Rngs(0)))
    model._files = Files((("tokenizer.json", inner.to_str().encode()),))
    return dsv4.Tokenizer(model)


def spelled(text):
    """A token for each byte of the text."""
    inner = byte_tokenizer()
    return [token for character in text for token in inner.encode(character, add_special_tokens=False).ids]
