"""LoRA: small trained matrices beside frozen weights, and their file.

The file is safetensors, with `<linear>.lora.a` and `<linear>.lora.b` for each adapted linear, and the parameters of
any modules of the user's own under their paths. Its metadata has `dsv4_lora`, the format's version, and `gain`.
"""

import math
import os
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsv4_jax import _checks
from dsv4_jax.checkpoint import atomic, files, names, shards
from dsv4_jax.layers.linear import Adaptable, Adapter, Frozen, Linear, normal
from dsv4_jax.layers.module import Module
from dsv4_jax.model import Model
from dsv4_jax.ops.common import einsum
from dsv4_jax.parallel.processes import on_host, writing
from dsv4_jax.parallel.sharding import shard_params
from dsv4_jax.quant import formats
from dsv4_jax.training import parameters

FILE_IN_RUN_FOLDER = "adapters.safetensors"
_VERSION = "1"


class _FrozenByLora(Frozen):
    """A parameter that is frozen for as long as the model has adapters."""


def add_lora(model: Model, rank: int = 16, *, rngs: nnx.Rngs, alpha: float | None = None) -> Model:
    """Freezes a model's weights, and gives its linears adapters: W becomes W + alpha / rank · b a.

    Adapters go on the linears of attention, the compressors, the indexer, the shared expert and the MTP layer. The
    routed experts and the routers get none. Modules of your own are not frozen: they train beside the adapters.

    Args:
        model: has no adapters. It stays as it is.
        rank: of each adapter, from 1 to 1024.
        rngs: draws each `a`. Each `b` starts as zeros.
        alpha: the default is `rank`.

    Returns:
        A model that shares the arrays of `model`, and computes the same until it is trained.

    Example:
        >>> adapted = dsv4.add_lora(dsv4.load("demo"), rank=8, rngs=nnx.Rngs(0))
    """
    rank = _checks.integer("rank", rank, 1, 1024)
    gain = 1.0 if alpha is None else _checks.number("alpha", alpha) / rank
    if not isinstance(rngs, nnx.Rngs):
        raise ValueError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {type(rngs).__name__}")
    model = _frozen_copy(model)
    dtype = model.spec.numerics.dtype
    for linear in _adaptable_linears(model).values():
        out, width = linear.weight.shape
        a = jnp.asarray(normal(rngs, (rank, width), width**-0.5), dtype)
        b = jnp.asarray(np.zeros((out, rank)), dtype)
        linear.lora = Adapter(a, b, gain)
    return shard_params(model, model.spec.mesh)


def merge_lora(model: Model) -> Model:
    """Adds the adapters to their weights.

    FP8 is too coarse for an update of a few percent, so each adapted linear is held in bfloat16 afterwards, or in
    float32 in `exact` numerics. Its input is rounded as before. `pack` rounds it to FP8, for other engines.

    Args:
        model: has adapters. It stays as it is.

    Returns:
        A model with the same numerics and no adapters, which shares the other arrays of `model`.

    Example:
        >>> dsv4.save(dsv4.merge_lora(state.model), "merged")
    """
    _check_adapters(model, expected=True)
    model = parameters.copy(model)
    dtype = model.spec.numerics.dtype
    for linear in _adaptable_linears(model).values():
        if linear.lora is None:  # It was swapped in after `add_lora`.
            continue
        if isinstance(linear, Linear):
            linear.hold_unpacked(_merged(linear.matrix, linear.lora).astype(dtype))
        else:
            linear.weight.set_value(_merged(linear.weight[...], linear.lora).astype(dtype))
        linear.lora = None
    _change_variable_type(model, _FrozenByLora, nnx.Param)
    return shard_params(model, model.spec.mesh)


def save_lora(model: Model, file: str | os.PathLike[str]) -> None:
    """Writes what trains in a model with adapters: those, and the parameters of any modules of your own.

    Args:
        model: has adapters.
        file: is replaced once the new one is whole.

    Example:
        >>> dsv4.save_lora(state.model, "adapters.safetensors")
    """
    _check_adapters(model, expected=True)
    path = files.user_path(file)
    if path.is_dir():
        raise ValueError(f"{file} is a folder: give a file, such as {path / FILE_IN_RUN_FOLDER}")
    model = parameters.copy(model)  # A module that is used twice is then found at both paths.
    gain = _common_gain(model)
    values = {name: on_host(value) for name, value in parameters.values(model).items()}
    adapter_names = {f"{name}.lora.{matrix}" for name in _adaptable_linears(model) for matrix in ("a", "b")}
    readable = adapter_names.union(_user_parameters(model))
    for name, value in values.items():
        if name not in readable:
            raise ValueError(f"{name} trains, but is no adapter: swap parts of a model in before add_lora")
        if shards.DTYPE_NAMES.get(value.dtype) not in shards.FLOATS:
            raise ValueError(f"{name} is {value.dtype}, and the file holds only float32, bfloat16 and float16")
        _check_finite(name, value)
    tensors = {name: shards.TensorType(value.shape, value.dtype) for name, value in values.items()}
    with writing(model.spec.mesh) as is_writer:
        if is_writer:
            with atomic.replacing(path) as new:
                shards.write(new, tensors, values.values(), dsv4_lora=_VERSION, gain=repr(gain))


def load_lora(model: Model, file: str | os.PathLike[str]) -> Model:
    """Gives a model the adapters that `save_lora` wrote.

    Args:
        model: has no adapters, and has the sizes of the model that the file was made for, and the same modules of
            your own. It stays as it is.
        file: the file, or the folder of the run that wrote it.

    Returns:
        A model as from `add_lora`, with the file's values.

    Example:
        >>> adapted = dsv4.load_lora(dsv4.load("demo"), "run/adapters.safetensors")
    """
    model = _frozen_copy(model)
    path = _adapter_file(file)
    unread, metadata = shards.read_with_metadata(path)
    gain = _read_gain(path, metadata)
    dtype = model.spec.numerics.dtype

    def take(name: str, dtype: DTypeLike) -> Array:
        entry = unread.pop(name)
        if entry.dtype not in shards.FLOATS:
            raise ValueError(f"{name} in {path} is {entry.dtype}, and must be {' or '.join(shards.FLOATS)}")
        value = shards.read_tensor(entry)
        _check_finite(f"{name} in {path}", value)
        return jnp.asarray(value, dtype)

    for name, linear in _adaptable_linears(model).items():
        out, width = linear.weight.shape
        a = unread.get(f"{name}.lora.a")
        b = unread.get(f"{name}.lora.b")
        if not (a and b and a.shape[1:] == (width,) and b.shape == (out, a.shape[0])):
            raise ValueError(f"{path} was made for another model: it has no adapter of {out} × {width} for {name}")
        linear.lora = Adapter(take(f"{name}.lora.a", dtype), take(f"{name}.lora.b", dtype), gain)
    for name, variable in _user_parameters(model).items():
        held = variable.get_value()
        if name in unread and unread[name].shape == held.shape:
            variable.set_value(take(name, held.dtype))
    if unread:
        raise ValueError(f"{path} was made for another model: this one has no place for {min(unread)}")
    return shard_params(model, model.spec.mesh)


def _adaptable_linears(model: Model) -> dict[str, Adaptable]:
    """The linears that get an adapter, by name."""
    return {
        parameters.key(path): module
        for path, module in names.modules(model)
        if isinstance(module, Adaptable) and path[0] in ("layers", "mtp") and not names.is_stack(path)
    }


def _user_parameters(model: Model) -> dict[str, nnx.Variable]:
    """The parameters that belong to modules of the user's own, by name."""
    ours = {path for path, module in names.modules(model) if isinstance(module, Module)}
    return {
        parameters.key(path): variable
        for path, variable in names.variables(model)
        if isinstance(variable, nnx.Param) and path[:-1] not in ours
    }


def _check_adapters(model: Model, expected: bool) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"expected a Model, got {type(model).__name__}")
    has_adapters = bool(parameters.adapters(model))
    if expected and not has_adapters:
        raise ValueError("the model has no adapters")
    if has_adapters and not expected:
        raise ValueError("the model has adapters already: merge_lora first")


def _frozen_copy(model: Model) -> Model:
    """A copy that shares the arrays of `model`, and in which only modules of the user's own have parameters."""
    _check_adapters(model, expected=False)
    model = parameters.copy(model)
    _change_variable_type(model, nnx.Param, _FrozenByLora)
    return model


def _change_variable_type(model: Model, old: type[nnx.Variable], new: type[nnx.Variable]) -> None:
    """Changes variables of type `old` to `new`, in place, but for those of the user's own modules."""
    for _, module in names.modules(model):
        if isinstance(module, Module):
            for name, variable in list(vars(module).items()):
                if isinstance(variable, old):
                    setattr(module, name, new(variable.get_value()))


@jax.jit
def _merged(weight: formats.Packed | Float[Array, "out in"], adapter: Adapter) -> Float[Array, "out in"]:
    """W + gain · b a, in float32."""
    return formats.dequantize(weight, jnp.float32) + adapter.gain * einsum("or,ri->oi", adapter.b[...], adapter.a[...])


def _common_gain(model: Model) -> float:
    """The gain of the adapters. `load_lora` expects one on every linear, and the file has room for one gain."""
    gains = set()
    for name, linear in _adaptable_linears(model).items():
        if linear.lora is None:
            raise ValueError(f"{name} has no adapter: swap parts of a model in before add_lora")
        gains.add(linear.lora.gain)
    if len(gains) > 1:
        raise ValueError(f"the adapters have the gains {sorted(gains)}, and the file has room for one")
    return gains.pop()


def _check_finite(name: str, value: np.ndarray) -> None:
    if not np.isfinite(value).all():
        raise ValueError(f"{name} holds NaN or infinity")


def _adapter_file(file_or_run_folder: str | os.PathLike[str]) -> Path:
    path = files.user_path(file_or_run_folder)
    if path.is_dir():
        if not (path / FILE_IN_RUN_FOLDER).is_file():
            raise FileNotFoundError(f"{path} is a folder with no {FILE_IN_RUN_FOLDER}, which a finished LoRA run has")
        return path / FILE_IN_RUN_FOLDER
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    return path


def _read_gain(path: Path, metadata: Mapping[str, str]) -> float:
    """The gain of a file of adapters, if this version can read the file."""
    version = metadata.get("dsv4_lora")
    if version is None:
        raise ValueError(f"{path} was not written by save_lora")
    if version != _VERSION:
        raise ValueError(f"{path} has format {version}: upgrade dsv4-jax")
    text = metadata.get("gain", "1")
    try:
        gain = float(text)
    except (ValueError, TypeError):
        gain = math.nan
    if not math.isfinite(gain):
        raise ValueError(f"the gain in {path} must be a finite number, got {text!r}")
    return gain
