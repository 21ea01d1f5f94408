"""The folder of programs: bounded, private, and harmless when it is broken."""

import errno
import os
import subprocess
import sys

import jax
import pytest

from dsv4_jax.startup import store
from dsv4_jax.startup.store import Store

CHECKSUM = 32


@pytest.fixture
def default_cache(tmp_path, monkeypatch):
    """The settings of a user who has made none. Returns the folder that should then be used."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(store.SIZE_VARIABLE, raising=False)
    jaxs_own = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "dsv4-jax/programs-1"
    jax.config.update("jax_compilation_cache_dir", jaxs_own)


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:40] + b"X" + entry[41:]],
    ids=["empty", "cut short", "one byte changed"],
)
def test_a_damaged_entry_is_a_miss_and_is_mended(tmp_path, damage):
    programs = Store(tmp_path, 1000)
    programs.put("key", b"a program of some length")
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert programs.get("key") is None
    programs.put("key", b"a program of some length")
    assert programs.get("key") == b"a program of some length"


def test_an_entry_under_another_keys_name_is_a_miss(tmp_path):
    programs = Store(tmp_path, 1000)
    programs.put("a", b"1")
    programs.put("b", b"2")
    programs._file("a").replace(programs._file("b"))
    assert programs.get("b") is None


def test_what_was_used_longest_ago_goes_first(tmp_path):
    programs = Store(tmp_path, 3 * (100 + CHECKSUM))
    for age, key in enumerate("abc"):
        programs.put(key, bytes(100))
        os.utime(programs._file(key), (age, age))
    programs.get("a")
    programs.put("d", bytes(100))
    programs.put("too large", bytes(1000))
    assert [key for key in ("a", "b", "c", "d", "too large") if programs.get(key)] == ["a", "c", "d"]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_still_serves_and_leaves_no_part(tmp_path, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    programs = Store(tmp_path, 1000)
    programs.put("old", b"1")
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    programs.put("new", b"2")
    assert (programs.get("old"), programs.get("new"), len(list(tmp_path.iterdir()))) == (b"1", None, 1)


def test_the_default_folder_is_private_and_bounded(default_cache):
    programs = store.active_store()
    assert (programs.folder, programs.max_bytes) == (default_cache, 10**10)
    assert default_cache.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_others_may_write_is_not_used(default_cache, caplog):
    default_cache.mkdir(parents=True)
    default_cache.chmod(0o777)
    assert store.active_store() is None and "others may write" in caplog.text


def test_a_folder_that_cannot_be_made_is_not_used(default_cache):
    default_cache.parent.write_text("a file")
    assert store.active_store() is None


@pytest.mark.parametrize("reason", ["size", "own cache", "processes"])
def test_what_turns_it_off(default_cache, monkeypatch, tmp_path, reason):
    if reason == "size":
        monkeypatch.setenv(store.SIZE_VARIABLE, "0")
    elif reason == "own cache":
        jax.config.update("jax_compilation_cache_dir", str(tmp_path / "own"))
    else:
        monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert store.active_store() is None and not default_cache.exists()


@pytest.mark.parametrize("setting", ["off", "-1", "nan", "10GB"])
def test_a_bad_size_is_named(default_cache, monkeypatch, setting):
    monkeypatch.setenv(store.SIZE_VARIABLE, setting)
    with pytest.raises(ValueError, match=f"DSV4_CACHE_GB must be .* got '{setting}'"):
        store.active_store()


COUNT_HITS = """
import sys, jax, dsv4_jax
dsv4_jax.load
if sys.argv[1:]:
    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
print(jax.jit(lambda x: 3 * x + 1)(2), events.count("/jax/compilation_cache/cache_hits"))
"""


def test_a_second_python_process_compiles_nothing_unless_the_user_sets_up_jaxs_cache(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    env["XDG_CACHE_HOME"] = str(tmp_path)

    def run(*arguments):
        return subprocess.check_output([sys.executable, "-c", COUNT_HITS, *arguments], env=env, text=True).split()

    assert [run(), run(), run(tmp_path / "own")] == [["7", "0"], ["7", "1"], ["7", "0"]]
    assert any((tmp_path / "own").iterdir())


@pytest.mark.kernel
def test_a_program_for_an_absent_gpu_is_not_stored(tmp_path):
    """JAX cannot load one, and would warn of that at every later `dsv4 plan --compile`."""
    program = """
import jax, dsv4_jax.model, pallas_kernels.target
(gpu,) = pallas_kernels.target.absent_h100s(1)
x = jax.ShapeDtypeStruct((8,), "float32", sharding=jax.sharding.SingleDeviceSharding(gpu))
jax.jit(jax.numpy.sin).lower(x).compile()
"""
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    subprocess.run([sys.executable, "-c", program], env=env | {"XDG_CACHE_HOME": str(tmp_path)}, check=True)
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]
