"""Checks of arguments and files that several layers share.

Each takes the name that the user knows the value by, and raises a ValueError of one line that holds it.
"""

import json
import math
import numbers
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from dsv4_jax import _torch


def integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """Returns `value` as an int from `least` to `most`, both included. A bool is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be an integer {bounds}, got {value!r}")
    return int(value)


def number(name: str, value: Any) -> float:
    """Returns `value` as a finite float that is not negative. A bool is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number that is not negative, got {value!r}")
    return float(value)


def one_of(name: str, value: Any, options: Collection[Any]) -> None:
    """Refuses a `value` that is not among `options`, and lists those."""
    if value not in list(options):  # A dict or a set would raise TypeError for a value that has no hash.
        raise ValueError(f"{name} must be {' or '.join(map(repr, options))}, got {value!r}")


def real_array(name: str, value: Any) -> np.ndarray | jax.Array:
    """Returns real numbers as an array of their own type. They may come from JAX, NumPy or torch, or in lists."""
    if _torch.is_tensor(value):
        array = _torch.to_numpy(value)
    else:
        array = value if isinstance(value, jax.Array) else _as_array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise ValueError(f"{name} must hold real numbers, got {value!r:.60}")
    return array


def _as_array(name: str, value: Any) -> np.ndarray | jax.Array:
    """Returns a NumPy array, unless some part of `value` is being traced."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    try:
        return jnp.asarray(value) if traced else np.asarray(value)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length: pad them") from None


def integers(name: str, value: Any, shape: tuple[int | str, ...]) -> np.ndarray | jax.Array:
    """Returns `value` as an array of integers. A string in `shape` names an axis of any length above 0."""
    array = _as_array(name, value)
    fits = all(isinstance(want, str) or want == got for want, got in zip(shape, array.shape, strict=False))
    if array.ndim != len(shape) or not fits or not array.size:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(array.shape)}")
    if not np.issubdtype(array.dtype, np.integer):
        raise ValueError(f"{name} must hold integers, got {array.dtype}")
    return array


def on_host(*arrays: Any) -> tuple[np.ndarray, ...] | None:
    """Returns the arrays' values, or None if one is being traced, and so cannot be checked."""
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return None
    return tuple(np.asarray(array) for array in arrays)


def tracing() -> bool:
    """Returns whether the caller runs under `jax.jit` or `jax.eval_shape`, where nothing is allocated."""
    return isinstance(jnp.negative(0), jax.core.Tracer)


def json_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object that a file holds."""
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_unambiguous_object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def _unambiguous_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a key that has two values, of which `json` would keep the last without a word."""
    content = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f"{key} is given twice, as {content[key]!r:.40} and as {value!r:.40}")
        content[key] = value
    return content
