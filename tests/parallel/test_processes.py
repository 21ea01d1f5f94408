"""Two real processes, which talk over loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import pytest

from tests.training.small import command, log

pytestmark = pytest.mark.mesh


@contextlib.contextmanager
def two(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "JAX_COORDINATOR_BIND_ADDRESS": address}
    words = [sys.executable, "-m", "dsv4_jax", *map(str, arguments), "--coordinator", address, "--processes", "2"]
    with contextlib.ExitStack() as stack:
        pair = [subprocess.Popen([*words, "--process-id", i], env=env, stdout=subprocess.PIPE, text=True) for i in "01"]
        for process in pair:
            stack.callback(stack.enter_context(process).kill)
        yield pair


def losses(folder):
    return [entry["cross_entropy"] for entry in log(folder)]


@pytest.mark.slow
def test_a_killed_run_resumes_on_another_mesh_and_its_model_generates(run, inputs):
    quick, folder = ("--steps", 12, "--learning-rate", 1e-3, "--mode", "bfloat16"), inputs / "two"
    with two(*command(inputs, "two", *quick, "--mesh", "data=2")) as pair:
        while pair[0].poll() is None and not (folder / "checkpoints/4").exists():
            time.sleep(0.001)
    assert [process.returncode for process in pair] == [-9, -9] and not (folder / "model").exists()
    with two(*command(inputs, "two", *quick, "--mesh", "expert=2")) as pair:
        assert ["Wrote" in process.communicate(timeout=400)[0] for process in pair] == [True, False]
    assert [process.returncode for process in pair] == [0, 0]
    assert run(*command(inputs, "one", *quick))[0] == 0
    # Each device rounds its share of a gradient to bfloat16.
    assert losses(folder) == pytest.approx(losses(inputs / "one"), rel=2**-7)

    words = "generate", "3 and", "-n", 4, "--json", "--model", folder / "model", "--numerics", "exact"
    with two(*words, "--mesh", "expert=2") as pair:
        got = json.loads(pair[0].communicate(timeout=400)[0].splitlines()[-1])
    assert got["tokens"] == json.loads(run(*words)[1])["tokens"]


def test_both_end_if_the_first_refuses_the_folder(inputs):
    with two(*command(inputs, ".", "--mesh", "data=2")) as pair:
        assert [process.wait(timeout=200) for process in pair] == [1, 1]
