"""Arithmetic that the goldens share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from dsv4_jax.quant.formats import as_stored
from pallas_kernels import target

_CHUNK_VALUES = 1 << 26


def einsum(spec: str, a: Float[Array, "..."], b: Float[Array, "..."]) -> Float32[Array, "..."]:
    """Accumulates in float32, and never rounds float32 operands to TF32.

    With bfloat16 operands the cotangent is rounded to bfloat16, so that the backward products run at that speed too.
    """
    return (_narrow_product if a.dtype == b.dtype == jnp.bfloat16 else _product)(spec, a, b)


def _product(spec: str, a: Array, b: Array, dtype: DTypeLike = jnp.float32) -> Array:
    precision = lax.Precision.HIGHEST if jnp.float32 in (a.dtype, b.dtype) else lax.Precision.DEFAULT
    # XLA lacks some bfloat16 products on a CPU, and widening is exact.
    if jax.default_backend() == "cpu" and not target.assumed.value:
        return jnp.einsum(spec, a.astype(jnp.float32), b.astype(jnp.float32), precision=precision).astype(dtype)
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _narrow_product(spec: str, a: Array, b: Array) -> Array:
    return _product(spec, a, b)


@functools.partial(_narrow_product.defjvp, symbolic_zeros=True)
def _(spec: str, operands: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    (a, b), (da, db) = operands, tangents
    terms = [pair for pair, own in (((da, b), da), ((a, db), db)) if not isinstance(own, SymbolicZero)]
    tangent = functools.reduce(jnp.add, (_product(spec, x, y, jnp.bfloat16) for x, y in terms))
    return _narrow_product(spec, a, b), tangent.astype(jnp.float32)


@jax.custom_jvp
def lookup(table: Float[Array, "n d"], index: Int[Array, " t"]) -> Float[Array, "t d"]:
    """`table[index]`. A row's gradient is summed in float32, with no float32 copy of the table."""
    return table[index]


@lookup.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    (table, index), tangent = primals, tangents[0]
    rows, places = jnp.unique(index, return_inverse=True, size=min(len(index), len(table)), fill_value=len(table))
    distinct = tangent.at[rows].get(mode="fill", fill_value=0).astype(jnp.float32)
    return table[index], distinct[places].astype(table.dtype)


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
