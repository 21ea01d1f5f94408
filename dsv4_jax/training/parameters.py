"""A model's variables as a flat dictionary, and back."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from dsv4_jax.checkpoint import names
from dsv4_jax.layers.linear import Adapter
from dsv4_jax.model import Model

Values = dict[str, Array]


def key(path: names.Path) -> str:
    return ".".join(map(str, path))


@functools.lru_cache(64)
def _places(structure: Any) -> dict[str, tuple[type, Any]]:
    """Each variable's kind, and its place among the leaves. A walk of a deep model takes a quarter second."""
    numbered = structure.unflatten(range(structure.num_leaves))
    return {key(path): (type(variable), variable.get_value()) for path, variable in names.variables(numbered)}


class Flat[M: nnx.Module]:
    """For several uses of one model, which is slow to flatten."""

    def __init__(self, model: M) -> None:
        self._leaves, self._structure = jax.tree.flatten(model)
        self._places = _places(self._structure)

    def values(self, kind: type = nnx.Param) -> Values:
        own = {name: place for name, (variable, place) in self._places.items() if issubclass(variable, kind)}
        return dict(zip(own, jax.tree.map(self._leaves.__getitem__, list(own.values())), strict=True))

    def replaced(self, new: Mapping[str, Any]) -> M:
        """A copy with `new` values, in the types of the old ones."""
        leaves = list(self._leaves)
        for name, (_, place) in self._places.items():
            if name in new:
                dtype = leaves[place].dtype
                leaves[place] = new[name] if new[name].dtype == dtype else new[name].astype(dtype)
        return self._structure.unflatten(leaves)


def values(model: nnx.Module, kind: type = nnx.Param) -> Values:
    return Flat(model).values(kind)


def replaced[M: nnx.Module](model: M, new: Mapping[str, Any]) -> M:
    return Flat(model).replaced(new)


def adapters(model: Model) -> list[Adapter]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Adapter)]


def copy(model: Model) -> Model:
    """New modules and variables, with the same arrays."""
    return jax.tree.map(lambda array: array, model)
