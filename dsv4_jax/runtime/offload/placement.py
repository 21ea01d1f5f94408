"""Which layers keep their routed experts in pinned host memory. Only the codes move: the scales are 6% of them."""

import os
from typing import Any

import jax
import psutil
from flax import nnx
from jaxtyping import Array

from dsv4_jax import _checks, _device
from dsv4_jax.config.config import Config
from dsv4_jax.layers.block import Block
from dsv4_jax.layers.moe import MoE, RoutedExperts
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops.fetch import in_host_memory

HOST_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
DEFAULT_HOST_LIMIT = 64
ON_THEIR_WAY = 3
"""Offloaded layers whose experts have room on the device: the one at work, the next, and the last until it is freed."""
_SPARE_LAYERS = ON_THEIR_WAY + 1
"""The memory left free by default, in layers' experts. The one more is for a cache and a step."""


def codes(layer: Block) -> list[nnx.Variable]:
    experts = layer.ffn.experts if isinstance(layer.ffn, MoE) else None
    return [w.weight for w in (experts.w1, experts.w3, experts.w2)] if isinstance(experts, RoutedExperts) else []


def values(layer: Block) -> list[Array]:
    return [own.get_value() for own in codes(layer)]


def is_offloaded(layer: Block) -> bool:
    return any(map(in_host_memory, values(layer)))


def to_host(x: Any) -> Array:
    return jax.block_until_ready(jax.device_put(x, jax.memory.Space.Host))


def moved[B: Block](layer: B) -> B:
    for own in codes(layer):
        own.set_value(to_host(own.get_value()))
    return layer


def layer_bytes(c: Config) -> int:
    return 3 * c.n_routed_experts * c.hidden_size * c.moe_intermediate_size // (2 if c.expert_dtype == "fp4" else 1)


def host_bytes(tree: Any) -> int:
    return _device.bytes_of([x for x in jax.tree.leaves(tree) if in_host_memory(x)])


def possible(spec: Spec) -> bool:
    return spec.mesh is None and (spec.numerics.packed or spec.frozen_experts)


def spread_evenly(spec: Spec, count: int) -> list[int]:
    """So that the others compute while one arrives. The MTP layers come first, as plain decoding leaves them out."""
    layers, total = spec.config.num_hidden_layers, len(spec.config.compress_ratios)
    if _checks.integer("offload", count, 0, total) and not possible(spec):
        raise ValueError("offload needs packed experts, and no mesh: take release numerics, or frozen_experts")
    own = max(count - (total - layers), 0)
    return [(2 * i + 1) * layers // (2 * own) for i in range(own)] + list(range(layers, total))[:count]


def overflow(spec: Spec, size: int) -> int:
    """How many layers to offload by default, of a model of `size` bytes: none if it fits."""
    each, excess = layer_bytes(spec.config), size - _device.free_memory()
    if excess <= 0 or not possible(spec) or not apart():
        return 0
    return min(-(-excess // each) + _SPARE_LAYERS, len(spec.config.compress_ratios))


def apart() -> bool:
    """Whether the device has a memory of its own."""
    return _device.default_device().platform != "cpu"


def host_limit_for(size: int) -> int:
    """In GiB, with one more for the transfers of other arrays."""
    return -(-size // 2**30) + 1


def check_host(size: int) -> None:
    what = f"the offloaded experts need {size / 1e9:.1f} GB of host memory"
    if size > (free := psutil.virtual_memory().available):
        raise ValueError(f"{what}, and {free / 1e9:.1f} GB is free: take fewer layers")
    limit = int(os.environ.get(HOST_LIMIT, DEFAULT_HOST_LIMIT))
    if host_limit_for(size) > limit and apart():
        raise ValueError(f"{what}, and JAX pins {limit} GiB at most: set {HOST_LIMIT}={host_limit_for(size)}")


def commit_to_devices[T](tree: T, model: Any) -> T:
    """`tree`, committed to its devices if any of `model` is offloaded.

    All that comes of arrays in host memory is, and `jit` would compile again for a state that becomes so in a step.
    """
    if _checks.tracing() or not host_bytes(model):
        return tree
    return jax.tree.map(lambda x: jax.device_put(x, x.sharding), tree)
