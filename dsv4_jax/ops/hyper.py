"""Hyper-connections: how a sublayer reads from, and writes to, the n residual streams."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32

from dsv4_jax.formats.blocks import as_stored
from dsv4_jax.ops import dispatch
from dsv4_jax.ops.common import einsum, norm

Streams = Float[Array, "t n d"]


class Mix(NamedTuple):
    numbers: Float32[Array, "t 2*n+n*n"]

    @property
    def _n(self) -> int:
        return math.isqrt(self.numbers.shape[1] + 1) - 1

    @property
    def pre(self) -> Float32[Array, "t n"]:
        """How much of each stream the sublayer reads."""
        return self.numbers[:, : self._n]

    @property
    def post(self) -> Float32[Array, "t n"]:
        """How much of its output each stream takes."""
        return self.numbers[:, self._n : 2 * self._n]

    @property
    def comb(self) -> Float32[Array, "t n n"]:
        """[from, to]: how the streams mix meanwhile. Doubly stochastic."""
        return self.numbers[:, 2 * self._n :].reshape(-1, self._n, self._n)


class Residual(NamedTuple):
    """The streams between two sublayers. The last one's output is added when the next one reads them anyway."""

    streams: Streams
    pending: tuple[Float[Array, "t d"], Mix] | None = None

    def settled(self) -> Streams:
        return self.streams if self.pending is None else expand(self.pending[0], self.streams, self.pending[1])


class Weights(NamedTuple):
    fn: Float32[Array, "m n*d"]
    base: Float32[Array, " m"]
    scale: Float32[Array, " parts"]


class Constants(NamedTuple):
    rounds: int
    eps: float
    norm_eps: float


def _project(streams: Streams, fn: Float32[Array, "m nd"], norm_eps: float) -> Float32[Array, "t m"]:
    flat = as_stored(lax.collapse(streams, 1))
    return einsum("ti,mi->tm", flat, fn) * lax.rsqrt(jnp.mean(flat * flat, axis=1, keepdims=True) + norm_eps)


def _sinkhorn(logits: Float32[Array, "t n n"], rounds: int, eps: float) -> Float32[Array, "t n n"]:
    def normalise(x: Array, axis: int) -> Array:
        return x / (x.sum(axis, keepdims=True) + eps)

    first = normalise(jax.nn.softmax(logits, axis=2) + eps, 1)
    # Unrolled, this runs faster on a GPU, but takes XLA some 20 seconds to compile.
    return lax.fori_loop(1, rounds, lambda _, x: normalise(normalise(x, 2), 1), first)


@functools.partial(jax.jit, static_argnames="constants")
def mix_of(streams: Streams, w: Weights, constants: Constants) -> Mix:
    n, (rounds, eps, norm_eps) = streams.shape[1], constants
    logits = _project(streams, w.fn, norm_eps) * w.scale[np.repeat([0, 1, 2], [n, n, n * n])] + w.base
    pre, post, comb = jnp.split(logits, [n, 2 * n], axis=1)
    comb = _sinkhorn(comb.reshape(-1, n, n), rounds, eps).reshape(-1, n * n)
    return Mix(jnp.concatenate([jax.nn.sigmoid(pre) + eps, 2 * jax.nn.sigmoid(post), comb], axis=1))


@functools.partial(jax.jit, static_argnames="constants")
def final_pre(streams: Streams, w: Weights, constants: Constants) -> Float32[Array, "t n"]:
    return jax.nn.sigmoid(_project(streams, w.fn, constants.norm_eps) * w.scale + w.base) + constants.eps


@jax.jit
def collapse(streams: Streams, pre: Float32[Array, "t n"]) -> Float[Array, "t d"]:
    """Σᵢ preᵢ · streamᵢ"""
    return (pre[:, :, None] * as_stored(streams)).sum(axis=1).astype(streams.dtype)


@jax.jit
def expand(y: Float[Array, "t d"], streams: Streams, mix: Mix) -> Streams:
    """Stream j becomes postⱼ · y + Σᵢ comb[i, j] · streamᵢ."""
    mixed = sum(mix.comb[:, i, :, None] * streams[:, i, None] for i in range(streams.shape[1]))
    return (mix.post[:, :, None] * y[:, None] + mixed).astype(streams.dtype)


Step = tuple[Streams, Float[Array, "t d"], Mix]


@functools.partial(jax.jit, static_argnames="constants")
def golden(residual: Residual, w: Weights, gain: Float[Array, " d"], constants: Constants) -> Step:
    """The settled streams, the next sublayer's input after the norm with weight `gain`, and its mix."""
    streams = residual.settled()
    mix = mix_of(streams, w, constants)
    return streams, norm(collapse(streams, mix.pre), gain, constants.norm_eps), mix


def obstacle(streams: Streams) -> str | None:
    _, n, d = streams.shape
    if streams.dtype != jnp.bfloat16:
        return f"the kernel takes bfloat16, not {streams.dtype}"
    if n != 4 or d % 256 or d > 8192:
        return f"the kernel takes 4 streams whose width is a multiple of 256 up to 8192, not {n} of {d}"
    return None


def kernel(residual: Residual, w: Weights, gain: Float[Array, " d"], constants: Constants) -> Step:
    from pallas_kernels import hyper

    pending = residual.pending and (residual.pending[0], residual.pending[1].numbers)
    streams, sums = hyper.expand_and_project(residual.streams, pending, w.fn)
    x, numbers = hyper.mix_and_collapse(streams, sums, w.base, w.scale, gain, *constants)
    return streams, x, Mix(numbers)


def step(residual: Residual, w: Weights, gain: Float[Array, " d"], constants: Constants, backend: str) -> Step:
    why = obstacle(residual.streams)
    return dispatch.run("hyper", backend, why, kernel, golden, residual, w, gain, constants=constants)
