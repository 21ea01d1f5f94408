"""Which layers keep their routed experts in pinned host memory. Only the codes move: the scales are 6% of them."""

import logging
import os
from typing import Any

import jax
import numpy as np
import psutil
from flax import nnx
from jaxtyping import Array

from dsv4_jax import _checks, _device
from dsv4_jax.config.config import Config
from dsv4_jax.layers.block import Block
from dsv4_jax.ops.fetch import in_host_memory
from dsv4_jax.runtime.model_spec import ModelSpec

HOST_LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
DEFAULT_HOST_LIMIT_GIB = 64
LAYERS_IN_FLIGHT = 3
"""Offloaded layers whose experts have room on the device: the one at work, the next, and the last until it is freed."""
SPARE_LAYERS = LAYERS_IN_FLIGHT + 1
"""The memory left free by default, in layers' experts. The one more is for a KV cache and a step."""


def plan_offload(spec: ModelSpec, model_bytes: int, offload: int | None) -> list[int]:
    """Decides which layers are offloaded, and raises unless the model then fits the device and the host.

    Args:
        spec: the model's.
        model_bytes: what a device would hold of the model with nothing offloaded.
        offload: the number that the user asked for. With None it is 0 if the model fits, and else enough to generate.

    Returns:
        The layers, as `offloaded_layers` gives them.
    """
    config = spec.config
    what = f"a model of {config.num_hidden_layers} layers in {spec.numerics.name} numerics"
    count = _default_count(spec, model_bytes) if offload is None else offload
    layers = offloaded_layers(spec, count)
    offloaded_bytes = len(layers) * layer_bytes(config)
    advice = "take fewer layers, or a mesh of more devices, or offload more"
    _device.fits_device(what, model_bytes - offloaded_bytes, advice)
    _check_host_memory(offloaded_bytes)
    if count and offload is None:
        logging.getLogger("dsv4_jax").warning("%s keeps %d layers' experts in host memory.", what.capitalize(), count)
    return layers


def offloaded_layers(spec: ModelSpec, count: int) -> list[int]:
    """Which `count` layers to offload, by their indices in `compress_ratios`. Raises if the model cannot.

    The MTP layers are taken first, as plain decoding leaves them out. The others are spread evenly over the backbone,
    so that the layers between compute while the next one's experts arrive.
    """
    depth = spec.config.num_hidden_layers
    num_layers = len(spec.config.compress_ratios)
    count = _checks.integer("offload", count, 0, num_layers)
    if count and not can_offload(spec):
        raise ValueError("offload needs packed experts, and no mesh: take release numerics, or frozen_experts")
    mtp_layers = list(range(depth, num_layers))[:count]
    in_backbone = count - len(mtp_layers)
    return [(2 * i + 1) * depth // (2 * in_backbone) for i in range(in_backbone)] + mtp_layers


def can_offload(spec: ModelSpec) -> bool:
    return spec.mesh is None and (spec.numerics.packed or spec.frozen_experts)


def layer_bytes(config: Config) -> int:
    """What offloading one layer moves to the host."""
    num_weights = 3 * config.n_routed_experts * config.hidden_size * config.moe_intermediate_size
    return num_weights // 2 if config.expert_dtype == "fp4" else num_weights


def in_flight_bytes(config: Config, num_offloaded: int) -> int:
    """The room on the device for the experts that a step brings from the host."""
    return min(num_offloaded, LAYERS_IN_FLIGHT) * layer_bytes(config)


def expert_codes(block: Block) -> list[nnx.Variable]:
    """The variables that offloading moves. A user's own `ffn` or `experts` has none."""
    experts = block.routed_experts
    if experts is None:
        return []
    return [experts.w1.weight, experts.w3.weight, experts.w2.weight]


def is_offloaded(block: Block) -> bool:
    return any(in_host_memory(codes.get_value()) for codes in expert_codes(block))


def offload_experts[B: Block](block: B) -> B:
    """Moves the block's experts to the host, and returns the block."""
    for codes in expert_codes(block):
        codes.set_value(to_host(codes.get_value()))
    return block


def to_host(x: Array | np.ndarray) -> Array:
    """Copies an array to pinned host memory, and waits until it is there."""
    return jax.block_until_ready(jax.device_put(x, jax.memory.Space.Host))


def host_bytes(tree: Any) -> int:
    """How much of a pytree, such as a model, is in host memory."""
    return _device.bytes_of([x for x in jax.tree.leaves(tree) if in_host_memory(x)])


def commit_to_devices[T](tree: T, weights: Any) -> T:
    """Commits the arrays of `tree` to their devices, if any of `weights` is offloaded.

    Whatever is computed from an array in host memory is committed. So a state that starts uncommitted would change in
    its first step, and `jit` would compile again.
    """
    if _checks.tracing() or not host_bytes(weights):
        return tree
    return committed(tree)


def committed[T](tree: T) -> T:
    """The same arrays, each committed to its devices. `jit` compiles other programs for those that are not."""
    return jax.tree.map(lambda x: x if x.committed else jax.device_put(x, x.sharding), tree)


def has_device_memory() -> bool:
    """Whether the device has a memory of its own, as a CPU has not."""
    return _device.default_device().platform != "cpu"


def host_limit_for(offloaded_bytes: int) -> int:
    """The value that `HOST_LIMIT_VARIABLE` needs, in GiB. It has one more for the transfers of other arrays."""
    return -(-offloaded_bytes // 2**30) + 1


def _default_count(spec: ModelSpec, model_bytes: int) -> int:
    excess = model_bytes - _device.free_memory()
    if excess <= 0 or not can_offload(spec) or not has_device_memory():
        return 0
    needed = -(-excess // layer_bytes(spec.config))
    return min(needed + SPARE_LAYERS, len(spec.config.compress_ratios))


def _check_host_memory(offloaded_bytes: int) -> None:
    what = f"the offloaded experts need {offloaded_bytes / 1e9:.1f} GB of host memory"
    free = psutil.virtual_memory().available
    if offloaded_bytes > free:
        raise ValueError(f"{what}, and {free / 1e9:.1f} GB is free: take fewer layers")
    limit = int(os.environ.get(HOST_LIMIT_VARIABLE, DEFAULT_HOST_LIMIT_GIB))
    needed = host_limit_for(offloaded_bytes)
    if needed > limit and has_device_memory():
        raise ValueError(f"{what}, and JAX pins {limit} GiB at most: set {HOST_LIMIT_VARIABLE}={needed}")
