"""The picture of a port's report."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float32
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_LEAST_SHARE = 1e-3
_MOST_SHARE = 1e3
_LEAST_ERROR = 1e-4
_MOST_ROWS = 128
_MOST_COLUMNS = 256
"""A picture with more would have fewer pixels than cells, and could lose the one that is off."""


def draw(
    op: str,
    shares: Mapping[str, float],
    title: str = "",
    errors: Float32[np.ndarray, "..."] | None = None,
    axes: Sequence[str] = (),
) -> Figure:
    """Draws each case's share of its tolerance and, if there are any, the errors of one array with these axes."""
    panels = 1 if errors is None else 2
    figure = pyplot.figure(figsize=(5 * panels, 3.4), layout="constrained")
    _bars(figure.add_subplot(1, panels, 1), op, shares)
    if errors is not None:
        _heatmap(figure.add_subplot(1, panels, 2), title, errors, axes)
    return figure


def _bars(ax: Axes, op: str, shares: Mapping[str, float]) -> None:
    lengths = np.clip(list(shares.values()), _LEAST_SHARE, _MOST_SHARE)
    ax.barh(list(shares), lengths, color=["tab:red" if length > 1 else "tab:green" for length in lengths])
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(title=op, xscale="log", xlim=(_LEAST_SHARE / 2, _MOST_SHARE), xlabel="error / tolerance")
    ax.invert_yaxis()


def _heatmap(ax: Axes, title: str, errors: Float32[np.ndarray, "..."], axes: Sequence[str]) -> None:
    """The first axis runs down and the last across. Each cell shows the largest error that it covers."""
    matrix = errors[None] if errors.ndim == 1 else errors.max(axis=tuple(range(1, errors.ndim - 1)))
    rows, columns = matrix.shape
    for axis, most in enumerate((_MOST_ROWS, _MOST_COLUMNS)):
        length = matrix.shape[axis]
        matrix = np.maximum.reduceat(matrix, np.arange(0, length, math.ceil(length / most)), axis=axis)
    image = ax.imshow(
        np.clip(matrix, _LEAST_ERROR, 1),
        norm="log",
        vmin=_LEAST_ERROR,
        vmax=1,
        cmap="Reds",
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
    )
    ax.figure.colorbar(image, label="error")
    ax.set(title=title, xlabel=axes[-1], ylabel=axes[0] if errors.ndim > 1 else "")
    ax.locator_params(integer=True)
