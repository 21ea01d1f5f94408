"""A stored program stands in for tracing only where tracing would give the same."""

import dataclasses
import json
import os
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.bench.serving import compilations
from dsv4_jax.inference import short_job, step
from dsv4_jax.inference.generate import engine_for
from dsv4_jax.startup import lowered
from dsv4_jax.startup.store import Store
from dsv4_jax.training import compiled as training
from tests.training import small


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Enables an empty store, in a process whose source is one file. Returns that file."""
    (tmp_path / "package").mkdir()
    (tmp_path / "programs").mkdir()
    file = tmp_path / "package/kernel.py"
    file.write_text("TILE = 64")
    monkeypatch.setattr(lowered, "_PACKAGES", [file.parent])
    monkeypatch.setattr(lowered, "active_store", lambda: Store(tmp_path / "programs", 10**9))
    monkeypatch.setattr(lowered, "_is_enabled", True)
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: time.time() + 2)
    yield file
    lowered._environment.cache_clear()


def scaled(factor, description="scale", x=np.ones(2, np.float32)):  # noqa: B008
    """The first value of `factor * x`, or of whatever was stored under the same key."""
    lowered._environment.cache_clear()
    return jax.jit(lambda x: lowered.call(lambda x: factor * x, description, x))(x).ravel()[0]


def test_the_same_key_gives_the_stored_program(source):
    assert [scaled(2), scaled(3)] == [2, 2]


@pytest.mark.parametrize("change", ["description", "shape", "type", "source", "setting", "version"])
def test_any_change_traces_anew(source, monkeypatch, tmp_path, change):
    scaled(2)
    arguments = {
        "description": {"description": "other"},
        "shape": {"x": np.ones(3, np.float32)},
        "type": {"x": np.ones(2, np.float16)},
    }.get(change, {})
    if change == "source":
        source.write_text("TILE = 32")
    elif change == "setting":
        monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    elif change == "version":
        metadata = tmp_path / "site/nvidia_cuda_nvcc-99.dist-info/METADATA"
        metadata.parent.mkdir(parents=True)
        metadata.write_text("Name: nvidia-cuda-nvcc\nVersion: 99\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
    assert scaled(3, **arguments) == 3


def test_nothing_is_stored_once_the_source_has_changed_under_the_process(source, monkeypatch):
    started = time.time()
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: started)
    source.write_text("TILE = 32")
    assert [scaled(2), scaled(3)] == [2, 3]


def test_a_users_own_process_always_traces(source, monkeypatch):
    scaled(2)
    monkeypatch.setattr(lowered, "_is_enabled", False)
    assert scaled(3) == 3


def test_an_engines_key_tells_apart_what_its_arrays_do_not(monkeypatch):
    descriptions = []

    def record(function, description, *args):
        descriptions.append(description)
        raise NotImplementedError

    monkeypatch.setattr(lowered, "call", record)
    base = small.model(mtp=False)
    adapted = [dsv4.add_lora(base, 2, rngs=nnx.Rngs(0)) for _ in range(2)]
    adapted[1].layers[0].attn.wkv.lora.gain *= 1 + 1e-9
    on_goldens = jax.eval_shape(lambda: dsv4.Model(base.config, rngs=nnx.Rngs(0), numerics="exact", backend="xla"))
    on_goldens = jax.tree.unflatten(jax.tree.structure(on_goldens), jax.tree.leaves(base))
    for model in (base, on_goldens, *adapted, jax.tree.map(lambda x: x, base)):
        runner = engine_for(model, 1, 8, 0).runner
        with pytest.raises(NotImplementedError):
            step.engine_step(*runner._arguments(runner.empty_plans()[0]))
    assert len(set(descriptions)) == 4 and descriptions[0] == descriptions[-1]


def test_a_training_steps_key_tells_apart_what_its_arrays_do_not(monkeypatch):
    """The key has the arguments' structure too, and that has the recipe."""
    keys = []

    def record(function, description, *args):
        keys.append(repr((description, jax.tree.structure(args))))
        raise NotImplementedError

    monkeypatch.setattr(lowered, "call", record)
    state = jax.eval_shape(dsv4.TrainState.create, small.model())
    recipes = (dsv4.Recipe(learning_rate=0.1), dsv4.Recipe(remat=False), dsv4.Recipe())
    cases = [("sparse", False, state), ("dense", False, state), ("sparse", True, state)]
    cases += [("sparse", False, dataclasses.replace(state, recipe=recipe)) for recipe in recipes]
    for case in cases:
        with pytest.raises(NotImplementedError):
            training.training_step(*case, small.TOKENS)
    assert len(set(keys)) == 5 and keys[0] == keys[-1]


def test_a_stored_training_step_is_not_traced_again(source, monkeypatch):
    def stepped_by(increase):
        def train_step(state, tokens, stage):
            return dataclasses.replace(state, step=state.step + increase), {"loss": tokens.sum()}

        monkeypatch.setattr(training, "train_step", train_step)
        new, metrics = jax.jit(lambda state: training.training_step("sparse", False, state, small.TOKENS))(state)
        assert jax.tree.structure(new) == jax.tree.structure(state) and metrics["loss"] == small.TOKENS.sum()
        return new.step

    state = dsv4.TrainState.create(small.model())
    assert [stepped_by(2), stepped_by(3)] == [2, 2]


@pytest.mark.parametrize("offload", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_command_compiles_one_step_and_then_traces_none(source, monkeypatch, run, tmp_path, offload):
    model = small.model(mtp=False, frozen_experts=True)
    dsv4.save(model, tmp_path / "model")
    arguments = ("generate", "Hello, you", "-n", 6, "--json", "--model", tmp_path / "model", "--offload", offload)

    with compilations() as compiled:
        first = json.loads(run(*arguments)[1])
    short_job.cpu_program.clear_cache()
    if offload:
        assert not any((tmp_path / "programs").iterdir())
    else:
        monkeypatch.setattr(step, "_run_plan", None)
    assert json.loads(run(*arguments)[1]) == first
    assert compiled.count("jit(engine_step)") == 1

    tokens = dsv4.Tokenizer(model).encode("Hello, you") + first["tokens"]
    logprobs = jax.nn.log_softmax(model([tokens])[0, -7:-1])
    assert logprobs.argmax(axis=1).tolist() == first["tokens"]
    np.testing.assert_allclose(first["logprobs"], logprobs.max(axis=1), atol=1e-4)


@pytest.mark.gpu
def test_a_second_process_runs_the_kernels_from_the_stored_programs(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"}
    command = [sys.executable, "-m", "dsv4_jax", "generate", "def main(", "--backend", "pallas", "--json"]
    first, second = (subprocess.run(command, env=env, capture_output=True, text=True, check=True) for _ in range(2))
    assert second.stdout == first.stdout and json.loads(first.stdout)["text"].startswith("args")
    # A kernel's module is imported only to trace it.
    assert "pallas_kernels.attention" in first.stderr and "pallas_kernels.attention" not in second.stderr
