"""Safetensors files. The library of that name cannot hand FP8 or E8M0 tensors to NumPy."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

INDEX = "model.safetensors.index.json"
DTYPES = {
    "I64": np.dtype(np.int64),
    "I8": np.dtype(np.int8),
    "F32": np.dtype(np.float32),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
SPELLED = {dtype: name for name, dtype in DTYPES.items()}
_LARGEST_HEADER = 100_000_000  # The format's own limit.


class Entry(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


def read_header(file: Path) -> dict[str, Entry]:
    return read_with_metadata(file)[0]


def read_with_metadata(file: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        if b"git-lfs" in stream.read(64):
            raise ValueError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
        stream.seek(0)
        start = 8 + int.from_bytes(stream.read(8), "little")
        if start > min(size, _LARGEST_HEADER):
            raise ValueError(f"{file} is cut short or is not a safetensors file: it has {size} bytes")
        text = stream.read(start - 8)
    entries, end = {}, 0
    try:
        header = dict(json.loads(text).items())
        metadata = dict(header.pop("__metadata__", None) or {})
        for name, item in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"]):
            (begin, stop), shape, dtype = item["data_offsets"], tuple(item["shape"]), str(item["dtype"])
            expected = math.prod(shape) * DTYPES[dtype].itemsize if dtype in DTYPES else stop - begin
            if (begin, stop) != (end, end + expected):
                raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
            entries[name], end = Entry(file, dtype, shape, start + int(begin), expected), int(stop)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{file} has a damaged header: {error}") from None
    if size != start + end:
        fault = "cut short" if size < start + end else "too long"
        raise ValueError(f"{file} is {fault}: it has {size} bytes, and its header describes {start + end}")
    return entries, metadata


def read(entries: list[Entry], rows: slice = slice(None)) -> np.ndarray:
    """A run of the rows of tensors of one shape and type, stacked."""
    (count, *rest), own = entries[0].shape, range(entries[0].shape[0])[rows]
    stack = np.empty((len(entries), len(own), *rest), DTYPES[entries[0].dtype])
    for entry, target in zip(entries, stack.reshape(len(entries), -1).view(np.uint8), strict=True):
        with entry.file.open("rb") as stream:
            stream.seek(entry.offset + own.start * (entry.size // count))
            if stream.readinto(target.data) != len(target):
                raise ValueError(f"{entry.file} was cut short while it was read")
    return stack


def write(
    file: Path, tensors: dict[str, tuple[tuple[int, ...], np.dtype]], data: Iterable[np.ndarray], **metadata: str
) -> int:
    """Streams `data`, which holds `tensors` in order, to disk. Returns its bytes."""
    header, end = {}, 0
    for name, (shape, dtype) in tensors.items():
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": SPELLED[dtype], "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps({"__metadata__": {"format": "pt", **metadata}, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for array in data:
            stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        stream.flush()
        os.fsync(stream.fileno())
    return end
