"""Judges a port's results on one case."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from dsv4_jax.analysis.conformance import errors, libraries
from dsv4_jax.analysis.conformance.definition import Output
from dsv4_jax.analysis.conformance.report import CaseReport, OutputReport


class Expected(NamedTuple):
    """What the golden gave for one case, and all else that judging needs."""

    outputs: Mapping[str, Output]
    results: Mapping[str, np.ndarray]
    """By the names of `outputs`, dequantized."""
    state: Mapping[str, np.ndarray]
    """The inputs that have those names too, dequantized."""
    scores: np.ndarray | None
    """`Definition.scores`, if an output is a choice."""


def judge(case: str, result: Any, expected: Expected) -> CaseReport:
    """Compares what a port returned with what is expected. A result of the wrong form fails, and does not raise."""
    try:
        got = {name: _checked(name, value, expected) for name, value in by_name(result, list(expected.outputs)).items()}
    except ValueError as error:
        return CaseReport(case, failure=str(error))
    return CaseReport(case, {name: _judge_output(name, got, expected) for name in expected.outputs})


def by_name(result: Any, names: list[str]) -> dict[str, Any]:
    """Names the arrays of a result: one array, several in order, or a mapping that has their names."""
    if isinstance(result, Mapping):
        if missing := [name for name in names if name not in result]:
            raise ValueError(f"the result lacks {', '.join(missing)}")
        return {name: result[name] for name in names}
    is_several = isinstance(result, tuple) or (isinstance(result, list) and len(names) > 1)
    arrays = result if is_several else [result]
    if len(arrays) != len(names):
        raise ValueError(f"the op gives {', '.join(names)}, and the port gave {len(arrays)} of these {len(names)}")
    return dict(zip(names, arrays, strict=True))


def _checked(name: str, value: Any, expected: Expected) -> np.ndarray:
    array = libraries.values_of(libraries.as_array(name, value))
    shape = expected.results[name].shape
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(array.shape)}")
    if expected.outputs[name].is_choice and not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, got {array.dtype}")
    return array


def _judge_output(name: str, got: Mapping[str, np.ndarray], expected: Expected) -> OutputReport:
    output = expected.outputs[name]
    want = expected.results[name]
    if want.size == 0:
        measured = errors.Errors(np.zeros(want.shape, np.float32), 0.0)
    elif output.is_choice:
        assert expected.scores is not None
        measured = errors.of_choice(got[name], want, expected.scores)
    elif output.follows:
        ordered = errors.in_order_of(got[name], got[output.follows], want, expected.results[output.follows])
        measured = errors.of_floats(ordered, want, output.tolerance)
    else:
        measured = errors.of_floats(got[name], want, output.tolerance, expected.state.get(name))
    return OutputReport.of(name, _axis_names(output.axes, want.ndim), measured, output.tolerance)


def _axis_names(axes: str, count: int) -> list[str]:
    """Numbers the axes that "..." stands for."""
    names = axes.split()
    if "..." in names:
        start = names.index("...")
        names[start : start + 1] = [f"axis {start + place}:" for place in range(count - len(names) + 1)]
    return names
