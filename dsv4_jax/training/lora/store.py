"""Takes from a model what was trained, and gives it to another."""

import json
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from dsv4_jax import _checks
from dsv4_jax.checkpoint import files, names, shards
from dsv4_jax.checkpoint.load import loaded_files
from dsv4_jax.config import overrides
from dsv4_jax.layers.linear import Adapter
from dsv4_jax.model import Model
from dsv4_jax.parallel.processes import on_host, writing
from dsv4_jax.parallel.sharding import shard_params
from dsv4_jax.training import parameters
from dsv4_jax.training.lora import adapt, dsv4_format, peft_format
from dsv4_jax.training.lora.contents import Base, Contents, StoredAdapter, check_finite
from dsv4_jax.training.lora.globs import Globs

FILE_IN_RUN_FOLDER = "adapters.safetensors"
FORMATS = ("dsv4", "peft", "vllm")


def save_lora(model: Model, file: str | os.PathLike[str], format: str = "dsv4", drop: Globs = ()) -> None:
    """Writes what trains in a model with adapters: those, and any weights that train in full.

    Args:
        model: from `add_lora` or `load_lora`.
        file: a file for "dsv4", and a folder for the other formats. What is there is replaced once the new is whole.
        format: "dsv4" holds everything. "peft" and "vllm" are for those tools, and refuse by name what they lack.
        drop: globs on the checkpoint's names, for adapters and weights to leave out.

    Example:
        >>> dsv4.save_lora(state.model, "adapters.safetensors")
        >>> dsv4.save_lora(state.model, "for-peft", "peft", drop=["mtp"])
    """
    adapt.check_adapted(model, expected=True)
    _checks.one_of("format", format, FORMATS)
    contents = _contents_of(model)
    with writing(model.spec.mesh) as is_writer:
        if is_writer:
            write(contents, file, format, drop)


def load_lora(model: Model, file: str | os.PathLike[str]) -> Model:
    """Gives a model stored adapters, and the weights that were trained in full beside them.

    Args:
        model: has no adapters, and has the sizes of the model that the file was made for, and the same modules of
            your own. It stays as it is.
        file: a file from `save_lora`, the folder of the run that wrote one, or a folder of adapters for PEFT or vLLM.

    Returns:
        A model as from `add_lora`, with the file's values.

    Example:
        >>> adapted = dsv4.load_lora(dsv4.load("demo"), "run/adapters.safetensors")
    """
    model = adapt.frozen_copy(model)
    contents = read(file)
    try:
        _check_base(model, contents.base)
        _set_adapters(model, contents)
        if contents.weights:
            _set_weights(model, contents)
    except _MisfitError as error:
        raise ValueError(f"{files.user_path(file)} was made for another model: {error}") from None
    return shard_params(model, model.spec.mesh)


def write(contents: Contents, location: str | os.PathLike[str], format: str, drop: Globs) -> None:
    """`save_lora`, for adapters that are on the host. It needs no model."""
    path = files.user_path(location)
    contents = contents.without(drop)
    if format == "dsv4":
        if path.is_dir():
            raise ValueError(f"{location} is a folder: give a file, such as {path / FILE_IN_RUN_FOLDER}")
        dsv4_format.write(path, contents)
    else:
        if path.exists() and not path.is_dir():
            raise ValueError(f"{location} is a file, and the format {format} is a folder")
        peft_format.write(path, contents, format)


def read(location: str | os.PathLike[str]) -> Contents:
    """Reads whatever `load_lora` takes."""
    path = files.user_path(location)
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    place = location_of(path)
    if not place.is_dir():
        if place != path.resolve() and peft_format.is_in(path):
            raise ValueError(f"{path} has both {FILE_IN_RUN_FOLDER} and {peft_format.TENSORS}: name one of those files")
        return dsv4_format.read(place)
    if not peft_format.is_in(place):
        raise FileNotFoundError(
            f"{path} is a folder with no {FILE_IN_RUN_FOLDER}, which a finished LoRA run has, and no "
            f"{peft_format.CONFIG}"
        )
    return peft_format.read(place)


def location_of(path: Path) -> Path:
    """The file of our format, or the folder of PEFT's, that a user means by `path`."""
    if path.name in (peft_format.CONFIG, peft_format.TENSORS):
        return path.parent.resolve()
    if (path / FILE_IN_RUN_FOLDER).is_file():
        return path.resolve() / FILE_IN_RUN_FOLDER
    return path.resolve()


class _MisfitError(ValueError):
    """Says how a model differs from the one that a file was made for."""


def _contents_of(model: Model) -> Contents:
    model = parameters.copy(model)  # A module that is used twice is then found at both paths.
    loaded = loaded_files(model)
    values = parameters.values(model)
    # A hash table or a router's bias that was drawn anew does not train, but no checkpoint has it.
    drawn = {parameters.key(path) for path in loaded.drawn if path[-1] in ("tid2eid", "bias")}
    values |= {name: value for name, value in parameters.values(model, object).items() if name in drawn}

    tensors = {name: on_host(value) for name, value in values.items()}
    for name, tensor in tensors.items():
        if name not in drawn and shards.DTYPE_NAMES.get(tensor.dtype) not in shards.FLOATS:
            raise ValueError(f"{name} is {tensor.dtype}, and the file holds only float32, bfloat16 and float16")
        check_finite(name, tensor)

    adapters = {
        name: StoredAdapter(tensors.pop(f"{name}.lora.a"), tensors.pop(f"{name}.lora.b"), linear.lora.gain)
        for name, linear in adapt.adaptable_linears(model).items()
        if linear.lora is not None
    }
    return Contents(adapters, tensors, Base(model.config.num_hidden_layers, dict(loaded.overrides)))


def _check_base(model: Model, base: Base) -> None:
    config = model.config
    if base.layers not in (None, config.num_hidden_layers):
        raise _MisfitError(f"that had {base.layers} layers, and this one has {config.num_hidden_layers}")
    if changes := overrides.differences(config, overrides.overridden(config, base.overrides)):
        settings = " and ".join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in changes.items())
        raise _MisfitError(f"that was loaded with {settings}, so give the same overrides (--set)")


def _set_adapters(model: Model, contents: Contents) -> None:
    linears = adapt.adaptable_linears(model)
    dtype = model.spec.numerics.dtype
    for name, linear in linears.items():
        stored = contents.adapters.get(name)
        if stored is None and not contents.adapts_all:
            continue
        out, width = linear.weight.shape
        if stored is None or (len(stored.b), stored.a.shape[1]) != (out, width):
            raise _MisfitError(f"it has no adapter of {out} × {width} for {name}")
        linear.lora = Adapter(jnp.asarray(stored.a, dtype), jnp.asarray(stored.b, dtype), stored.gain)
    if homeless := contents.adapters.keys() - linears.keys():
        raise _MisfitError(f"this one has no place for {min(homeless)}")


def _set_weights(model: Model, contents: Contents) -> None:
    stored = contents.weights
    adapt.unfreeze(model, [path for path in adapt.trainable_weights(model) if parameters.key(path) in stored])
    variables = {parameters.key(path): variable for path, variable in names.variables(model)}
    for name, value in stored.items():
        if name not in variables or not _can_hold(model, name, variables[name], value):
            raise _MisfitError(f"this one has no place for {name}")
        variables[name].set_value(jnp.asarray(value, variables[name].get_value().dtype))


def _can_hold(model: Model, name: str, variable: nnx.Variable, value: np.ndarray) -> bool:
    if variable.get_value().shape != value.shape:
        return False
    if name.endswith(".tid2eid"):
        return value.dtype == np.int32 and 0 <= value.min() <= value.max() < model.config.n_routed_experts
    return isinstance(variable, nnx.Param) or name.endswith(".gate.bias")
