"""The device in use, and what fits in its memory."""

import math
from typing import Any

import jax
import psutil
from jaxtyping import PyTree


def default_device() -> Any:
    """Returns the `jax.Device` that new arrays go to, which `jax.default_device` may have set."""
    chosen = jax.config.values["jax_default_device"]
    if chosen is None or isinstance(chosen, str):  # Nothing, or a platform's name.
        return jax.local_devices(backend=chosen)[0]
    return chosen


def bytes_of(tree: PyTree) -> int:
    """Returns the size of a tree of arrays, or of their shapes and types."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def free_memory() -> int:
    """Returns the bytes that are free on the device, or on the host if the device's allocator has no limit."""
    stats = default_device().memory_stats()
    if stats and stats.get("bytes_limit"):
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available


def fits_device(what: str, size: int, advice: str) -> None:
    """Raises a ValueError unless there is room on the device.

    Args:
        what: The subject of the message, such as "a cache for 2 × 4096 tokens".
        size: The bytes that it needs.
        advice: What the user can do, which ends the message.
    """
    free = free_memory()
    if size > free:
        raise ValueError(
            f"{what} needs {size / 1e9:.1f} GB of memory, and {default_device().device_kind} has "
            f"{free / 1e9:.1f} GB free: {advice}"
        )
