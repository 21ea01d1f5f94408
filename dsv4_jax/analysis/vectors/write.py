"""Makes test vectors: runs the goldens on some cases, and stores all that goes in and comes out."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dsv4_jax.analysis.conformance import gradients, solving
from dsv4_jax.analysis.conformance.arguments import checked_inputs
from dsv4_jax.analysis.conformance.definition import Inputs
from dsv4_jax.analysis.vectors import files
from dsv4_jax.analysis.vectors.files import Settings, Vector


class NamedCase(NamedTuple):
    op: str
    name: str
    inputs: Inputs


def hard_cases(settings: Settings, ops: Collection[str]) -> Iterator[NamedCase]:
    """Draws the hard cases of these ops, one at a time."""
    definitions = settings.definitions()
    for op in ops:
        for name in definitions[op].cases:
            yield NamedCase(op, name, solving.hard_case(op, definitions[op], name))


def write_vectors(folder: Path, settings: Settings, cases: Iterable[NamedCase], with_gradients: bool) -> Iterator[Path]:
    """Writes a file for each case, and yields its path."""
    definitions = settings.definitions()
    for op, name, given in cases:
        definition = definitions[op]
        inputs = checked_inputs(op, definition, given)
        parts = dict(inputs=inputs, outputs=solving.golden_results(definition, inputs))
        if with_gradients and definition.has_gradient:
            parts["cotangents"] = gradients.draw_cotangents(parts["outputs"])
            parts["gradients"] = gradients.pull_back(definition, "xla", inputs, parts["cotangents"])
        tensors = {f"{part}.{key}": value for part, arrays in parts.items() for key, value in arrays.items()}
        if (scores := solving.scores_of(definition, inputs)) is not None:
            tensors["scores"] = scores
        file = folder / op / (name + files.SUFFIX)
        files.write(file, Vector(op, settings, tensors))
        yield file
