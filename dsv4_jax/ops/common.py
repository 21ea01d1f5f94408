"""Arithmetic that the goldens share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from dsv4_jax.formats.blocks import as_stored

_CHUNK_VALUES = 1 << 26


def einsum(spec: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float32[Array, "..."]:
    """Accumulates in float32, and never rounds float32 operands to TF32."""
    precision = lax.Precision.HIGHEST if jnp.float32 in (a.dtype, b.dtype) else lax.Precision.DEFAULT
    if jax.default_backend() == "cpu":  # XLA lacks some bfloat16 products there, and widening is exact.
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


def rms(x: Float[Array, "... d"], eps: float) -> Float32[Array, "... d"]:
    """x / sqrt(mean(x²) + eps)"""
    x = as_stored(x)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def norm(x: Float[Array, "... d"], weight: Float[Array, " d"], eps: float) -> Float[Array, "... d"]:
    return (rms(x, eps) * weight).astype(x.dtype)


def map_chunks(function: Callable[..., Any], most: int, *args: Any) -> Any:
    """Runs `function` on at most `most` tokens at a time, backward too. The last chunk is filled up with zeros."""
    tokens = len(jax.tree.leaves(args)[0])
    chunks = -(-tokens // most)
    if chunks == 1:
        return function(*args)
    size = -(-tokens // chunks)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, chunks * size - tokens)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(chunks, size, *x.shape[1:])

    out = lax.map(jax.checkpoint(lambda chunk: function(*chunk)), jax.tree.map(split, args))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:tokens], out)


def map_tokens(function: Callable[..., Any], values_per_token: int, *args: Any) -> Any:
    """`vmap` in chunks, so that memory grows with T and not with T²."""
    return map_chunks(jax.vmap(function), max(1, _CHUNK_VALUES // values_per_token), *args)
