"""From the router's logits to the chosen experts and their weights. A warp takes a token."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int32

from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.common import Ref, iota, launch

_TAKEN = -(2**31)
_LINEAR = -20.0
"""Below it, softplus is exp to the last bit."""


def route(
    logits: Float32[Array, "t experts"], bias: Float32[Array, " experts"], k: int, total: float
) -> tuple[Int32[Array, "t k"], Float32[Array, "t k"]]:
    """The k best by sqrt(softplus(logit)) + bias, best first; and those scores, without the bias, scaled to `total`.

    Of equal scores the first wins.
    """
    tokens, count = logits.shape

    def body(logits: Ref, bias: Ref, experts: Ref, weights: Ref) -> None:
        thread = iota(128, vectors.layout(128))
        token, numbers = 4 * lax.axis_index("block") + (thread >> 5), [i + (thread & 31) for i in range(0, count, 32)]
        inside = [jnp.minimum(number, count - 1) for number in numbers]
        own = [vectors.lookup(logits, jnp.minimum(token, tokens - 1) * count + number) for number in inside]
        biases, scores = [vectors.lookup(bias, number) for number in inside], [_score(x) for x in own]
        keys = [jnp.where(n < count, _ordered(x + b), _TAKEN) for n, x, b in zip(numbers, scores, biases, strict=True)]

        def pick(rank: Array, carry: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
            keys, ranks = carry
            best = _greatest(keys)
            first = -_greatest([jnp.where(key == best, -n, _TAKEN) for key, n in zip(keys, numbers, strict=True)])
            return (
                [jnp.where(n != first, key, _TAKEN) for key, n in zip(keys, numbers, strict=True)],
                [jnp.where(n != first, old, rank) for old, n in zip(ranks, numbers, strict=True)],
            )

        _, ranks = lax.fori_loop(0, k, pick, (keys, [thread * 0 - 1] * len(keys)))
        # If even the best chosen logit is very low, all are raised, so that their scores do not underflow.
        highest = _greatest([jnp.where(rank >= 0, _ordered(x), _TAKEN) for rank, x in zip(ranks, own, strict=True)])
        rise = jnp.maximum(_LINEAR - lax.bitcast_convert_type(_ordered(highest), jnp.float32), 0)
        shares = [
            jnp.where(rank < 0, 0, jnp.where(x < _LINEAR, jnp.exp((x + rise) / 2), score))
            for rank, x, score in zip(ranks, own, scores, strict=True)
        ]
        whole = functools.reduce(jnp.add, shares)
        for mask in (1, 2, 4, 8, 16):
            whole += vectors.exchange(whole, mask)
        factor = total / whole
        for rank, number, share in zip(ranks, numbers, shares, strict=True):
            place = jnp.where((rank >= 0) & (token < tokens), token * k + rank, -1)
            vectors.scatter(experts, place, number)
            vectors.scatter(weights, place, share * factor)

    results = [jax.ShapeDtypeStruct((tokens, k), dtype) for dtype in (jnp.int32, jnp.float32)]
    return launch(body, results, (), pl.cdiv(tokens, 4), 1, "route")(logits, bias)


def _score(x: Array) -> Array:
    """log(1 + u) is summed as 2 atanh(u / (2 + u)), since the GPU's own logarithm is coarse near 1."""
    u = jnp.exp(-jnp.abs(x))
    s = u / (2 + u)
    series = functools.reduce(lambda rest, n: rest * s * s + 2 / n, range(13, 0, -2), 2 / 15)
    return jnp.sqrt(jnp.maximum(x, 0) + s * series)


def _ordered(x: Array) -> Array:
    """Integers that compare as the floats do. It is its own inverse."""
    bits = x if x.dtype == jnp.int32 else lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _greatest(keys: list[Array]) -> Array:
    return vectors.greatest_of_warp(functools.reduce(jnp.maximum, keys))
