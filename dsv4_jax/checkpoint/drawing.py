"""Draws the tensors that a checkpoint lacks for a model, as `load(strict=False)` does.

They are written to safetensors files, in the types of the checkpoint. So one reader places them and the checkpoint's
own, on any mesh and in any numerics, and a stack of experts can have some of each.
"""

import itertools
import pathlib
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from dsv4_jax import _progress
from dsv4_jax.checkpoint import names, shards
from dsv4_jax.checkpoint.names import Path
from dsv4_jax.checkpoint.shards import Entry
from dsv4_jax.config.config import Config
from dsv4_jax.model import Model
from dsv4_jax.quant.formats import Packed, dequantize

type Wanted = Mapping[Path, Mapping[str, np.dtype]]
"""For each variable, the names of the tensors to draw for it, with their types."""
_SEED = 0


def draw(config: Config, wanted: Wanted, folder: pathlib.Path) -> dict[str, Entry]:
    """Writes the values that `Model(config, rngs=nnx.Rngs(0))` has, one layer at a time.

    Args:
        config: the model's.
        wanted: what to draw.
        folder: receives the files.

    Returns:
        Where each tensor lies, by name.
    """
    released = names.release_layout(config).tensors

    @jax.jit
    def whole_model() -> dict[str, Array]:
        """Never runs. It is traced once, and XLA is given only the part of it that a caller uses."""
        model = Model(config, rngs=nnx.Rngs(_SEED), backend="xla")
        values = {path: variable.get_value() for path, variable in names.variables(model)}
        values |= zip(names.UNUSED, (values["embed", "weight"], values["head", "weight"]), strict=True)
        return {names.name_of(path): value for path, value in values.items()}

    def value_of(path: Path, model: Mapping[str, Array]) -> Array:
        value = model[names.name_of(path)]
        format = released[path].format
        if format is not None and names.scale_path(path) not in wanted:  # The checkpoint has this linear unpacked.
            return dequantize(Packed(value, model[names.name_of(names.scale_path(path))], format), jnp.bfloat16)
        return value

    def values_of(paths: tuple[Path, ...]) -> list[Array]:
        model = whole_model()
        return [value_of(path, model) for path in paths]

    layers = [tuple(paths) for _, paths in itertools.groupby(wanted, key=lambda path: path[:2])]
    entries = {}
    with _progress.task("Drawing new weights", len(layers), "layers") as task:
        for number, paths in enumerate(layers):
            tensors = {}
            for path, value in zip(paths, jax.jit(values_of, static_argnums=0)(paths), strict=True):
                stack = np.asarray(value) if names.is_stack(path) else np.asarray(value)[None]
                by_name = dict(zip(released[path].names, stack, strict=True))
                tensors |= {name: by_name[name].astype(dtype, copy=False) for name, dtype in wanted[path].items()}
            file = folder / f"{number}.safetensors"
            shards.write_arrays(file, tensors)
            entries |= shards.read_header(file)
            task.advance()
    return entries
