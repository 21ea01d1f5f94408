"""A model's variables as a flat dictionary, and back."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from dsv4_jax.checkpoint import names
from dsv4_jax.model.model import Model
from dsv4_jax.model.weights import Adapter

Values = dict[str, Array]


def key(path: names.Path) -> str:
    return ".".join(map(str, path))


def values(model: Model, kind: type = nnx.Param) -> Values:
    return {key(path): variable.get_value() for path, variable in names.variables(model) if isinstance(variable, kind)}


def adapters(model: Model) -> list[Adapter]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Adapter)]


def copy(model: Model) -> Model:
    """New modules and variables, with the same arrays."""
    return jax.tree.map(lambda array: array, model)


def replaced(model: Model, new: Mapping[str, Any]) -> Model:
    """A copy with `new` values, in the types of the old ones."""
    model = copy(model)
    for path, variable in names.variables(model):
        if key(path) in new:
            variable.set_value(new[key(path)].astype(variable.get_value().dtype))
    return model
