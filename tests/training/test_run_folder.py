"""The parts of a run's folder, without training a model."""

import dataclasses
import errno
import fcntl
import gc
import json
import resource
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import dsv4_jax as dsv4
from dsv4_jax.training import parameters
from dsv4_jax.training.run import log, settings, start
from dsv4_jax.training.run.checkpoints import Checkpoints
from dsv4_jax.training.run.checksum import model_checksum
from dsv4_jax.training.run.folder import open_run_folder
from dsv4_jax.training.run.state import moment_names
from tests.release.commands import STORED


@pytest.fixture(scope="module")
def base():
    """Not to be changed."""
    return dsv4.load(STORED / "base")


def tree(seed):
    """320 kB that do not compress."""
    arrays = np.random.default_rng(seed).standard_normal((4, 20_000), np.float32)
    return {"masters": {str(index): jnp.asarray(array) for index, array in enumerate(arrays)}}


def restore(folder):
    said = []
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree(0))
    checkpoints = Checkpoints(folder, None)
    return checkpoints, checkpoints.restore_latest(shapes, said.append), said


def assert_same(got, want):
    jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.fixture
def saved(tmp_path):
    """A folder with the checkpoints of steps 8 and 12."""
    checkpoints = Checkpoints(tmp_path / "checkpoints", None)
    for step in (4, 8, 12):
        checkpoints.save(step, tree(step))
    return tmp_path / "checkpoints"


def test_the_latest_two_checkpoints_are_kept_and_orbax_opens_them(saved):
    assert sorted(entry.name for entry in saved.iterdir()) == ["12", "8"]
    assert_same(restore(saved)[1], tree(12))
    with ocp.CheckpointManager(saved) as manager:
        assert_same(manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(tree(0))), tree(12))


@pytest.mark.parametrize("pattern", ["default/ocdbt.process_0/d/*", "default/manifest.ocdbt", "default/_METADATA"])
def test_a_checkpoint_that_is_cut_short_gives_way_to_the_one_before(saved, pattern, caplog):
    largest = max((saved / "12").glob(pattern), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    checkpoints, restored, (said,) = restore(saved)
    assert_same(restored, tree(8))
    assert f"{saved / '12'} cannot be read" in said and "\n" not in said and len(said) < 500
    gc.collect()
    assert not caplog.records

    shutil.copytree(saved / "12", saved.parent / "alone/12")
    with pytest.raises(ValueError, match="no whole checkpoint"):
        restore(saved.parent / "alone")

    checkpoints.save(12, tree(1))
    assert checkpoints.steps() == [12, 8]
    assert_same(restore(saved)[1], tree(1))


def test_a_full_disk_is_one_line_and_loses_no_checkpoint(saved, caplog):
    checkpoints, arrays, _ = restore(saved)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not be saved") as failure:
            checkpoints.save(16, arrays)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(failure.value) == f"step 16 could not be saved in {saved}: File too large"
    gc.collect()
    assert not caplog.records
    assert sorted(entry.name for entry in saved.iterdir()) == ["12", "8"]


def test_moments_have_distinct_names():
    values = {"w": np.zeros(2, np.float32)}
    assert moment_names({"rest": optax.scale_by_adam().init(values)}) == ["rest.count", "rest.mu.w", "rest.nu.w"]
    twice = optax.chain(optax.scale_by_adam(), optax.scale_by_adam(), optax.trace(0.9))
    names = moment_names({"rest": twice.init(values)})
    assert len(set(names)) == 7 and names[-1] == "rest.trace.w"


ENTRIES = [json.dumps({"kind": "training", "step": step}) for step in (1, 2, 3)]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("{0}\n\n{1}\n \n{2}\n\n", "{0}\n{1}\n"),
        ('{0}\n{1}\n{{"kind": "trai', "{0}\n{1}\n"),
        ("\ufeff{0}\r\n{1}", "{0}\n{1}\n"),
        ('{0}\nmy note\n{1}\n{{"kind": "result", "step": 2}}\n', "{0}\nmy note\n{1}\n"),
    ],
)
def test_the_log_is_rewound_to_the_checkpoint(tmp_path, text, kept):
    file = tmp_path / "log.jsonl"
    file.write_bytes(text.format(*ENTRIES).encode())
    log.rewind(file, 2, with_results=False)
    assert file.read_text() == kept.format(*ENTRIES)


@pytest.mark.parametrize("flock_error", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_one_run_at_a_time_also_where_there_is_no_flock(tmp_path, monkeypatch, flock_error):
    def no_flock(*_):
        raise OSError(flock_error, "not on this file system")

    if flock_error:
        monkeypatch.setattr(fcntl, "flock", no_flock)
    (tmp_path / ".lock").touch()  # As an earlier run leaves it.
    for _ in range(2):
        with open_run_folder(tmp_path), pytest.raises(ValueError, match="another run is using"):
            open_run_folder(tmp_path).__enter__()


WITHOUT_FCNTL = """
import pathlib, sys
sys.modules["fcntl"] = None
import dsv4_jax.cli, dsv4_jax.training.export, dsv4_jax.training.loop, dsv4_jax.training.run.prepare
from dsv4_jax.training.run.folder import open_run_folder
with open_run_folder(pathlib.Path(sys.argv[1])):
    print("opened")
    open_run_folder(pathlib.Path(sys.argv[1])).__enter__()
"""


def test_one_run_at_a_time_also_where_python_has_no_fcntl_as_on_windows(tmp_path):
    result = subprocess.run([sys.executable, "-c", WITHOUT_FCNTL, tmp_path], capture_output=True, text=True)
    assert result.stdout == "opened\n" and "ValueError: another run is using" in result.stderr, result.stderr


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": ""}, "holds other files"),
        ({"run.json": '{"my": 1}'}, "was not written by dsv4 train"),
        ({"run.json": '{"format": 3}'}, "format 3: upgrade"),
        ({"run.json": (STORED / "lora/run.json").read_text(), "adapters.safetensors": ""}, "checkpoints are gone"),
    ],
)
def test_a_folder_that_is_not_free_is_refused_and_stays(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message), open_run_folder(tmp_path):
        pass
    assert {file.name: file.read_text() for file in tmp_path.glob("[!.]*")} == files


def test_configs_are_compared_by_meaning(base):
    stored = json.loads(json.loads((STORED / "scratch/run.json").read_text())["settings"]["config"])
    respelled = stored | {"transformers_version": "5", "torch_dtype": "float32"}
    del respelled["hc_sinkhorn_iters"]  # It has its default.
    for old in (stored, respelled):
        assert settings.difference({"config": old}, {"config": settings.config_setting(base.config)}) is None
    other = settings.config_setting(dataclasses.replace(base.config, index_topk=4))
    assert settings.difference({"config": stored}, {"config": other}) == "index_topk = 3 in its config, not 4"


def test_the_checksum_sees_a_changed_sign_and_a_changed_order(base):
    head = parameters.values(base, object)["head.weight"]
    changes = [head, head.at[5, 7].multiply(-1), head.at[5, :2].multiply(-1), head[::-1], head[:, ::-1]]
    checksums = [model_checksum(parameters.replaced(base, {"head.weight": new})) for new in changes]
    assert checksums[0] == model_checksum(base) and len(set(checksums)) == len(changes)


def test_what_was_stored_at_the_start_replaces_what_a_later_version_draws(base, tmp_path):
    base = parameters.copy(base)
    base._files = None  # As from scratch.
    start.write_untrained(tmp_path, base)
    values = parameters.values(base, object)
    frozen = ("layers.0.ffn.gate.tid2eid", "layers.1.ffn.experts.w1.weight", "layers.1.attn.wkv.weight")
    redrawn = parameters.replaced(base, {name: values[name][::-1] for name in frozen})
    assert model_checksum(start.with_untrained(tmp_path, redrawn)) == model_checksum(base)

    (tmp_path / f"frozen/{frozen[0]}.npy").write_bytes(b"")
    with pytest.raises(ValueError, match=r"tid2eid\.npy is missing or damaged"):
        start.with_untrained(tmp_path, base)
