"""The file of packed rows, which is mapped from disk. Its numbers are little-endian.

start     `START`, and the format as a uint32.
rows      Those for training, and then those for validation. Each has `length` tokens as int32, as many bytes of flags,
          and the CRC-32 of both.
footer    A JSON object: `length`, the `rows` and `predicted` tokens of each of the `sides`, and the writer's `notes`.
end       The footer's size as a uint64, and its CRC-32.
"""

import functools
import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dsv4_jax import _checks
from dsv4_jax.training.data.packing import PackedRows

FORMAT = 1
START = b"\x93dsv4 rows\r\n"
_HEAD = struct.Struct(f"<{len(START)}sI")
_END = struct.Struct("<QI")

# A token's flags. Padding has none.
_IS_TOKEN = 1
_STARTS_SEQUENCE = 2
_IS_PREDICTED = 4


class Rows:
    """The rows of one side of a dataset. Only those that are asked for are read, and `len` counts them all.

    Attributes:
        predicted_tokens: How many of their tokens are predicted.
    """

    def __init__(self, file: Path, stored: np.ndarray, predicted_tokens: int) -> None:
        self.predicted_tokens = predicted_tokens
        self._file = file
        self._stored = stored

    def __len__(self) -> int:
        return len(self._stored)

    def batch(self, step: int, size: int, seed: int = 0) -> PackedRows:
        """The rows of a training step. Each epoch has every row once, in an order that `seed` draws.

        Args:
            step: Counted from 0.
            size: The rows in a step.
            seed: From 0 to 2³² − 1.

        Returns:
            `tokens`, `segment_ids` and `mask`, each [size, length].
        """
        step = _checks.integer("step", np.asarray(step).tolist(), 0)  # `state.step` is an array.
        size = _checks.integer("size", size, 1)
        seed = _checks.integer("seed", seed, 0, 2**32 - 1)
        if not len(self):
            raise ValueError("there are no rows to draw a batch from")
        indices = []
        for position in range(step * size, (step + 1) * size):
            epoch, position_in_epoch = divmod(position, len(self))
            indices.append(_epoch_order(len(self), seed, epoch)[position_in_epoch])
        return self._read(indices)

    def batches(self, size: int) -> Iterator[PackedRows]:
        """All rows in order, `size` at a time. The last batch is filled up with rows of padding."""
        for start in range(0, len(self), _checks.integer("size", size, 1)):
            rows = self._read(range(start, min(start + size, len(self))))
            yield PackedRows(*(np.pad(array, ((0, size - len(array)), (0, 0))) for array in rows))

    def _read(self, indices: Sequence[int]) -> PackedRows:
        stored = self._stored[list(indices)]
        if not np.array_equal(_checksums(stored), stored["crc"]):
            raise ValueError(f"{self._file} is damaged: a row differs from its checksum")
        flags = stored["flags"]
        sequence_numbers = np.cumsum(flags & _STARTS_SEQUENCE != 0, axis=1, dtype=np.int32)
        segment_ids = np.where(flags & _IS_TOKEN, sequence_numbers, 0)
        return PackedRows(stored["tokens"].astype(np.int32), segment_ids, flags & _IS_PREDICTED != 0)


@functools.lru_cache(2)  # A batch may span two epochs.
def _epoch_order(row_count: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState gives the same numbers in every version of NumPy, which a resumed run relies on.
    return np.random.RandomState([seed, epoch]).permutation(row_count)


def write(file: Path, length: int, sides: Iterable[Iterable[PackedRows]], notes: dict[str, Any]) -> None:
    """Writes a file of rows.

    Args:
        file: A new file.
        length: The tokens in a row.
        sides: For each side, its rows, some at a time.
        notes: Anything that JSON can hold.
    """
    with file.open("wb") as stream:
        stream.write(_HEAD.pack(START, FORMAT))
        counts = [_write_side(stream, length, side) for side in sides]
        footer = json.dumps({"length": length, "sides": counts, "notes": notes}).encode()
        stream.write(footer + _END.pack(len(footer), zlib.crc32(footer)))


def read(file: Path) -> tuple[list[Rows], dict[str, Any]]:
    """Maps a file that `write` made. Returns its sides and its notes."""
    if file.stat().st_size < _HEAD.size + _END.size:
        raise ValueError(f"{file} is cut short, or no file of rows")
    content = np.memmap(file, np.uint8, "r")
    start, version = _HEAD.unpack(content[: _HEAD.size].tobytes())
    if start != START:
        raise ValueError(f"{file} is no file of rows")
    if version != FORMAT:
        raise ValueError(f"{file} has format {version}, and this version of dsv4-jax reads format {FORMAT}")

    footer_size, footer_crc = _END.unpack(content[-_END.size :].tobytes())
    footer_start = len(content) - _END.size - footer_size
    if (
        footer_start < _HEAD.size
        or not footer_size
        or zlib.crc32(content[footer_start : -_END.size].data) != footer_crc
    ):
        raise ValueError(f"{file} is cut short or damaged: its footer differs from its checksum")
    footer = json.loads(content[footer_start : -_END.size].tobytes())
    row_type = _row_type(footer["length"])
    if footer_start - _HEAD.size != sum(side["rows"] for side in footer["sides"]) * row_type.itemsize:
        raise ValueError(f"{file} is damaged: its size differs from that of its rows")

    remaining = content[_HEAD.size : footer_start].view(row_type)
    sides = []
    for side in footer["sides"]:
        sides.append(Rows(file, remaining[: side["rows"]], side["predicted"]))
        remaining = remaining[side["rows"] :]
    return sides, footer["notes"]


def _write_side(stream: BinaryIO, length: int, side: Iterable[PackedRows]) -> dict[str, int]:
    counts = {"rows": 0, "predicted": 0}
    for tokens, segment_ids, mask in side:
        starts_sequence = np.diff(segment_ids, axis=1, prepend=0) > 0
        stored = np.zeros(len(tokens), _row_type(length))
        stored["tokens"] = tokens
        stored["flags"] = (segment_ids > 0) * _IS_TOKEN | starts_sequence * _STARTS_SEQUENCE | mask * _IS_PREDICTED
        stored["crc"] = _checksums(stored)
        stream.write(stored.tobytes())
        counts["rows"] += len(tokens)
        counts["predicted"] += int(mask.sum())
    return counts


def _row_type(length: int) -> np.dtype:
    return np.dtype([("tokens", "<i4", (length,)), ("flags", "u1", (length,)), ("crc", "<u4")])


def _checksums(stored: np.ndarray) -> list[int]:
    _, checked_bytes = stored.dtype.fields["crc"][:2]  # pyright: ignore[reportOptionalSubscript]
    return [zlib.crc32(row.tobytes()[:checked_bytes]) for row in stored]
