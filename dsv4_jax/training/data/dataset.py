"""The rows that a run trains and validates on, and the file in which they are kept with what they were made from."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dsv4_jax.training.data import rows_file
from dsv4_jax.training.data.files import FileDigest
from dsv4_jax.training.data.packing import PackedRows
from dsv4_jax.training.data.rows_file import Rows


class Origin(NamedTuple):
    """What rows were made from."""

    files: list[FileDigest]
    settings: dict[str, Any]
    """Those of `DataOptions`, and which `tokenizer` was used."""
    learnt_tokenizer: dict[str, bytes]
    """The files, by name, of a tokenizer that was learnt from this data. Otherwise it is empty."""


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Tokenized and packed rows, which are mapped from disk.

    Attributes:
        training: The rows to train on.
        validation: The rows that are held out.
        validation_bytes: The size of the held-out text that is predicted, which turns a loss into bits a byte.
        origin: What they were made from.
    """

    training: Rows
    validation: Rows
    validation_bytes: int
    origin: Origin = dataclasses.field(repr=False)

    def describe(self) -> str:
        """How many tokens each side predicts, as a sentence."""
        return (
            f"{self.training.predicted_tokens:,} tokens to train on, and {self.validation.predicted_tokens:,} held out."
        )


def write_dataset(
    file: Path, training: Iterable[PackedRows], validation: Iterable[PackedRows], validation_bytes: int, origin: Origin
) -> None:
    """Writes a new file for `open_dataset`. Each side comes some rows at a time."""
    notes = {
        "validation_bytes": validation_bytes,
        "files": [digest._asdict() for digest in origin.files],
        "settings": origin.settings,
        "learnt_tokenizer": {name: content.decode() for name, content in origin.learnt_tokenizer.items()},
    }
    rows_file.write(file, origin.settings["length"], [training, validation], notes)


def open_dataset(file: Path) -> Dataset:
    """Maps a file that `write_dataset` made."""
    (training, validation), notes = rows_file.read(file)
    files = [FileDigest(**digest) for digest in notes["files"]]
    learnt_tokenizer = {name: content.encode() for name, content in notes["learnt_tokenizer"].items()}
    return Dataset(training, validation, notes["validation_bytes"], Origin(files, notes["settings"], learnt_tokenizer))
