"""Hyper-connections: how a sublayer reads from, and writes to, the n residual streams."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32

from dsv4_jax.ops import dispatch
from dsv4_jax.ops.common import einsum, norm
from dsv4_jax.quant.formats import as_stored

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


def _sums(streams: Streams, fn: Float[Array, "m nd"]) -> tuple[Float32[Array, "t m"], Float32[Array, "t 1"]]:
    """The projections, and the sum of squares."""
    flat = lax.collapse(streams, 1)
    wide = as_stored(flat)
    return einsum("ti,mi->tm", wide if fn.dtype == wide.dtype else flat, fn), (wide * wide).sum(axis=1, keepdims=True)


def _normed(sums: tuple[Array, Array], width: int, norm_eps: float) -> Float32[Array, "t m"]:
    return sums[0] * lax.rsqrt(sums[1] / width + norm_eps)


def _sinkhorn(logits: Float32[Array, "t n n"], rounds: int, eps: float) -> Float32[Array, "t n n"]:
    def normalise(x: Array, axis: int) -> Array:
        return x / (x.sum(axis, keepdims=True) + eps)

    first = normalise(jax.nn.softmax(logits, axis=2) + eps, 1)
    # Unrolled, this runs faster on a GPU, but takes XLA some 20 seconds to compile.
    return lax.fori_loop(1, rounds, lambda _, x: normalise(normalise(x, 2), 1), first)


def _mix(sums: tuple[Array, Array], w: Weights, constants: Constants, sinkhorn: Callable[..., Array]) -> Mix:
    n, (rounds, eps, norm_eps) = Mix(sums[0])._n, constants
    logits = _normed(sums, w.fn.shape[1], norm_eps) * jnp.repeat(w.scale, np.array([n, n, n * n])) + w.base
    pre, post, comb = jnp.split(logits, [n, 2 * n], axis=1)
    comb = sinkhorn(comb.reshape(-1, n, n), rounds, eps).reshape(-1, n * n)
    return Mix(jnp.concatenate([jax.nn.sigmoid(pre) + eps, 2 * jax.nn.sigmoid(post), comb], axis=1))


@functools.partial(jax.jit, static_argnames="constants")
def mix_of(streams: Streams, w: Weights, constants: Constants) -> Mix:
    return _mix(_sums(streams, w.fn), w, constants, _sinkhorn)


@functools.partial(jax.jit, static_argnames="constants")
def final_pre(streams: Streams, w: Weights, constants: Constants) -> Float32[Array, "t n"]:
    projections = _normed(_sums(streams, w.fn), w.fn.shape[1], constants.norm_eps)
    return jax.nn.sigmoid(projections * w.scale + w.base) + constants.eps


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


def unsupported_reason(streams: Streams) -> str | None:
    _, n, d = streams.shape
    if streams.dtype != jnp.bfloat16:
        return f"the kernel takes bfloat16, not {streams.dtype}"
    if n != 4 or d % 256 or d > 8192:
        return f"the kernel takes 4 streams whose width is a multiple of 256 up to 8192, not {n} of {d}"
    return None


def _forward(residual: Residual, w: Weights, gain: Float[Array, " d"], constants: Constants) -> tuple[Step, Any]:
    from pallas_kernels.mhc.collapse import mix_and_collapse
    from pallas_kernels.mhc.expand import PendingWrite, expand_and_project, total_sums

    pending = residual.pending and PendingWrite(residual.pending[0], residual.pending[1].numbers)
    streams, sums = expand_and_project(residual.streams, pending, w.fn)
    x, numbers = mix_and_collapse(streams, sums, w.base, w.scale, gain, *constants)
    return (streams, x, Mix(numbers)), (streams, total_sums(sums, len(x)))


def kernel(residual: Residual, w: Weights, gain: Float[Array, " d"], constants: Constants) -> Step:
    return _forward(residual, w, gain, constants)[0]


def _backward(args: Any, saved: Any, cotangent: Step, constants: Constants) -> tuple[Any, ...]:
    """The golden's VJP, from the saved sums, with Sinkhorn's rounds in one kernel and the products in bfloat16."""
    from pallas_kernels.mhc import sinkhorn

    (residual, w, gain), (streams, sums) = args, saved
    with_kernel = jax.custom_vjp(_sinkhorn, nondiff_argnums=(1, 2))
    with_kernel.defvjp(
        lambda logits, *rest: (_sinkhorn(logits, *rest), logits),
        lambda rounds, eps, logits, d_comb: (sinkhorn.gradient(logits, d_comb, rounds, eps),),
    )

    def from_sums(streams: Streams, sums: tuple[Array, Array], w: Weights, gain: Array) -> Step:
        mix = _mix(sums, w, constants, with_kernel)
        return streams, norm(collapse(streams, mix.pre), gain, constants.norm_eps), mix

    d_streams, d_sums, d_w, d_gain = jax.vjp(from_sums, streams, sums, w, gain)[1](cotangent)
    more, d_fn = jax.vjp(lambda streams, fn: _sums(streams, fn.astype(streams.dtype)), streams, w.fn)[1](d_sums)
    return *jax.vjp(Residual.settled, residual)[1](d_streams + more), d_w._replace(fn=d_fn), d_gain


def step(residual: Residual, w: Weights, gain: Float[Array, " d"], constants: Constants, backend: str) -> Step:
    why, gradient = unsupported_reason(residual.streams), dispatch.Gradient(_forward, _backward)
    args = residual, w, gain
    return dispatch.run("hyper", backend, why, kernel, golden, *args, gradient=gradient, constants=constants)
