"""Rounds a model's weights to the release's formats."""

import dataclasses

import jax
import jax.core
import jax.numpy as jnp

from dsv4_jax.checkpoint import names
from dsv4_jax.layers.linear import Linear
from dsv4_jax.layers.spec import Spec
from dsv4_jax.model import Model
from dsv4_jax.parallel.sharding import shard_params
from dsv4_jax.quant import formats
from dsv4_jax.quant.numerics import MODES, RELEASE


def pack(model: Model) -> Model:
    """Rounds every weight to the type that DeepSeek's release has for it: FP8, FP4, bfloat16 or float32.

    Pack a model before you save it for another engine, or hand it to an `Engine` that holds packed weights. A `qat`
    model computes the same afterwards. Any other loses what the formats cannot hold, which for a merged LoRA update can
    be most of it, so compare the two losses.

    Args:
        model: in any numerics. It stays as it is.

    Returns:
        A model in `release` numerics, or in `mxfp8` if `model` is, on the same devices. It shares the arrays that
        needed no rounding. Adapters stay adapters, and modules of your own stay as they are.

    Example:
        >>> dsv4.save(dsv4.pack(dsv4.merge_lora(adapted)), "for-vllm")
    """
    if not isinstance(model, Model):
        raise ValueError(f"pack takes a Model, got {type(model).__name__}")
    model = jax.tree.map(lambda array: array, model)  # New modules, with the same arrays.
    for path, linear in names.linears(model):
        if not linear.is_packed:
            linear.hold_packed(quantize_weight(path, linear))
    if model.spec.numerics.dtype != RELEASE.dtype:
        _cast_to_bfloat16(model)
    if not model.spec.numerics.packed:
        _switch_to_release_numerics(model)
    return shard_params(model, model.spec.mesh)


def quantize_weight(path: names.Path, linear: Linear) -> formats.Packed:
    """The codes and scales of the unpacked `linear` at `path`."""
    weight = linear.weight.get_value()
    if not isinstance(weight, jax.core.Tracer) and not _is_finite(weight):  # FP4 has no NaN, and would hide it.
        raise ValueError(f"{names.name_of((*path, 'weight')).format('*')} is not finite, and cannot be quantized")
    return formats.quantize(weight, linear.format)


@jax.jit
def _is_finite(weight: jax.Array) -> jax.Array:
    return jnp.isfinite(weight).all()


def _cast_to_bfloat16(model: Model) -> None:
    """Casts the adapters, and the weights that a release has in bfloat16. mHC, sinks and biases stay float32."""
    released = names.release_layout(model.config).tensors
    for path, variable in names.variables(model):
        if "lora" in path or (path in released and released[path].dtype == jnp.bfloat16):
            variable.set_value(variable.get_value().astype(jnp.bfloat16))


def _switch_to_release_numerics(model: Model) -> None:
    """Gives every module the spec of a model in `release`. An `index_format` that was asked for stays."""
    old = model.spec.numerics
    numerics = RELEASE if old.index == MODES[old.name].index else dataclasses.replace(RELEASE, index=old.index)
    for _, module in names.modules(model):
        for name, value in list(vars(module).items()):
            if isinstance(value, Spec):
                setattr(module, name, dataclasses.replace(value, numerics=numerics, frozen_experts=False))
