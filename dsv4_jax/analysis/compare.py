"""Whether a result agrees with the one that was wanted.

Two correct programs that sum in different orders now and then round a value to the neighbouring FP8 or FP4 number, or
break a near tie the other way. `compare` excuses a small share of such scattered near misses, and nothing else.
"""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float64, Integer, PyTree

from dsv4_jax import _checks
from dsv4_jax.quant.formats import Packed

_LEAST_COLUMN = 16
"""In a shorter column, chance alone can put most elements outside."""
_SHARE_OF_ROWS_WITH_A_TIE = 1 / 8
"""A row of hundreds of picks has far more chances of a near tie than one element has of a miss."""


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It is true if the results agree. Of several arrays, it describes the worst."""

    ok: bool
    outside: float
    """The share of the elements that are outside the tolerance."""
    error: float
    """|got - want| / |want| in the L2 norm. For sets, it is `outside`."""
    array: str
    """The array's path, if there are several."""
    worst: tuple[int, ...]
    """The index of the element that is furthest past its tolerance, which has the values `got` and `want`."""
    got: float
    want: float
    reason: str | None = None
    """Why they differ, or None if they agree."""

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        text = (
            f"{'agrees' if self.ok else 'DIFFERS'}: {100 * self.outside:.3g}% outside, error {self.error:.2g}; "
            f"worst at {self.array}{list(self.worst)}, {self.got:.5g} for {self.want:.5g}"
        )
        return text if self.reason is None else f"{text}; {self.reason}"


def compare(
    got: PyTree,
    want: PyTree,
    atol: float = 1e-4,
    rtol: float = 1 / 128,
    outside: float = 0.005,
    *,
    as_sets: bool = False,
) -> Comparison:
    """Compares two arrays, or two like trees of arrays.

    Floats agree if each element is within `atol + rtol·|want|`, but for at most the share `outside` of near misses.
    A near miss is at most one step of FP4 further off. A row or a column that mostly misses is not excused, and neither
    is a NaN or an infinity that is not wanted. Integers must be equal.

    Args:
        got: The result to check: arrays of JAX, NumPy or torch, packed arrays, or nested lists of numbers.
        want: The right result.
        atol: The absolute tolerance.
        rtol: The relative tolerance. The default is one step of bfloat16.
        outside: The share of each array that may be near misses. With 0, none is excused.
        as_sets: Whether each row of integers is a set in any order, as picks and experts are, with -1 for none. Two
            sets must have the same size, and a near miss is a member that was swapped for another. Floats of the same
            shape that follow the integers, as a routing's weights do, are matched member by member.

    Returns:
        A `Comparison`, which is true if they agree.

    Example:
        >>> compare([1.0, 2.5], [1.0, 2.0])
        DIFFERS: 50% outside, error 0.22; worst at [1], 2.5 for 2; more than 0.5% is outside
    """
    tolerance = _Tolerance(
        _checks.number("atol", atol), _checks.number("rtol", rtol), _checks.number("outside", outside)
    )
    comparisons = []
    previous = None
    for pair in _pair_arrays(got, want):
        if pair.want.size == 0:
            comparison = Comparison(True, 0.0, 0.0, pair.name, (), 0.0, 0.0)
        elif pair.holds_integers:
            comparison = _compare_sets(pair, tolerance.outside) if as_sets else _compare_integers(pair)
        elif as_sets and previous is not None and _are_weights_of(pair, previous):
            comparison = _compare_floats(_follow_members(pair, previous), tolerance)
        else:
            comparison = _compare_floats(pair, tolerance)
        comparisons.append(comparison)
        previous = pair
    return max(comparisons, key=lambda comparison: (not comparison.ok, comparison.outside, comparison.error))


class _Tolerance(NamedTuple):
    atol: float
    rtol: float
    outside: float


# From trees to pairs of arrays.


class _Pair(NamedTuple):
    """Two arrays of one shape, with at least one axis, and where in the tree they are."""

    path: jax.tree_util.KeyPath
    got: np.ndarray
    want: np.ndarray

    @property
    def name(self) -> str:
        return jax.tree_util.keystr(self.path)

    @property
    def holds_integers(self) -> bool:
        return self.want.dtype.kind in "biu"


def _pair_arrays(got: PyTree, want: PyTree) -> list[_Pair]:
    """Pairs the trees' arrays in order, so that a plain tuple can stand for a named one."""
    got_leaves = jax.tree.leaves_with_path(got, is_leaf=_is_one_array)
    want_leaves = jax.tree.leaves_with_path(want, is_leaf=_is_one_array)
    if len(got_leaves) != len(want_leaves) or not want_leaves:
        raise ValueError(f"got has {len(got_leaves)} arrays, and want {len(want_leaves)}")
    pairs = []
    for (got_path, got_leaf), (path, want_leaf) in zip(got_leaves, want_leaves, strict=True):
        got_name = f"got{jax.tree_util.keystr(got_path)}"
        want_name = f"want{jax.tree_util.keystr(path)}"
        if _dict_keys(got_path) and _dict_keys(path) and _dict_keys(got_path) != _dict_keys(path):
            raise ValueError(f"the keys differ: {got_name} stands where {want_name} does")
        got_array = _to_numpy(got_name, got_leaf)
        want_array = _to_numpy(want_name, want_leaf)
        if got_array.shape != want_array.shape:
            raise ValueError(f"{got_name} has shape {list(got_array.shape)}, and {want_name} {list(want_array.shape)}")
        pairs.append(_Pair(path, np.atleast_1d(got_array), np.atleast_1d(want_array)))
    return pairs


def _is_one_array(node: Any) -> bool:
    """JAX would take a packed array, or a list of numbers, for a tree."""
    return isinstance(node, Packed) or _list_shape(node) is not None


def _list_shape(node: Any) -> tuple[int, ...] | None:
    """The shape of nested lists of numbers, or None if `node` is anything else or they are ragged."""
    if not isinstance(node, list) or not node:
        return None
    if all(isinstance(item, numbers.Real) for item in node):
        return (len(node),)
    shapes = {_list_shape(item) for item in node}
    inner = shapes.pop()
    return None if inner is None or shapes else (len(node), *inner)


def _dict_keys(path: jax.tree_util.KeyPath) -> list[Any]:
    return [step.key for step in path if isinstance(step, jax.tree_util.DictKey)]


def _to_numpy(name: str, leaf: Any) -> np.ndarray:
    return np.asarray(leaf.dequantize() if isinstance(leaf, Packed) else _checks.real_array(name, leaf))


def _describe(pair: _Pair, excess: np.ndarray, error: float, reason: str | None) -> Comparison:
    """`excess` is above 0 for the elements that are outside, and largest for the worst."""
    worst = tuple(int(index) for index in np.unravel_index(excess.argmax(), excess.shape))
    share = float((excess > 0).mean())
    got = float(pair.got[worst])
    want = float(pair.want[worst])
    return Comparison(reason is None, share, error, pair.name, worst, got, want, reason)


def _relative_error(distance: np.ndarray, magnitude: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(distance)) / max(float(np.linalg.norm(magnitude)), 1e-30)


def _too_many(outside: float) -> str:
    return f"more than {100 * outside:.3g}% is outside"


# Floats.


def _compare_floats(pair: _Pair, tolerance: _Tolerance) -> Comparison:
    got = pair.got.astype(np.float64)
    want = pair.want.astype(np.float64)
    magnitude = np.where(np.isfinite(want), abs(want), 0)
    distance = _distance(got, want)
    excess = distance - (tolerance.atol + tolerance.rtol * magnitude)
    is_outside = excess > 0

    if is_outside.mean() > tolerance.outside:
        reason = _too_many(tolerance.outside)
    elif (excess > _fp4_step(magnitude)).any():
        reason = "an element is too far off for a rounding"
    else:
        reason = _wrong_line(is_outside, most=max(0.5, tolerance.outside))
    return _describe(pair, excess, _relative_error(distance, magnitude), reason)


def _distance(got: Float64[np.ndarray, "..."], want: Float64[np.ndarray, "..."]) -> Float64[np.ndarray, "..."]:
    """|got - want|. A NaN or an infinity is at 0 from its like, and infinitely far from anything else."""
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    with np.errstate(invalid="ignore", over="ignore"):
        return np.nan_to_num(np.where(same, 0, abs(got - want)), nan=np.inf, posinf=np.inf)


def _fp4_step(magnitude: Float64[np.ndarray, "... n"]) -> Float64[np.ndarray, "... n"]:
    """The most that another rounding moves a value in FP4, the coarsest format.

    A large code moves by half of itself, from 4 to 6. A small one moves by 0.5, in a block whose largest is at least 3.
    """
    return np.maximum(magnitude / 2, magnitude.max(axis=-1, keepdims=True) / 6)


def _wrong_line(is_outside: Bool[np.ndarray, "... n"], most: float) -> str | None:
    """Names a row or a column in which the misses are not scattered, but more than the share `most`."""
    if is_outside.ndim < 2:
        return None
    width = is_outside.shape[-1]
    wrong_rows = np.argwhere(is_outside.sum(axis=-1) > max(most * width, 1))
    if len(wrong_rows):
        return f"most of row {wrong_rows[0].tolist()} is outside"
    as_matrix = is_outside.reshape(-1, width)
    wrong_columns = np.flatnonzero(as_matrix.mean(axis=0) > most)
    if len(as_matrix) >= _LEAST_COLUMN and len(wrong_columns):
        return f"most of column {wrong_columns[0]} is outside"
    return None


# Integers, and sets of them.


def _compare_integers(pair: _Pair) -> Comparison:
    want = pair.want.astype(np.float64)
    distance = _distance(pair.got.astype(np.float64), want)
    unequal = pair.got != pair.want  # Exact also where float64 is not.
    excess = np.where(unequal, np.maximum(distance, 1), 0)
    reason = "integers must be equal" if unequal.any() else None
    return _describe(pair, excess, _relative_error(distance, want), reason)


def _compare_sets(pair: _Pair, outside: float) -> Comparison:
    width = pair.want.shape[-1]
    got = pair.got.reshape(-1, width)
    want = pair.want.reshape(-1, width)
    # Each member of `want` is shown beside its match, and one that has none beside a member of `got` that has none.
    matched = np.take_along_axis(got, _match_members(got, want), axis=1)
    is_swapped = matched != want
    swaps = is_swapped.sum(axis=1)
    rows_with_swaps = np.count_nonzero(swaps)

    def first_row(is_wrong: Bool[np.ndarray, " rows"]) -> list[int]:
        return [int(index) for index in np.unravel_index(is_wrong.argmax(), pair.want.shape[:-1] or (1,))]

    other_size = ((got >= 0).sum(axis=1) != (want >= 0).sum(axis=1)) | (_distinct(got) != _distinct(want))
    too_many_swaps = swaps > math.ceil(outside * width)
    if other_size.any():  # No tie changes how many are chosen.
        reason = f"the sets in row {first_row(other_size)} differ in size"
    elif is_swapped.mean() > outside:
        reason = _too_many(outside)
    elif too_many_swaps.any():
        reason = f"the sets in row {first_row(too_many_swaps)} differ in more members than ties explain"
    elif rows_with_swaps > math.ceil(max(outside, _SHARE_OF_ROWS_WITH_A_TIE) * len(want)):
        reason = f"the sets differ in {rows_with_swaps} of {len(want)} rows, which is more than ties explain"
    else:
        reason = None
    shown = pair._replace(got=matched.reshape(pair.want.shape))
    return _describe(shown, is_swapped.reshape(pair.want.shape), float(is_swapped.mean()), reason)


def _distinct(sets: Integer[np.ndarray, "rows k"]) -> Integer[np.ndarray, " rows"]:
    """How many different members each row has, without its -1s."""
    ordered = np.sort(sets.astype(np.float64), axis=1)
    is_new = np.diff(ordered, axis=1, prepend=-1) != 0
    return (is_new & (ordered >= 0)).sum(axis=1)


def _match_members(
    got: Integer[np.ndarray, "rows k"], want: Integer[np.ndarray, "rows k"]
) -> Integer[np.ndarray, "rows k"]:
    """For each place in `want`, a place in the same row of `got`: that of an equal member, or else one left over."""
    places = np.empty(want.shape, np.intp)
    np.put_along_axis(places, want.argsort(axis=1, kind="stable"), got.argsort(axis=1, kind="stable"), axis=1)
    # That is right where the sets are equal. In the others, members past the first difference are out of step.
    for row in np.flatnonzero((np.take_along_axis(got, places, axis=1) != want).any(axis=1)):
        _, in_got, in_want = np.intersect1d(got[row], want[row], return_indices=True)
        got_left = np.setdiff1d(np.arange(want.shape[1]), in_got)
        want_left = np.setdiff1d(np.arange(want.shape[1]), in_want)
        places[row, in_want] = in_got
        places[row, want_left[want[row, want_left].argsort()]] = got_left[got[row, got_left].argsort()]
    return places


def _are_weights_of(floats: _Pair, sets: _Pair) -> bool:
    are_siblings = floats.path[:-1] == sets.path[:-1]
    return sets.holds_integers and are_siblings and floats.want.shape == sets.want.shape


def _follow_members(weights: _Pair, sets: _Pair) -> _Pair:
    """Puts the weights of `got` in the order of the members of `want`.

    A row whose sets differ is judged as a set alone, since a swapped expert changes the sum that scales all weights.
    """
    width = sets.want.shape[-1]
    places = _match_members(sets.got.reshape(-1, width), sets.want.reshape(-1, width)).reshape(sets.want.shape)
    reordered = np.take_along_axis(weights.got, places, axis=-1).astype(np.float64)
    sets_differ = (np.take_along_axis(sets.got, places, axis=-1) != sets.want).any(axis=-1, keepdims=True)
    is_excused = sets_differ & np.isfinite(reordered)
    return weights._replace(got=np.where(is_excused, weights.want.astype(np.float64), reordered))
