"""LoRA: small trained matrices beside frozen weights, and their file.

The file is safetensors, with `<linear>.lora.a` and `<linear>.lora.b` for each adapted linear, and in its metadata
`dsv4_lora`, the format's version, and `gain`.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from dsv4_jax import _checks
from dsv4_jax.checkpoint import names, shards
from dsv4_jax.checkpoint.atomic import replacing
from dsv4_jax.layers.linear import Adaptable, Adapter, Frozen, Linear, normal, stored_scales
from dsv4_jax.model import Model
from dsv4_jax.ops.common import einsum
from dsv4_jax.parallel.mesh import shard_params
from dsv4_jax.parallel.processes import on_host, writing
from dsv4_jax.quant import formats
from dsv4_jax.training import parameters

_VERSION = "1"


class _Held(Frozen):
    """A parameter that is frozen while the model has adapters."""


def _linears(model: Model) -> Iterator[tuple[str, Any]]:
    """Those of attention, the compressors, the indexer, the shared expert and the MTP projections."""
    for path, node in list(nnx.iter_graph(model)):
        if isinstance(node, Adaptable) and path[0] in ("layers", "mtp") and not names.is_stack(path):
            yield parameters.key(path), node


def _copy(model: Model, adapted: bool) -> Model:
    if not isinstance(model, Model):
        raise ValueError(f"expected a Model, got {type(model).__name__}")
    if bool(parameters.adapters(model)) != adapted:
        raise ValueError("the model has no adapters" if adapted else "the model has adapters already: merge_lora first")
    return parameters.copy(model)


def _retype(model: Model, old: type, new: type) -> None:
    for _, module in list(nnx.iter_graph(model)):
        for name, variable in list(vars(module).items()) if isinstance(module, nnx.Module) else ():
            if isinstance(variable, old):
                setattr(module, name, new(variable.get_value()))


def _with_adapters(model: Model, gain: float, make: Callable[[str, int, int], tuple[Any, Any]]) -> Model:
    model = _copy(model, adapted=False)
    _retype(model, nnx.Param, _Held)
    for name, linear in _linears(model):
        a, b = (jnp.asarray(x, model.spec.numerics.dtype) for x in make(name, *linear.weight.shape))
        linear.lora = Adapter(a, b, gain)
    return shard_params(model, model.spec.mesh)


def add_lora(model: Model, rank: int = 16, *, rngs: nnx.Rngs, alpha: float | None = None) -> Model:
    """A model that shares the weights of `model`, computes the same, and has adapters as its only parameters.

    An adapter adds `alpha / rank · b a`. `alpha` is `rank` unless given. The routed experts and the routers get none.
    """
    rank = _checks.integer("rank", rank, 1, 1024)
    gain = 1.0 if alpha is None else _checks.number("alpha", alpha) / rank
    return _with_adapters(
        model, gain, lambda _, out, width: (normal(rngs, (rank, width), width**-0.5), np.zeros((out, rank)))
    )


def merge_lora(model: Model) -> Model:
    """Adds the adapters to the weights. Rounding to FP8 again can lose a small update: compare the two losses."""
    model = _copy(model, adapted=True)
    for _, linear in _linears(model):
        adapter, weight = linear.lora, linear.matrix if isinstance(linear, Linear) else linear.weight[...]
        merged = formats.dequantize(weight, jnp.float32) + adapter.gain * einsum(
            "or,ri->oi", adapter.b[...], adapter.a[...]
        )
        if isinstance(weight, formats.Packed):
            packed = formats.quantize(merged, weight.format)
            merged = packed.codes
            linear.scale.set_value(stored_scales(model.config, packed.scales))
        linear.weight.set_value(merged.astype(linear.weight.get_value().dtype))
        linear.lora = None
    _retype(model, _Held, nnx.Param)
    return shard_params(model, model.spec.mesh)


def save_lora(model: Model, file: str | os.PathLike[str]) -> None:
    """Writes the adapters alone."""
    adapter = parameters.adapters(_copy(model, adapted=True))[0]
    values: dict[str, Array] = parameters.values(model)
    tensors = {name: (value.shape, value.dtype) for name, value in values.items()}
    data = [on_host(value) for value in values.values()]
    with writing(model.spec.mesh) as here:
        if here:
            with replacing(Path(file).expanduser()) as new:
                shards.write(new, tensors, data, dsv4_lora=_VERSION, gain=repr(adapter.gain))


def load_lora(model: Model, file: str | os.PathLike[str]) -> Model:
    """`model` with the adapters of `file`, which must have been made for a model of the same sizes."""
    entries, metadata = shards.read_with_metadata(Path(file).expanduser())
    if (version := metadata.get("dsv4_lora")) != _VERSION:
        what = "was not written by save_lora" if version is None else f"has format {version}: upgrade dsv4-jax"
        raise ValueError(f"{file} {what}")

    def read(name: str, out: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        a, b = (entries.pop(f"{name}.lora.{part}", None) for part in "ab")
        if not (a and b and a.shape[1:] == (width,) and b.shape == (out, a.shape[0])):
            raise ValueError(f"{file} was made for another model: it has no adapter of {out} × {width} for {name}")
        return shards.read([a])[0], shards.read([b])[0]

    model = _with_adapters(model, float(metadata.get("gain", 1)), read)
    if entries:
        raise ValueError(f"{file} was made for another model: this one has no place for {min(entries)}")
    return model
