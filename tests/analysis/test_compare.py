"""`compare` excuses scattered near misses, and nothing else."""

import dataclasses

import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.ops.routing import Routing
from tests.helpers import error

VALUES = np.random.default_rng(0).normal(size=(256, 512))


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def test_compare_gives_the_worst_element_and_the_share_outside():
    want = np.full((10, 100), 128.0)
    got = want + 1
    got[2, :4], got[7, 3] = 130, 120
    result = dsv4.compare({"a": want, "b": got}, {"a": want, "b": want})
    assert dataclasses.astuple(result) == (
        True,
        0.005,
        pytest.approx(error(got, want)),
        "['b']",
        (7, 3),
        120,
        128,
        None,
    )
    got[0, 0] = 129.01
    assert not dsv4.compare(got, want) and "DIFFERS: 0.6% outside" in str(dsv4.compare(got, want))
    assert dsv4.compare(got, want, atol=7)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_is_too_many_unless_it_is_wanted(bad):
    odd = np.r_[np.ones(999), bad]
    assert dsv4.compare(odd, odd).outside == 0
    for result in (dsv4.compare(odd, np.ones(1000)), dsv4.compare(np.ones(1000), odd)):
        assert (result.ok, result.worst) == (False, (999,))


def test_integers_are_exact_or_sets():
    got, want = np.array([[1000, 3, 5, 7]]), np.array([[3, 5, 7, 1001]])
    assert dsv4.compare(np.sort(got), want).outside == dsv4.compare(got, want, as_sets=True).outside == 0.25
    with pytest.raises(ValueError, match="shape"):
        dsv4.compare(got[0], want)


@pytest.mark.parametrize(
    ("got", "reason"),
    [
        (changed(VALUES, 3, 1e30), "too far off"),
        (changed(VALUES, (3, 5), 1e30), "too far off"),
        (changed(VALUES, (3, 5), VALUES[3, 5] + 3), "too far off"),
        (changed(VALUES, 3, 0), "too far off"),
        (changed(VALUES, 3, 1.05 * VALUES[3]), "most of row [3]"),
        (changed(VALUES, np.s_[:, 7], 1.05 * VALUES[:, 7]), "most of column 7"),
    ],
)
def test_the_share_excuses_no_wrong_row_or_column_and_no_large_error(got, reason):
    result = dsv4.compare(got, VALUES)
    assert result.outside < 0.005
    assert not result and reason in repr(result)


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_values_that_were_rounded_to_their_neighbours_are_excused(format):
    nudged = VALUES * (1 + 2e-4 * np.random.default_rng(1).normal(size=VALUES.shape))
    got, want = dsv4.quantize(nudged, format), dsv4.quantize(VALUES, format)
    assert dsv4.compare(got, want) and dsv4.compare(got, want).outside > 1e-4
    assert not dsv4.compare(got, want, outside=0)


@pytest.mark.parametrize("start", [0, 2**60])
def test_one_unequal_integer_is_too_many(start):
    want = start + np.arange(200)
    assert dsv4.compare(want, want)
    assert not dsv4.compare(changed(want, 7, start + 8), want)


PICKS = np.tile(np.arange(512), (128, 1))


def test_sets_agree_in_any_order_and_despite_a_few_ties():
    got = changed(PICKS, np.s_[:5, 40], 600)[:, ::-1]
    result = dsv4.compare(got, PICKS, as_sets=True)
    assert result and (result.worst, result.got, result.want) == ((0, 40), 600, 40)
    assert not dsv4.compare(got, PICKS, outside=0, as_sets=True)


@pytest.mark.parametrize(
    ("got", "want", "reason"),
    [
        (changed(PICKS, np.s_[:76, 40], 600), PICKS, "76 of 128 rows"),
        (changed(PICKS, np.s_[9, :8], 600 + np.arange(8)), PICKS, "row [9] differ in more members"),
        (PICKS, changed(PICKS, (9, -1), -1), "row [9] differ in size"),
        (changed(PICKS, (9, -1), -1), PICKS, "row [9] differ in size"),
        (changed(PICKS, (9, 1), 0), PICKS, "row [9] differ in size"),
        ([[0, 5, -1]], [[0, -1, -1]], "row [0] differ in size"),
    ],
)
def test_sets_are_compared_both_ways_and_row_by_row(got, want, reason):
    result = dsv4.compare(got, want, as_sets=True)
    assert not result and reason in result.reason


def test_lists_of_numbers_are_arrays():
    assert dsv4.compare([[5, 0, -1]], np.array([[0, 5, -1]]), as_sets=True)
    assert repr(dsv4.compare([1.0, 2.5], [1.0, 2.0])) in dsv4.compare.__doc__


EXPERTS = np.random.default_rng(0).random((128, 256)).argsort()[:, :6]
WEIGHTS = np.tile(np.arange(1.0, 7), (128, 1)) / 14


@pytest.mark.parametrize("pack", [Routing, lambda *both: both, lambda e, w: [WEIGHTS, {"experts": e, "weights": w}]])
def test_weights_follow_their_experts(pack):
    want = pack(EXPERTS, WEIGHTS)
    assert dsv4.compare(pack(EXPERTS[:, ::-1], WEIGHTS[:, ::-1]), want, as_sets=True)
    assert not dsv4.compare(pack(EXPERTS[:, ::-1], WEIGHTS), want, as_sets=True)
    assert not dsv4.compare(pack(EXPERTS, WEIGHTS[:, ::-1]), want, as_sets=True)


def test_a_tie_between_experts_excuses_that_tokens_weights_unless_they_are_nan():
    experts, want = changed(EXPERTS, (4, 5), 256), Routing(EXPERTS, WEIGHTS)
    assert dsv4.compare((experts, changed(WEIGHTS, 4, 0.25)), want, as_sets=True)
    assert not dsv4.compare((experts, changed(WEIGHTS, 4, np.nan)), want, as_sets=True)


@pytest.mark.parametrize(
    ("got", "want", "message"),
    [
        ({"a": 1.0}, {"b": 1.0}, "keys differ"),
        ("1", 1.0, "real numbers"),
        (1j, 1.0, "real numbers"),
        (None, 1, "0 arr"),
    ],
)
def test_what_cannot_be_compared_is_refused(got, want, message):
    with pytest.raises(ValueError, match=message):
        dsv4.compare(got, want)
