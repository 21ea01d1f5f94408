"""An op's gradients, as further results to judge a port on."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsv4_jax.analysis.conformance import tolerances
from dsv4_jax.analysis.conformance.definition import Definition, Inputs, Output
from dsv4_jax.analysis.conformance.judge import by_name
from dsv4_jax.quant.formats import Packed

PREFIX = "d_"
"""The gradient of the input `x` is the result `d_x`."""


def differentiable(inputs: Inputs) -> list[str]:
    """The names of the inputs that have a gradient: all floats that are not packed."""
    return [name for name, x in inputs.items() if not isinstance(x, Packed) and jnp.issubdtype(x.dtype, jnp.floating)]


def outputs_of(definition: Definition, inputs: Inputs) -> dict[str, Output]:
    """Describes the gradients, under their names."""
    tolerance = tolerances.of_gradients(definition.numerics)
    return {PREFIX + name: Output(definition.parameters[name].axes, tolerance) for name in differentiable(inputs)}


def draw_cotangents(results: Mapping[str, Any], seed: int = 0) -> dict[str, np.ndarray]:
    """Draws a cotangent from N(0, 1) for each result of floats, in its type."""
    rng = np.random.default_rng(seed)
    return {
        name: rng.standard_normal(results[name].shape).astype(results[name].dtype)
        for name in differentiable(dict(results))
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def pull_back(definition: Definition, backend: str, inputs: Inputs, cotangents: Mapping[str, Any]) -> dict[str, Array]:
    """Returns the gradients of Σ cotangent · result over the results that have a cotangent, under their names."""

    def run(varied: Inputs) -> dict[str, Array]:
        results = by_name(definition.run(backend, **inputs | varied), list(definition.outputs))
        return {name: results[name] for name in cotangents}

    _, pullback = jax.vjp(run, {name: inputs[name] for name in differentiable(inputs)})
    (gradients,) = pullback(dict(cotangents))
    return {PREFIX + name: gradient for name, gradient in gradients.items()}
