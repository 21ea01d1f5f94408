"""Sinkhorn's rounds on 4 × 4 matrices that have one element in each thread, and a kernel for their gradient.

Tiling: a block of that kernel takes 8 matrices.
Warps: one warpgroup, with two matrices in each warp. A sum over a row or a column is three shuffles.
Budget: no shared memory. A thread keeps each normalisation's divisor in a register: 39 for 20 rounds.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.launch import KernelName, block_index, launch
from pallas_kernels.mosaic.sizes import pad_to
from pallas_kernels.mosaic.types import Ref

Elements = Float32[Array, " 128"]
Partners = tuple[int, int, int]
"""The bits in which a lane's number differs from those of the three others in its row, or in its column."""
_ROW: Partners = (1, 2, 3)
_COLUMN: Partners = (4, 8, 12)
_COLUMN_IN_MIX: Partners = (4, 24, 28)
"""For a matrix in the lanes 8 to 23, where a mix has it."""


def normalise(logits: Elements, rounds: int, eps: float) -> Elements:
    """Makes a matrix nearly doubly stochastic, inside a kernel.

    Args:
        logits: Element [i, j] is in lane 8 + 4i + j of each warp. The other lanes are ignored.
        rounds: How often the columns are normalised. The rows are too, the first time by a softmax.
        eps: What is added to that softmax, and to each sum.

    Returns:
        The matrix, in the same lanes.
    """

    def normalise_along(x: Elements, partners: Partners) -> Elements:
        return x * vectors.reciprocal(_reduce(x, partners) + eps)  # A division would check its range, 39 times over.

    def one_round(_: Array, x: Elements) -> Elements:
        return normalise_along(normalise_along(x, _ROW), _COLUMN_IN_MIX)

    after_first = normalise_along(_softmax(logits) + eps, _COLUMN_IN_MIX)
    return lax.fori_loop(1, rounds, one_round, after_first)


def gradient(
    logits: Float32[Array, "t 4 4"], cotangent: Float32[Array, "t 4 4"], rounds: int, eps: float
) -> Float32[Array, "t 4 4"]:
    """Pulls a cotangent back through Sinkhorn's rounds, by running them and then undoing them one by one.

    Args:
        logits: As for `normalise`, and so are `rounds` and `eps`.
        cotangent: That of the normalised matrices.

    Returns:
        The gradient of the logits.
    """
    normalisations = [_COLUMN] + [_ROW, _COLUMN] * (rounds - 1)

    def body(logits: Ref, cotangent: Ref, d_logits: Ref) -> None:
        block = block_index()
        softmax = _softmax(vectors.load(logits.at[block]))
        x = softmax + eps
        d_x = vectors.load(cotangent.at[block])
        divisors = []
        for partners in normalisations:
            divisors.append(_reduce(x, partners) + eps)
            x /= divisors[-1]
        for partners, divisor in zip(reversed(normalisations), reversed(divisors), strict=True):
            before = x * divisor
            d_x = (d_x - _reduce(d_x * x, partners)) / divisor
            x = before
        d_logits[block] = softmax * (d_x - _reduce(d_x * softmax, _ROW))

    flat_logits = pad_to(logits, 0, 8).reshape(-1, 128)
    flat_cotangent = pad_to(cotangent, 0, 8).reshape(-1, 128)
    outputs = jax.ShapeDtypeStruct(flat_logits.shape, jnp.float32)
    kernel = launch(body, KernelName.SINKHORN_BACKWARD, outputs=outputs, blocks=len(flat_logits))
    return kernel(flat_logits, flat_cotangent).reshape(-1, 4, 4)[: len(logits)]


def _reduce(x: Elements, partners: Partners, combine: Callable[[Array, Array], Array] = jnp.add) -> Elements:
    """Gives each element the sum of its row or column, or what else `combine` makes of it."""
    a, b, c = (vectors.shuffle_xor(x, mask) for mask in partners)
    return combine(combine(x, a), combine(b, c))


def _softmax(logits: Elements) -> Elements:
    x = jnp.exp(logits - _reduce(logits, _ROW, jnp.maximum))
    return x / _reduce(x, _ROW)
