"""The flags that several commands share, and the model that they name."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.parallel.mesh import AXES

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

_DEVICES: dict[str, Any] = {"rich_help_panel": "Devices"}
Mesh = Annotated[
    str | None, typer.Option(help="As in expert=4,tensor=2. The axes are data, expert, context and tensor.", **_DEVICES)
]
Offload = Annotated[
    int | None,
    typer.Option(
        help="Keep so many layers' experts in host memory. By default, if they do not fit.", min=0, **_DEVICES
    ),
]
Coordinator = Annotated[
    str | None,
    typer.Option(help="For several processes: HOST:PORT of the first, or auto under Slurm or MPI.", **_DEVICES),
]
Processes = Annotated[int | None, typer.Option(help="How many there are.", min=1, **_DEVICES)]
ProcessId = Annotated[int | None, typer.Option(help="Which this one is, from 0.", min=0, **_DEVICES)]


def axes_of(mesh: str | None) -> dict[str, int]:
    found = [
        re.fullmatch(r"(\w+)=([1-9]\d*)", part)
        for part in re.sub(r"\s*=\s*", "=", mesh or "").replace(",", " ").split()
    ]
    sizes = {match[1]: int(match[2]) for match in found if match and match[1] in AXES}
    if len(sizes) < len(found):
        raise ValueError(f"--mesh takes sizes for any of {', '.join(AXES)}, as in expert=4,tensor=2; got {mesh!r}")
    return dict.fromkeys(AXES, 1) | sizes


def mesh_of(
    mesh: str | None, coordinator: str | None, processes: int | None, process_id: int | None
) -> jax.sharding.Mesh | None:
    """Joins the other processes, and so must come before any other use of JAX. Only the first prints results."""
    sizes = axes_of(mesh)
    if coordinator is None and (processes, process_id) != (None, None):
        raise ValueError("--processes and --process-id need --coordinator")
    if coordinator is not None:
        if mesh is None:
            raise ValueError("--coordinator needs a --mesh of all processes' devices")
        if coordinator != "auto" and (processes is None or process_id is None or process_id >= processes):
            raise ValueError("--coordinator HOST:PORT needs --processes, and a --process-id below that")
        jax.distributed.initialize(None if coordinator == "auto" else coordinator, processes, process_id)
        if jax.process_index():
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    return None if mesh is None else dsv4.make_mesh(**sizes)


def config_of(
    checkpoint: str | None, config: Path | None, preset: str | None, layers: int | None, default: str
) -> dsv4.Config:
    if sum(source is not None for source in (checkpoint, config, preset)) > 1:
        raise ValueError("give only one of --model, --config and --preset")
    if checkpoint is not None:
        sizes = Source(checkpoint).config()
    else:
        sizes = dsv4.Config.read(config) if config else dsv4.Config.preset(preset or default)
    return sizes.first_layers(layers or sizes.num_hidden_layers)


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
        config = config_of(None, None, preset, layers, default=preset)._with_index_topk_freq(index_topk_freq)
        model = dsv4.Model(config, rngs=nnx.Rngs(0), **options)
        print(f"The preset {preset} has random weights, so this is noise. --model loads real ones.", file=sys.stderr)
    return model if lora is None else dsv4.load_lora(model, lora)
