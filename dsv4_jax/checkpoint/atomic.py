"""Writes a single file whole or not at all."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `file` if all goes well."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{file.name}.saving-", dir=file.parent) as work:
        yield Path(work, file.name)
        Path(work, file.name).replace(file)
