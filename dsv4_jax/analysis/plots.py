"""A picture of each thing that `inspect` gives."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dsv4_jax import _checks
from dsv4_jax.analysis.intermediates import Seen

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot(seen: Seen, name: str, layer: int, ax: "Axes | None" = None) -> "Axes":
    """Draws `seen[layer][name]`, on `ax` or in a new figure."""
    from matplotlib import pyplot  # It takes a while to import.

    _checks.one_of("layer", layer, seen)
    _checks.one_of(f"for layer {layer}, name", name, seen[layer])
    ax = ax or pyplot.subplots(figsize=(7, 3.2), layout="constrained")[1]
    ax.set_title(f"Layer {layer}: {_PLOTS[name](ax, seen[layer][name])}")
    return ax


def _heat(ax: "Axes", values: Any, x: str, y: str, unit: str, **options: Any) -> None:
    """With the first axis across."""
    values = np.asarray(values, np.float32).T if values.size else np.full((1, 1), np.nan)
    image = ax.imshow(values, aspect="auto", origin="lower", interpolation="nearest", **options)
    ax.figure.colorbar(image, label=unit)
    ax.set(xlabel=x, ylabel=y)
    ax.locator_params(integer=True)


def _gates(ax: "Axes", gates: Any) -> str:
    _heat(ax, gates, "group", "token, oldest first", "share, mean over channels", vmin=0)
    return "what each token gives to its group's row"


def _index_scores(ax: "Axes", scores: Any) -> str:
    _heat(ax, scores, "token", "group", "score")
    return "index scores"


def _index_target(ax: "Axes", target: Any) -> str:
    _heat(ax, np.where(np.asarray(target) > 0, target, np.nan), "token", "group", "share", norm="log", vmin=1e-4)
    return "attention over all groups"


def _picks(ax: "Axes", picks: Any) -> str:
    tokens, places = np.nonzero(np.asarray(picks) >= 0)
    ax.plot(tokens, np.asarray(picks)[tokens, places], "s", markersize=1, markeredgewidth=0)
    ax.set(xlabel="token", ylabel="group", xlim=(0, len(picks)))
    return "the groups that each token picks"


def _attention_mass(ax: "Axes", mass: Any) -> str:
    ax.stackplot(range(len(mass)), np.mean(mass, axis=1).T, labels=["sink", "window", "compressed"])
    ax.set(xlabel="token", ylabel="mass, mean over heads")
    ax.margins(0)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return "where attention goes"


def _routing(ax: "Axes", routing: Any) -> str:
    experts = np.asarray(routing.experts)
    weights = np.full((len(experts), experts.max() + 1), np.nan)
    np.put_along_axis(weights, experts, np.asarray(routing.weights), axis=1)
    _heat(ax, weights, "token", "expert", "weight", vmin=0)
    return "routing"


def _hyper(ax: "Axes", mixes: Any) -> str:
    rows, labels = [], []
    for name, mix in mixes.items():
        rows += [np.mean(mix.pre, axis=0), np.mean(mix.post, axis=0), *np.mean(mix.comb, axis=0)]
        labels += [f"{name} {part}" for part in ("reads", "writes", *(f"from {i}" for i in range(mix.pre.shape[1])))]
    _heat(ax, np.stack(rows[::-1], axis=1), "stream", "", "mean over tokens", vmin=0)
    ax.set_yticks(range(len(labels)), labels[::-1])
    return "hyper-connections"


def _quantization_error(ax: "Axes", errors: Any) -> str:
    ax.bar_label(ax.barh(list(errors), [100 * float(x) for x in errors.values()]), fmt="%.1f", padding=2)
    ax.set(xlabel="relative error, %")
    ax.margins(x=0.1)
    return "what rounding changes"


def _streams(ax: "Axes", streams: Any) -> str:
    sizes = np.sqrt(np.square(np.asarray(streams, np.float32)).mean(axis=2))
    ax.plot(sizes, linewidth=0.8, label=[f"stream {i}" for i in range(sizes.shape[1])])
    ax.set(xlabel="token", ylabel="root mean square")
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return "the streams that it leaves"


_PLOTS = {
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
