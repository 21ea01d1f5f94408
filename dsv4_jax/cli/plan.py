"""`dsv4 plan`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from dsv4_jax import _checks
from dsv4_jax.cli import options
from dsv4_jax.planning.compiled import compiled_bytes
from dsv4_jax.planning.estimate import estimate, host_bytes, least_offload
from dsv4_jax.planning.job import Job
from dsv4_jax.runtime.offload.placement import DEFAULT_HOST_LIMIT, HOST_LIMIT, host_limit_for

_GIGABYTES = {"h100": 85.0, "h200": 150.0}
_USABLE, _JAX_TAKES = 0.95, 0.75


def plan(
    mode: Annotated[str, typer.Option(help="generate, lora, or full training: qat or bfloat16.")] = "generate",
    batch: Annotated[int, typer.Option(help="Requests at a time, or rows in a step.", min=1)] = 1,
    length: Annotated[int, typer.Option(help="Tokens in each.", min=2)] = 2048,
    mesh: options.Mesh = None,
    gpu: Annotated[str, typer.Option(help="h100 or h200.", rich_help_panel="Devices")] = "h100",
    checkpoint: options.Checkpoint = None,
    config: Annotated[Path | None, typer.Option(help="Or a config.json.", rich_help_panel="Model")] = None,
    preset: Annotated[
        str | None, typer.Option(help="Or tiny, flash (the default) or pro.", rich_help_panel="Model")
    ] = None,
    layers: options.Layers = None,
    frozen_experts: Annotated[bool, typer.Option(help="As in dsv4 train.")] = False,
    rank: Annotated[int, typer.Option(help="Of the adapters.", min=1)] = 16,
    accumulation: Annotated[int, typer.Option(help="A step's rows run in so many parts.", min=1)] = 1,
    compile: Annotated[
        bool, typer.Option("--compile", help="Also ask the compiler. Takes minutes and JAX's CUDA plugin, but no GPU.")
    ] = False,
    as_json: options.AsJson = False,
    offload: Annotated[
        int, typer.Option(help="So many layers keep their experts in host memory.", min=0, rich_help_panel="Devices")
    ] = 0,
) -> None:
    """Say how much memory each GPU needs for a job, and whether it fits. Allocates nothing."""
    _checks.one_of("--gpu", gpu := gpu.lower(), _GIGABYTES)
    sizes = options.config_of(checkpoint, config, preset, layers, default="flash")
    job = Job(sizes, options.axes_of(mesh), mode, batch, length, frozen_experts, rank, accumulation, offload)
    parts, memory = estimate(job), 1e9 * _GIGABYTES[gpu]
    totals = {"total": sum(parts.values())} | ({"compiler": compiled_bytes(job)} if compile else {})
    share = totals.get("compiler", totals["total"]) / memory
    if as_json:
        return print(json.dumps({"devices": job.devices, "bytes": parts | totals, "fits": share <= _USABLE}, indent=2))
    for name, size in (parts | totals).items():
        print(f"{name:<12}{size / 1e9:9.2f} GB")
    where = f"{job.devices} × {gpu.upper()}, with {share:.0%} of each one's memory"
    if share > _USABLE:
        least = least_offload(dataclasses.replace(job, offload=0), _USABLE * memory)
        return print(f"It does not fit {where}." + f" It does with --offload {least}." * (least > offload))
    print(f"It fits {where}." + f" Set XLA_PYTHON_CLIENT_MEM_FRACTION={_USABLE}." * (share > _JAX_TAKES))
    if size := host_bytes(job):
        limit = host_limit_for(size)
        print(f"The host holds {size / 1e9:.2f} GB." + f" Set {HOST_LIMIT}={limit}." * (limit > DEFAULT_HOST_LIMIT))
