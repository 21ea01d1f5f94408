"""What the passes of a hyper-connection share, and hand to each other."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float32

STREAMS = 4
MIX = 24
"""A mix is so many numbers a token: `pre` for each stream, then `post` for each, and then the 4 × 4 of `comb`."""
POST = 4
"""Where `post` starts in a mix. Stream j gains post[j] times the sublayer's output."""
COMB = 8
"""Where `comb` starts in a mix. The new stream j is made of comb[i, j] times each old stream i."""
SUMS = 32
"""A token's partial sums: its 24 projections, its sum of squares, and spare places."""

Streams = BFloat16[Array, "t 4 d"]
PartialSums = Float32[Array, "padded_t runs parts 32"]
"""Each is summed over some of the streams' columns. A part's runs are added in order, and then the parts."""


class PendingWrite(NamedTuple):
    """A sublayer's output that has not been written into the streams yet, and the mix that says how."""

    output: BFloat16[Array, "t d"]
    mix: Float32[Array, "t 24"]


def dot(a: Sequence[Array], b: Sequence[Array]) -> Array:
    """Returns Σ a[i] · b[i], element by element."""
    return functools.reduce(jnp.add, map(jnp.multiply, a, b))
