"""Draws an op's inputs, runs it, and gathers what a port is judged against."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsv4_jax import _device
from dsv4_jax.analysis.conformance import libraries
from dsv4_jax.analysis.conformance.arguments import checked_inputs
from dsv4_jax.analysis.conformance.definition import Case, Definition, Inputs
from dsv4_jax.analysis.conformance.judge import Expected, by_name
from dsv4_jax.analysis.conformance.random_inputs import RandomInputs
from dsv4_jax.quant.formats import Packed


def drawn(op: str, definition: Definition, draw: Case, seed: int) -> Inputs:
    """Returns the inputs that `draw` makes from a seed, in the op's own types."""
    random = RandomInputs(seed, what=f"the input of {op}")
    inputs = draw(random)
    if not definition.numerics.packed:  # Weights are drawn packed, and a byte of FP4 becomes 8 of float32.
        random.reserve(8 * _device.bytes_of([x.codes for x in inputs.values() if isinstance(x, Packed)]))
    return checked_inputs(op, definition, inputs)


def hard_case(op: str, definition: Definition, case: str) -> Inputs:
    """Returns the inputs of one hard case. Its name is its seed, so that a new case changes no other."""
    return drawn(op, definition, definition.cases[case], seed=zlib.crc32(case.encode()))


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(definition: Definition, backend: str, inputs: Inputs) -> Any:
    """Runs an op on inputs that `checked_inputs` gave."""
    return definition.run(backend, **inputs)


def golden_results(definition: Definition, inputs: Inputs) -> dict[str, Array | Packed]:
    """Returns the golden's results by name."""
    return by_name(run(definition, "xla", inputs), list(definition.outputs))


def scores_of(definition: Definition, inputs: Inputs) -> np.ndarray | None:
    """Returns `Definition.scores` if the op makes a choice, and else None."""
    makes_choice = any(output.is_choice for output in definition.outputs.values())
    return np.asarray(_scores(definition, inputs)) if makes_choice else None


@functools.partial(jax.jit, static_argnums=0)
def _scores(definition: Definition, inputs: Inputs) -> Array:
    return definition.scores(**inputs).astype(jnp.float32)


def expected_of(
    definition: Definition, inputs: Inputs, results: Mapping[str, Any], scores: np.ndarray | None
) -> Expected:
    """Gathers what a port is judged against, given the golden's results and scores for these inputs."""
    outputs = definition.outputs
    state = {name: libraries.values_of(inputs[name]) for name, output in outputs.items() if output.is_state}
    return Expected(outputs, {name: libraries.values_of(results[name]) for name in outputs}, state, scores)


def solve(definition: Definition, inputs: Inputs) -> Expected:
    """Runs the golden on inputs that `checked_inputs` gave, and gathers what a port is judged against."""
    return expected_of(definition, inputs, golden_results(definition, inputs), scores_of(definition, inputs))
