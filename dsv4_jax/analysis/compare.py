"""How close a result is to the one that was wanted."""

import dataclasses
from typing import Any

import jax
import numpy as np

from dsv4_jax import _checks
from dsv4_jax.quant.formats import Packed


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """True if the results agree. Of several arrays, it describes the one that agrees least."""

    ok: bool
    outside: float
    """The share of the elements that are outside the tolerance."""
    error: float
    """|got - want| / |want| in the L2 norm; for sets, `outside`."""
    array: str
    """Its path, if there are several."""
    worst: tuple[int, ...]
    """The element that is furthest past its tolerance, which has the values `got` and `want`."""
    got: float
    want: float

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return (
            f"{'agrees' if self.ok else 'DIFFERS'}: {100 * self.outside:.3g}% outside, error {self.error:.2g}; "
            f"worst at {self.array}{list(self.worst)}, {self.got:.5g} for {self.want:.5g}"
        )


def compare(
    got: Any, want: Any, atol: float = 1e-4, rtol: float = 1 / 128, outside: float = 0.005, *, as_sets: bool = False
) -> Comparison:
    """Arrays, or like trees of them, agree if at most the share `outside` of each is off by over `atol + rtol·|want|`.

    One NaN or infinity that is not wanted is too many. Integers must be equal; with `as_sets`, in any order along the
    last axis, as for picks and experts.
    """
    atol, rtol, outside = (_checks.number(*pair) for pair in (("atol", atol), ("rtol", rtol), ("outside", outside)))
    gots, wants = (jax.tree.leaves_with_path(tree, lambda x: isinstance(x, Packed)) for tree in (got, want))
    if len(gots) != len(wants) or not wants:
        raise ValueError(f"got has {len(gots)} arrays, and want {len(wants)}")
    pairs = zip(gots, wants, strict=True)
    each = [_of_array(jax.tree_util.keystr(path), a, b, atol, rtol, outside, as_sets) for (_, a), (path, b) in pairs]
    return max(each, key=lambda one: (not one.ok, one.outside, one.error))


def _of_array(name: str, got: Any, want: Any, atol: float, rtol: float, most: float, as_sets: bool) -> Comparison:
    got, want = (np.asarray(x.dequantize() if isinstance(x, Packed) else x) for x in (got, want))
    if got.shape != want.shape:
        raise ValueError(f"got{name} has shape {list(got.shape)}, and want{name} {list(want.shape)}")
    if not want.size:
        return Comparison(True, 0.0, 0.0, name, (), 0.0, 0.0)
    whole, got, want = want.dtype.kind in "biu", np.atleast_1d(got).astype(float), np.atleast_1d(want).astype(float)
    if whole and as_sets:
        rows = zip(want.reshape(-1, want.shape[-1]), got.reshape(-1, want.shape[-1]), strict=True)
        excess = np.reshape([np.isin(*pair, invert=True) for pair in rows], want.shape).astype(float)
        error = excess.mean()
    else:
        same, size = (got == want) | (np.isnan(got) & np.isnan(want)), np.where(np.isfinite(want), abs(want), 0)
        with np.errstate(invalid="ignore"):
            distance = np.nan_to_num(np.where(same, 0, abs(got - want)), nan=np.inf, posinf=np.inf)
        excess = distance - (0 if whole else atol + rtol * size)
        error = np.linalg.norm(distance) / max(float(np.linalg.norm(size)), 1e-30)
    share, worst = float((excess > 0).mean()), tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
    ok = share <= most and bool(excess[worst] < np.inf)
    return Comparison(ok, share, float(error), name, worst, float(got[worst]), float(want[worst]))
