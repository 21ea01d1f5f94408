"""How long a model takes to load."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from dsv4_jax.bench.measure import Results
from dsv4_jax.checkpoint.load import load
from dsv4_jax.checkpoint.save import save
from dsv4_jax.model import Model

_READ_BUFFER_BYTES = 1 << 26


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
