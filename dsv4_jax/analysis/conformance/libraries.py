"""Hands arrays to a port in JAX, NumPy or torch, and takes its results back. Only a port in torch imports torch."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32

from dsv4_jax import _checks, _torch
from dsv4_jax.quant.formats import Format, Packed

LIBRARIES = ("jax", "numpy", "torch")


@dataclasses.dataclass
class ForeignPacked:
    """A packed array whose `codes` and `scales` are NumPy's arrays or torch's tensors. A port may write into both."""

    codes: Any
    scales: Any
    format: Format
    _library: str

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return Packed(self.codes, self.scales, self.format).shape

    def dequantize(self) -> Any:
        """Returns the values in float32, in the library of the codes."""
        return copy_into(self._library, values_of(as_array("a packed array", self)))


def copy_into(library: str, value: Any) -> Any:
    """Returns a copy of an array or a packed array, which a port may overwrite or donate, with its true type."""
    if isinstance(value, Packed):
        codes = copy_into(library, value.codes)
        scales = copy_into(library, value.scales)
        if library == "jax":
            return Packed(codes, scales, value.format)
        return ForeignPacked(codes, scales, value.format, library)
    if library == "jax":
        return jnp.array(value)
    return np.array(value) if library == "numpy" else _torch.from_numpy(np.array(value))


def as_array(name: str, value: Any) -> Any:
    """Returns what a user gave as an array of JAX or NumPy, or as a `Packed` of such."""
    if isinstance(value, Packed | ForeignPacked):
        parts: Any = (_checks.real_array(name, part) for part in (value.codes, value.scales))
        return Packed(*parts, format=value.format)
    return _checks.real_array(name, value)


def values_of(array: Packed | jax.Array | np.ndarray) -> Float32[np.ndarray, "..."] | np.ndarray:
    """Returns an array on the host, and a packed one dequantized."""
    with jax.ensure_compile_time_eval():  # Inputs may be drawn under `jax.eval_shape`.
        return np.asarray(array.dequantize() if isinstance(array, Packed) else array)
