"""Reads and writes safetensors files. The library of that name cannot hand FP8 or E8M0 tensors to NumPy.

A file is the header's length in 8 bytes, the header in JSON, and then the tensors' bytes with no gaps.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

DTYPES = {
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
"""The types that can be read and written, by their names in a header."""
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOATS = ("BF16", "F32", "F16")
"""The types that a weight may have when it is not packed."""

_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # The format's own limit.


class Entry(NamedTuple):
    """Where one tensor lies."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """In bytes, from the start of the file."""
    size: int
    """In bytes."""


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def read_header(file: Path) -> dict[str, Entry]:
    """The tensors of `file`, by name."""
    return read_with_metadata(file).entries


def read_with_metadata(file: Path) -> Header:
    """The header of `file`. Raises a ValueError unless it describes exactly the bytes that follow it."""
    file_size = file.stat().st_size
    with file.open("rb") as stream:
        if b"git-lfs" in stream.read(64):
            raise ValueError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
        stream.seek(0)
        data_start = _LENGTH_BYTES + int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if data_start > min(file_size, _LARGEST_HEADER):
            raise ValueError(f"{file} is cut short or is not a safetensors file: it has {file_size} bytes")
        text = stream.read(data_start - _LENGTH_BYTES)
    try:
        header = _parse_header(file, text, data_start)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{file} has a damaged header: {error}") from None
    described = data_start + sum(entry.size for entry in header.entries.values())
    if file_size != described:
        fault = "cut short" if file_size < described else "too long"
        raise ValueError(f"{file} is {fault}: it has {file_size} bytes, and its header describes {described}")
    return header


def _parse_header(file: Path, text: bytes, data_start: int) -> Header:
    items = dict(json.loads(text).items())
    metadata = dict(items.pop("__metadata__", None) or {})
    entries = {}
    position = 0
    for name, item in sorted(items.items(), key=lambda pair: pair[1]["data_offsets"]):
        begin, end = item["data_offsets"]
        shape = tuple(item["shape"])
        dtype = str(item["dtype"])
        size = math.prod(shape) * DTYPES[dtype].itemsize if dtype in DTYPES else end - begin
        if begin != position or end != position + size:
            raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
        entries[name] = Entry(file, dtype, shape, data_start + int(begin), size)
        position = int(end)
    return Header(entries, metadata)


def read(entries: Sequence[Entry], rows: slice = slice(None)) -> np.ndarray:
    """Reads the same run of rows from each of several tensors of one shape and type.

    Returns:
        An array of shape [len(entries), rows, ...].
    """
    row_count, *row_shape = entries[0].shape
    wanted = range(row_count)[rows]
    stack = np.empty((len(entries), len(wanted), *row_shape), DTYPES[entries[0].dtype])
    for entry, target in zip(entries, stack.reshape(len(entries), -1).view(np.uint8), strict=True):
        with entry.file.open("rb") as stream:
            stream.seek(entry.offset + wanted.start * (entry.size // row_count))
            if stream.readinto(target.data) != len(target):
                raise ValueError(f"{entry.file} was cut short while it was read")
    return stack


def read_tensor(entry: Entry) -> np.ndarray:
    """Reads one whole tensor of any rank."""
    as_one_row = entry._replace(shape=(1, math.prod(entry.shape)))
    return read([as_one_row]).reshape(entry.shape)


def write(file: Path, tensors: Mapping[str, TensorType], data: Iterable[np.ndarray], **metadata: str) -> None:
    """Streams tensors to disk, so that only one array need be in memory at a time.

    Args:
        file: is made or overwritten.
        tensors: by name, in the order of `data`.
        data: the tensors' values. One array may hold several tensors in a row, as a stack of experts does.
        **metadata: goes into the header.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    position = 0
    for name, (shape, dtype) in tensors.items():
        end = position + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [position, end]}
        position = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # Aligns the first tensor.
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for array in data:
            stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        stream.flush()
        os.fsync(stream.fileno())


def write_arrays(file: Path, arrays: Mapping[str, np.ndarray], **metadata: str) -> None:
    """`write`, for tensors that are all in memory."""
    types = {name: TensorType(array.shape, array.dtype) for name, array in arrays.items()}
    write(file, types, arrays.values(), **metadata)
