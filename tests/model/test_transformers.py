"""Optional: `uv run --with torch --with transformers --with accelerate pytest -k transformers`."""

from pathlib import Path

import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.config.config import bundled
from tests.helpers import arrays, assert_same_logits


def _compared(ours, folder, tokens):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    with torch.no_grad():
        logits = theirs.float()(torch.tensor(np.asarray(tokens, np.int64))).logits.numpy()
    assert_same_logits(ours(tokens), logits)
    return theirs


def test_transformers_agrees_on_what_training_exported():
    pytest.importorskip("transformers")
    demo = dsv4.load("demo", "exact")
    _compared(demo, bundled("demo"), [dsv4.Tokenizer(demo).encode(Path(__file__).read_text())[:300]])


def test_transformers_agrees_on_a_folder_that_we_saved(exact, tmp_path):
    dsv4.save(exact, tmp_path / "ours")
    theirs = _compared(exact, tmp_path / "ours", arrays("tiny/expected")["tokens"])
    theirs.config.save_pretrained(tmp_path / "theirs")
    assert dsv4.Config.read(tmp_path / "theirs/config.json") == exact.config
