"""The ops and the ports that the tests of the conformance kit share, so that each golden compiles and runs once."""

import dataclasses
import functools

import numpy as np

import dsv4_jax as dsv4
from dsv4_jax.analysis.conformance import gradients, solving
from dsv4_jax.analysis.conformance.libraries import copy_into
from dsv4_jax.analysis.conformance.report import Report
from dsv4_jax.config.config import bundled
from tests.analysis import ports
from tests.analysis.ports import backward
from tests.analysis.ports.machine import Machine
from tests.analysis.ports.mistakes import RELEASE

# The demo's sizes, but with YaRN, positions past 2^16, and several blocks along each axis of a weight.
CONFIG = dataclasses.replace(
    dsv4.Config.read(bundled("demo/config.json")),
    max_position_embeddings=2**16 + 2**12,
    original_seq_len=2**12,
    rope_factor=16.0,
    q_lora_rank=384,
    n_routed_experts=6,
    num_experts_per_tok=3,
)
RIGHT_TYPES = (np.float64, np.float32)


@functools.cache
def op_of(name, mode=RELEASE, config=CONFIG):
    op = dsv4.goldens(config, mode.numerics, mode.index_format)[name]
    return op if mode.rounds_rows else op.before_rounding()


def check(name, mode=RELEASE, config=CONFIG, cases=None, **options):
    """The report on the NumPy port, with these options of its `Machine`."""
    machine = Machine(config, *mode, **options)
    report = op_of(name, mode, config).check(ports.port(name, machine), arrays="numpy", cases=cases)
    for case in report.cases.values():
        if case.exception is not None:  # A planted mistake must show in the numbers.
            raise case.exception
    return report


@functools.cache
def _with_gradients(name, mode, config):
    """For each case of the first case's shape: its inputs, cotangents, and the golden's gradients."""
    definition = op_of(name, mode, config)._definition
    cases = op_of(name, mode, config).cases()
    shapes = {case: [x.shape for x in inputs.values()] for case, inputs in cases.items()}
    solved = {}
    for case, inputs in cases.items():
        if shapes[case] == next(iter(shapes.values())):
            cotangents = gradients.draw_cotangents(solving.golden_results(definition, inputs))
            solved[case] = inputs, cotangents, gradients.pull_back(definition, "xla", inputs, cotangents)
    return solved


def check_gradients(name, mode=RELEASE, config=CONFIG, **options):
    """The report on the NumPy port of the op's gradients."""
    machine = Machine(config, *mode, **options)
    reports = {}
    for case, (inputs, cotangents, want) in _with_gradients(name, mode, config).items():
        given = inputs | {f"d_{key}": cotangent for key, cotangent in cotangents.items()}
        got = machine.call(getattr(backward, name), {key: copy_into("numpy", x) for key, x in given.items()})
        reports[case] = gradients.judge_gradients(case, op_of(name, mode, config)._definition, got, want)
    return Report(name, reports)
