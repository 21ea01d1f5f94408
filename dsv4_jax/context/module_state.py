"""Variables that a module changes as it runs, such as the count of dropout's key.

The released model has none, but a user's own module may. `jax.jit` loses such a change unless it is returned.
"""

import contextlib
from collections.abc import Iterator

from flax import nnx
from jaxtyping import Array

type StateUpdates = dict[str, Array]
"""New values of variables, by their dotted attribute paths."""


def _state_variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
    }


@contextlib.contextmanager
def recording_updates(module: nnx.Module) -> Iterator[StateUpdates]:
    """Yields a dictionary that, at the end of the block, holds the variables of `module` that were assigned in it."""
    variables = _state_variables(module)
    before = {path: variable.get_raw_value() for path, variable in variables.items()}
    updates: StateUpdates = {}
    yield updates
    for path, variable in variables.items():
        if variable.get_raw_value() is not before[path]:
            updates[path] = variable.get_value()


def under(prefix: str, updates: StateUpdates) -> StateUpdates:
    """The same updates, for the module that holds theirs as `prefix`."""
    return {f"{prefix}.{path}": value for path, value in updates.items()}


def apply_updates(module: nnx.Module, updates: StateUpdates) -> None:
    """Changes the variables in place, as calling a Flax module does."""
    if not updates:  # Walking a deep model takes a quarter of a second.
        return
    variables = _state_variables(module)
    for path, value in updates.items():
        variables[path].set_value(value)
