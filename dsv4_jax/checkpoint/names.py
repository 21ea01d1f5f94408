"""From the paths of modules to the names, shapes and types of a checkpoint's tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from dsv4_jax.config.config import Config
from dsv4_jax.layers.linear import Frozen, Linear
from dsv4_jax.layers.spec import Spec
from dsv4_jax.model import Model, abstract
from dsv4_jax.quant.numerics import RELEASE

Path = tuple[Any, ...]

UNUSED = (("mtp", 0, "emb", "tok_emb", "weight"), ("mtp", 0, "head", "weight"))
"""The -Base releases hold these copies of the embedding and the head. They are kept only to be saved again."""


class Stored(NamedTuple):
    """How a checkpoint holds one variable."""

    names: list[str]
    """One, or one for each expert of a stack."""
    shape: tuple[int, ...]
    """Under each name."""
    dtype: np.dtype


def name_of(path: Path) -> str:
    """With `{}` for the number of an expert."""
    parts = (f"{p}_" if str(p).startswith("hc_") else "experts.{}." if p == "experts" else f"{p}." for p in path)
    return "".join(parts)[:-1]


def is_stack(path: Path) -> bool:
    return "experts" in path


def variables(tree: Any) -> Iterator[tuple[Path, nnx.Variable]]:
    return ((path, node) for path, node in nnx.iter_graph(tree) if isinstance(node, nnx.Variable))


def linear_of(model: Model, path: Path) -> Linear | None:
    """The quantized linear that the variable at `path` belongs to, if any."""
    owner: Any = model
    for part in path[:-1]:
        owner = owner[part] if isinstance(part, int) else getattr(owner, part)
    return owner if isinstance(owner, Linear) else None


def keep_unused(model: Model, path: Path, value: Any) -> None:
    node: Any = Frozen(value)
    for part in reversed(path[3:]):
        node = nnx.Dict({part: node})
    setattr(model.mtp[path[1]], path[2], node)


def layout(config: Config) -> dict[Path, Stored]:
    """The release format is the model in release numerics, but for its table of experts in 64 bits."""
    stored = {}
    for path, variable in variables(abstract(Spec(config, RELEASE, "xla"))):
        name, shape, dtype = name_of(path), variable.get_value().shape, variable.get_value().dtype
        names = [name.format(expert) for expert in range(shape[0])] if is_stack(path) else [name]
        dtype = np.dtype(np.int64) if path[-1] == "tid2eid" else dtype
        stored[path] = Stored(names, shape[is_stack(path) :], dtype)
    for path in UNUSED:
        stored[path] = stored["embed", "weight"]._replace(names=[name_of(path)])
    return stored


def named_tensors(model_or_grads: Any) -> dict[str, Array]:
    """The arrays of a model, or of its gradients, under the checkpoint's names and in its shapes."""
    tensors = {}
    for path, variable in variables(model_or_grads):
        name, value = name_of(path), variable.get_value()
        parts = jnp.unstack(value) if is_stack(path) else [value]
        tensors |= {name.format(expert): part for expert, part in enumerate(parts)}
    if not tensors:
        raise ValueError(f"expected a model or its gradients, got {type(model_or_grads).__name__}")
    return tensors
