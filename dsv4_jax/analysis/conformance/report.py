"""What checking a port returns: for each case and each result, how far off it is, and where."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float32

from dsv4_jax import _checks
from dsv4_jax.analysis.conformance.errors import Errors
from dsv4_jax.analysis.conformance.tolerances import Tolerance

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_RUNS_SHOWN = 6


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class OutputReport:
    """How one array of a port's result compares with the golden's. It is true if they agree.

    Attributes:
        name: The array's, such as "lse".
        largest: The largest error of an element.
        mean: The mean error.
        tolerance: Its `largest` and `mean` are the limits of those two.
        where: For each axis by name, the places along it at which some element is off. It is empty if they agree.
        errors: The error of each element, or None if they agree. For a choice, it has a column for each candidate.
        remark: What kind of mistake it is, if that is known.
    """

    name: str
    largest: float
    mean: float
    tolerance: Tolerance
    where: Mapping[str, list[int]] = dataclasses.field(default_factory=dict)
    errors: Float32[np.ndarray, "..."] | None = None
    remark: str | None = None

    @staticmethod
    def of(name: str, axes: Sequence[str], measured: Errors, tolerance: Tolerance) -> "OutputReport":
        """Applies a tolerance to the errors of an array whose axes have these names."""
        errors = measured.by_element
        report = OutputReport(name, float(errors.max(initial=0)), measured.mean, tolerance)
        if report:
            return report
        is_off = errors > tolerance.largest
        remark = measured.remark
        # If the errors within their limit make up most of a mean that is too large, the few others would mislead.
        if report.mean > tolerance.mean and errors[~is_off].sum() > errors[is_off].sum():
            is_off = errors > tolerance.mean
            remark = remark or "many errors are small, as when a rounding is missing, added or misplaced"
        where = {}
        for axis, axis_name in enumerate(axes):
            other_axes = tuple(other for other in range(errors.ndim) if other != axis)
            where[axis_name] = np.flatnonzero(is_off.any(axis=other_axes)).tolist()
        return dataclasses.replace(report, where=where, errors=errors, remark=remark)

    @property
    def share_of_tolerance(self) -> float:
        """The greater of the two errors, each divided by its limit. Up to 1, the arrays agree."""
        shares = [0.0]
        for error, limit in ((self.largest, self.tolerance.largest), (self.mean, self.tolerance.mean)):
            if error > 0:
                shares.append(error / limit if limit else np.inf)
        return max(shares)

    def __bool__(self) -> bool:
        return self.share_of_tolerance <= 1

    def __repr__(self) -> str:
        largest = _beside_limit(self.largest, self.tolerance.largest)
        measures = f"largest error {largest}, mean {_beside_limit(self.mean, self.tolerance.mean)}"
        if self.errors is None:
            return f"{self.name} agrees: {measures}"
        places = zip(self.where.items(), self.errors.shape, strict=True)
        where = "; ".join(f"{axis} {_runs(indices, length)}" for (axis, indices), length in places)
        return f"{self.name} is off at {where}: {measures}" + (f"; {self.remark}" if self.remark else "")


def _beside_limit(error: float, limit: float) -> str:
    return f"{error:.2g} ({'OVER the limit' if error > limit else 'limit'} {limit:.2g})"


def _runs(indices: Sequence[int], length: int) -> str:
    """Writes places along an axis as in "0, 4-7"."""
    if len(indices) == length > 1:
        return "all"
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:_MOST_RUNS_SHOWN])
    return text if len(runs) <= _MOST_RUNS_SHOWN else f"{text}, … ({len(indices)} of {length})"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CaseReport:
    """How a port did on one case. It is true if all of its results agree.

    Attributes:
        name: The case's.
        outputs: An `OutputReport` for each of the op's results, by name.
        failure: Why there are none: the port raised, or its result has the wrong form.
        exception: What the port raised, with its traceback.
    """

    name: str
    outputs: Mapping[str, OutputReport] = dataclasses.field(default_factory=dict)
    failure: str | None = None
    exception: Exception | None = None

    @property
    def share_of_tolerance(self) -> float:
        """The greatest `share_of_tolerance` of its outputs, or infinity after a failure."""
        return np.inf if self.failure else max(output.share_of_tolerance for output in self.outputs.values())

    def __bool__(self) -> bool:
        return self.share_of_tolerance <= 1

    def __repr__(self) -> str:
        if self.failure:
            return f"{self.name}: {self.failure}"
        return "\n".join(f"{self.name}: {output}" for output in self.outputs.values() if bool(output) == bool(self))


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    """What `op.check` returns. It is true if every case agrees, and printing it says what is off and where.

    Attributes:
        op: The op's name.
        cases: A `CaseReport` for each case, by name.
    """

    op: str
    cases: Mapping[str, CaseReport]

    @property
    def failed(self) -> list[str]:
        """The names of the cases that differ."""
        return [name for name, case in self.cases.items() if not case]

    def __bool__(self) -> bool:
        return not self.failed

    def __repr__(self) -> str:
        if self:
            lines = [
                f"{self.op} agrees in {len(self.cases)} of {len(self.cases)} cases.",
                *map(repr, self.cases.values()),
            ]
        else:
            lines = [f"{self.op} DIFFERS in {len(self.failed)} of {len(self.cases)} cases: {', '.join(self.failed)}."]
            lines += [repr(self.cases[name]) for name in self.failed]
            if agreeing := [name for name, case in self.cases.items() if case]:
                lines.append(f"It agrees in {', '.join(agreeing)}.")
        return "\n".join(lines).replace("\n", "\n  ")

    def plot(self, case: str | None = None) -> "Figure":
        """Draws how much of its tolerance each case uses and, beside that, where one case is off.

        Args:
            case: The case whose errors are drawn by row and channel. The default is the first that differs.

        Returns:
            The matplotlib figure.

        Example:
            >>> op.check(port).plot().savefig("report.png")
        """
        from dsv4_jax.analysis.conformance.report_plot import draw  # matplotlib takes a while to import.

        if case is not None:
            _checks.one_of("case", case, self.cases)
        shares = {name: report.share_of_tolerance for name, report in self.cases.items()}
        for name in self.failed if case is None else [case]:
            for output in self.cases[name].outputs.values():
                if output.errors is not None:
                    return draw(self.op, shares, f"{name}: {output.name}", output.errors, list(output.where))
        return draw(self.op, shares)
