"""How long a model takes to load and to compile."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax

from dsv4_jax import _garbage
from dsv4_jax.checkpoint.load import load
from dsv4_jax.checkpoint.save import save
from dsv4_jax.config.config import Config
from dsv4_jax.inference import step
from dsv4_jax.inference.engine import CHUNK_TOKENS, PREFIXES
from dsv4_jax.inference.pages import pages_for
from dsv4_jax.inference.plan import Plan, Sizes
from dsv4_jax.model import Model, abstract, make_spec


def loading(model: Model) -> dict[str, Any]:
    """Beside one thread that reads the same files into one buffer: from the disk, and from the page cache."""
    results, buffer = {}, bytearray(1 << 26)
    with tempfile.TemporaryDirectory() as folder:
        save(model, folder)
        files = list(Path(folder).glob("*.safetensors"))

        def read() -> None:
            for file in files:
                with file.open("rb", buffering=0) as stream:
                    while stream.readinto(buffer):
                        pass

        for where in ("disk", "page_cache"):
            for name, call in (("read", read), ("load", lambda: jax.block_until_ready(load(folder)))):
                for file in files * (where == "disk"):
                    with file.open("rb") as stream:
                        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                start = time.perf_counter()
                call()
                results[f"{name}_from_{where}_seconds"] = round(time.perf_counter() - start, 2)
        return results | {"bytes": sum(file.stat().st_size for file in files)}


def compiling(config: Config) -> dict[str, Any]:
    """Two new processes in turn, with one compilation cache, each from its start until it has the decode step."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config.json")).write_text(config._to_json())
        settings = {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        for name in ("first", "second"):
            start, command = time.perf_counter(), [sys.executable, "-m", __name__, file]
            out = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, check=True).stdout
            results[name] = {"process_seconds": round(time.perf_counter() - start, 1)} | json.loads(out)
    return results


def _compile(config: Config) -> dict[str, float]:
    model, sizes = (
        abstract(make_spec(config, "release", "auto", None, False, None)),
        Sizes(1, 8192, 0, CHUNK_TOKENS, PREFIXES),
    )
    (weights, structure), plan = jax.tree.flatten(model), Plan.empty(sizes, 1, 0)
    state, start = step.empty.eval_shape(model.spec, sizes, pages_for(sizes.max_len)), time.perf_counter()
    lowered = step.program_for(plan).lower(structure, sizes, weights, *state, plan)
    middle = time.perf_counter()
    lowered.compile()
    return {"lower_seconds": round(middle - start, 1), "compile_seconds": round(time.perf_counter() - middle, 1)}


if __name__ == "__main__":
    _garbage.collect_rarely()  # As `dsv4 generate` does.
    print(json.dumps(_compile(Config.read(sys.argv[1]))))
