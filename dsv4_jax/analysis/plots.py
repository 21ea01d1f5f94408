"""A picture of each thing that `inspect` gives. Each function here draws one on the axes, and returns its title."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from dsv4_jax import _checks
from dsv4_jax.ops.mhc import Mix
from dsv4_jax.ops.routing import Routing

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot(seen: Mapping[int, Mapping[str, Any]], name: str, layer: int, ax: "Axes | None" = None) -> "Axes":
    """Draws one of a layer's intermediates.

    Args:
        seen: The second result of `inspect`.
        name: Which intermediate, such as "attention_mass". `inspect` must have been asked for it.
        layer: The layer's number.
        ax: The matplotlib axes to draw on. By default they are those of a new figure.

    Returns:
        The axes.

    Example:
        >>> _, seen = dsv4.inspect(model, tokens, ["picks"], layers=[1])
        >>> plot(seen, "picks", 1).figure.savefig("picks.png")
    """
    from matplotlib import pyplot  # It takes a while to import.

    _checks.one_of("layer", layer, seen)
    _checks.one_of(f"for layer {layer}, name", name, seen[layer])
    if ax is None:
        _, ax = pyplot.subplots(figsize=(7, 3.2), layout="constrained")
    title = _PLOTS[name](ax, seen[layer][name])
    ax.set_title(f"Layer {layer}: {title}")
    return ax


def _heatmap(ax: "Axes", values: ArrayLike, xlabel: str, ylabel: str, unit: str, **imshow_options: Any) -> None:
    """Draws a matrix with its first axis across. One that is empty, as before the first group ends, is left blank."""
    matrix = np.asarray(values, np.float32).T
    if matrix.size == 0:
        matrix = np.full((1, 1), np.nan)
    image = ax.imshow(matrix, aspect="auto", origin="lower", interpolation="nearest", **imshow_options)
    ax.figure.colorbar(image, label=unit)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.locator_params(integer=True)


def _legend_beside(ax: "Axes") -> None:
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _gates(ax: "Axes", gates: ArrayLike) -> str:
    _heatmap(ax, gates, "group", "token, oldest first", "share, mean over channels", vmin=0)
    return "what each token gives to its group's row"


def _index_scores(ax: "Axes", scores: ArrayLike) -> str:
    _heatmap(ax, scores, "token", "group", "score")
    return "index scores"


def _index_target(ax: "Axes", target: ArrayLike) -> str:
    shares = np.asarray(target)
    _heatmap(ax, np.where(shares > 0, shares, np.nan), "token", "group", "share", norm="log", vmin=1e-4)
    return "attention over all groups"


def _picks(ax: "Axes", picks: ArrayLike) -> str:
    groups = np.asarray(picks)
    tokens, places = np.nonzero(groups >= 0)
    ax.plot(tokens, groups[tokens, places], "s", markersize=1, markeredgewidth=0)
    ax.set(xlabel="token", ylabel="group", xlim=(0, len(groups)))
    return "the groups that each token picks"


def _attention_mass(ax: "Axes", mass: ArrayLike) -> str:
    over_heads = np.asarray(mass).mean(axis=1)
    ax.stackplot(range(len(over_heads)), over_heads.T, labels=["sink", "window", "compressed"])
    ax.set(xlabel="token", ylabel="mass, mean over heads")
    ax.margins(0)
    _legend_beside(ax)
    return "where attention goes"


def _routing(ax: "Axes", routing: Routing) -> str:
    experts = np.asarray(routing.experts)
    weights = np.full((len(experts), experts.max() + 1), np.nan)
    np.put_along_axis(weights, experts, np.asarray(routing.weights), axis=1)
    _heatmap(ax, weights, "token", "expert", "weight", vmin=0)
    return "routing"


def _hyper(ax: "Axes", mixes: Mapping[str, Mix]) -> str:
    lines = {}
    for sublayer, mix in mixes.items():
        lines[f"{sublayer} reads"] = np.mean(mix.pre, axis=0)
        lines[f"{sublayer} writes"] = np.mean(mix.post, axis=0)
        for stream, shares in enumerate(np.mean(mix.comb, axis=0)):
            lines[f"{sublayer} from {stream}"] = shares
    bottom_up = list(reversed(lines))
    _heatmap(ax, np.stack([lines[label] for label in bottom_up], axis=1), "stream", "", "mean over tokens", vmin=0)
    ax.set_yticks(range(len(bottom_up)), bottom_up)
    return "hyper-connections"


def _quantization_error(ax: "Axes", errors: Mapping[str, float]) -> str:
    bars = ax.barh(list(errors), [100 * float(error) for error in errors.values()])
    ax.bar_label(bars, fmt="%.1f", padding=2)
    ax.set(xlabel="relative error, %")
    ax.margins(x=0.1)
    return "what rounding changes"


def _streams(ax: "Axes", streams: ArrayLike) -> str:
    rms = np.sqrt(np.square(np.asarray(streams, np.float32)).mean(axis=2))
    ax.plot(rms, linewidth=0.8, label=[f"stream {stream}" for stream in range(rms.shape[1])])
    ax.set(xlabel="token", ylabel="root mean square")
    _legend_beside(ax)
    return "the streams that it leaves"


_PLOTS: dict[str, Callable[["Axes", Any], str]] = {
    "gates": _gates,
    "index_scores": _index_scores,
    "index_target": _index_target,
    "picks": _picks,
    "attention_mass": _attention_mass,
    "routing": _routing,
    "hyper": _hyper,
    "quantization_error": _quantization_error,
    "streams": _streams,
}
