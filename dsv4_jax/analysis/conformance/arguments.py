"""Brings an op's inputs into the types that the model gives it, and refuses wrong ones by name."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsv4_jax import _checks
from dsv4_jax.analysis.conformance import libraries
from dsv4_jax.analysis.conformance.definition import Definition, Inputs, Parameter
from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import Packed


def checked_inputs(op: str, definition: Definition, given: Mapping[str, Any]) -> Inputs:
    """Returns the inputs as JAX arrays of the op's own types, or raises a ValueError that names the one at fault."""
    parameters = definition.parameters
    if given.keys() != parameters.keys():
        raise ValueError(f"{op} takes {', '.join(parameters)}; got {', '.join(given) or 'nothing'}")
    arrays = {name: libraries.as_array(name, given[name]) for name in parameters}
    lengths = dict(definition.fixed_axes)
    for name, parameter in parameters.items():
        _check_axes(name, arrays[name].shape, parameter.axes.split(), lengths)
    _check_integers(definition, arrays, lengths)
    return {name: _in_own_type(name, arrays[name], parameter) for name, parameter in parameters.items()}


def _in_own_type(name: str, value: Any, parameter: Parameter) -> Array | Packed:
    if not isinstance(value, Packed):
        array = jnp.asarray(value, parameter.dtype)
        return array if parameter.format is None else formats.quantize(array, parameter.format)
    packed = Packed(jnp.asarray(value.codes), jnp.asarray(value.scales), value.format)
    if parameter.format is None:
        return packed if parameter.is_weight else packed.dequantize(parameter.dtype)
    if packed.format != parameter.format:
        raise ValueError(f"{name} must be packed in {parameter.format}, got {packed.format}")
    return packed


def _check_axes(name: str, shape: tuple[int, ...], axes: list[str], lengths: dict[str, int]) -> None:
    """Also records in `lengths` those of the axes that no earlier input had."""
    described = f"{name} must have shape [{', '.join(axes)}]"
    named = list(shape)
    if "..." in axes and len(shape) >= len(axes) - 1:
        start = axes.index("...")
        del named[start : start + len(shape) - len(axes) + 1]
        axes = [axis for axis in axes if axis != "..."]
    if len(named) != len(axes) or 0 in shape:
        raise ValueError(f"{described} and not be empty, got {list(shape)}")
    for axis, length in zip(axes, named, strict=True):
        if lengths.setdefault(axis, length) != length:
            raise ValueError(f"{described} with {axis} = {lengths[axis]}, got {list(shape)}")


def _check_integers(definition: Definition, arrays: Inputs, lengths: Mapping[str, int]) -> None:
    """A kernel would read out of bounds. Values that are being traced cannot be checked."""
    parameters = {name: p for name, p in definition.parameters.items() if jnp.issubdtype(p.dtype, jnp.integer)}
    for name in parameters:
        if isinstance(arrays[name], Packed) or not jnp.issubdtype(arrays[name].dtype, jnp.integer):
            raise ValueError(f"{name} must hold integers, got {getattr(arrays[name], 'dtype', 'a packed array')}")
    on_host = _checks.on_host(*(arrays[name] for name in parameters))
    if on_host is None:
        return
    values = dict(zip(parameters, on_host, strict=True))
    for name, parameter in parameters.items():
        if parameter.indexes:
            check_range(name, values[name], -1, lengths[parameter.indexes] - 1)
        if parameter.counts:
            check_range(name, values[name], 0, lengths[parameter.counts])
    definition.check_values(values, lengths)


def check_range(name: str, values: np.ndarray, least: int, most: int) -> None:
    """Raises a ValueError unless all values lie from `least` to `most`."""
    for extreme in (values.min(), values.max()):
        _checks.integer(f"each of {name}", int(extreme), least, most)
