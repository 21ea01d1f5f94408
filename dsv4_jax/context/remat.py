"""What remat keeps of a block: its input, and values that are small and costly to compute again."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from dsv4_jax.ops import varying

type Remat = bool | Literal["host"]
"""Whether the backward pass computes each block again. With "host", the blocks' inputs wait for it in host memory."""
CHOICES = (False, True, "host")

_NAME = "kept"
_HOST_NAME = "kept_on_host"

POLICY = jax.checkpoint_policies.save_only_these_names(_NAME)
"""For `jax.checkpoint`."""
_HOST_POLICY = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[_NAME],
    names_which_can_be_offloaded=[_HOST_NAME],
    offload_src="device",
    offload_dst="pinned_host",
)


def keep[T](values: T) -> T:
    """Returns a tree of arrays unchanged. Under remat, the backward pass has them without computing them again."""
    return jax.tree.map(lambda x: checkpoint_name(x, _NAME), values)


def keep_on_host[T](values: T) -> T:
    """`keep`, in pinned host memory. What the values were made from need then not stay on the device."""
    return jax.tree.map(lambda x: checkpoint_name(x, _HOST_NAME), values)


def checkpoint(function: Callable[..., Any], remat: Remat) -> Callable[..., Any]:
    """`jax.checkpoint`, with the policy that `remat` names."""
    if not remat:
        return function
    if remat != "host":
        return jax.checkpoint(function, policy=POLICY)

    def offloading(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        rematerialized = jax.checkpoint(function, policy=_HOST_POLICY)
        return _with_prompt_offload(lambda leaves: rematerialized(*structure.unflatten(leaves)), leaves)

    return offloading


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_prompt_offload(function: Callable[[list[Any]], Any], leaves: list[Any]) -> Any:
    """Returns `function(leaves)`, but only once what it keeps in host memory has arrived there.

    XLA's scheduler does not tell the two memories apart. It would else copy each value just before the backward pass
    fetches it, and hold it on the device until then.
    """
    return function(leaves)


def _forward(function: Callable[[list[Any]], Any], primals: list[CustomVJPPrimal]) -> tuple[Any, Any]:
    def of_variables(variables: varying.Varying) -> Any:
        return function(varying.merged([each.value for each in primals], variables))

    results, pull_back = jax.vjp(of_variables, varying.perturbed(primals))
    kept, structure = jax.tree.flatten(pull_back)
    on_host = {i: x for i, x in enumerate(kept) if jax.typeof(x).memory_space == jax.memory.Space.Host}
    results, on_host = lax.optimization_barrier((results, on_host))
    return results, structure.unflatten([on_host.get(i, x) for i, x in enumerate(kept)])


def _backward(_function: Callable[..., Any], pull_back: Callable[[Any], Any], cotangents: Any) -> tuple[list[Any]]:
    return pull_back(jax.tree.map(_instantiated, cotangents))


def _instantiated(cotangent: Any) -> Any:
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    aval: Any = cotangent.aval
    zeros = np.zeros if aval.dtype == jax.dtypes.float0 else jnp.zeros  # An integer's cotangent is no JAX array.
    return zeros(aval.shape, aval.dtype)


_with_prompt_offload.defvjp(_forward, _backward, symbolic_zeros=True)
