"""Our own file of adapters, which holds all that can train.

It is safetensors, with `<linear>.lora.a` and `<linear>.lora.b` for each adapted linear, and whole variables under their
attribute paths. Its metadata has `dsv4_lora`, the format's version, and:

    Format 1    `gain`, one for all. Every linear that can have an adapter has one.
    Format 2    `gains`, a JSON object by linear, and `dsv4_base`, which is `Base` in JSON.
"""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path

from dsv4_jax.checkpoint import atomic, shards
from dsv4_jax.training.lora.contents import Base, Contents, read_adapter, read_floats, write_tensors

_VERSION = "2"


def write(file: Path, contents: Contents) -> None:
    """Replaces `file` once the new one is whole."""
    tensors = dict(contents.weights)
    for linear, adapter in contents.adapters.items():
        tensors |= {f"{linear}.lora.a": adapter.a, f"{linear}.lora.b": adapter.b}
    gains = {linear: adapter.gain for linear, adapter in contents.adapters.items()}
    with atomic.replacing(file) as new:
        write_tensors(new, tensors, {"dsv4_lora": _VERSION, "gains": json.dumps(gains)} | contents.base.as_metadata())


def read(file: Path) -> Contents:
    """Reads a file of either version."""
    entries, metadata = shards.read_with_metadata(file)
    version = metadata.get("dsv4_lora")
    if version is None:
        raise ValueError(f"{file} was not written by save_lora")
    if version not in ("1", "2"):
        raise ValueError(f"{file} has format {version}: upgrade dsv4-jax")

    linears = dict.fromkeys(name.rpartition(".lora.")[0] for name in entries if name.endswith((".lora.a", ".lora.b")))
    gains = _read_gains(file, metadata, linears)
    adapters = {}
    for linear in linears:
        a = entries.pop(f"{linear}.lora.a", None)
        b = entries.pop(f"{linear}.lora.b", None)
        adapters[linear] = read_adapter(linear, a, b, file)._replace(gain=gains[linear])

    weights = {}
    for name, entry in entries.items():
        is_hash_table = name.endswith(".tid2eid") and entry.dtype == "I32"
        weights[name] = shards.read_tensor(entry) if is_hash_table else read_floats(name, entry)
    return Contents(adapters, weights, Base.of_metadata(file, metadata), adapts_all=version == "1")


def _read_gains(file: Path, metadata: Mapping[str, str], linears: Collection[str]) -> dict[str, float]:
    is_first_version = metadata["dsv4_lora"] == "1"
    text = metadata.get("gain", "1") if is_first_version else metadata.get("gains", "")
    try:
        stated = dict.fromkeys(linears, text) if is_first_version else json.loads(text)
        gains = {linear: float(stated[linear]) for linear in linears}
    except (ValueError, TypeError, KeyError):
        gains = dict.fromkeys(linears, math.nan)
    if not all(map(math.isfinite, gains.values())):
        raise ValueError(f"the gain in {file} must be a finite number, got {text!r:.80}")
    return gains
