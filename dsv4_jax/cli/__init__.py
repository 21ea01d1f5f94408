"""Private: the `dsv4` command."""

import sys

import typer

from dsv4_jax import _garbage
from dsv4_jax.cli import bench, generate, inspect, plan, score, train

app = typer.Typer(
    help="DeepSeek-V4 in JAX.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command()(generate.generate)
app.command()(score.score)
app.command()(train.train)
app.command()(inspect.inspect)
app.command()(plan.plan)
app.command()(bench.bench)


def main() -> None:
    _garbage.collect_rarely()
    try:
        app(prog_name="dsv4")
    except (ValueError, OSError) as error:
        sys.exit(f"dsv4: {error}")
