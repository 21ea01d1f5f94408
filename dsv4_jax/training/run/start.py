"""What a run fixes before its first step, and stores so that it resumes alike whatever later versions would derive.

rows.bin          The dataset, with the digests of its files and any tokenizer that was learnt from it.
frozen/NAME.npy   The bytes of each array that was drawn and that no optimizer trains, such as a hash layer's table.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from dsv4_jax.checkpoint.atomic import replacing
from dsv4_jax.checkpoint.load import LoadedFiles
from dsv4_jax.model import Model
from dsv4_jax.parallel import processes
from dsv4_jax.training import parameters
from dsv4_jax.training.data.dataset import Dataset, open_dataset

FOLDER = "start"
ROWS = "rows.bin"


def stored_dataset(folder: Path) -> Dataset:
    """The rows of a run that is started."""
    with _reading(folder / ROWS) as file:
        return open_dataset(file)


def write_untrained(folder: Path, model: Model) -> None:
    """Stores the frozen arrays that no checkpoint has. Every process of its mesh must call this."""
    for name, array in _frozen_arrays(model).items():
        content = _bytes_of(array)
        with processes.writing(model.spec.mesh) as is_writer:
            if is_writer:
                with replacing(folder / "frozen" / f"{name}.npy") as new:
                    np.save(new, content)


def with_untrained(folder: Path, model: Model) -> Model:
    """A copy of `model` with the frozen arrays that `write_untrained` stored."""
    differing = {}
    for name, drawn in _frozen_arrays(model).items():
        with _reading(folder / "frozen" / f"{name}.npy") as file:
            content = np.load(file)
            stored = content.view(drawn.dtype).reshape(drawn.shape)
        # The seed has mostly drawn the same array again, and frozen experts may not fit the device twice.
        if not np.array_equal(content, _bytes_of(drawn)):
            differing[name] = jax.make_array_from_callback(drawn.shape, drawn.sharding, stored.__getitem__)
    return parameters.replaced(model, differing)


def _frozen_arrays(model: Model) -> dict[str, jax.Array]:
    arrays = parameters.values(model, object)
    drawn = map(parameters.key, model._files.drawn) if isinstance(model._files, LoadedFiles) else arrays
    trained = parameters.values(model)
    return {name: arrays[name] for name in drawn if name in arrays and name not in trained}


def _bytes_of(array: jax.Array) -> np.ndarray:
    """NumPy's file format has no names for bfloat16 and FP8."""
    return processes.on_host(array).reshape(-1).view(np.uint8)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Path]:
    """Names `path` in any error of the block."""
    try:
        yield path
    except (OSError, ValueError, KeyError, EOFError) as error:
        raise ValueError(f"the run cannot resume, since {path} is missing or damaged: {error}") from None
