"""Between a `TrainState` and the tree of named arrays that a checkpoint holds."""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from dsv4_jax.training import parameters
from dsv4_jax.training.run.checkpoints import Tree
from dsv4_jax.training.step import TrainState, biases


def to_tree(state: TrainState) -> Tree:
    """All that training changes: the `step`, and by name the `masters`, the `moments` and the routers' `biases`."""
    variables = parameters.values(state.model, object)
    moments = jax.tree.leaves(state._optimizers)
    return {
        "step": state.step,
        "masters": state._masters,
        "moments": dict(zip(moment_names(state._optimizers), moments, strict=True)),
        "biases": {name: variables[name] for name in biases(state.model)},
    }


def give_up_optimizer(state: TrainState) -> Tree:
    """Deletes the masters and the moments, to make room for a checkpoint's. Returns the shapes of `to_tree(state)`."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), to_tree(state))
    for array in jax.tree.leaves((state._masters, state._optimizers)):
        array.delete()
    return shapes


def from_tree(state: TrainState, tree: Tree) -> TrainState:
    """`state` with the values of `tree`, which `to_tree` gave for a state of the same model."""
    # The step donates its state, so the model may not share an array with the masters.
    model = parameters.replaced(state.model, jax.tree.map(jnp.copy, tree["masters"]) | tree["biases"])
    moments = [tree["moments"][name] for name in moment_names(state._optimizers)]
    optimizers = jax.tree.unflatten(jax.tree.structure(state._optimizers), moments)
    return dataclasses.replace(state, model=model, step=tree["step"], _masters=tree["masters"], _optimizers=optimizers)


def moment_names(optimizers: dict[str, Any]) -> list[str]:
    """A distinct name for each array in the optimizers' states, in the order of their leaves.

    A name such as "rest.mu.head.weight" gives the optimizer, the moment and the parameter. It leaves out how optax
    nests its states, which may change between versions. Only arrays that would share a name keep their whole paths.
    """
    paths = [
        [jax.tree_util.keystr((key,), simple=True) for key in path] for path, _ in jax.tree.leaves_with_path(optimizers)
    ]
    short_names = [".".join([path[0], "count"] if path[-1] == "count" else [path[0], *path[-2:]]) for path in paths]
    uses = collections.Counter(short_names)
    return [name if uses[name] == 1 else ".".join(path) for name, path in zip(short_names, paths, strict=True)]
