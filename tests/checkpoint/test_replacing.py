"""A save happens whole or not at all, and replaces nothing but a DeepSeek-V4 checkpoint."""

import itertools
import shutil
from pathlib import Path

import pytest

import dsv4_jax as dsv4
from dsv4_jax.checkpoint import atomic, shards
from dsv4_jax.checkpoint.source import Source
from tests.checkpoint.helpers import LAYER_1, all_files, contents


def test_the_old_checkpoint_goes_and_other_files_stay(copy, folder):
    model = dsv4.load(folder("tiny"), layers=1)  # It has no tokenizer.
    (copy / "notes").mkdir()
    for name in ("notes/config.json", "adapters.safetensors", "README.md"):
        (copy / name).write_text("mine")
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "model.safetensors"):
        (copy / name).write_text("old")
    dsv4.save(model, copy)
    assert sorted(all_files(copy)) == [
        "README.md",
        "adapters.safetensors",
        "config.json",
        *(f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)),
        "model.safetensors.index.json",
        "notes/config.json",
    ]
    assert (copy / "notes/config.json").read_text() == "mine"
    assert list(copy.parent.iterdir()) == [copy]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"my": 1}'),
        ("config.json", '{"model_type": "llama"}'),
        ("config.json", "not JSON"),
        ("model.safetensors", "another model"),
        ("tokenizer.json", "{}"),
    ],
)
def test_files_of_anything_else_are_not_replaced(loaded, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name} is no part of a DeepSeek-V4 checkpoint"):
        dsv4.save(loaded("tiny", "release"), tmp_path)
    assert all_files(tmp_path) == {name: text.encode()}


def test_the_working_directory_stays_usable(loaded, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        dsv4.save(loaded("tiny", "release"), ".")
    assert Path.cwd() == tmp_path
    assert contents(Path()) == contents(folder("tiny"))


def test_a_failed_save_changes_nothing(copy, loaded, monkeypatch):
    before = all_files(copy)
    write = shards.write

    def fail_late(file, *args):
        if file.name == LAYER_1:
            raise OSError("No space left on device")
        write(file, *args)

    monkeypatch.setattr(shards, "write", fail_late)
    for target in (copy, copy.parent / "new"):
        with pytest.raises(OSError, match="No space"):
            dsv4.save(loaded("tiny_base", "release"), target)
    assert all_files(copy) == before
    assert list(copy.parent.iterdir()) == [copy]


OLD = {"config.json": b"old", "model-00001-of-00002.safetensors": b"old", "tokenizer.json": b"old", "notes": b"mine"}
NEW = {"config.json": b"new", "model-00001-of-00001.safetensors": b"new", "model.safetensors.index.json": b"new"}


def write_all(folder, contents):
    folder.mkdir(exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)


def before_each_rename(monkeypatch, action):
    for method in ("rename", "replace"):
        original = getattr(Path, method)
        monkeypatch.setattr(Path, method, lambda *paths, original=original: (action(), original(*paths))[1])


def test_a_kill_at_any_moment_leaves_one_whole_checkpoint(tmp_path, monkeypatch):
    folder = tmp_path / "model"
    write_all(folder, OLD)
    killed = []

    def keep_what_a_kill_would_leave():
        killed.append(shutil.copytree(folder, tmp_path / f"killed-{len(killed)}"))

    with monkeypatch.context() as patch:
        before_each_rename(patch, keep_what_a_kill_would_leave)
        with atomic.replacing_checkpoint(folder) as staging:
            write_all(staging, NEW)
            keep_what_a_kill_would_leave()

    assert len(killed) == 8  # Once while writing; then three files out, the rename between, and three files in.
    for number, left in enumerate(killed):
        want = NEW | {"notes": b"mine"} if number else OLD
        source = Source(left)
        found = {name: file.read_bytes() for name in (OLD | NEW) if name != "notes" and (file := source.find(name))}
        assert found | {"notes": b"mine"} == want
        if (left / "config.json").exists():  # Other programs see one checkpoint, or none.
            assert {file.name: file.read_bytes() for file in left.iterdir() if file.is_file()} in (OLD, want)
        atomic.remove_leftovers(left)
        assert all_files(left) == want
        assert len(list(left.iterdir())) == len(want)


@pytest.mark.parametrize("renames", range(7))
def test_ctrl_c_during_the_exchange_completes_it(tmp_path, monkeypatch, renames):
    write_all(tmp_path, OLD)
    counter = itertools.count()

    def interrupt_once():
        if next(counter) == renames:
            raise KeyboardInterrupt

    before_each_rename(monkeypatch, interrupt_once)
    with pytest.raises(KeyboardInterrupt), atomic.replacing_checkpoint(tmp_path) as staging:
        write_all(staging, NEW)
    assert all_files(tmp_path) == NEW | {"notes": b"mine"}


def test_the_next_save_removes_what_a_killed_first_one_left(loaded, tmp_path):
    run = tmp_path / "run"
    with atomic.replacing_checkpoint(run / "model") as staging:
        write_all(staging, NEW)
        killed = shutil.copytree(run, tmp_path / "killed")
    assert not (killed / "model").exists() and all_files(killed)
    dsv4.save(loaded("tiny", "release"), killed / "model")
    assert [file.name for file in killed.iterdir()] == ["model"]
