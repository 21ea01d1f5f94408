"""What the kernels run on. Importing this does not import Mosaic."""

from typing import Any

import jax
from jax.experimental import topologies

SMS = 132
"""Multiprocessors of an H100 SXM or an H200. Persistent kernels start one block for each."""

interpreter = jax.make_user_context(False)
"""While true, kernels trace the plain twins of their PTX, which the CPU interpreter can run."""

assumed = jax.make_user_context(False)
"""While true, code is traced as it would be on an H100, whatever this machine has."""

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
}
"""


def interpreting() -> bool:
    """Returns whether the kernel that is being traced is for the CPU interpreter."""
    return interpreter.value


def is_hopper(device: Any) -> bool:
    """Returns whether a JAX device is a Hopper GPU, such as an H100 or an H200."""
    return device.platform == "gpu" and getattr(device, "compute_capability", None) == "9.0"


def has_h200_memory() -> bool:
    """Returns whether the GPU to plan for has an H200's memory, which is faster than an H100's."""
    return not assumed.value and "H200" in jax.local_devices()[0].device_kind


def absent_h100s(count: int) -> list[Any]:
    """Describes H100s that this machine need not have, so that XLA can compile for them.

    Args:
        count: How many GPUs. They are placed in hosts of up to 8.

    Returns:
        Devices that can be compiled for, but not run on.
    """
    jax.devices()  # Finds the CUDA plugin.
    hosts = -(-count // 8)
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=f"1x{hosts}x{min(count, 8)}")
    return topology.devices[:count]


def multiprocessors() -> int:
    """Returns the number of multiprocessors to plan for: the GPU's own, or an H100's where there is none."""
    if interpreting():
        return 2  # Enough for blocks to share the work, and few enough that each takes several items.
    device = jax.local_devices()[0]
    return device.core_count if is_hopper(device) and not assumed.value else SMS
