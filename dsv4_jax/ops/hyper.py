"""Hyper-connections: how a sublayer reads from, and writes to, the n residual streams."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32

from dsv4_jax.ops.common import einsum

Streams = Float[Array, "t n d"]


class Mix(NamedTuple):
    pre: Float32[Array, "t n"]
    """How much of each stream the sublayer reads."""
    post: Float32[Array, "t n"]
    """How much of its output each stream takes."""
    comb: Float32[Array, "t n n"]
    """[from, to]: how the streams mix meanwhile. Doubly stochastic."""


def _project(streams: Streams, fn: Float32[Array, "m nd"], norm_eps: float) -> Float32[Array, "t m"]:
    flat = lax.collapse(streams, 1).astype(jnp.float32)
    return einsum("ti,mi->tm", flat, fn) * lax.rsqrt(jnp.mean(flat * flat, axis=1, keepdims=True) + norm_eps)


def _sinkhorn(logits: Float32[Array, "t n n"], rounds: int, eps: float) -> Float32[Array, "t n n"]:
    def normalise(x: Array, axis: int) -> Array:
        return x / (x.sum(axis, keepdims=True) + eps)

    first = normalise(jax.nn.softmax(logits, axis=2) + eps, 1)
    unroll = jax.default_backend() != "cpu"  # A loop costs a GPU launches; unrolling costs a CPU compile time.
    return lax.fori_loop(1, rounds, lambda _, x: normalise(normalise(x, 2), 1), first, unroll=unroll)


@functools.partial(jax.jit, static_argnames=("rounds", "eps", "norm_eps"))
def mix(
    streams: Streams,
    fn: Float32[Array, "m nd"],
    base: Float32[Array, " m"],
    scale: Float32[Array, " 3"],
    rounds: int,
    eps: float,
    norm_eps: float,
) -> Mix:
    n = streams.shape[1]
    logits = _project(streams, fn, norm_eps) * scale[np.repeat([0, 1, 2], [n, n, n * n])] + base
    pre, post, comb = jnp.split(logits, [n, 2 * n], axis=1)
    comb = _sinkhorn(comb.reshape(-1, n, n), rounds, eps)
    return Mix(jax.nn.sigmoid(pre) + eps, 2 * jax.nn.sigmoid(post), comb)


@functools.partial(jax.jit, static_argnames=("eps", "norm_eps"))
def final_pre(
    streams: Streams,
    fn: Float32[Array, "n nd"],
    base: Float32[Array, " n"],
    scale: Float32[Array, " 1"],
    eps: float,
    norm_eps: float,
) -> Float32[Array, "t n"]:
    return jax.nn.sigmoid(_project(streams, fn, norm_eps) * scale + base) + eps


@jax.jit
def collapse(streams: Streams, pre: Float32[Array, "t n"]) -> Float[Array, "t d"]:
    """Σᵢ preᵢ · streamᵢ"""
    return (pre[:, :, None] * streams).sum(axis=1).astype(streams.dtype)


@jax.jit
def expand(y: Float[Array, "t d"], streams: Streams, mix: Mix) -> Streams:
    """Stream j becomes postⱼ · y + Σᵢ comb[i, j] · streamᵢ."""
    mixed = sum(mix.comb[:, i, :, None] * streams[:, i, None] for i in range(streams.shape[1]))
    return (mix.post[:, :, None] * y[:, None] + mixed).astype(streams.dtype)
