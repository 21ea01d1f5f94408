"""Measures the two sides of each tolerance: `python -m tests.analysis.margins [CONFIG]`.

It prints the table of docs/numerics.md. The right side is the largest error of the right NumPy ports on any case. The
wrong side is the planted mistake that passes its tolerance by the least, among those that this tolerance finds best.
"""

import collections
import sys

import dsv4_jax as dsv4
from tests.analysis import kit
from tests.analysis.ports.mistakes import BACKWARD_MISTAKES, MISTAKES


def outputs_of(report):
    return [output for case in report.cases.values() for output in case.outputs.values()]


def main(config):
    right = collections.defaultdict(list)
    wrong = collections.defaultdict(list)
    forward = [(kit.check, *item) for item in MISTAKES.items()]
    backward = [(kit.check_gradients, *item) for item in BACKWARD_MISTAKES.items()]
    for check, (name, mode), mistakes in forward + backward:
        for float in kit.RIGHT_TYPES:
            for output in outputs_of(check(name, mode, config, float=float)):
                right[output.tolerance].append((output, f"{name} in {mode}"))
        for mistake in mistakes:
            if outputs := outputs_of(check(name, mode, config, mistake=mistake)):
                telling = max(outputs, key=lambda output: output.share_of_tolerance)
                wrong[telling.tolerance].append((telling, f"`{name}`: {mistake}"))

    print("| Tolerance | Limits | Worst right port | Nearest wrong port | Its mistake |\n|---|---|---|---|---|")
    for tolerance, measured in right.items():
        largest = max(output.largest for output, _ in measured)
        mean = max(output.mean for output, _ in measured)
        row = [tolerance.name, f"{tolerance.largest:g}, {tolerance.mean:g}", f"{largest:.1e}, {mean:.1e}", "", ""]
        if wrong[tolerance]:
            nearest, mistake = min(wrong[tolerance], key=lambda pair: pair[0].share_of_tolerance)
            row[3:] = f"{nearest.largest:.1e}, {nearest.mean:.1e}", mistake
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main(dsv4.Config.preset(sys.argv[1]) if sys.argv[1:] else kit.CONFIG)
