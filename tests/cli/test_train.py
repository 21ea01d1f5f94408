"""`dsv4 train`, from the command to the files that it leaves."""

import gzip
import json
import math
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pyarrow.json
import pyarrow.parquet
import pytest
import safetensors

import dsv4_jax as dsv4
from dsv4_jax.checkpoint import drawing
from dsv4_jax.training import validation
from dsv4_jax.training.loop import Loop
from dsv4_jax.training.run.folder import RunFolder
from tests.release.commands import OPTIONS, STORED
from tests.training.small import assert_curves_show_the_log, command, curves, log

pytestmark = pytest.mark.long


@pytest.fixture
def trained(run, inputs):
    """The folder of a whole run, which later tests find finished. Not to be changed."""
    if not (inputs / "whole").exists():
        code, out, err = run(*command(inputs, "whole"))
        assert code == 0 and "Exported: validation loss" in out
        assert f"Read 60 documents from 1 file: {inputs / 'sums.jsonl'}\nHeld out " in err
    return inputs / "whole"


@pytest.fixture
def finished(trained, tmp_path):
    """A copy of that folder."""
    return shutil.copytree(trained, tmp_path / "run")


def assert_same_run(folder, trained):
    assert [entry["step"] for entry in log(folder)] == [entry["step"] for entry in log(trained)]
    assert_curves_show_the_log(folder)
    if jax.default_backend() == "cpu":  # A GPU gives the same bits only with --deterministic.
        assert log(folder) == log(trained)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def results(folder):
    return {entry["of"]: entry["cross_entropy"] for entry in log(folder) if entry["kind"] == "result"}


def test_a_run_learns_logs_and_exports_what_it_trained(trained):
    first, *_, last_validation, result = log(trained)
    assert [entry["step"] for entry in log(trained) if entry["kind"] == "training"] == list(range(1, 25))
    assert result["cross_entropy"] == last_validation["cross_entropy"] < 0.6 * first["cross_entropy"]
    assert 1 <= max(last_validation["expert_load"]) <= 3 / 2 and result["bits_per_byte"] > 0
    assert len(dsv4.Tokenizer(trained / "model").encode(" course", bos=False)) == 1
    assert_curves_show_the_log(trained)
    assert curves(trained)["result/exported/bits_per_byte"] == [(24, np.float32(result["bits_per_byte"]))]


def test_a_run_that_is_killed_while_it_saves_resumes_to_the_same_losses(run, inputs, trained):
    arguments = command(inputs, "killed")
    folder = inputs / "killed"
    with subprocess.Popen([sys.executable, "-m", "dsv4_jax", *map(str, arguments)]) as process:
        while process.poll() is None and not any(folder.glob("checkpoints/[12][0-9].*tmp*")):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    with (folder / "log.jsonl").open("a") as stream:
        stream.write('\n{"kind": "trai')
    half_written_model = folder / ".model.saving-x/model"
    half_written_model.mkdir(parents=True)

    code, _, err = run(*arguments)
    assert code == 0 and "Resuming after step" in err
    assert_same_run(folder, trained)
    assert not half_written_model.parent.exists()
    assert sorted(entry.name for entry in (folder / "checkpoints").iterdir()) == ["20", "24"]


def test_sigterm_in_a_step_and_ctrl_c_in_a_save_both_save_and_stop(run, inputs, trained, tmp_path, monkeypatch):
    """The run's folder lies in its data folder, whose files it must not take for new data."""
    shutil.copy(inputs / "sums.jsonl", tmp_path)
    folder = tmp_path / "run"
    _, _, *flags = command(inputs, folder)
    handler_before = signal.getsignal(signal.SIGINT)  # A shell makes a job in the background ignore it.
    write_log = RunFolder.log
    write_arrays = ocp.StandardCheckpointHandler.save

    def log_and_signal(self, kind, step, values):
        write_log(self, kind, step, values)
        if step == 6:
            signal.raise_signal(signal.SIGTERM)

    def signal_and_save(self, path, **arguments):
        if path.parent.name.startswith("16"):
            signal.raise_signal(signal.SIGINT)
        write_arrays(self, path, **arguments)

    monkeypatch.setattr(RunFolder, "log", log_and_signal)
    monkeypatch.setattr(ocp.StandardCheckpointHandler, "save", signal_and_save)
    for step, exit_code in ((6, 143), (16, 130)):
        code, _, err = run("train", tmp_path, *flags)
        assert code == exit_code
        assert err.endswith(f"\nStopped after step {step}, which is saved. The same command resumes the run.\n")
    code, _, err = run("train", tmp_path, *flags)
    assert code == 0 and "Resuming after step 16." in err
    assert_same_run(folder, trained)
    assert signal.getsignal(signal.SIGINT) is handler_before


def test_a_run_resumes_from_the_checkpoint_before_a_damaged_one(run, inputs, trained, finished):
    largest = max(finished.glob("checkpoints/24/**/d/*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    code, _, err = run(*command(inputs, finished))
    assert code == 0 and "24 cannot be read" in err and "Resuming after step 20." in err
    assert_same_run(finished, trained)


def test_a_resumed_run_has_the_program_of_a_new_one(run, inputs, finished, tmp_path, monkeypatch):
    """Else it could not take its step from the cache."""
    programs = []

    def lower_and_stop(state, batch, *_):
        programs.append(jax.jit(lambda *arguments: arguments).lower(state, batch).as_text())
        raise ValueError

    monkeypatch.setattr("dsv4_jax.training.loop.compile_steps", lower_and_stop)
    for folder in (tmp_path / "new", finished):
        run(*command(inputs, folder))
    new, resumed = map(hash, programs)
    assert new == resumed


def test_more_steps_extend_a_finished_run(run, inputs, trained, finished):
    """The run is made to have ended at step 20, so that the longer one needs no other program than `trained`."""
    shutil.rmtree(finished / "checkpoints/24")
    record = json.loads((finished / "run.json").read_text())
    record["settings"]["steps"] = 20
    (finished / "run.json").write_text(json.dumps(record))
    (finished / "model/NOTES").write_text("of step 20")
    with (finished / "log.jsonl").open("a") as stream:
        stream.write('{"kind": "result", "step": 20, "of": "exported", "cross_entropy": 2.5}\n')

    code, _, err = run(*command(inputs, finished))
    rates = {step: 0.01 * (0.55 + 0.45 * math.cos(math.pi * (step - 17) / 7)) for step in range(21, 25)}
    assert code == 0 and "Extending the run from 20 to 24 steps." in err
    assert f"from 0.001 to {rates[21]:.3g} at step 21, and falls from step 21 on, to 0.001." in err
    assert dict(curves(finished)["training/learning_rate"][20:]) == pytest.approx(rates, rel=1e-5)
    assert [step for step, _ in curves(finished)["result/exported/cross_entropy"]] == [20, 24]
    assert results(finished) == pytest.approx(results(trained), rel=1e-2)
    assert (finished / "earlier/20/model/NOTES").exists() and not (finished / "model/NOTES").exists()
    assert "has 24 steps, and --steps can only extend it" in run(*command(inputs, finished, "--steps", 20))[0]


def test_a_new_run_starts_from_the_result_of_another(run, inputs, trained, finished, tmp_path, monkeypatch):
    def train():
        return run("train", inputs / "sums.jsonl", *OPTIONS, "--model", finished, "-o", tmp_path / "next")[0]

    def validate_and_stop(loop, state):
        raise ValueError(validation.validate(state.model, loop.dataset, loop.batch_size)["cross_entropy"])

    monkeypatch.setattr(Loop, "run", validate_and_stop)
    assert float(train().removeprefix("dsv4: ")) == pytest.approx(results(trained)["exported"], rel=1e-3)
    shutil.rmtree(finished / "model")
    assert f"the run in {finished} has no result yet" in train()
    (finished / "adapters.safetensors").touch()
    assert "has adapters and no model: run its command again with --merge" in train()


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(run, inputs, finished):
    shutil.rmtree(finished / "checkpoints")
    before = contents(finished)
    assert "checkpoints are gone" in run("train", STORED / "story.txt", "-o", finished)[0]
    assert contents(finished) == before


def test_a_run_knows_its_data_by_content(run, inputs, finished, tmp_path, monkeypatch):
    _, _, *flags = command(inputs, finished)
    text = (inputs / "sums.jsonl").read_text()
    (tmp_path / "edited.jsonl").write_text(text.replace("59", "95"))
    assert "edited.jsonl is new or has changed" in run("train", tmp_path / "edited.jsonl", *flags)[0]
    (tmp_path / "empty").mkdir()
    assert "sums.jsonl is missing" in run("train", tmp_path / "empty", *flags)[0]
    (tmp_path / "moved.jsonl.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode()))
    monkeypatch.delattr(dsv4.Tokenizer, "encode_batch")  # A run that resumes tokenizes nothing.
    assert run("train", tmp_path / "moved.jsonl.gz", *flags)[0] == 0

    rows = finished / "start/rows.bin"
    rows.write_bytes(rows.read_bytes()[:-1])
    assert f"cannot resume, since {rows} is missing or damaged" in run(*command(inputs, finished))[0]


def test_a_table_with_its_own_columns_gives_the_same_run(run, inputs, trained, tmp_path, monkeypatch):
    """The first attempt fails as if its model did not fit, and leaves its rows to the second."""
    table = pyarrow.json.read_json(inputs / "sums.jsonl").rename_columns(["question", "answer"])
    pyarrow.parquet.write_table(table, tmp_path / "sums.parquet")
    _, _, *flags = command(inputs, tmp_path / "run", "--prompt-column", "question", "--completion-column", "answer")
    with monkeypatch.context() as patch:
        patch.setattr("dsv4_jax.cli.train._random_model", mock.Mock(side_effect=MemoryError))
        assert "out of memory" in run("train", tmp_path / "sums.parquet", *flags)[0]
    monkeypatch.delattr(dsv4.Tokenizer, "encode_batch")
    assert run("train", tmp_path / "sums.parquet", *flags)[0] == 0
    assert_same_run(tmp_path / "run", trained)


def test_lora_exports_merges_and_packs_and_knows_its_base(run, tmp_path):
    base = shutil.copytree(STORED / "base", tmp_path / "base")
    out = tmp_path / "run"

    def train(*more):
        return run("train", STORED / "story.txt", *OPTIONS, "--mode", "lora", "--rank", 2, "-o", out, *more)

    def stored_dtype():
        return dsv4.named_tensors(dsv4.load(out / "model"))["layers.0.attn.wkv.weight"].dtype

    code, text, _ = train("--model", base, "--merge")
    losses = results(out)
    assert code == 0 and "With adapters: validation loss" in text and "Merged: validation loss" in text
    assert losses["with adapters"] < 0.8 * log(out)[0]["cross_entropy"]
    assert losses["merged"] == pytest.approx(losses["with adapters"], rel=5e-3)
    assert stored_dtype() == "bfloat16"

    moved = base.rename(tmp_path / "moved")
    code, text, _ = train("--model", moved, "--merge", "--pack")
    losses = results(out)
    assert code == 0 and f"changed the validation loss by {losses['exported'] - losses['merged']:+.4f}." in text
    assert stored_dtype() == "float8_e4m3fn"

    other = dsv4.load(moved)
    other.head.weight[...] = np.negative(other.head.weight[...])
    dsv4.save(other, moved)
    before = contents(out)
    assert "started with other weights" in train("--model", moved)[0]
    assert contents(out) == before


def test_an_ablation_trains_what_is_chosen_and_what_is_drawn_and_resumes_under_other_draws(run, tmp_path, monkeypatch):
    def train(*more):
        model = ("--model", STORED / "base", "--layers", 1, "--set", "n_routed_experts=2", "--validation", 0)
        choice = ("--mode", "lora", "--target", "*.wq_a", "--trainable", "norm", "--steps", 2)
        return run("train", STORED / "story.txt", *OPTIONS, *model, *choice, "-o", tmp_path, *more)

    assert train()[0] == 0
    written = (tmp_path / "adapters.safetensors").read_bytes()
    assert {name.removeprefix("layers.0.") for name, _ in safetensors.deserialize(written)} == {
        *("attn.wq_a.lora.a", "attn.wq_a.lora.b", "norm.weight"),
        *("ffn.gate.weight", "ffn.gate.tid2eid"),
    }
    assert "started with targets = ['*.wq_a'], not ['*.wq_a', '*.wq_b']" in train("--target", "*.wq_b")[0]

    monkeypatch.setattr(drawing, "_SEED", 1)  # As a later version may draw.
    (tmp_path / "adapters.safetensors").unlink()
    assert train()[0] == 0
    assert (tmp_path / "adapters.safetensors").read_bytes() == written


@pytest.mark.parametrize(
    ("out", "more", "message"),
    [
        ("whole", ("--seed", 1), "started with seed = 0, not 1"),
        ("whole", ("--validation", 0.5), "started with validation = 0.1, not 0.5"),
        ("whole", ("--layers", 1), "started with num_hidden_layers = 2 in its config, not 1"),
        ("whole", ("--text-column", "prompt"), "started with columns = {}, not {'text': 'prompt'}"),
        ("new/run", ("--text-column", "body"), 'sums.jsonl:1: it has no "body", but prompt, completion'),
        (".", (), "holds other files"),
        ("sums.jsonl", (), "is a file"),
        ("new/run", ("--preset", "tiny"), "only one of"),
        ("new/run", ("--accumulation", 3), "must divide"),
        ("new/run", ("--length", 4), "sums.jsonl:"),
        ("new/run", ("--mode", "lora"), "needs a --model"),
        ("new/run", ("--mode", "lora", "--pack"), "give --merge too"),
        ("new/run", ("--trainable", "*norm"), "are for --mode lora"),
        ("new/run", ("--mode", "lora", "--target", "*.q_proj"), "matches no frozen linear"),
        ("new/run", ("--set", "window=4"), "the nearest is sliding_window"),
        ("whole", ("--set", "sliding_window=4"), "in its config, not 4"),
        ("new/run", ("-o", "~no-such-user/o"), "user who does not exist"),
    ],
)
def test_refusals_change_nothing(run, inputs, trained, out, more, message):
    before = contents(trained)
    assert message in run(*command(inputs, out, *more))[0]
    assert contents(trained) == before and not (inputs / "new").exists()


def test_run_json_has_its_format_and_settings(trained):
    record = json.loads((trained / "run.json").read_text())
    assert record["format"] == 2 and record["settings"].items() >= {"mode": "qat", "steps": 24, "seed": 0}.items()
