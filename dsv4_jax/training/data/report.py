"""What the user is told about their data before training."""

import dataclasses

_MAX_NAMES = 3
"""How many names one line of the report spells out."""


@dataclasses.dataclass
class Names:
    """Counts names, and keeps only the first few. It shows as "a, b, c and 12 more"."""

    first: list[str] = dataclasses.field(default_factory=list)
    total: int = 0

    def add(self, name: str) -> None:
        """Counts `name`."""
        self.total += 1
        if len(self.first) < _MAX_NAMES:
            self.first.append(name)

    def __str__(self) -> str:
        listed = ", ".join(self.first)
        return f"{listed} and {self.total - len(self.first):,} more" if self.total > len(self.first) else listed


@dataclasses.dataclass
class Report:
    """Collects the files, records and patterns that did not go into training as the user may expect."""

    remarks: dict[str, Names] = dataclasses.field(default_factory=dict)
    """For each remark, such as "Skipped, as empty", the names of what it applies to."""

    def add(self, remark: str, name: str) -> None:
        """Notes that `remark` applies to the file, record or pattern `name`."""
        self.remarks.setdefault(remark, Names()).add(name)

    def lines(self) -> list[str]:
        """A line for each remark."""
        return [f"{remark}: {names}" for remark, names in self.remarks.items()]


def count(number: int, noun: str) -> str:
    """A number with its noun, as in "1 file" and "1,200 files"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
