"""What release c3ad0ec stored still opens, and its runs resume to the losses that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.bench import profile
from tests.helpers import assert_same_logits
from tests.release import commands
from tests.training.small import log

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy, which is the working directory."""
    folder = shutil.copytree(STORED, tmp_path / "stored").resolve()
    record = folder / "lora/run.json"
    record.write_text(record.read_text().replace("STORED", folder.as_posix()))
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param("scratch", marks=pytest.mark.xfail(reason="turns of weight 0 need a migration")), "lora"]
)
def test_a_run_resumes_to_the_same_losses(run, stored, name):
    code, _, err = run(*commands.RUNS[name], "-o", name)
    assert code == 0 and f"Resuming after step {commands.HALFWAY}." in err
    expected = json.loads((stored / "losses.json").read_text())[name]
    for kind in ("training", "validation"):
        losses = [entry["cross_entropy"] for entry in log(stored / name) if entry["kind"] == kind]
        assert losses == pytest.approx(expected[kind], rel=1e-2)


def test_a_checkpoint_and_its_adapters_give_the_same_logits():
    adapted = dsv4.load_lora(dsv4.load(STORED / "base", "exact"), STORED / "adapters.safetensors")
    expected = np.load(STORED / "adapted.npz")
    assert dsv4.Tokenizer(adapted).encode(commands.PROMPT) == expected["tokens"][0].tolist()
    assert_same_logits(adapted(expected["tokens"])[0, -4:], expected["logits"])


def test_a_profile_is_written_as_it_was(tmp_path):
    with commands.made_up_trace():
        profile.write(tmp_path, "profile", lambda: None)
    assert json.loads((tmp_path / "profile.json").read_text()) == json.loads((STORED / "profile.json").read_text())
