"""Sinkhorn's rounds on 4 × 4 matrices that have one element in each thread."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.common import Ref, launch, load, pad_to

Line = tuple[int, int, int]
"""What a lane's number differs by from those of the others in its row or column."""
_ROW = (1, 2, 3)


def _over(x: Array, line: Line, combine: Any = jnp.add) -> Array:
    a, b, c = (vectors.exchange(x, mask) for mask in line)
    return combine(combine(x, a), combine(b, c))


def _softmax(logits: Array) -> Array:
    x = jnp.exp(logits - _over(logits, _ROW, jnp.maximum))
    return x / _over(x, _ROW)


def forward(logits: Float32[Array, " 128"], rounds: int, eps: float) -> Float32[Array, " 128"]:
    """Inside a kernel. Element [i, j] is in lane 8 + 4i + j."""
    column = (4, 24, 28)

    def normalise(x: Array, line: Line) -> Array:
        return x * vectors.reciprocal(_over(x, line) + eps)  # A division would check its range, in a chain of 39.

    first = normalise(_softmax(logits) + eps, column)
    return lax.fori_loop(1, rounds, lambda _, x: normalise(normalise(x, _ROW), column), first)


def gradient(
    logits: Float32[Array, "t 4 4"], cotangent: Float32[Array, "t 4 4"], rounds: int, eps: float
) -> Float32[Array, "t 4 4"]:
    """Runs the rounds, keeping their divisors, and then undoes them one by one."""
    column = (4, 8, 12)
    lines = [column, *[_ROW, column] * (rounds - 1)]

    def body(logits: Ref, cotangent: Ref, out: Ref) -> None:
        own, divisors = lax.axis_index("block"), []
        first = _softmax(load(logits.at[own], vectors.layout(128)))
        x, d = first + eps, load(cotangent.at[own], vectors.layout(128))
        for line in lines:
            divisors.append(_over(x, line) + eps)
            x /= divisors[-1]
        for line, divisor in zip(lines[::-1], divisors[::-1], strict=True):
            x, d = x * divisor, (d - _over(d * x, line)) / divisor
        out[own] = first * (d - _over(d * first, _ROW))

    flat = [pad_to(x, 0, 8).reshape(-1, 128) for x in (logits, cotangent)]
    result = jax.ShapeDtypeStruct(flat[0].shape, jnp.float32)
    return launch(body, result, (), len(flat[0]), 1, "sinkhorn_backward")(*flat).reshape(-1, 4, 4)[: len(logits)]
