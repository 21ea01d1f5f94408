"""`dsv4 bench`."""

import functools
import json
from pathlib import Path
from typing import Annotated

import rich
import typer
from flax import nnx
from rich.table import Table

import dsv4_jax as dsv4
from dsv4_jax import _checks, _device
from dsv4_jax.bench import profile as profiles
from dsv4_jax.bench import startup
from dsv4_jax.bench.measure import Profiler, Results, measure, trace
from dsv4_jax.bench.workloads import COMMAND_BENCHMARKS, MODEL_BENCHMARKS, WORKLOADS
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.cli import options
from pallas_kernels.target import is_hopper

_ON_ANY_DEVICE = [*COMMAND_BENCHMARKS, *(name for name, each in MODEL_BENCHMARKS.items() if not each.needs_hopper)]
_NAMES_HELP = (
    f"The default is all of the kernels: {', '.join(WORKLOADS)}. Of a whole model: {', '.join(MODEL_BENCHMARKS)}. "
    f"Of a whole command: {', '.join(COMMAND_BENCHMARKS)}. All but {', '.join(_ON_ANY_DEVICE)} need an H100 or H200."
)


def bench(
    names: Annotated[list[str] | None, typer.Argument(help=_NAMES_HELP)] = None,
    as_json: options.AsJson = False,
    checkpoint: options.Checkpoint = None,
    config: Annotated[
        Path | None, typer.Option(help="Use random weights for this config.json.", rich_help_panel="Model")
    ] = None,
    index_topk_freq: options.IndexTopkFreq = None,
    allow_approximate: Annotated[
        bool,
        typer.Option("--allow-approximate", help="Allow index reuse, and mark the results.", rich_help_panel="Model"),
    ] = False,
    profile: Annotated[
        Path | None,
        typer.Option(help="A folder for the time by op, and a trace, of each kernel, prefill and decode benchmark."),
    ] = None,
) -> None:
    """Runs `dsv4 bench`. Each parameter is a flag, and `cli.COMMANDS` has the summary."""
    names = names or list(WORKLOADS)
    for name in names:
        _checks.one_of("a benchmark's name", name, [*WORKLOADS, *MODEL_BENCHMARKS, *COMMAND_BENCHMARKS])
    if checkpoint is not None and config is not None:
        raise ValueError("give --model or --config, but not both")
    models = _Models(checkpoint if config is None else dsv4.Config.read(config), index_topk_freq)

    approximate = any(models.config_for(name).use_index_cache for name in names)
    if approximate and not allow_approximate:
        cause = "--index-topk-freq" if index_topk_freq else f"use_index_cache in {config or checkpoint}"
        raise ValueError(f"{cause} skips work that the architecture calls for: pass --allow-approximate to time it")
    device = _device.default_device()
    if not is_hopper(device) and not set(names) <= set(_ON_ANY_DEVICE):
        raise ValueError(f"the benchmarks need a Hopper GPU (H100 or H200), and this is {device.device_kind}")
    if profile is not None:
        profile.mkdir(parents=True, exist_ok=True)

    # All kernels are timed before the first trace.
    timed = {name: measure(name, WORKLOADS[name]()) for name in names if name in WORKLOADS}
    results = {}
    for name in names:
        profiler = None if profile is None else functools.partial(profiles.write, profile, name)
        results[name] = timed.get(name, {}) | _run(name, models, profiler)
        if approximate:
            results[name]["approximate"] = True
    if as_json:
        print(json.dumps({"device": device.device_kind, "results": results}, indent=2))
    else:
        _print_tables(results, device.device_kind)


class _Models:
    """Makes the model that each benchmark runs on. It keeps the latest, since the next benchmark often shares it.

    Args:
        source: The checkpoint or the config that the flags name, or None for each benchmark's default.
        index_topk_freq: `--index-topk-freq`.
    """

    def __init__(self, source: str | dsv4.Config | None, index_topk_freq: int | None) -> None:
        self._source = source
        self._index_topk_freq = index_topk_freq
        self._kept: dict[tuple[str | dsv4.Config, int, bool], dsv4.Model] = {}

    def config_for(self, name: str) -> dsv4.Config:
        source = self._source_for(name)
        config = Source(source).config() if isinstance(source, str) else source
        return config._with_index_topk_freq(self._index_topk_freq)

    def model_for(self, name: str) -> dsv4.Model:
        source = self._source_for(name)
        config = self.config_for(name)
        benchmark = MODEL_BENCHMARKS[name]
        layers = min(benchmark.layers or config.num_hidden_layers, config.num_hidden_layers)
        invariant = benchmark.batch_invariant
        if (source, layers, invariant) not in self._kept:
            self.free()  # Two may not fit.
            if isinstance(source, str):
                model = dsv4.load(
                    source, layers=layers, index_topk_freq=self._index_topk_freq, batch_invariant=invariant
                )
            else:
                model = dsv4.Model(config.first_layers(layers), rngs=nnx.Rngs(0), batch_invariant=invariant)
            self._kept[source, layers, invariant] = model
        return self._kept[source, layers, invariant]

    def free(self) -> None:
        self._kept.clear()

    def _source_for(self, name: str) -> str | dsv4.Config:
        default = MODEL_BENCHMARKS[name].checkpoint if name in MODEL_BENCHMARKS else None
        return self._source or default or dsv4.Config.preset("flash")


def _run(name: str, models: _Models, profiler: Profiler | None) -> Results:
    """Runs a benchmark; or for one of a kernel, which has been timed, takes any profile."""
    if name in COMMAND_BENCHMARKS:
        models.free()
        return startup.command(*COMMAND_BENCHMARKS[name])
    if name in WORKLOADS:
        models.free()
        return {"profile": trace(WORKLOADS[name](), profiler)} if profiler else {}
    benchmark = MODEL_BENCHMARKS[name]
    if benchmark.makes_its_own_model:
        models.free()
        subject = models.config_for(name)
    else:
        subject = models.model_for(name)
    return benchmark.run(subject, profile=profiler) if benchmark.profiled else benchmark.run(subject)


def _print_tables(results: dict[str, Results], device: str) -> None:
    """Prints a table for each benchmark of a model, and then one for all kernels."""
    kernels = Table("benchmark", "ours, µs", "plain XLA, µs", "floor, µs", "error", title=device)
    for name, result in results.items():
        label = f"{name} (approximate)" if "approximate" in result else name
        if name in WORKLOADS:
            times = [f"{result[key]:.1f}" for key in ("us", "xla_us", "floor_us")]
            kernels.add_row(label, *times, f"{result['error']:.1e}")
        else:
            table = Table(label, device)
            for key, value in result.items():
                table.add_row(key, str(value))
            rich.print(table)
    if kernels.rows:
        rich.print(kernels)
