import json
import os

import jax
import pytest

import dsv4_jax as dsv4
from dsv4_jax.checkpoint import shards


def data_bytes(folder):
    files = list(folder.glob("*.safetensors"))
    return sum(f.stat().st_size - 8 - int.from_bytes(f.read_bytes()[:8], "little") for f in files)


@pytest.mark.parametrize("case", ["tiny", "tiny_base"])
def test_a_folder_is_described_from_its_headers(run, folder, monkeypatch, case):
    monkeypatch.delattr(shards, "read")
    found = json.loads(run("inspect", folder(case), "--json")[1])
    assert found["bytes"] == data_bytes(folder(case)) == sum(own["bytes"] for own in found["formats"].values())
    assert [layer["ratio"] for layer in found["layers"]] == [0, 4, 128, 4, 0]
    assert any("FP4" in name for name in found["formats"]) == (case == "tiny")


def test_flash_has_its_published_size(run):
    found = json.loads(run("inspect", "--preset", "flash", "--json")[1])
    assert round((found["parameters"] - found["layers"][-1]["parameters"]) / 1e9) == 284
    assert round(found["active_parameters"] / 1e9) == 13 and round(found["bytes"] / 1e9) == 160
    assert found["cache"]["bytes_a_token"] == 21 * (584 + 68) / 4 + 20 * 584 / 128
    assert {"attention", "indexer", "moe"} <= {choice["op"] for choice in found["kernels"]["decode"]}


def test_a_damaged_shard_is_named(run, copy):
    os.truncate(shard := min(copy.glob("*.safetensors")), 1000)
    assert f"{shard} is cut short" in run("inspect", copy)[0]


def test_the_reasons_are_this_machines(run):
    found = json.loads(run("inspect", "--json")[1])
    reasons = {choice["reason"] for choices in found["kernels"].values() for choice in choices}
    assert reasons and not any("asked for" in reason for reason in reasons)


def test_an_unpacked_checkpoint_has_the_same_parameters(run, exact, tmp_path):
    dsv4.save(exact, tmp_path)
    found = json.loads(run("inspect", tmp_path, "--json")[1])
    assert found["parameters"] == sum(x.size for x in jax.tree.leaves(exact) if x.dtype == "float32")
    assert (found["numerics"], found["formats"].keys()) == ("exact", {"F32", "I64"})
