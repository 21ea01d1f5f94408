"""`dsv4 vectors write` and `dsv4 vectors check`."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax.numpy as jnp
import typer
from rich.filesize import decimal

from dsv4_jax import _checks, _progress
from dsv4_jax.analysis.conformance.report import CaseReport
from dsv4_jax.analysis.vectors import capture
from dsv4_jax.analysis.vectors.check import check_results
from dsv4_jax.analysis.vectors.files import Settings
from dsv4_jax.analysis.vectors.write import NamedCase, hard_cases, write_vectors
from dsv4_jax.checkpoint import atomic
from dsv4_jax.cli import options
from dsv4_jax.inference.prompts import MAX_TEXT_BYTES
from dsv4_jax.text.files import read_text
from dsv4_jax.text.tokenizer import Tokenizer

_DIFFERS_STATUS = 1


class ModeName(options.Choice):
    RELEASE = "release"
    EXACT = "exact"
    MXFP8 = "mxfp8"


Ops = Annotated[list[str] | None, typer.Option("--op", help="Only this op. It may be repeated.", metavar="NAME")]


def write(
    folder: Annotated[Path, typer.Argument(help="It gets a file OP/CASE.safetensors for each case.")],
    ops: Ops = None,
    gradients: Annotated[bool, typer.Option(help="Store the gradients too, for the ops that training runs.")] = True,
    before_rounding: Annotated[
        bool, typer.Option("--before-rounding", help="Leave out the last rounding of rows to FP8 or FP4.")
    ] = False,
    prompt: Annotated[str | None, typer.Option(help="Capture what the model computes on this text.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Or on the text in this file.")] = None,
    at_layers: Annotated[
        list[int] | None,
        typer.Option("--at-layer", help="Capture this layer. It may be repeated. The default is one of each kind."),
    ] = None,
    markers: options.Markers = False,
    checkpoint: options.Checkpoint = None,
    revision: options.Revision = None,
    preset: options.Preset = None,
    config: Annotated[
        Path | None, typer.Option(help="Take the hard cases' sizes from this config.json.", rich_help_panel="Model")
    ] = None,
    layers: options.Layers = None,
    numerics: Annotated[ModeName, typer.Option(help="The mode.", rich_help_panel="Model")] = ModeName.RELEASE,
    index_format: options.IndexFormat = None,
    offload: options.Offload = None,
) -> None:
    """Write the ops' inputs, outputs and gradients: for the hard cases, or from a model on a prompt.

    The hard cases have the sizes of the preset tiny, unless a flag names others. A prompt runs on the demo model.
    """
    if prompt is not None and prompt_file is not None:
        raise ValueError("give --prompt or --prompt-file, but not both")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is no folder")
    text = prompt if prompt_file is None else read_text(prompt_file, MAX_TEXT_BYTES)
    if text is None and at_layers:
        raise ValueError("--at-layer needs --prompt or --prompt-file")
    if text is not None and config is not None:
        raise ValueError("a prompt needs weights: give --model or --preset in place of --config")
    if text is not None and preset is None and checkpoint is None:
        checkpoint = "demo"
    sizes = options.config_of(checkpoint, config, preset, layers, default="tiny", revision=revision)
    settings = Settings(sizes, numerics, index_format, before_rounding)
    for op in ops or ():
        _checks.one_of("each --op", op, settings.definitions())
    chosen = list(dict.fromkeys(ops or settings.definitions()))

    if text is None:
        cases = hard_cases(settings, chosen)
    else:
        model_flags = options.ModelFlags(
            checkpoint=checkpoint,
            revision=revision,
            preset=preset,
            layers=layers,
            numerics=options.NumericsName(numerics),
            backend=options.BackendName.AUTO,
            lora=None,
            index_format=index_format,
            index_topk_freq=None,
            offload=offload,
        )
        cases = _captured(model_flags, text, markers, at_layers, settings, chosen)

    written = []
    with _progress.task("Writing vectors", unit="files") as task:
        for file in write_vectors(folder, settings, cases, gradients):
            written.append(file)
            task.advance()
    written_ops = {file.parent.name for file in written}
    if absent := [op for op in ops or () if op not in written_ops]:
        raise ValueError(f"the captured layers do not run {', '.join(absent)}")
    size = decimal(sum(file.stat().st_size for file in written))
    print(f"Wrote {len(written)} files, {size} in all, to {folder}: {', '.join(sorted(written_ops))}")


def _captured(
    model_flags: options.ModelFlags,
    text: str,
    markers: bool,
    layers: list[int] | None,
    settings: Settings,
    ops: list[str],
) -> Iterator[NamedCase]:
    """Loading a released model takes minutes, so all that can be refused without its weights comes first."""
    config = settings.config
    for layer in layers or ():
        _checks.integer("each --at-layer", layer, 0, config.num_hidden_layers - 1)
    tokens = Tokenizer(model_flags.tokenizer_files()).encode(text, markers=markers)
    most = min(capture.MOST_TOKENS, config.max_position_embeddings)
    _checks.integer("the number of the prompt's tokens", len(tokens), capture.LEAST_TOKENS, most)
    definitions = {op: definition for op, definition in settings.definitions().items() if op in ops}
    chosen_layers = set(layers or capture.first_of_each_kind(config))
    return capture.captured_cases(model_flags.load(), jnp.asarray(tokens), chosen_layers, definitions)


def check(
    vectors: Annotated[Path, typer.Argument(help="The folder that `dsv4 vectors write` wrote.")],
    results: Annotated[Path, typer.Argument(help="The port's folder, with a file of the same path for each vector.")],
    ops: Ops = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Require all gradients. Those that a result has are always judged.")
    ] = False,
    plots: Annotated[Path | None, typer.Option(help="Draw each op that differs into this folder, as OP.png.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Judge a port's results, say where they are off, and exit with 1 if any differ or are missing."""
    reports = []
    for report in check_results(vectors, results, list(dict.fromkeys(ops or ())), gradients):
        reports.append(report)
        if not as_json:
            print(repr(report).splitlines()[0] if report else report, flush=True)
        if plots is not None and not report:
            with atomic.replacing(plots / f"{report.op}.png") as picture:
                report.plot().savefig(picture)
    if as_json:
        by_op = {report.op: {name: _as_json(case) for name, case in report.cases.items()} for report in reports}
        print(json.dumps(by_op, indent=2))
    if not all(reports):
        raise typer.Exit(_DIFFERS_STATUS)


def _as_json(case: CaseReport) -> dict[str, Any]:
    """JSON has no infinity, so such an error is null."""
    outputs = {}
    for name, output in case.outputs.items():
        errors = dict(largest=output.largest, mean=output.mean)
        outputs[name] = dict(
            agrees=bool(output),
            errors={key: error if math.isfinite(error) else None for key, error in errors.items()},
            limits=dict(largest=output.tolerance.largest, mean=output.tolerance.mean),
            where=output.where,
            remark=output.remark,
        )
    return dict(agrees=bool(case), failure=case.failure, outputs=outputs)


vectors = (write, check)
"""The subcommands. Each parameter is a flag, and each docstring is the help."""
