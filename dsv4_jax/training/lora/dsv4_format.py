"""Our own file of adapters, which holds all that can train.

It is safetensors, with `<linear>.lora.a` and `<linear>.lora.b` for each adapted linear, and whole variables under their
attribute paths. Its metadata has `dsv4_lora`, the format's version, and the adapters' `gain`.

In format 1, every linear that can have an adapter has one. Format 2 holds any of them, and its metadata also has
`other_gains`, a JSON object for the linears whose gain is another, and `dsv4_base`, which is `Base` in JSON.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from dsv4_jax.checkpoint import atomic, shards
from dsv4_jax.training.lora.contents import Base, Contents, read_adapter, read_floats

_VERSION = "2"


def write(file: Path, contents: Contents) -> None:
    """Replaces `file` once the new one is whole."""
    tensors = dict(contents.weights)
    for linear, adapter in contents.adapters.items():
        tensors |= {f"{linear}.lora.a": adapter.a, f"{linear}.lora.b": adapter.b}
    gain = next((adapter.gain for adapter in contents.adapters.values()), 1.0)
    other_gains = {linear: adapter.gain for linear, adapter in contents.adapters.items() if adapter.gain != gain}
    metadata = {"dsv4_lora": _VERSION, "gain": repr(gain), "other_gains": json.dumps(other_gains)}
    with atomic.replacing(file) as new:
        shards.write_arrays(new, tensors, **metadata, **contents.base.as_metadata())


def read(file: Path) -> Contents:
    """Reads a file of either version."""
    entries, metadata = shards.read_with_metadata(file)
    version = metadata.get("dsv4_lora")
    if version is None:
        raise ValueError(f"{file} was not written by save_lora")
    if version not in ("1", "2"):
        raise ValueError(f"{file} has format {version}: upgrade dsv4-jax")

    linears = dict.fromkeys(name.rpartition(".lora.")[0] for name in entries if name.endswith((".lora.a", ".lora.b")))
    adapters = {}
    for linear in linears:
        a = entries.pop(f"{linear}.lora.a", None)
        b = entries.pop(f"{linear}.lora.b", None)
        adapters[linear] = read_adapter(linear, a, b, file)._replace(gain=_read_gain(file, metadata, linear))

    weights = {}
    for name, entry in entries.items():
        is_hash_table = name.endswith(".tid2eid") and entry.dtype == "I32"
        weights[name] = shards.read_tensor(entry) if is_hash_table else read_floats(name, entry)
    return Contents(adapters, weights, Base.of_metadata(file, metadata), adapts_all=version == "1")


def _read_gain(file: Path, metadata: Mapping[str, str], linear: str) -> float:
    try:
        stated = json.loads(metadata.get("other_gains", "{}")).get(linear, metadata.get("gain", "1"))
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"other_gains in {file} must be a JSON object") from None
    try:
        gain = float(stated)
    except (ValueError, TypeError):
        gain = math.nan
    if not math.isfinite(gain):
        raise ValueError(f"the gain in {file} must be a finite number, got {stated!r:.80}")
    return gain
