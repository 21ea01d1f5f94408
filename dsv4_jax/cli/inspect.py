"""`dsv4 inspect`."""

import collections
import dataclasses
import json
from typing import Annotated

import rich
import typer
from rich.filesize import decimal
from rich.table import Table

import dsv4_jax as dsv4
from dsv4_jax import _device
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.checkpoint.summary import Summary, summarize_checkpoint, summarize_config
from dsv4_jax.cli import options


def inspect(
    checkpoint: Annotated[str | None, typer.Argument(help="A folder or a hub id. The default is demo.")] = None,
    preset: Annotated[str | None, typer.Option(help="Instead of a checkpoint: tiny, flash or pro.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub id.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Runs `dsv4 inspect`. Each parameter is a flag, and `cli.COMMANDS` has the summary."""
    if preset is None:
        summary = summarize_checkpoint(Source("demo" if checkpoint is None else checkpoint, revision))
    elif checkpoint is None and revision is None:
        summary = summarize_config(dsv4.Config.preset(preset))
    else:
        raise ValueError("give a checkpoint or --preset, but not both")
    if as_json:
        print(json.dumps(dataclasses.asdict(summary), indent=2))
        return

    token_cost = decimal(round(summary.cache.bytes_a_token))
    request_cost = decimal(summary.cache.bytes_a_request)
    print(f"{summary.parameters:,} parameters in {decimal(summary.bytes)}; a token uses {summary.active_parameters:,}.")
    print(f"In {summary.numerics} numerics, the KV cache takes {token_cost} a token, and {request_cost} a request.")
    rich.print(_layer_table(summary))
    rich.print(_format_table(summary))
    rich.print(_kernel_table(summary))


def _layer_table(summary: Summary) -> Table:
    """One row for each kind of layer."""
    names_by_kind = collections.defaultdict(list)
    for layer in summary.layers:
        names_by_kind[dataclasses.replace(layer, name="")].append(layer.name.removeprefix("layers."))
    table = Table("layers", "ratio", "routing", "parameters each", "size each")
    for kind, names in names_by_kind.items():
        table.add_row(", ".join(names), str(kind.ratio), kind.routing, f"{kind.parameters:,}", decimal(kind.bytes))
    return table


def _format_table(summary: Summary) -> Table:
    table = Table("format", "parameters", "size")
    for name, size in summary.formats.items():
        table.add_row(name, f"{size.parameters:,}", decimal(size.bytes))
    return table


def _kernel_table(summary: Summary) -> Table:
    """One row for each choice of a backend, with the steps in which it is made."""
    steps_by_choice = collections.defaultdict(list)
    for step, choices in summary.kernels.items():
        for choice in choices:
            steps_by_choice[choice].append(step)
    table = Table(f"op, on {_device.default_device().device_kind}", "in", "takes", "because")
    for choice in sorted(steps_by_choice, key=dataclasses.astuple):
        table.add_row(choice.op, ", ".join(steps_by_choice[choice]), choice.backend, choice.reason)
    return table
