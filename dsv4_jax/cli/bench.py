"""`dsv4 bench`."""

import json
from typing import Annotated

import rich
import typer
from rich.table import Table

from dsv4_jax import _checks
from dsv4_jax.bench.measure import measure
from dsv4_jax.bench.workloads import WORKLOADS
from dsv4_jax.cli.text import AsJson
from pallas_kernels.target import is_hopper


def bench(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(WORKLOADS)}. All if none.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check kernels against their goldens, and time both. Needs an H100 or H200."""
    for name in names or ():
        _checks.one_of("a benchmark's name", name, WORKLOADS)
    device = _checks.default_device()
    if not is_hopper(device):
        raise ValueError(f"the benchmarks need a Hopper GPU (H100 or H200), and this is {device.device_kind}")
    results = {name: measure(name, WORKLOADS[name]()) for name in names or WORKLOADS}
    if as_json:
        print(json.dumps({"device": device.device_kind, "results": results}, indent=2))
        return
    table = Table("benchmark", "ours, µs", "plain XLA, µs", "floor, µs", "error", title=device.device_kind)
    for name, result in results.items():
        table.add_row(name, *(f"{result[key]:.1f}" for key in ("us", "xla_us", "floor_us")), f"{result['error']:.1e}")
    rich.print(table)
