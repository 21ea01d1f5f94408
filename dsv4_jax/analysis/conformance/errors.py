"""The error of each element of a port's result, as `tolerances.py` defines it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32, Integer

from dsv4_jax.analysis.conformance.tolerances import Tolerance

_BLOCK = 32
_UNDERFLOW = 1e-30
"""Differences far below this count for nothing, since hardware differs in whether it keeps subnormal floats."""
_LEAST_ELEMENTS = 4096
"""A mean is taken as if over at least so many, so that one rounding which falls the other way cannot decide it."""


class Errors(NamedTuple):
    """The errors of one array."""

    by_element: Float32[np.ndarray, "..."]
    mean: float
    remark: str | None = None
    """What is wrong where an error is infinite, if that is known."""


def of_floats(
    got: Float[np.ndarray, "..."],
    want: Float[np.ndarray, "..."],
    tolerance: Tolerance,
    before: Float[np.ndarray, "..."] | None = None,
) -> Errors:
    """Measures floats. `before` is the state that the op was given: rows that the golden leaves alone must not change.

    `got` is first rounded to the type of `want`, so a port may leave its last rounding out. A NaN or an infinity is
    right only where it is wanted. Rows that are untouched or all zero do not count towards the mean.
    """
    with np.errstate(all="ignore"):
        got = got.astype(want.dtype).astype(np.float32)
        want = want.astype(np.float32)
        is_equal = (got == want) | (np.isnan(got) & np.isnan(want))
        is_finite = np.isfinite(want)
        magnitude = np.where(is_finite, abs(want), 0)
        errors = abs(got - want) / (magnitude + _rms_around(magnitude, is_finite, tolerance.around) + _UNDERFLOW)
    errors = np.where(is_equal, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf)).astype(np.float32)

    is_counted = is_finite & magnitude.any(axis=-1, keepdims=True)
    remark = "a NaN or an infinity is not where the golden has one" if np.isinf(errors).any() else None
    if before is not None:
        is_untouched = (want == before).all(axis=-1, keepdims=True)
        is_counted &= ~is_untouched
        is_overwritten = is_untouched & ~is_equal
        errors[is_overwritten] = np.inf
        remark = "state is overwritten that must stay as it was" if is_overwritten.any() else remark
    return Errors(errors, float(errors.sum(dtype=np.float64)) / max(int(is_counted.sum()), _LEAST_ELEMENTS), remark)


def _rms_around(magnitude: np.ndarray, is_finite: Bool[np.ndarray, "..."], around: str) -> np.ndarray:
    width = magnitude.shape[-1]
    size = {"element": 1, "block": np.gcd(width, _BLOCK), "row": width, "array": magnitude.size}[around]
    squares = np.square(magnitude, dtype=np.float64).reshape(-1, size).sum(axis=1)
    counts = np.maximum(is_finite.reshape(-1, size).sum(axis=1), 1)
    return np.repeat(np.sqrt(squares / counts).astype(np.float32), size).reshape(magnitude.shape)


def of_choice(
    got: Integer[np.ndarray, "tokens k"], want: Integer[np.ndarray, "tokens k"], scores: Float32[np.ndarray, "tokens n"]
) -> Errors:
    """Measures sets of places. The errors have the shape of `scores`, and are 0 where the two sets agree.

    Two right programs may rank nearly equal scores differently. So the error of a place that is in one set alone is the
    distance of its score from the k-th best. No rounding changes how many are chosen, or which of equal scores wins.
    """
    errors = np.zeros(scores.shape, np.float32)
    remark = None
    for token in np.flatnonzero((np.sort(got, axis=1) != np.sort(want, axis=1)).any(axis=1)):
        chosen = got[token][got[token] != -1]
        wanted = want[token][want[token] != -1]
        if fault := _fault_of_set(chosen, wanted, scores[token]):
            errors[token] = np.inf
            remark = remark or fault
            continue
        added = np.setdiff1d(chosen, wanted)
        dropped = np.setdiff1d(wanted, chosen)
        swapped = np.concatenate([added, dropped])
        row = scores[token].astype(np.float64)
        kth_best = row[wanted].min()
        rms = np.sqrt(np.mean(np.square(row[np.isfinite(row)])))
        errors[token, swapped] = abs(row[swapped] - kth_best) / (abs(kth_best) + rms + _UNDERFLOW)
        if (is_tied := np.isin(row[added], row[dropped])).any():
            errors[token, added[is_tied]] = np.inf
            remark = remark or "of exactly equal scores, a later one is chosen over an earlier one"
    return Errors(errors, float(errors.sum(dtype=np.float64)) / max(want.size, _LEAST_ELEMENTS), remark)


def _fault_of_set(chosen: np.ndarray, wanted: np.ndarray, scores: Float32[np.ndarray, " n"]) -> str | None:
    if not np.isin(chosen, np.flatnonzero(scores > -np.inf)).all():
        return "an index is chosen that the token does not see"
    if len(np.unique(chosen)) < len(chosen):
        return "an index is chosen twice"
    if len(chosen) != len(wanted):
        return f"the number of chosen indices is {len(chosen)}, and not {len(wanted)}"
    return None


def in_order_of(
    values: Float[np.ndarray, "tokens k"],
    members: Integer[np.ndarray, "tokens k"],
    wanted_values: Float[np.ndarray, "tokens k"],
    wanted_members: Integer[np.ndarray, "tokens k"],
) -> Float[np.ndarray, "tokens k"]:
    """Puts a value for each member of a set in the order of the wanted set.

    A row whose sets differ gets the wanted values and so is judged as a set alone, since one swapped expert changes the
    sum that scales all weights.
    """
    places = np.take_along_axis(members.argsort(axis=1), wanted_members.argsort(axis=1).argsort(axis=1), axis=1)
    is_same_set = (np.take_along_axis(members, places, axis=1) == wanted_members).all(axis=1, keepdims=True)
    return np.where(is_same_set, np.take_along_axis(values, places, axis=1), wanted_values)
