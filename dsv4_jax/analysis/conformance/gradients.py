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
from dsv4_jax.analysis.conformance.judge import Expected, by_name, judge
from dsv4_jax.analysis.conformance.report import CaseReport
from dsv4_jax.quant.formats import Packed


def differentiable(inputs: Inputs) -> list[str]:
    """The names of the inputs that have a gradient: all floats that are not packed."""
    return [name for name, x in inputs.items() if not isinstance(x, Packed) and jnp.issubdtype(x.dtype, jnp.floating)]


def draw_cotangents(results: Mapping[str, Any], seed: int = 0) -> dict[str, np.ndarray]:
    """Draws a cotangent from N(0, 1) for each result of floats, in its type."""
    rng = np.random.default_rng(seed)
    return {
        name: rng.standard_normal(results[name].shape).astype(results[name].dtype)
        for name in differentiable(dict(results))
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def pull_back(definition: Definition, backend: str, inputs: Inputs, cotangents: Mapping[str, Any]) -> dict[str, Array]:
    """Returns the gradients of Σ cotangent · result over the results that have a cotangent, by input."""

    def run(varied: Inputs) -> dict[str, Array]:
        results = by_name(definition.run(backend, **inputs | varied), list(definition.outputs))
        return {name: results[name] for name in cotangents}

    _, pullback = jax.vjp(run, {name: inputs[name] for name in differentiable(inputs)})
    (gradients,) = pullback(dict(cotangents))
    return gradients


def judge_gradients(case: str, definition: Definition, got: Mapping[str, Any], want: Mapping[str, Any]) -> CaseReport:
    """Judges the gradients that `want` has. In the report, that of the input `x` is called `gradients.x`."""

    def renamed[T](by_input: Mapping[str, T]) -> dict[str, T]:
        return {f"gradients.{name}": value for name, value in by_input.items()}

    tolerance = tolerances.by_type(definition.numerics, definition.gradient_tolerance, tolerances.FLOAT32_GRADIENT)
    outputs = {name: Output(definition.parameters[name].axes, tolerance) for name in want}
    wanted = {name: np.asarray(gradient) for name, gradient in want.items()}
    return judge(case, renamed(got), Expected(renamed(outputs), renamed(wanted), state={}, scores=None))
