import json
import subprocess
import sys
import time

import jax
import pytest

import dsv4_jax as dsv4
from tests.training.small import OPTIONS, command, log


@pytest.fixture
def trained(run, inputs):
    """The folder of a whole run, which later tests find finished."""
    if not (inputs / "whole").exists():
        code, out, _ = run(*command(inputs, "whole"))
        assert code == 0 and "Exported: validation loss" in out
    return inputs / "whole"


def test_a_run_learns_logs_and_exports_what_it_trained(trained):
    first, *_, validation, result = log(trained)
    assert [entry["step"] for entry in log(trained) if entry["kind"] == "training"] == list(range(1, 25))
    assert result["cross_entropy"] == validation["cross_entropy"] < 0.6 * first["cross_entropy"]
    assert 1 <= max(validation["expert_load"]) <= 8 / 3 and result["bits_per_byte"] > 0
    tokenizer = dsv4.Tokenizer(dsv4.load(trained / "model"))
    assert len(tokenizer.encode(" course")) == 2


@pytest.mark.slow
def test_a_run_that_is_killed_while_it_saves_resumes_to_the_same_losses(run, inputs, trained):
    arguments, folder = command(inputs, "killed"), inputs / "killed"
    with subprocess.Popen([sys.executable, "-m", "dsv4_jax", *map(str, arguments)]) as process:
        while process.poll() is None and not any(folder.glob("checkpoints/[12][0-9].*tmp*")):
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -9
    with (folder / "log.jsonl").open("a") as stream:
        stream.write('{"kind": "trai')
    code, _, err = run(*arguments)
    assert (code, "Resuming after step" in err) == (0, True)
    if jax.default_backend() == "cpu":
        assert log(folder) == log(trained)


@pytest.mark.slow
def test_lora_from_the_command_to_generation(run, inputs, trained):
    base, out = ("--model", trained / "model"), inputs / "lora"
    (inputs / "new.txt").write_text("So it goes. " * 80)
    code, text, _ = run(
        "train", inputs / "new.txt", *base, *OPTIONS, "--mode", "lora", "--merge", "--steps", 20, "-o", out
    )
    first, *_, adapters, merged = log(out)
    assert (code, adapters["of"], merged["of"], "Merged: validation loss" in text) == (
        0,
        "with adapters",
        "merged",
        True,
    )
    assert max(adapters["cross_entropy"], merged["cross_entropy"]) < 0.8 * first["cross_entropy"]
    plain, adapted = (
        run("score", inputs / "new.txt", "--json", "--context", 32, *base, *more)[1]
        for more in ((), ("--lora", out / "adapters.safetensors"))
    )
    assert json.loads(adapted)["bits_per_byte"] < 0.8 * json.loads(plain)["bits_per_byte"]
    assert dsv4.load(out / "model").config.num_hidden_layers == 1


@pytest.mark.parametrize(
    ("out", "more", "message"),
    [
        ("whole", ("--seed", 1), "started with seed = 0, not 1"),
        ("whole", ("--validation", 0.5), "started with other data"),
        (".", (), "holds other files"),
        ("new", ("--preset", "tiny"), "only one of"),
        ("new", ("--accumulation", 3), "must divide"),
        ("new", ("--length", 4), "sums.jsonl:"),
    ],
)
def test_refusals_change_nothing(run, inputs, trained, out, more, message):
    before = log(trained)
    assert message in run(*command(inputs, out, *more))[0]
    assert log(trained) == before and not (inputs / "new").exists()
