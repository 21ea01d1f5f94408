"""What a file of adapters holds, whatever its format."""

import dataclasses
import json
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from dsv4_jax.checkpoint import names, shards
from dsv4_jax.training.lora import globs
from dsv4_jax.training.lora.globs import Globs


class StoredAdapter(NamedTuple):
    """An `Adapter` on the host."""

    a: Float[np.ndarray, "rank in"]
    b: Float[np.ndarray, "out rank"]
    gain: float


class Base(NamedTuple):
    """What a file says about the model that it was trained on. Its tensors' shapes do not show this."""

    layers: int | None = None
    """`num_hidden_layers`, if the file says."""
    overrides: Mapping[str, Any] = {}
    """What `load(overrides=)` changed in the checkpoint's config, in JSON's types."""

    def as_metadata(self) -> dict[str, str]:
        """For the header of a safetensors file."""
        return {"dsv4_base": json.dumps(self._asdict())}

    @staticmethod
    def of_metadata(file: pathlib.Path, metadata: Mapping[str, str]) -> "Base":
        """Reads what `as_metadata` wrote, if anything."""
        try:
            base = Base(**json.loads(metadata.get("dsv4_base", "{}")))
            return base._replace(overrides=dict(base.overrides))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} has a damaged dsv4_base in its header: {error}") from None


@dataclasses.dataclass(frozen=True)
class Contents:
    """All in which an adapted model differs from its base."""

    adapters: dict[str, StoredAdapter]
    """By the name of the linear."""
    weights: dict[str, np.ndarray]
    """Whole variables, by their dotted attribute paths."""
    base: Base
    adapts_all: bool = False
    """Whether the file is meant for a model with no other linear that can have an adapter."""

    def without(self, drop: Globs) -> "Contents":
        """Leaves out what the globs match. An adapter counts as the `weight` of its linear."""
        adapter_names = {f"{linear}.weight": linear for linear in self.adapters}
        weight_names = {name_in_checkpoint(key): key for key in self.weights}
        dropped = globs.choose("drop", drop, adapter_names | weight_names, "adapter or trained weight")
        return dataclasses.replace(
            self,
            adapters={key: self.adapters[key] for name, key in adapter_names.items() if name not in dropped},
            weights={key: self.weights[key] for name, key in weight_names.items() if name not in dropped},
        )


def name_in_checkpoint(key: str) -> str:
    """The name of a variable's tensor. A stack of routed experts has that of its tensors without their numbers."""
    return names.name_of(tuple(key.split("."))).replace(".{}", "")


def read_floats(name: str, entry: shards.Entry) -> np.ndarray:
    """Reads a tensor that must hold finite floats."""
    if entry.dtype not in shards.FLOATS:
        raise ValueError(f"{name} in {entry.file} is {entry.dtype}, and must be {' or '.join(shards.FLOATS)}")
    value = shards.read_tensor(entry)
    check_finite(f"{name} in {entry.file}", value)
    return value


def read_adapter(linear: str, a: shards.Entry | None, b: shards.Entry | None, file: pathlib.Path) -> StoredAdapter:
    """Reads the two matrices of an adapter, and gives it a gain of 1."""
    if a is None or b is None:
        raise ValueError(f"{file} has only one of the two matrices of the adapter of {linear}")
    if len(a.shape) != 2 or len(b.shape) != 2 or not a.shape[0] == b.shape[1] > 0:
        raise ValueError(f"the adapter of {linear} in {file} has the shapes {list(a.shape)} and {list(b.shape)}")
    return StoredAdapter(read_floats(f"{linear}.lora.a", a), read_floats(f"{linear}.lora.b", b), gain=1.0)


def check_finite(name: str, value: np.ndarray) -> None:
    """Refuses NaN and infinity."""
    if not np.isfinite(value).all():
        raise ValueError(f"{name} holds NaN or infinity")
