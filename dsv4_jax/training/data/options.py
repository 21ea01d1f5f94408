"""Which data is trained on, and how it becomes rows."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsv4_jax.training.data.finder import find_files
from dsv4_jax.training.data.records import Layout
from dsv4_jax.training.data.report import Report


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """The flags of `dsv4 train` for its data, and the arguments of `read_dataset`."""

    paths: Sequence[Path]
    include: Sequence[str]
    exclude: Sequence[str]
    layout: Layout
    markers: bool
    validation: float
    length: int
    run_folder: Path | None = None
    """It is no data, even if it lies in a data folder."""

    def find_files(self, report: Report) -> list[Path]:
        """The files that are meant. `report` is told of those that are skipped."""
        return find_files(self.paths, report, self.include, self.exclude, self.run_folder)

    def settings(self) -> dict[str, Any]:
        """All that decides the rows besides the files' content and the tokenizer, as JSON can hold it."""
        return {
            "length": self.length,
            "validation": self.validation,
            "markers": self.markers,
            "field": self.layout.field,
            "columns": dict(self.layout.columns),
        }
