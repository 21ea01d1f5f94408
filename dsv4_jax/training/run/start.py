"""What a run fixes before its first step, and stores so that it resumes alike whatever later versions would derive.

data.json         The names and digests of the data's files, and the size of the held-out text.
rows.npz          The packed rows, for training and for validation.
tokenizer/        From scratch: the files of the tokenizer that was learnt.
frozen/NAME.npy   From scratch: the bytes of each array that no optimizer trains, such as a hash layer's table.
"""

import collections
import contextlib
import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from dsv4_jax import _checks
from dsv4_jax.checkpoint.atomic import replacing
from dsv4_jax.model import Files, Model
from dsv4_jax.parallel import processes
from dsv4_jax.text.vocabulary import files_of
from dsv4_jax.training import parameters
from dsv4_jax.training.data.dataset import Dataset
from dsv4_jax.training.data.files import DataFile
from dsv4_jax.training.data.packing import PackedRows

_SIDES = ("training", "validation")


def write_data(folder: Path, files: Sequence[DataFile], dataset: Dataset) -> None:
    """Stores the rows, and the digests of the files that they were made from."""
    arrays = {f"{side}.{name}": array for side in _SIDES for name, array in getattr(dataset, side)._asdict().items()}
    with replacing(folder / "rows.npz") as new:
        np.savez_compressed(new, **arrays)
    listing = [{"name": file.name, "sha256": file.digest()} for file in files]
    with replacing(folder / "data.json") as new:
        new.write_text(json.dumps({"validation_bytes": dataset.validation_bytes, "files": listing}, indent=2) + "\n")


def read_dataset(folder: Path) -> Dataset:
    """The rows that `write_data` stored."""
    with _reading(folder / "rows.npz") as file, np.load(file) as arrays:
        rows = {side: PackedRows(*(arrays[f"{side}.{name}"] for name in PackedRows._fields)) for side in _SIDES}
    with _reading(folder / "data.json") as file:
        return Dataset(rows["training"], rows["validation"], _checks.json_object(file)["validation_bytes"])


def changed_file(folder: Path, files: Sequence[DataFile]) -> str | None:
    """How `files` differ from those that `write_data` was given, or None. Their names and order do not count."""
    with _reading(folder / "data.json") as listing:
        stored = _checks.json_object(listing)["files"]
        unseen = collections.Counter(entry["sha256"] for entry in stored)
    for file in files:
        digest = file.digest()
        unseen[digest] -= 1
        if unseen[digest] < 0:
            return f"{file.name} is new or has changed"
    for entry in stored:
        if unseen[entry["sha256"]]:
            return f"{entry['name']} is missing"
    return None


def write_untrained(folder: Path, model: Model) -> None:
    """Stores the tokenizer and the frozen arrays of a model from scratch. Every process of its mesh must call this."""
    with processes.writing(model.spec.mesh) as is_writer:
        if is_writer:
            for name, content in files_of(model).items():
                with replacing(folder / "tokenizer" / name) as new:
                    new.write_bytes(content)
    for name, array in _frozen_arrays(model).items():
        content = _bytes_of(array)
        with processes.writing(model.spec.mesh) as is_writer:
            if is_writer:
                with replacing(folder / "frozen" / f"{name}.npy") as new:
                    np.save(new, content)


def with_untrained(folder: Path, model: Model) -> Model:
    """A copy of `model` with the tokenizer and the frozen arrays that `write_untrained` stored."""
    differing = {}
    for name, drawn in _frozen_arrays(model).items():
        with _reading(folder / "frozen" / f"{name}.npy") as file:
            content = np.load(file)
            stored = content.view(drawn.dtype).reshape(drawn.shape)
        # The seed has mostly drawn the same array again, and frozen experts may not fit the device twice.
        if not np.array_equal(content, _bytes_of(drawn)):
            differing[name] = jax.make_array_from_callback(drawn.shape, drawn.sharding, stored.__getitem__)
    model = parameters.replaced(model, differing)

    with _reading(folder / "tokenizer") as tokenizer_folder:
        tokenizer_files = [file for file in sorted(tokenizer_folder.iterdir()) if file.is_file()]
        model._files = Files(tuple((file.name, file.read_bytes()) for file in tokenizer_files))
    return model


def _frozen_arrays(model: Model) -> dict[str, jax.Array]:
    trained = parameters.values(model)
    return {name: array for name, array in parameters.values(model, object).items() if name not in trained}


def _bytes_of(array: jax.Array) -> np.ndarray:
    """NumPy's file format has no names for bfloat16 and FP8."""
    return processes.on_host(array).reshape(-1).view(np.uint8)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Path]:
    """Names `path` in any error of the block."""
    try:
        yield path
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"the run cannot resume, since {path} is missing or damaged: {error}") from None
