"""The ops and the ports that the tests of the conformance kit share, so that each golden compiles and runs once."""

import dataclasses
import functools

import numpy as np

import dsv4_jax as dsv4
from dsv4_jax.config.config import bundled
from tests.analysis import ports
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
