"""The flags that several commands share, and the model that they name."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from flax import nnx

import dsv4_jax as dsv4

_MODEL: dict[str, Any] = {"rich_help_panel": "Model"}
Checkpoint = Annotated[
    str | None,
    typer.Option("--model", "-m", help="A folder in DeepSeek's release format, a hub id, or demo.", **_MODEL),
]
Preset = Annotated[str | None, typer.Option(help="Random weights instead: tiny, flash or pro.", **_MODEL)]
Layers = Annotated[int | None, typer.Option(help="Take only the first so many layers.", min=1, **_MODEL)]
Numerics = Annotated[
    str, typer.Option(help="release (FP8 and FP4, as DeepSeek), exact (float32), bfloat16 or mxfp8.", **_MODEL)
]
Backend = Annotated[str, typer.Option(help="auto, pallas (kernels, or an error) or xla (no kernels).", **_MODEL)]
Lora = Annotated[Path | None, typer.Option(help="Adapters that `dsv4 train --mode lora` wrote.", **_MODEL)]
IndexFormat = Annotated[str | None, typer.Option(help="Of the indexer's keys: mxfp4, fp8 or fnuz.", **_MODEL)]
IndexTopkFreq = Annotated[
    int | None, typer.Option(help="Approximate: run one in so many indexers, and reuse its picks.", min=1, **_MODEL)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def model_of(
    checkpoint: str | None,
    preset: str | None,
    layers: int | None,
    lora: Path | None,
    index_topk_freq: int | None,
    **options: Any,
) -> dsv4.Model:
    if preset is None:
        source = "demo" if checkpoint is None else checkpoint
        model = dsv4.load(source, layers=layers, index_topk_freq=index_topk_freq, **options)
    elif checkpoint is not None:
        raise ValueError("give --model or --preset, but not both")
    else:
        config = dsv4.Config.preset(preset)._with_index_topk_freq(index_topk_freq)
        model = dsv4.Model(config.first_layers(layers or config.num_hidden_layers), rngs=nnx.Rngs(0), **options)
        print(f"The preset {preset} has random weights, so this is noise. --model loads real ones.", file=sys.stderr)
    return model if lora is None else dsv4.load_lora(model, lora)
