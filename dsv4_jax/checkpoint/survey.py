"""What a checkpoint holds by its index and its headers, checked against its config. No weight is read."""

import dataclasses
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from dsv4_jax.checkpoint import names, shards
from dsv4_jax.checkpoint.names import Path, ReleasedTensor
from dsv4_jax.checkpoint.shards import Entry
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.config.config import Config
from dsv4_jax.layers.linear import Frozen
from dsv4_jax.model import Model, abstract
from dsv4_jax.runtime.model_spec import ModelSpec

_log = logging.getLogger("dsv4_jax")


class _Expected(NamedTuple):
    """The tensors that the checkpoint must have for one variable."""

    names: list[str]
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]
    """Any one of these."""


class Survey:
    """Checks the tensors that a model needs, and raises a ValueError that names the first fault.

    Args:
        source: the checkpoint.
        spec: of the model to load, whose config may have fewer layers than the checkpoint's.

    Attributes:
        model: has shapes in place of arrays. A linear that the checkpoint has unpacked is unpacked in it too.
        entries: for each variable of the checkpoint, the entry of its tensor, or of each expert's for a stack.
    """

    def __init__(self, source: Source, spec: ModelSpec) -> None:
        self._source = source
        config = _without_absent_mtp(spec.config, source)
        self._expected = _expected_tensors(names.release_layout(config).tensors, source.weight_map, config)
        self._names = [name for expected in self._expected.values() for name in expected.names]
        _check_names(source, self._names, config)
        self.entries = self._checked(source.entries(self._names))
        self.model = abstract(dataclasses.replace(spec, config=config))
        _match_storage(self.model, self.entries)

    def fetch(self) -> dict[Path, list[Entry]]:
        """As `entries`, once their shards are on this machine."""
        return self._checked(self._source.fetch(self._names))

    def _checked(self, by_name: Mapping[str, Entry]) -> dict[Path, list[Entry]]:
        """The entries by variable, if each has the shape and the type that the config calls for."""
        entries: dict[Path, list[Entry]] = {}
        for path, expected in self._expected.items():
            dtypes = expected.dtypes
            for name in expected.names:
                entry = by_name[name]
                if entry.dtype not in dtypes or entry.shape != expected.shape:
                    raise ValueError(self._mismatch(path, name, entry, dtypes))
                entries.setdefault(path, []).append(entry)
                dtypes = (entry.dtype,)  # A stack has one type.
        return entries

    def _mismatch(self, path: Path, name: str, entry: Entry, dtypes: tuple[str, ...]) -> str:
        if entry.dtype in ("F8_E4M3", "I8") and names.scale_path(path) not in self._expected:
            return f"the tensor {name} is {entry.dtype}, and the checkpoint lacks {name.removesuffix('weight')}scale"
        return (
            f"the tensor {name} in {self._source.weight_map[name]} is {entry.dtype} {list(entry.shape)}, but the "
            f"config calls for {' or '.join(dtypes)} {list(self._expected[path].shape)}"
        )


def has_packed_experts(source: Source) -> bool:
    """Whether the checkpoint's routed experts are codes and scales."""
    return "layers.0.ffn.experts.0.w1.scale" in source.weight_map


def _without_absent_mtp(config: Config, source: Source) -> Config:
    """`config` without the MTP layer that it names, if the checkpoint has none. transformers drops that layer."""
    count = sum(name.startswith("mtp.") for name in source.weight_map)
    if config.dspark:
        _log.warning("The %d mtp.* tensors of %s are a DSpark drafter, which is not run.", count, source.name)
    elif config.num_nextn_predict_layers and not count:
        _log.warning("%s has no mtp.* tensors, so the model has no MTP layer.", source.name)
        return dataclasses.replace(config, num_nextn_predict_layers=0)
    return config


def _expected_tensors(
    released: Mapping[Path, ReleasedTensor], present: Collection[str], config: Config
) -> dict[Path, _Expected]:
    """A release's tensors, but for each linear without scales a plain weight in place of the codes."""

    def is_packed(path: Path) -> bool:
        # The three matrices of the routed experts go through one op, so they are packed together or not at all.
        group = [(*path[:-2], name) for name in ("w1", "w2", "w3")] if names.is_stack(path) else [path[:-1]]
        return any(name in present for linear in group for name in released[*linear, "scale"].names)

    expected = {}
    for path, tensor in released.items():
        if path in names.UNUSED and not (config.num_nextn_predict_layers and tensor.names[0] in present):
            continue
        if path[-1] == "tid2eid":
            expected[path] = _Expected(tensor.names, tensor.shape, ("I64", "I32"))
        elif tensor.format is None:
            expected[path] = _Expected(tensor.names, tensor.shape, shards.FLOATS)
        elif not is_packed(path):
            if path[-1] == "weight":
                expected[path] = _Expected(tensor.names, tensor.unpacked_shape, shards.FLOATS)
        elif path[-1] == "scale" and tensor.format.bits == 8:
            expected[path] = _Expected(tensor.names, tensor.shape, ("F8_E8M0", "F32"))
        else:
            expected[path] = _Expected(tensor.names, tensor.shape, (shards.DTYPE_NAMES[tensor.dtype],))
    return expected


def _check_names(source: Source, wanted: Collection[str], config: Config) -> None:
    """Refuses missing tensors, and unexpected ones that do not belong to a layer that is left out on purpose."""
    stored_layers = source.config().num_hidden_layers

    def is_left_out(name: str) -> bool:
        if layer := re.match(r"layers\.(\d+)\.", name):
            return config.num_hidden_layers <= int(layer[1]) < stored_layers
        return name.startswith("mtp.") and not config.num_nextn_predict_layers

    missing = sorted(set(wanted).difference(source.weight_map))
    unexpected = sorted(name for name in set(source.weight_map).difference(wanted) if not is_left_out(name))
    faults = []
    if missing:
        faults.append(f"lacks the tensor {_first_of(missing)}")
    if unexpected:
        faults.append(f"has the unexpected tensor {_first_of(unexpected)}")
    if not faults:
        return
    message = f"the checkpoint disagrees with its config: it {', and '.join(faults)}"
    if _kinds(unexpected) - _kinds(wanted):
        message += ". Only DeepSeek's FP8 and FP4 and unquantized weights are read, no other requantization"
    raise ValueError(message)


def _first_of(tensor_names: list[str]) -> str:
    others = len(tensor_names) - 1
    return f"{tensor_names[0]} and {others} more" if others else tensor_names[0]


def _kinds(tensor_names: Collection[str]) -> set[str]:
    """The last parts of names, such as "weight" and "scale"."""
    return {name.rpartition(".")[2] for name in tensor_names}


def _match_storage(model: Model, entries: Mapping[Path, list[Entry]]) -> None:
    """Gives the abstract `model` room for what the checkpoint holds, so that loading rounds nothing to FP8 or FP4."""
    for path, linear in names.linears(model):
        if linear.is_packed and (*path, "scale") not in entries:
            weight: Any = jax.ShapeDtypeStruct(linear.matrix.shape, model.spec.numerics.dtype)
            linear.hold_unpacked(weight)
            if names.is_stack(path) and model.spec.frozen_experts:
                linear.weight = Frozen(weight)
    for path in names.UNUSED:
        if path in entries:
            node: Any = Frozen(jax.ShapeDtypeStruct(entries[path][0].shape, jnp.bfloat16))
            _, layer, attribute, *inner = path
            for part in reversed(inner):
                node = nnx.Dict({part: node})
            setattr(model.mtp[layer], attribute, node)
