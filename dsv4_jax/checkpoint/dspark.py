"""Carries a DSpark drafter from `load` to `save`.

The model does not run that drafter, so its tensors are neither downloaded nor read when the model is loaded. The model
remembers where they are, and `save` copies them from there.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from dsv4_jax.checkpoint import shards
from dsv4_jax.checkpoint.shards import Entry
from dsv4_jax.checkpoint.source import Source

_SAMPLE_BYTES = 256
"""How much of each tensor goes into the fingerprint. Hashing all of Flash's drafter would read 10.9 GB."""


class Drafter(NamedTuple):
    """A drafter that can be copied."""

    config_keys: dict[str, Any]
    stages: list[dict[str, Entry]]
    """The tensors of `mtp.0`, of `mtp.1` and so on. A release gives each stage a shard."""


@dataclasses.dataclass(frozen=True)
class DrafterOrigin:
    """Where a model's drafter was when the model was loaded."""

    location: str
    commit: str | None
    """For a hub id, whose files this settles."""
    fingerprint: str | None
    """For a folder, whose files may change. It is None if they could not be read."""

    @staticmethod
    def of(source: Source) -> "DrafterOrigin | None":
        """The origin of the drafter of a DSpark checkpoint, or None if it has no such tensors."""
        if not _tensor_names(source):
            return None
        if source.commit:
            return DrafterOrigin(source.name, source.commit, None)
        try:
            fingerprint = _fingerprint(source.entries(_tensor_names(source)))
        except ValueError:  # Running the model needs none of these shards. `open` names the fault.
            fingerprint = None
        return DrafterOrigin(str(source.folder.resolve()), None, fingerprint)

    def open(self) -> Drafter:
        """Finds the drafter again, and downloads it if it is on the hub."""
        try:
            source = Source(self.location, self.commit)
            entries = source.fetch(_tensor_names(source))
            if not self.commit and _fingerprint(entries) != self.fingerprint:
                raise ValueError("it has changed since the model was loaded")
        except (ValueError, OSError) as error:
            raise ValueError(
                f"the model's DSpark drafter cannot be copied from {self.location} ({error}): restore that "
                "checkpoint, or save with keep_drafter=False"
            ) from None
        stages: dict[str, dict[str, Entry]] = {}
        for name, entry in sorted(entries.items()):
            stages.setdefault(name.split(".")[1], {})[name] = entry
        config_keys = {
            key: value
            for key, value in source.config_keys().items()
            if key.startswith("dspark_") or key in ("compress_ratios", "num_nextn_predict_layers")
        }
        return Drafter(config_keys, list(stages.values()))


def _tensor_names(source: Source) -> list[str]:
    return [name for name in source.weight_map if name.startswith("mtp.")]


def _fingerprint(entries: Mapping[str, Entry]) -> str:
    """A digest of each tensor's name, type, shape and first bytes, whichever shard it lies in."""
    digest = hashlib.sha256()
    for name, entry in sorted(entries.items()):
        if entry.dtype not in shards.DTYPES:
            raise ValueError(f"the tensor {name} has the unknown type {entry.dtype}")
        digest.update(json.dumps([name, entry.dtype, entry.shape]).encode())
        with entry.file.open("rb") as stream:
            stream.seek(entry.offset)
            digest.update(stream.read(min(entry.size, _SAMPLE_BYTES)))
    return digest.hexdigest()
