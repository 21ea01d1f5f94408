import os

# The workers share one GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
# Each warpgroup of an interpreted kernel can block one of XLA's threads, which otherwise number as the cores do.
os.environ.setdefault("PJRT_NPROC", str(max(8, os.cpu_count() or 1)))
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
if os.environ.get("JAX_PLATFORMS") == "cpu":  # Compiling takes the time there.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")

import functools
import json
import shutil

import jax
import pytest

import dsv4_jax as dsv4
from pallas_kernels.target import is_hopper
from tests.helpers import ORACLE, arrays
from tests.oracle.make_checkpoint import make_checkpoint


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not is_hopper(jax.devices()[0]):
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("whole_gpu") and item.config.option.markexpr != "whole_gpu":
        pytest.skip("runs alone: pytest -m whole_gpu")


@pytest.fixture(scope="session", autouse=True)
def _compilation_cache(tmp_path_factory):
    """Lets the workers of one run use what the others compiled."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.getbasetemp().parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The checkpoint of an oracle case. Not to be changed."""

    @functools.cache
    def make(case):
        path = tmp_path_factory.mktemp(case)
        config = json.loads((ORACLE / case / "config.json").read_text())
        digest = make_checkpoint(config, path, int((ORACLE / case / "seed").read_text()))
        assert digest == str(arrays(f"{case}/expected")["weights_sha256"])
        return path

    return make


@pytest.fixture(scope="session")
def loaded(folder):
    """The model of an oracle case. Not to be changed."""
    return functools.cache(lambda case, numerics, backend="auto": dsv4.load(folder(case), numerics, backend))


@pytest.fixture(scope="session")
def exact(loaded):
    return loaded("tiny", "exact")


@pytest.fixture
def copy(folder, tmp_path):
    """A checkpoint that a test may damage."""
    return shutil.copytree(folder("tiny"), tmp_path / "tiny")
