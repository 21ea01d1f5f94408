"""Private: the `dsv4` command."""

import sys
from typing import Any

import jax
import typer
import typer.core

from dsv4_jax import _garbage
from dsv4_jax.cli import bench, generate, inspect, plan, score, train

# Some versions of Typer use Click's class and some their own copy of it, and none exports it.
_UsageError: Any = typer.BadParameter.__base__
_USAGE_STATUS = 2
_INTERRUPTED_STATUS = 130
_BACKEND_FAILURE = "Unable to initialize backend"
_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED"


def _without_type_of_flags(parameters: list[Any]) -> list[Any]:
    """Typer's help would show `--json <bool>`, although such a flag takes no value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Command(typer.core.TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_type_of_flags(super().get_params(ctx))


class _Group(typer.core.TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_type_of_flags(super().get_params(ctx))


app = typer.Typer(cls=_Group, help="DeepSeek-V4 in JAX.", add_completion=False, pretty_exceptions_enable=False)
for command in (generate.generate, score.score, train.train, inspect.inspect, plan.plan, bench.bench):
    app.command(cls=_Command)(command)


def main() -> None:
    """Runs the command line. A failure that lies in the user's input or environment is one line on standard error."""
    _garbage.collect_rarely()
    try:
        status = app(None if sys.argv[1:] else ["--help"], prog_name="dsv4", standalone_mode=False)
    except _UsageError as error:
        print(_one_line(error.format_message()), file=sys.stderr)
        status = _USAGE_STATUS
    except (KeyboardInterrupt, typer.Abort):
        status = _INTERRUPTED_STATUS
    except (ValueError, OSError) as error:
        status = _one_line(str(error))
    except MemoryError as error:
        status = _one_line(f"the host is out of memory. {error}")
    except RuntimeError as error:
        # Any other such error is a bug, and its traceback is wanted.
        is_out_of_memory = isinstance(error, jax.errors.JaxRuntimeError) and _OUT_OF_MEMORY in str(error)
        if not is_out_of_memory and not str(error).startswith(_BACKEND_FAILURE):
            raise
        status = _one_line(str(error).splitlines()[0])
    sys.exit(status or 0)


def _one_line(message: str) -> str:
    return "dsv4: " + " ".join(line.strip() for line in message.strip().splitlines())
