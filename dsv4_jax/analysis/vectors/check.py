"""Judges the results that a port has written for test vectors. No golden runs: the vectors hold what is wanted."""

import dataclasses
from collections.abc import Collection, Iterator
from pathlib import Path

from dsv4_jax import _checks
from dsv4_jax.analysis.conformance import gradients, solving
from dsv4_jax.analysis.conformance.judge import judge
from dsv4_jax.analysis.conformance.report import CaseReport, Report
from dsv4_jax.analysis.vectors import files
from dsv4_jax.quant import named
from dsv4_jax.quant.formats import Packed


def check_results(vectors: Path, results: Path, ops: Collection[str], needs_gradients: bool) -> Iterator[Report]:
    """Yields a report for each op.

    Args:
        vectors: The folder that `write_vectors` wrote.
        results: The port's, with a file of the same path for each vector. One that is missing or damaged differs.
        ops: The ops to judge. If there are none, all that have vectors are.
        needs_gradients: Whether a result must have all of its vector's gradients. Those that it has are always judged.
    """
    for folder in (vectors, results):
        if not folder.is_dir():
            raise FileNotFoundError(f"there is no folder {folder}")
    if vectors.samefile(results):
        raise ValueError(f"{results} holds the vectors themselves: give the folder that the port wrote")
    found = {op.name: cases for op in sorted(vectors.iterdir()) if (cases := sorted(op.glob("*" + files.SUFFIX)))}
    found = {op: cases for op, cases in found.items() if not op.startswith(".")}
    if not found:
        raise ValueError(f"{vectors} holds no test vectors, which are named as in OP/CASE{files.SUFFIX}")
    for op in ops:
        _checks.one_of(f"each op, to have vectors in {vectors},", op, found)
    for op in ops or found:
        yield Report(
            op, {file.stem: _check_case(file, results / op / file.name, needs_gradients) for file in found[op]}
        )


def _check_case(vector_file: Path, result_file: Path, needs_gradients: bool) -> CaseReport:
    op, settings, tensors = files.read(vector_file)
    definition = settings.definitions()[op]
    inputs = files.part(tensors, "inputs")
    required = [f"inputs.{name}" for name in definition.parameters] + [f"outputs.{name}" for name in definition.outputs]
    if any(output.is_choice for output in definition.outputs.values()):
        required.append("scores")
    if missing := [name for name in required if name not in tensors]:
        raise ValueError(f"{vector_file} is damaged: it lacks {', '.join(missing)}")
    wanted_gradients = files.part(tensors, "gradients")
    if needs_gradients and definition.has_gradient and not wanted_gradients:
        raise ValueError(f"{vector_file} was written without gradients")

    case = vector_file.stem
    if not result_file.is_file():
        return CaseReport(case, failure=f"there is no file {result_file}")
    try:
        format_names = {name: named.name_of(x.format) for name, x in tensors.items() if isinstance(x, Packed)}
        got = files.read_tensors(result_file, format_names)
    except ValueError as error:
        return CaseReport(case, failure=str(error))
    if missing := [f"outputs.{name}" for name in definition.outputs if f"outputs.{name}" not in got]:
        return CaseReport(
            case, failure=f"{result_file} lacks {', '.join(missing)}, and has {', '.join(got) or 'nothing'}"
        )
    expected = solving.expected_of(definition, inputs, files.part(tensors, "outputs"), tensors.get("scores"))
    report = judge(case, files.part(got, "outputs"), expected)

    got_gradients = files.part(got, "gradients")
    if unknown := sorted(got_gradients.keys() - wanted_gradients.keys()):
        return CaseReport(case, failure=f"the vector has no gradient of {', '.join(unknown)}")
    judged = wanted_gradients if needs_gradients else {name: wanted_gradients[name] for name in got_gradients}
    if report.failure or not judged:
        return report
    of_gradients = gradients.judge_gradients(case, definition, got_gradients, judged)
    return dataclasses.replace(of_gradients, outputs={**report.outputs, **of_gradients.outputs})
