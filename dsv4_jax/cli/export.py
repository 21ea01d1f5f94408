"""`dsv4 export`."""

from pathlib import Path
from typing import Annotated

import typer

from dsv4_jax.checkpoint.files import user_path
from dsv4_jax.cli import options
from dsv4_jax.training.lora import store


class Format(options.Choice):
    """The values of `--format`."""

    PEFT = "peft"
    VLLM = "vllm"
    DSV4 = "dsv4"


def export(
    run: Annotated[Path, typer.Argument(help="The folder of a finished LoRA run, or any adapters that --lora takes.")],
    format: Annotated[Format, typer.Option(help="peft and vllm are folders for those tools, and dsv4 is our file.")],
    drop: Annotated[
        list[str] | None, typer.Option(help="Leave out what this glob names, such as mtp. May be given again.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Where to write. The default is RUN/peft or RUN/vllm.")
    ] = None,
) -> None:
    """Runs `dsv4 export`. Each parameter is a flag, and `cli.COMMANDS` has the summary."""
    source = user_path(run)
    contents = store.read(source)
    if out is None and (format == Format.DSV4 or not source.is_dir()):
        raise ValueError("give --out: it has a default only for a folder that is exported to peft or vllm")
    target = source / format if out is None else user_path(out)
    if target.exists() and store.location_of(target) == store.location_of(source):
        raise ValueError(f"--out {out} would replace the adapters that are read: write elsewhere")
    store.write(contents, target, format, drop or ())
    print(f"Wrote {target}")
