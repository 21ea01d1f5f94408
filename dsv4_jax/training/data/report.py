"""What the user is told about their data before training."""

import dataclasses
from collections.abc import Sequence

_MAX_NAMES = 3
"""How many names one line of the report spells out."""


@dataclasses.dataclass
class Report:
    """Collects the files, records and patterns that did not go into training as the user may expect."""

    remarks: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """For each remark, such as "Skipped, as empty", the names of what it applies to."""

    def add(self, remark: str, name: str) -> None:
        """Notes that `remark` applies to the file, record or pattern `name`."""
        self.remarks.setdefault(remark, []).append(name)

    def lines(self) -> list[str]:
        """A line for each remark."""
        return [f"{remark}: {list_names(names)}" for remark, names in self.remarks.items()]


def list_names(names: Sequence[str]) -> str:
    """The first few names, and how many more there are, as in "a, b, c and 12 more"."""
    listed = ", ".join(names[:_MAX_NAMES])
    if len(names) > _MAX_NAMES:
        return f"{listed} and {len(names) - _MAX_NAMES:,} more"
    return listed


def count(number: int, noun: str) -> str:
    """A number with its noun, as in "1 file" and "1,200 files"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
