"""Lets a rule of differentiation skip frozen arrays, whose gradients would be computed only to be dropped."""

from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import Array, PyTree

type Varying = list[Array | None]
"""The leaves of a tree, with None for those that need no gradient."""


def perturbed(primals: PyTree) -> Varying:
    """Returns the values that need a gradient, of the arguments of a `custom_vjp` with symbolic zeros."""
    return [leaf.value if leaf.perturbed else None for leaf in jax.tree.leaves(primals)]


def merged(tree: PyTree, varying: Sequence[Array | None]) -> Any:
    """Returns `tree` with the arrays of `varying` in place of its own."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([own if other is None else other for own, other in zip(leaves, varying, strict=True)])
