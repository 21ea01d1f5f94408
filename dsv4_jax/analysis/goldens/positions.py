"""Positions for the hard cases, and the channels in which all right ports agree far out."""

import numpy as np
from jaxtyping import Bool, Integer

from dsv4_jax.config.config import Config
from dsv4_jax.ops import rope

_LARGEST_SAFE_ANGLE = 2**10


def comparable_channels(
    config: Config, positions: Integer[np.ndarray, " n"], width: int
) -> Bool[np.ndarray, "n width"]:
    """Says which channels of a row may hold anything but zero in a hard case, at each of these positions.

    At position 10^6, the last bit of a fast pair's frequency is worth 0.06 radians, and two libraries' `pow` may differ
    in it. So pairs that have turned by more than 1,024 radians are left out, but for the first: its frequency is
    exactly 1, and it shows whether sine and cosine hold far from 0.
    """
    fastest = np.maximum(rope.frequencies(config, compressed=False), rope.frequencies(config, compressed=True))
    is_safe = (np.asarray(positions)[:, None] * fastest <= _LARGEST_SAFE_ANGLE) | (fastest == 1)
    unrotated = width - config.qk_rope_head_dim
    return np.pad(np.repeat(is_safe, 2, axis=1), ((0, 0), (unrotated, 0)), constant_values=True)


def early(config: Config, tokens: int) -> Integer[np.ndarray, " tokens"]:
    """The first positions of a sequence."""
    return np.arange(tokens) % config.max_position_embeddings


def spread(config: Config, tokens: int) -> Integer[np.ndarray, " tokens"]:
    """Positions of every size up to the last, since YaRN and a narrow type for positions show only far out."""
    return np.geomspace(1, config.max_position_embeddings, tokens).round().astype(np.int64) - 1
