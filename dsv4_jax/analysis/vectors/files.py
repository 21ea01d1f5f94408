"""The files of test vectors: `FOLDER/OP/CASE.safetensors`. docs/porting.md describes them for users.

A tensor is named by its part and its own name, as in `inputs.x`. A packed array is two tensors, as in `inputs.w1.codes`
and `inputs.w1.scales`. The header's metadata says all that the op depends on, so a file can be judged on its own.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from dsv4_jax import _checks
from dsv4_jax.analysis.conformance.definition import Definition
from dsv4_jax.analysis.goldens import definitions
from dsv4_jax.checkpoint import atomic, shards
from dsv4_jax.config.config import Config
from dsv4_jax.quant import formats, named
from dsv4_jax.quant.formats import Packed

VERSION = 1
SUFFIX = ".safetensors"
_VERSION_KEY = "dsv4_vectors"

Tensors = dict[str, Any]
"""Arrays and packed arrays, by names such as `inputs.x`."""


class Settings(NamedTuple):
    """All that decides what the ops compute."""

    config: Config
    numerics: str
    index_format: str | None
    before_rounding: bool

    def definitions(self) -> dict[str, Definition]:
        """The ops by name. Before rounding, there are only those that round their rows."""
        ops = definitions(self.config, self.numerics, self.index_format)
        if not self.before_rounding:
            return ops
        return {name: definition.before_rounding() for name, definition in ops.items() if definition.rounds_rows}


class Vector(NamedTuple):
    """What one file holds."""

    op: str
    settings: Settings
    tensors: Tensors


def part(tensors: Tensors, name: str) -> Tensors:
    """The tensors of one part, such as "inputs", by their own names."""
    return {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}


def write(file: Path, vector: Vector) -> None:
    """Writes the file whole or not at all. It may replace another vector, and nothing else."""
    if file.exists() and _VERSION_KEY not in shards.read_with_metadata(file).metadata:
        raise ValueError(f"{file} is no test vector, so it is not replaced")
    arrays = {}
    format_names = {}
    for name, value in vector.tensors.items():
        if isinstance(value, Packed):
            format_names[name] = named.name_of(value.format)
            arrays[f"{name}.codes"] = np.asarray(value.codes)
            arrays[f"{name}.scales"] = np.asarray(formats.exponents(value.scales)).view(ml_dtypes.float8_e8m0fnu)
        else:
            arrays[name] = np.asarray(value)
    # With the widest types first, every tensor is aligned, and a program may map the file and use it in place.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].itemsize))

    config, numerics, index_format, before_rounding = vector.settings
    fields = {name: value for name, value in dataclasses.asdict(config).items() if not name.startswith("_")}
    metadata = {
        _VERSION_KEY: str(VERSION),
        "op": vector.op,
        "numerics": str(numerics),
        "index_format": str(index_format or ("none" if numerics == "exact" else "mxfp4")),
        "before_rounding": json.dumps(before_rounding),
        "config": json.dumps(fields),
        "formats": json.dumps(format_names),
    }
    with atomic.replacing(file) as new:
        shards.write_arrays(new, arrays, **metadata)


def read(file: Path) -> Vector:
    """Reads a vector. Raises a ValueError that names the file if it is none, or is damaged."""
    metadata = shards.read_with_metadata(file).metadata
    if _VERSION_KEY not in metadata:
        raise ValueError(f"{file} is no test vector: `dsv4 vectors write` did not write it")
    if metadata[_VERSION_KEY] != str(VERSION):
        raise ValueError(f"{file} has format {metadata[_VERSION_KEY]}, and this version of dsv4-jax reads {VERSION}")
    try:
        settings = Settings(
            Config(**json.loads(metadata["config"])),
            metadata["numerics"],
            None if metadata["index_format"] == "none" else metadata["index_format"],
            json.loads(metadata["before_rounding"]),
        )
        _checks.one_of("op", metadata["op"], settings.definitions())
        format_names = dict(json.loads(metadata["formats"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{file} has damaged metadata: {error}") from None
    return Vector(metadata["op"], settings, read_tensors(file, format_names))


def read_tensors(file: Path, format_names: Mapping[str, str]) -> Tensors:
    """Reads all tensors of a file, and joins the codes and scales of those whose formats are named."""
    tensors: Tensors = {}
    for name, entry in shards.read_header(file).items():
        if entry.dtype not in shards.DTYPES:
            raise ValueError(f"{name} in {file} is {entry.dtype}, and not one of {', '.join(shards.DTYPES)}")
        tensors[name] = shards.read_tensor(entry)
    for name, format in format_names.items():
        if f"{name}.codes" in tensors and f"{name}.scales" in tensors:
            try:
                tensors[name] = named.from_codes(tensors.pop(f"{name}.codes"), tensors.pop(f"{name}.scales"), format)
            except ValueError as error:
                raise ValueError(f"{name} in {file}: {error}") from None
    return tensors
