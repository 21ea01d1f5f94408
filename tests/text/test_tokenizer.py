import json

import jax.numpy as jnp
import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.text.files import read_text
from dsv4_jax.text.vocabulary import TokenizerFiles
from tests.text.byte_tokenizers import ANSWER, ASSISTANT, END, START, USER, spelled, tokenizer_with

FORMATTED = "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>Yo<｜end▁of▁sentence｜>"


def test_every_added_token_stays_text_with_a_warning(caplog):
    assert tokenizer_with().encode("a < b") == [START, *spelled("a < b")]
    assert not caplog.messages
    assert tokenizer_with().encode(FORMATTED) == [START, *spelled(FORMATTED)]
    assert tokenizer_with().encode("a<think>", bos=False) == spelled("a<think>")
    first, second = caplog.messages
    assert "<｜begin▁of▁sentence｜>" in first
    assert "<think>" in second and "markers=True" in second


def test_a_formatted_prompt_has_its_markers_and_one_start_token(caplog):
    tokenizer = tokenizer_with()
    want = [START, USER, *spelled("Hi"), ASSISTANT, ANSWER, *spelled("Yo"), END]
    without_start = FORMATTED.removeprefix("<｜begin▁of▁sentence｜>")
    assert tokenizer.encode(FORMATTED, markers=True) == want
    assert tokenizer.encode(without_start, markers=True) == want
    assert tokenizer.encode(without_start, markers=True, bos=False) == want[1:]
    assert not caplog.messages


def test_a_checkpoints_name_gives_its_tokenizer():
    tokenizer = dsv4.Tokenizer("demo")
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (0, 1, 2048)
    assert tokenizer.decode(tokenizer.encode("def main(")) == "def main("
    with pytest.raises(ValueError, match="takes a Model, a checkpoint's folder or a hub id, got NoneType"):
        dsv4.Tokenizer(None)


@pytest.mark.parametrize("container", [list, iter, np.array, jnp.array])
def test_decode_takes_any_sequence(container):
    assert tokenizer_with().decode(container([START, *spelled("né"), END])) == "né"


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([5, -100], "got -100"), ([2**40], "each token id"), ([[5, 6]], "one sequence"), (5, "got 5"), ("Hi", "'Hi'")],
)
def test_decode_names_what_is_no_token(tokens, message):
    with pytest.raises(ValueError, match=message):
        tokenizer_with().decode(tokens)


def test_generation_config_adds_end_tokens():
    def of(content):
        files = {"generation_config.json": json.dumps(content).encode()}
        return TokenizerFiles(dsv4.Config.preset("tiny"), files).eos_ids()

    assert of({"eos_token_id": [12, 1]}) == of({"eos_token_id": 12}) == (1, 12)
    assert of({"eos_token_id": None}) == (1,)
    with pytest.raises(ValueError, match=r"eos_token_id in generation_config\.json"):
        of({"eos_token_id": [10**6]})


@pytest.mark.parametrize("content", [b"a\n\xc3\xa9\n", b"\xef\xbb\xbfa\r\n\xc3\xa9\r\n"])
def test_a_text_file_reads_the_same_as_windows_saves_it(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    assert read_text(tmp_path / "a.txt", max_bytes=len(content)) == "a\né\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Hello".encode("utf-16-le"), "a NUL at byte 1"),
        (b"Hello\n" + "again".encode("utf-16-le"), "a NUL at byte 7"),  # What PowerShell's >> appends.
        ("Hello".encode("utf-16"), "not UTF-8"),
        ("café au lait".encode("latin-1"), "at byte 3"),
        (b"x" * 21, "limit of 20 bytes"),
    ],
)
def test_a_file_that_is_no_text_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ValueError, match=rf"a\.txt .*{message}"):
        read_text(tmp_path / "a.txt", max_bytes=20)
