"""How long a model takes to load and to compile. Run as a module, this is the process that `compiling` times."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from dsv4_jax import _garbage
from dsv4_jax.bench.measure import Results
from dsv4_jax.checkpoint.load import load
from dsv4_jax.checkpoint.save import save
from dsv4_jax.config.config import Config
from dsv4_jax.inference import step
from dsv4_jax.inference.plan import Plan
from dsv4_jax.model import Model
from dsv4_jax.planning.job import Job

_READ_BUFFER_BYTES = 1 << 26
_COMPILED_MAX_LEN = 8192


def loading(model: Model) -> Results:
    """Saves a model, and times `load` beside one thread that only reads the same files.

    Returns:
        The seconds of each, from the disk and from the page cache, and the files' `bytes`.
    """
    results: Results = {}
    buffer = bytearray(_READ_BUFFER_BYTES)
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        shards = list(Path(folder).glob("*.safetensors"))
        calls: dict[str, Callable[[], Any]] = {
            "read": lambda: _read_through(shards, buffer),
            "load": lambda: jax.block_until_ready(load(folder)),
        }
        for origin in ("disk", "page_cache"):
            for name, call in calls.items():
                if origin == "disk":
                    _drop_from_page_cache(shards)
                start = time.perf_counter()
                call()
                results[f"{name}_from_{origin}_seconds"] = round(time.perf_counter() - start, 2)
        results["bytes"] = sum(shard.stat().st_size for shard in shards)
    return results


def _read_through(files: Sequence[Path], buffer: bytearray) -> None:
    for file in files:
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def _drop_from_page_cache(files: Sequence[Path]) -> None:
    for file in files:
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compiling(config: Config) -> Results:
    """Times two new processes in turn, each from its start until it has the decode step. They share a new cache.

    Returns:
        For the `first` and the `second`, the seconds of the whole process, of lowering, and of compiling.
    """
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        config_file = Path(folder, "config.json")
        config_file.write_text(config._to_json())
        command = [sys.executable, "-m", __name__, config_file]
        # This process holds the GPU too, so the new ones must not reserve its memory.
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        for name in ("first", "second"):
            start = time.perf_counter()
            output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
            results[name] = {"process_seconds": round(time.perf_counter() - start, 1), **json.loads(output)}
    return results


def _time_compilation(config: Config) -> Results:
    """Compiles the decode step of one request, from shapes alone."""
    job = Job(config, {}, "generate", batch=1, length=min(_COMPILED_MAX_LEN, config.max_position_embeddings))
    model = job.model()
    weights, structure = jax.tree.flatten(model)
    state = job.cache(model)
    plan = Plan.empty(job.engine, rows=1, tokens=0)

    start = time.perf_counter()
    lowered = step.program_for(plan).lower(structure, job.engine, weights, state, plan)
    lowered_at = time.perf_counter()
    lowered.compile()
    compiled_at = time.perf_counter()
    return {"lower_seconds": round(lowered_at - start, 1), "compile_seconds": round(compiled_at - lowered_at, 1)}


if __name__ == "__main__":
    _garbage.collect_rarely()  # As `dsv4 generate` does.
    print(json.dumps(_time_compilation(Config.read(sys.argv[1]))))
