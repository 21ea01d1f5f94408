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
from dsv4_jax.runtime.offload.placement import DEFAULT_HOST_LIMIT_GIB, HOST_LIMIT_VARIABLE, host_limit_for
from dsv4_jax.training.lora import LoraOptions

_GPU_BYTES = {"h100": 85e9, "h200": 150e9}
_USABLE_SHARE = 0.95
"""The share of a GPU's memory that a job may take and still fit."""
_JAX_DEFAULT_SHARE = 0.75
"""The share that JAX takes unless told otherwise."""


def plan(
    mode: Annotated[str, typer.Option(help="generate, lora, or full training: qat or bfloat16.")] = "generate",
    batch: Annotated[int, typer.Option(help="Requests at a time, or rows in a step.", min=1)] = 1,
    length: Annotated[int, typer.Option(help="The tokens of each request or row.", min=2)] = 2048,
    mesh: options.Mesh = None,
    gpu: Annotated[str, typer.Option(help="h100 or h200.", rich_help_panel="Devices")] = "h100",
    checkpoint: options.Checkpoint = None,
    revision: options.Revision = None,
    config: Annotated[
        Path | None, typer.Option(help="Take the sizes from this config.json instead.", rich_help_panel="Model")
    ] = None,
    preset: Annotated[
        options.PresetName | None,
        typer.Option(help="Take a preset's sizes instead. The default is flash.", rich_help_panel="Model"),
    ] = None,
    layers: options.Layers = None,
    settings: options.Set = None,
    frozen_experts: Annotated[bool, typer.Option(help="Keep the routed experts packed and untrained.")] = False,
    rank: Annotated[int, typer.Option(help="The rank of the adapters.", min=1)] = 16,
    target: options.Target = None,
    trainable: options.Trainable = None,
    accumulation: Annotated[int, typer.Option(help="A step's rows run in so many parts.", min=1)] = 1,
    compile: Annotated[
        bool, typer.Option("--compile", help="Also ask the compiler. Takes minutes and JAX's CUDA plugin, but no GPU.")
    ] = False,
    as_json: options.AsJson = False,
    offload: Annotated[
        int, typer.Option(help="So many layers keep their experts in host memory.", min=0, rich_help_panel="Devices")
    ] = 0,
) -> None:
    """Runs `dsv4 plan`. Each parameter is a flag, and `cli.COMMANDS` has the summary."""
    gpu = gpu.lower()
    _checks.one_of("--gpu", gpu, _GPU_BYTES)
    overrides = options.overrides_of(settings)
    model_config = options.config_of(checkpoint, config, preset, layers, "flash", revision, overrides)
    lora = LoraOptions(rank, options.targets_of(mode, target, trainable), trainable or ())
    job = Job(model_config, options.axes_of(mesh), mode, batch, length, frozen_experts, lora, accumulation, offload)

    sizes = estimate(job)
    sizes["total"] = sum(sizes.values())
    if compile:
        sizes["compiler"] = compiled_bytes(job)
    share = sizes["compiler" if compile else "total"] / _GPU_BYTES[gpu]

    if as_json:
        print(json.dumps({"devices": job.devices, "bytes": sizes, "fits": share <= _USABLE_SHARE}, indent=2))
        return
    for name, size in sizes.items():
        print(f"{name:<12}{size / 1e9:9.2f} GB")
    print(_verdict(job, gpu, share))


def _verdict(job: Job, gpu: str, share: float) -> str:
    """Says whether a job that takes `share` of each GPU's memory fits, and what to set so that it does."""
    where = f"{job.devices} × {gpu.upper()}, with {share:.0%} of each one's memory"
    if share > _USABLE_SHARE:
        verdict = f"It does not fit {where}."
        enough = least_offload(dataclasses.replace(job, offload=0), _USABLE_SHARE * _GPU_BYTES[gpu])
        if enough > job.offload:
            verdict += f" It does with --offload {enough}."
        return verdict

    verdict = f"It fits {where}."
    if share > _JAX_DEFAULT_SHARE:
        verdict += f" Set XLA_PYTHON_CLIENT_MEM_FRACTION={_USABLE_SHARE}."
    if job.offload:
        verdict += f"\nThe host holds {host_bytes(job) / 1e9:.2f} GB."
        limit = host_limit_for(host_bytes(job))
        if limit > DEFAULT_HOST_LIMIT_GIB:
            verdict += f" Set {HOST_LIMIT_VARIABLE}={limit}."
    return verdict
