"""What several processes on one mesh must do together. Each makes the same calls, in the same order."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def _is_multi_process(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def min_over_processes(value: int, mesh: Mesh | None) -> int:
    """The least of the 32-bit integers that the processes give. Each waits here for all others."""
    if not _is_multi_process(mesh):
        return value
    return int(multihost_utils.process_allgather(value).min())


def on_host(x: jax.Array) -> np.ndarray:
    """All of an array, in every process."""
    if x.is_fully_addressable:
        # A device array keeps its host copy alive, so the copy is made of a temporary one.
        return np.asarray(jax.device_put(x, jax.memory.Space.Device, may_alias=False))
    assert isinstance(x.sharding, NamedSharding)
    bits = x.view(f"uint{8 * x.itemsize}")  # Collectives do not know every type of FP8.
    replicated = jax.device_put(bits, x.sharding.update(spec=PartitionSpec()))
    return np.asarray(replicated).view(x.dtype)


def is_writer(mesh: Mesh | None) -> bool:
    """Whether this is the process that writes files."""
    return not _is_multi_process(mesh) or jax.process_index() == 0


@contextlib.contextmanager
def writing(mesh: Mesh | None) -> Iterator[bool]:
    """Yields `is_writer`. At the end of the block the others wait for the writer, and fail if it has failed."""
    try:
        yield is_writer(mesh)
    except Exception:
        min_over_processes(0, mesh)
        raise
    all_succeeded = min_over_processes(1, mesh)
    if not all_succeeded:
        raise ValueError("process 0 failed, and says why")
