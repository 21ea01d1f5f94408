"""`op.check` passes right ports, whatever their type and their order of summation, and fails every planted mistake."""

import pytest

import dsv4_jax as dsv4
from tests.analysis import kit
from tests.analysis.ports.mistakes import MISTAKES, RELEASE

MARGIN = 2
"""Each limit is at least so many times a right port's error, and each mistake is so many times past a limit."""


def test_every_op_has_mistakes_planted():
    assert {name for name, mode in MISTAKES if mode == RELEASE} == set(dsv4.goldens(kit.CONFIG))
    assert sum(map(len, MISTAKES.values())) >= 40


@pytest.mark.parametrize(("name", "mode"), MISTAKES, ids=str)
def test_right_ports_agree(name, mode):
    for float in kit.RIGHT_TYPES:
        report = kit.check(name, mode, float=float)
        assert all(case.share_of_tolerance <= 1 / MARGIN for case in report.cases.values()), report


@pytest.mark.parametrize(("name", "mode"), MISTAKES, ids=str)
def test_each_mistake_is_found(name, mode):
    cases = list(kit.op_of(name, mode)._definition.cases)

    def is_found(mistake):
        reports = (kit.check(name, mode, cases=[case], mistake=mistake).cases[case] for case in cases)
        return any(report.share_of_tolerance >= MARGIN for report in reports)

    assert [mistake for mistake in MISTAKES[name, mode] if not is_found(mistake)] == []
