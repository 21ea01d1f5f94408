"""Draws the README's chart from speed.json: python docs/chart.py docs/speed.json docs/speed.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

DEVICE = "NVIDIA H100 80GB HBM3"
LABELS = {
    "prefill_4_layers": "4 layers: prefill 4,096 tokens",
    "decode_4_layers_b1": "4 layers: decode 1 request",
    "decode_4_layers_b16": "4 layers: decode 16 requests",
    "prefill_16_layers": "16 layers: prefill 8,192 tokens",
    "decode_16_layers_b1": "16 layers: decode 1 request",
    "decode_16_layers_b16": "16 layers: decode 16 requests",
    "decode_16_layers_1m": "16 layers: decode at 1M tokens",
}


def draw(source: str, target: str) -> None:
    runs = json.loads(Path(source).read_bytes())
    latest = {name: result for run in runs if run["device"] == DEVICE for name, result in run["results"].items()}
    results = {label: latest[name] for name, label in LABELS.items()}
    figure, axes = plt.subplots(figsize=(7.5, 3), layout="constrained")
    bars = axes.barh(list(results), [own["us"] / own["floor_us"] for own in results.values()], color="#3b6fb6")
    axes.bar_label(bars, [f"{own['us'] / 1e3:.3g} ms" for own in results.values()], padding=4)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set(title=f"Flash on one {DEVICE}", xlabel="Time over the floor of its arithmetic or its bytes")
    axes.margins(x=0.14)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    draw(*sys.argv[1:])
