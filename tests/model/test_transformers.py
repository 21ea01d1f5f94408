"""Optional: `uv run --with torch --with transformers --with accelerate pytest -k transformers`."""

import numpy as np
import pytest

import dsv4_jax as dsv4
from tests.helpers import arrays, assert_same_logits


def test_transformers_agrees_on_a_folder_that_we_saved(exact, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    dsv4.save(exact, tmp_path / "ours")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "ours",
        dtype=torch.float32,
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
    )
    tokens = arrays("tiny/expected")["tokens"]
    with torch.no_grad():
        assert_same_logits(exact(tokens), theirs.float()(torch.tensor(tokens.astype(np.int64))).logits.numpy())
    theirs.config.save_pretrained(tmp_path / "theirs")
    assert dsv4.Config.read(tmp_path / "theirs/config.json") == exact.config
