"""Measures the two sides of each tolerance: `python -m tests.analysis.margins [PRESET]`.

It prints the table of docs/numerics.md. The right side is the largest error of the right NumPy ports, on the hard cases
and on what the demo model computes for a text. The wrong side is the planted mistake that passes its tolerance by the
least, among those that this tolerance finds best.
"""

import collections
import inspect
import sys
import textwrap

import jax.numpy as jnp

import dsv4_jax as dsv4
from dsv4_jax.analysis.conformance import solving
from dsv4_jax.analysis.conformance.arguments import checked_inputs
from dsv4_jax.analysis.conformance.judge import judge
from dsv4_jax.analysis.conformance.libraries import copy_into
from dsv4_jax.analysis.goldens import definitions
from dsv4_jax.analysis.vectors import capture
from tests.analysis import kit, ports
from tests.analysis.ports.machine import Machine
from tests.analysis.ports.mistakes import BACKWARD_MISTAKES, MISTAKES

PLANTED = [
    *((kit.check, name, mode, mistakes) for (name, mode), mistakes in MISTAKES.items()),
    *((kit.check_gradients, name, mode, mistakes) for (name, mode), mistakes in BACKWARD_MISTAKES.items()),
]


def right_ports_on_the_hard_cases(config):
    for check, name, mode, _ in PLANTED:
        for float in kit.RIGHT_TYPES:
            yield from check(name, mode, config, float=float).cases.values()


def right_ports_on_a_text(numerics):
    """A trained model's attention is sharper than that of random inputs, and its positions are not chosen."""
    model = dsv4.load("demo", numerics)
    config = model.config
    tokens = dsv4.Tokenizer(model).encode(inspect.getsource(textwrap))[: config.max_position_embeddings]
    ops = definitions(config, numerics, None)
    for name, case, given in capture.captured_cases(model, jnp.array(tokens), capture.first_of_each_kind(config), ops):
        inputs = checked_inputs(name, ops[name], given)
        expected = solving.solve(ops[name], inputs)
        for float in kit.RIGHT_TYPES:
            port = ports.port(name, Machine(config, numerics, float=float))
            yield judge(case, port(**{key: copy_into("numpy", x) for key, x in inputs.items()}), expected)


def wrong_ports(config):
    """For each mistake, the output that shows it best. A result of the wrong shape needs no tolerance."""
    for check, name, mode, mistakes in PLANTED:
        for mistake in mistakes:
            cases = check(name, mode, config, mistake=mistake).cases.values()
            if not any(case.failure for case in cases):
                outputs = [output for case in cases for output in case.outputs.values()]
                yield max(outputs, key=lambda output: output.share_of_tolerance), f"`{name}`: {mistake}"


def main(config):
    right = collections.defaultdict(list)
    for case in (
        *right_ports_on_the_hard_cases(config),
        *right_ports_on_a_text("release"),
        *right_ports_on_a_text("exact"),
    ):
        assert case.failure is None, case
        for output in case.outputs.values():
            right[output.tolerance].append(output)
    wrong = collections.defaultdict(list)
    for output, mistake in wrong_ports(config):
        wrong[output.tolerance].append((output, mistake))

    print("| Tolerance | Limits | Worst right port | Nearest wrong port | Its mistake |\n|---|---|---|---|---|")
    for tolerance, outputs in right.items():
        largest = max(output.largest for output in outputs)
        mean = max(output.mean for output in outputs)
        row = [tolerance.name, f"{tolerance.largest:.1e}, {tolerance.mean:.1e}", f"{largest:.1e}, {mean:.1e}", "", ""]
        if wrong[tolerance]:
            nearest, mistake = min(wrong[tolerance], key=lambda pair: pair[0].share_of_tolerance)
            row[3:] = f"{nearest.largest:.1e}, {nearest.mean:.1e}", mistake
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main(dsv4.Config.preset(sys.argv[1]) if sys.argv[1:] else kit.CONFIG)
