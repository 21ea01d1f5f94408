"""`dsv4 score`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from dsv4_jax.cli import options
from dsv4_jax.inference.score import score as score_text
from dsv4_jax.text.files import read_text


def score(
    file: Annotated[Path, typer.Argument(help="A UTF-8 text file.")],
    context: Annotated[
        int | None, typer.Option(help="Start afresh after so many tokens. The default is the model's limit.")
    ] = None,
    as_json: options.AsJson = False,
    checkpoint: options.Checkpoint = None,
    preset: options.Preset = None,
    layers: options.Layers = None,
    numerics: options.Numerics = "release",
    backend: options.Backend = "auto",
    lora: options.Lora = None,
    index_format: options.IndexFormat = None,
    index_topk_freq: options.IndexTopkFreq = None,
    offload: options.Offload = None,
) -> None:
    """Print the perplexity of a text, and its bits a byte."""
    if not (text := read_text(file)):
        raise ValueError(f"{file} is empty")
    how = {"numerics": numerics, "backend": backend, "index_format": index_format, "offload": offload}
    result = score_text(options.model_of(checkpoint, preset, layers, lora, index_topk_freq, **how), text, context)
    if as_json:
        print(json.dumps(result._asdict()))
    else:
        print(
            f"perplexity {result.perplexity:.3f}, {result.bits_per_byte:.4f} bits a byte "
            f"({result.tokens} tokens, {result.bytes} bytes)"
        )
