"""Runs model code on each device's share. Without a mesh, or on an axis of one device, each exchange does nothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Shaped

from dsv4_jax.parallel.mesh import AXES, DATA, TOKENS, specs_of

_sizes = jax.make_user_context((1,) * len(AXES))


def per_device(mesh: Mesh | None, function: Callable[..., Any], weights: Any, split: Any, whole: Any = None) -> Any:
    """`function(weights, split, whole)`, which returns such a pair as `split` and `whole`.

    The arrays of `split` are one device's after another's, and those of `whole` are the same on all. The weights
    keep their split by experts and by heads.
    """
    if mesh is None:
        return function(weights, split, whole)
    specs, kinds = specs_of(weights, mesh.shape), (PartitionSpec(TOKENS), PartitionSpec())

    def gathered(x: Array, spec: PartitionSpec) -> Array:
        return next((all_gather(x, DATA, axis=i) for i, axes in enumerate(spec) if DATA in jax.tree.leaves(axes)), x)

    def local(weights: Any, split: Any, whole: Any) -> Any:
        with _sizes(tuple(mesh.shape.values())):
            return function(jax.tree.map(gathered, weights, specs), split, whole)

    return jax.shard_map(local, mesh=mesh, in_specs=(specs, *kinds), out_specs=kinds, check_vma=False)(
        weights, split, whole
    )


def _live(axes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(axis for axis in axes if _sizes.value[AXES.index(axis)] > 1)


def axis_size(*axes: str) -> int:
    return lax.axis_size(live) if (live := _live(axes)) else 1


def axis_index(*axes: str) -> Any:
    return lax.axis_index(live) if (live := _live(axes)) else 0


def psum[T](x: T, *axes: str) -> T:
    return lax.psum(x, live) if (live := _live(axes)) else x


def pmax(x: Array, *axes: str) -> Array:
    """Has no gradient across devices."""
    return lax.pmax(lax.stop_gradient(x), live) if (live := _live(axes)) else x


def agreed(x: Array, *axes: str) -> Array:
    """One value for all devices, of state that each has updated from its own tokens: floats' mean, or else as it is."""
    live = _live(axes)
    return lax.pmean(x, live) if live and jnp.issubdtype(x.dtype, jnp.floating) else x


def all_gather(x: Array, *axes: str, axis: int = 0) -> Array:
    if not (live := _live(axes)):
        return x
    if x.dtype.itemsize == 1:  # Collectives do not know every type of FP8.
        return lax.all_gather(x.view(jnp.uint8), live, axis=axis, tiled=True).view(x.dtype)
    return lax.all_gather(x, live, axis=axis, tiled=True)


def psum_scatter(x: Array, *axes: str) -> Array:
    """The sum over devices, of the rows that `gather` took from this one."""
    return lax.psum_scatter(x, live, tiled=True) if (live := _live(axes)) else x


def local_slice(x: Shaped[Array, "t ..."], *axes: str) -> Shaped[Array, "share ..."]:
    """This device's run of rows that all hold, filled up with zeros."""
    x = jnp.pad(x, [(0, -len(x) % axis_size(*axes))] + [(0, 0)] * (x.ndim - 1))
    return x.reshape(axis_size(*axes), -1, *x.shape[1:])[axis_index(*axes)]


def preceding_rows(x: Shaped[Array, "t d"], rows: int, *axes: str) -> Shaped[Array, "rows d"]:
    """So many rows before this device's, from as many devices as that takes. Before the first they are zeros."""
    sent = min(rows, len(x))
    tails = jnp.pad(all_gather(x[len(x) - sent :], *axes), ((rows, 0), (0, 0)))
    return lax.dynamic_slice_in_dim(tails, axis_index(*axes) * sent, rows)
