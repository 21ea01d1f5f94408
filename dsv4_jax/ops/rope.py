"""Rotary positions with YaRN, and the Hadamard rotation."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from dsv4_jax.config.config import Config
from dsv4_jax.ops.common import einsum
from dsv4_jax.quant.formats import as_stored


def frequencies(config: Config, compressed: bool) -> Float32[np.ndarray, " pairs"]:
    """A layer with a compressor has its own base, and YaRN, for everything in it."""
    dims = config.qk_rope_head_dim
    theta = config.compress_rope_theta if compressed else config.rope_theta
    pairs = np.arange(dims // 2, dtype=np.float32)
    # Each step rounds to float32, as in the reference: at position 10^6 one ulp is a visible angle.
    plain = 1 / (theta ** (2 * pairs / dims).astype(np.float64)).astype(np.float32)
    if not compressed or not config.original_seq_len:
        return plain

    def pair_turning(times: float) -> float:
        return dims * math.log(config.original_seq_len / (2 * math.pi * times)) / (2 * math.log(theta))

    low = max(math.floor(pair_turning(config.beta_fast)), 0)
    high = min(math.ceil(pair_turning(config.beta_slow)), dims - 1)
    kept = 1 - np.clip((pairs - low) / (high - low or 1e-3), 0, 1)
    return (plain / config.rope_factor * (1 - kept) + plain * kept).astype(np.float32)


class Rotation(NamedTuple):
    cos: Float32[Array, "t pairs"]
    sin: Float32[Array, "t pairs"]

    @staticmethod
    def at(positions: Int[Array, " t"], frequencies: Float32[np.ndarray, " pairs"]) -> "Rotation":
        angles = positions[:, None].astype(jnp.float32) * frequencies
        return Rotation(jnp.cos(angles), jnp.sin(angles))

    def inverse(self) -> "Rotation":
        return Rotation(self.cos, -self.sin)


@jax.jit
def rotate(x: Float[Array, "t ... d"], rotation: Rotation) -> Float[Array, "t ... d"]:
    """Turns adjacent pairs of the last dims."""
    cos, sin = (jnp.expand_dims(part, range(1, x.ndim - 1)) for part in rotation)
    split = x.shape[-1] - 2 * cos.shape[-1]
    pairs = as_stored(x[..., split:]).reshape(*x.shape[:-1], cos.shape[-1], 2)
    a, b = pairs[..., 0], pairs[..., 1]
    turned = jax.lax.collapse(jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1), -2)
    return jnp.concatenate([x[..., :split], turned.astype(x.dtype)], axis=-1)


@jax.jit
def hadamard(x: Float[Array, "... d"]) -> Float[Array, "... d"]:
    """The orthonormal transform in Sylvester's order. It spreads outliers over a block before FP4."""
    index = np.arange(x.shape[-1])
    signs = jnp.asarray((-1.0) ** np.bitwise_count(index[:, None] & index), x.dtype)
    return (einsum("...i,ij->...j", x, signs) * x.shape[-1] ** -0.5).astype(x.dtype)
