"""`dsv4 generate` and `dsv4 score`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax import _checks
from dsv4_jax.inference.score import score as score_text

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
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def generate(
    prompt: Annotated[str | None, typer.Argument(help="The text to continue.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from this UTF-8 file.")] = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=0)] = 64,
    temperature: Annotated[float, typer.Option(help="0 is greedy.", min=0)] = 0.0,
    top_p: Annotated[float, typer.Option(help="Sample from this much of the probability.", min=0, max=1)] = 1.0,
    seed: Annotated[int, typer.Option(help="For sampling.", min=0)] = 0,
    as_json: AsJson = False,
    checkpoint: Checkpoint = None,
    preset: Preset = None,
    layers: Layers = None,
    numerics: Numerics = "release",
    backend: Backend = "auto",
    lora: Lora = None,
) -> None:
    """Continue a prompt, and print the new text. The default model is the demo, which writes Python."""
    if prompt is not None and prompt_file is None:
        if checkpoint is None and len(prompt) < 256 and Path(prompt, "config.json").is_file() and prompt:
            raise ValueError(f"{prompt} is a checkpoint, not a prompt: pass it with --model")
    elif prompt is None and prompt_file is not None:
        prompt = _checks.text_file(prompt_file)
    else:
        raise ValueError("give a prompt, or --prompt-file, but not both")
    model = _model(checkpoint, preset, layers, numerics, backend, lora)
    tokenizer = dsv4.Tokenizer(model)
    tokens = tokenizer.encode(prompt)
    if not tokens:
        raise ValueError("the prompt is empty, and the tokenizer has no start token")
    (new,) = dsv4.generate(model, [tokens], max_new_tokens, temperature, top_p=top_p, seed=seed)
    text = tokenizer.decode(new)
    print(json.dumps({"text": text, "tokens": new, "prompt_tokens": len(tokens)}) if as_json else text)


def score(
    file: Annotated[Path, typer.Argument(help="A UTF-8 text file.")],
    context: Annotated[
        int | None, typer.Option(help="Start afresh after so many tokens. The default is the model's limit.")
    ] = None,
    as_json: AsJson = False,
    checkpoint: Checkpoint = None,
    preset: Preset = None,
    layers: Layers = None,
    numerics: Numerics = "release",
    backend: Backend = "auto",
    lora: Lora = None,
) -> None:
    """Print the perplexity of a text, and its bits a byte."""
    if not (text := _checks.text_file(file)):
        raise ValueError(f"{file} is empty")
    result = score_text(_model(checkpoint, preset, layers, numerics, backend, lora), text, context)
    if as_json:
        print(json.dumps(result._asdict()))
    else:
        print(
            f"perplexity {result.perplexity:.3f}, {result.bits_per_byte:.4f} bits a byte "
            f"({result.tokens} tokens, {result.bytes} bytes)"
        )


def _model(
    checkpoint: str | None, preset: str | None, layers: int | None, numerics: str, backend: str, lora: Path | None
) -> dsv4.Model:
    if preset is None:
        model = dsv4.load("demo" if checkpoint is None else checkpoint, numerics, backend, layers=layers)
    elif checkpoint is not None:
        raise ValueError("give --model or --preset, but not both")
    else:
        config = dsv4.Config.preset(preset)
        config = config.first_layers(layers or config.num_hidden_layers)
        model = dsv4.Model(config, rngs=nnx.Rngs(0), numerics=numerics, backend=backend)
        print(f"The preset {preset} has random weights, so this is noise. --model loads real ones.", file=sys.stderr)
    return model if lora is None else dsv4.load_lora(model, lora)
