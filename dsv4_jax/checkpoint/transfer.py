"""Reads a checkpoint's tensors onto the devices."""

import concurrent.futures
import functools
import math
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array

from dsv4_jax import _device, _progress
from dsv4_jax.checkpoint import names, shards
from dsv4_jax.checkpoint.names import Path
from dsv4_jax.checkpoint.shards import Entry
from dsv4_jax.model import Model
from dsv4_jax.parallel.sharding import partition_spec
from dsv4_jax.quant.formats import Packed, dequantize
from dsv4_jax.runtime.offload import placement

THREADS = 8
PIECE_BYTES = 1 << 24

_Index = tuple[slice, ...]
"""A part of a variable. Only its experts and its rows are ever split, so a part is one run of each tensor."""
_WHOLE: _Index = (slice(None), slice(None))

_E8M0_NAN = 0xFF
_FLOAT32_SIGN_AND_MANTISSA = 0x807FFFFF


def fill(model: Model, entries: Mapping[Path, list[Entry]], offloaded: Collection[nnx.Variable]) -> None:
    """Gives each variable of an abstract model its value. A process reads only what its own devices hold.

    Args:
        model: from a `Survey`. It is changed in place.
        entries: from the same survey.
        offloaded: the variables that stay in pinned host memory.
    """
    variables = dict(names.variables(model))
    linears = dict(names.linears(model))
    offloaded_ids = {id(variable) for variable in offloaded}
    on_host = {path for path, variable in variables.items() if id(variable) in offloaded_ids}
    total_bytes = sum(entry.size for stack in entries.values() for entry in stack)
    with (
        _progress.task("Loading", total_bytes, "bytes") as task,
        concurrent.futures.ThreadPoolExecutor(THREADS) as pool,
    ):
        reader = _Reader(model, entries, on_host, task.advance)
        for (path, variable), value in zip(variables.items(), pool.map(reader.read, variables), strict=True):
            dtype = variable.get_value().dtype
            linear = linears.get(path[:-1])
            if linear is None or names.scale_path(path) not in entries:
                value = value.astype(dtype)
            elif not linear.is_packed:
                value = dequantize(Packed(value, reader.read(names.scale_path(path)), linear.format), dtype)
            if sharding := reader.sharding(path, value.shape):
                value = jax.device_put(value, sharding)
            variable.set_value(value)


class _Reader:
    """Reads variables in the checkpoint's own types, from any thread."""

    def __init__(
        self,
        model: Model,
        entries: Mapping[Path, list[Entry]],
        on_host: Collection[Path],
        count_bytes: Callable[[int], None],
    ) -> None:
        self._mesh = model.spec.mesh
        self._experts = model.config.n_routed_experts
        self._device = _device.default_device()  # The caller's default holds for its own thread alone.
        self._entries = entries
        self._on_host = on_host
        self._count_bytes = count_bytes

    def sharding(self, path: Path, shape: tuple[int, ...]) -> NamedSharding | None:
        if self._mesh is None:
            return None
        return NamedSharding(self._mesh, partition_spec(".".join(map(str, path)), shape, self._mesh.shape))

    def read(self, path: Path) -> Array:
        stack = self._entries[path]
        shape = (len(stack), *stack[0].shape) if names.is_stack(path) else stack[0].shape
        read_part = functools.partial(self._read_part, path)
        if sharding := self.sharding(path, shape):
            # Devices that hold the same part share one read of it.
            value = jax.make_array_from_callback(shape, sharding, functools.cache(read_part))
        else:
            with jax.default_device(self._device):
                if path in self._on_host:
                    value = placement.to_host(read_part(_WHOLE))
                else:
                    value = _read_in_pieces(read_part, shape, shards.DTYPES[stack[0].dtype])
        self._count_bytes(sum(entry.size for entry in stack))
        return value.block_until_ready()

    def _read_part(self, path: Path, index: _Index) -> np.ndarray:
        experts, rows = index[:2] if names.is_stack(path) else (slice(None), index[0])
        stack = shards.read(self._entries[path][experts], rows)
        self._check_values(path, stack, first_expert=experts.start or 0)
        return stack if names.is_stack(path) else stack[0]

    def _check_values(self, path: Path, stack: np.ndarray, first_expert: int) -> None:
        """Refuses the faults that no header shows, and that would give plausible nonsense."""

        def refuse(wrong: np.ndarray, fault: str) -> None:
            if wrong.any():
                expert = first_expert + np.argwhere(wrong)[0, 0]
                raise ValueError(f"the tensor {names.name_of(path).format(expert)} {fault}")

        if path[-1] == "tid2eid":
            refuse((stack < 0) | (stack >= self._experts), "names experts that do not exist")
        elif path[-1] == "scale" and (*path[:-1], "weight") in self._entries:  # mHC's `scale` has no such sibling.
            if stack.dtype == np.float32:
                refuse(~np.isfinite(stack), "has a scale that is NaN or infinite")
                refuse(stack.view(np.uint32) & _FLOAT32_SIGN_AND_MANTISSA != 0, "has scales that are not powers of two")
            else:
                refuse(stack.view(np.uint8) == _E8M0_NAN, "has a scale that is NaN")


def _read_in_pieces(read_part: Callable[[_Index], np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """An array on the device, through small buffers that are used again: fresh host pages are slower than the files."""
    piece_length = max(PIECE_BYTES // (math.prod(shape[1:]) * dtype.itemsize), 1)
    if piece_length >= shape[0]:
        return jax.device_put(read_part(_WHOLE))
    bits = np.dtype(f"i{dtype.itemsize}")  # On a CPU, XLA would widen all of an FP8 array for each piece.
    whole = jnp.zeros(shape, jax.dtypes.canonicalize_dtype(bits))
    for start in range(0, shape[0], piece_length):
        start = min(start, shape[0] - piece_length)  # The last piece overlaps, so that one shape is compiled.
        piece = read_part((slice(start, start + piece_length), slice(None)))
        whole = _write_piece(whole, piece.view(bits), start).block_until_ready()
    return whole if dtype == bits else jax.lax.bitcast_convert_type(whole, dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _write_piece(whole: Array, piece: np.ndarray, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(whole, piece, start, 0)
