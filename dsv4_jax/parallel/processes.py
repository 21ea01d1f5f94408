"""What several processes on one mesh must do together. Each makes the same calls, in the same order."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def _several(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def least(value: int, mesh: Mesh | None) -> int:
    return int(multihost_utils.process_allgather(value).min()) if _several(mesh) else value


def on_host(x: jax.Array) -> np.ndarray:
    """A device array keeps its host copy alive, so this goes through a temporary one."""
    if x.is_fully_addressable:
        return np.asarray(jax.device_put(x, jax.memory.Space.Device, may_alias=False))
    assert isinstance(x.sharding, NamedSharding)
    bits = x.view(f"uint{8 * x.itemsize}")  # Collectives do not know every type of FP8.
    return np.asarray(jax.device_put(bits, x.sharding.update(spec=PartitionSpec()))).view(x.dtype)


def is_writer(mesh: Mesh | None) -> bool:
    return not _several(mesh) or jax.process_index() == 0


@contextlib.contextmanager
def writing(mesh: Mesh | None) -> Iterator[bool]:
    """Whether this is the process that writes files. The others wait for it at the end, and fail if it does."""
    try:
        yield is_writer(mesh)
    except Exception:
        least(0, mesh)
        raise
    if not least(1, mesh):
        raise ValueError("process 0 failed, and says why")
