"""The mesh, and the one table that says where each weight lies on it."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from dsv4_jax import _checks, _device
from dsv4_jax.config.config import Config

DATA, EXPERT, CONTEXT, TENSOR = AXES = "data", "expert", "context", "tensor"
ROWS, TOKENS = (DATA, EXPERT), (DATA, EXPERT, CONTEXT)
"""The axes that a batch's rows are split over, and its tokens."""

_STACKED = re.compile(r"(^|\.)experts\.")
_BY_TENSOR = re.compile(r"(^|\.)(attn\.(attn_sink|(wq_b|wo_a|wo_b)\.(weight|scale|lora\.b))|(embed|head)\.weight)")
_LEAST_SPLIT = 1 << 12
"""Values of a matrix that is worth gathering."""


def make_mesh(data: int = 1, expert: int = 1, context: int = 1, tensor: int = 1) -> Mesh:
    """Over the first so many devices, which with several processes must be all.

    Args:
        data: splits the batch's rows, and every matrix, which is gathered where it is used.
        expert: splits the rows too, and the routed experts, to which the tokens travel.
        context: splits each row's tokens.
        tensor: splits the heads by output group, the vocabulary, and the routed experts further.
    """
    shape = [_checks.integer(*pair, 1) for pair in zip(AXES, (data, expert, context, tensor), strict=True)]
    size, devices = math.prod(shape), jax.devices()
    if size > len(devices) or (jax.process_count() > 1 and size < len(devices)):
        raise ValueError(f"a mesh of {' × '.join(map(str, shape))} has {size} devices, and there are {len(devices)}")
    return mesh_of(devices[:size], shape)


def mesh_of(devices: Sequence[Any], shape: Sequence[int]) -> Mesh:
    return Mesh(np.array(devices).reshape(shape), AXES, (AxisType.Auto,) * len(AXES))


def check(mesh: Any, config: Config) -> None:
    if not isinstance(mesh, Mesh) or mesh.axis_names != AXES or not mesh.are_all_axes_auto:
        raise ValueError(f"mesh must come from make_mesh, got {mesh!r:.80}")
    check_sizes(dict(mesh.shape), config)


def check_sizes(sizes: dict[str, int], c: Config) -> None:
    tensor, stacks = sizes[TENSOR], sizes[EXPERT] * sizes[TENSOR]
    if c.n_routed_experts % stacks:
        raise ValueError(f"expert × tensor = {stacks} must divide n_routed_experts = {c.n_routed_experts}")
    for name, size, block in (
        ("o_groups", c.o_groups, 1),
        ("vocab_size", c.vocab_size, 1),
        ("num_attention_heads × head_dim", c.num_attention_heads * c.head_dim, 128),
        ("o_groups × o_lora_rank", c.o_groups * c.o_lora_rank, 128),
        ("hidden_size", c.hidden_size, 128),
    ):
        if tensor > 1 and size % (tensor * block):
            raise ValueError(f"tensor = {tensor} must divide {name} = {size}" + " into blocks of 128" * (block > 1))


def size_of(sizes: Any, axes: Sequence[str]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def spec_of(name: str, shape: tuple[int, ...], sizes: Any) -> PartitionSpec:
    """Only rows and experts are split, so that a device's share is one run of each tensor in a checkpoint."""
    stacked, axes = bool(_STACKED.search(name)), (TENSOR,) * bool(_BY_TENSOR.search(name))
    if len(shape) >= 2 and math.prod(shape) >= _LEAST_SPLIT:
        axes += (DATA,) * (shape[stacked] % size_of(sizes, (*axes, DATA)) == 0)
    return PartitionSpec(*[(EXPERT, TENSOR)] * stacked, *[axes] * bool(axes))


def specs_of(tree: Any, sizes: Any) -> Any:
    """For modules, and for dictionaries of arrays under the names of their variables."""
    return jax.tree.map_with_path(
        lambda path, x: spec_of(jax.tree_util.keystr(path, simple=True, separator="."), x.shape, sizes), tree
    )


def shard_params[T](tree: T, mesh: Mesh | None) -> T:
    """Weights where they belong."""
    return jax.tree.map(lambda x, spec: _put(x, mesh, spec), tree, specs_of(tree, mesh.shape)) if mesh else tree


def replicate[T](tree: T, mesh: Mesh | None) -> T:
    return jax.tree.map(lambda x: _put(x, mesh, PartitionSpec()), tree) if mesh else tree


def _put(x: Any, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    sharding = NamedSharding(mesh, spec)
    if isinstance(x, jax.core.Tracer) or _checks.tracing():
        return jax.lax.with_sharding_constraint(x, sharding)
    own = isinstance(x, np.ndarray) or x.is_fully_addressable
    if own and not sharding.is_fully_addressable:  # `device_put` would compare all processes' values.
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x.copy()).__getitem__)
    return jax.device_put(x, sharding)


def bytes_each(tree: Any, sizes: Any) -> int:
    """What one device of a mesh with these sizes holds of the weights."""
    total = 0
    for x, spec in zip(jax.tree.leaves(tree), jax.tree.leaves(specs_of(tree, sizes)), strict=True):
        total += _device.bytes_of(x) // size_of(sizes, jax.tree.leaves(tuple(spec)))
    return total


def sizes_of(mesh: Mesh | None) -> dict[str, int]:
    return dict(mesh.shape) if mesh else dict.fromkeys(AXES, 1)
