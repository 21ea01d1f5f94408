"""From the router's logits to the chosen experts and their weights.

Tiling: a block takes 4 tokens.
Warps: one warpgroup, in which a warp takes a token. Lane l holds the experts l, l + 32, and so on. The warp picks the
    best that is left k times over, each time with two warp-wide maxima.
Budget: no shared memory. A thread keeps five registers for each of its experts: 40 for 256 experts.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32, Int32

from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.launch import KernelName, block_index, launch
from pallas_kernels.mosaic.types import PerThread, Ref, Scalar

_LOWEST = -(2**31)
"""The key of an expert that is taken already, or does not exist."""
_EXP_BELOW = -20.0
"""Below this logit, softplus is exp to the last bit."""


class _Selection(NamedTuple):
    """For each of a thread's experts."""

    keys: list[PerThread]
    ranks: list[PerThread]
    """In which round it was picked, or -1."""


def route(
    logits: Float32[Array, "t experts"], bias: Float32[Array, " experts"], k: int, route_scale: float
) -> tuple[Int32[Array, "t k"], Float32[Array, "t k"]]:
    """Picks each token's k best experts by score + bias, where the score is sqrt(softplus(logit)).

    Args:
        logits: The router's output.
        bias: Steers the choice, and does not enter the weights.
        k: How many experts to pick. Of equal ones the first wins.
        route_scale: What a token's weights sum to, the config's `routed_scaling_factor`.

    Returns:
        The experts, best first, and their weights, which are in proportion to their scores.
    """
    tokens, experts = logits.shape

    def body(all_logits: Ref, bias: Ref, topk_ids: Ref, topk_weights: Ref) -> None:
        thread = vectors.iota(128)
        token = 4 * block_index() + (thread >> 5)
        ids = [first + (thread & 31) for first in range(0, experts, 32)]
        clamped_ids = [jnp.minimum(expert, experts - 1) for expert in ids]
        logits = [vectors.load_at(all_logits, jnp.minimum(token, tokens - 1) * experts + e) for e in clamped_ids]
        biases = [vectors.load_at(bias, expert) for expert in clamped_ids]
        scores = [_sqrt_softplus(logit) for logit in logits]
        keys = [
            jnp.where(expert < experts, _sort_key(score + expert_bias), _LOWEST)
            for expert, score, expert_bias in zip(ids, scores, biases, strict=True)
        ]

        def pick_best(rank: Scalar, selection: _Selection) -> _Selection:
            experts_and_keys = list(zip(ids, selection.keys, strict=True))
            best_key = _warp_max(selection.keys)
            winner = -_warp_max([jnp.where(key == best_key, -expert, _LOWEST) for expert, key in experts_and_keys])
            return _Selection(
                [jnp.where(expert != winner, key, _LOWEST) for expert, key in experts_and_keys],
                [jnp.where(expert != winner, old, rank) for expert, old in zip(ids, selection.ranks, strict=True)],
            )

        unranked = thread * 0 - 1  # A constant would have no layout.
        ranks = lax.fori_loop(0, k, pick_best, _Selection(keys, [unranked] * len(keys))).ranks
        weights = _unnormalised_weights(ranks, logits, scores)
        weight_sum = functools.reduce(jnp.add, weights)
        for mask in (1, 2, 4, 8, 16):
            weight_sum += vectors.shuffle_xor(weight_sum, mask)
        factor = route_scale / weight_sum
        for rank, expert, weight in zip(ranks, ids, weights, strict=True):
            place = jnp.where((rank >= 0) & (token < tokens), token * k + rank, -1)
            vectors.store_at(topk_ids, place, expert)
            vectors.store_at(topk_weights, place, weight * factor)

    outputs = [jax.ShapeDtypeStruct((tokens, k), jnp.int32), jax.ShapeDtypeStruct((tokens, k), jnp.float32)]
    return launch(body, KernelName.ROUTE, outputs=outputs, blocks=pl.cdiv(tokens, 4))(logits, bias)


def _unnormalised_weights(ranks: list[PerThread], logits: list[Array], scores: list[Array]) -> list[Array]:
    """Returns numbers in proportion to the picked experts' scores, and zero for the others.

    If even the highest picked logit is very low, all are raised by the same amount, so that no score underflows.
    """
    picked = [jnp.where(rank >= 0, _sort_key(logit), _LOWEST) for rank, logit in zip(ranks, logits, strict=True)]
    highest = lax.bitcast_convert_type(_flip_negatives(_warp_max(picked)), jnp.float32)
    rise = jnp.maximum(_EXP_BELOW - highest, 0)
    return [
        jnp.where(rank < 0, 0, jnp.where(logit < _EXP_BELOW, jnp.exp((logit + rise) / 2), score))
        for rank, logit, score in zip(ranks, logits, scores, strict=True)
    ]


def _sqrt_softplus(x: Array) -> Array:
    """Sums log(1 + u) as the series of 2 atanh(u / (2 + u)), since the GPU's own logarithm is coarse near 1."""
    u = jnp.exp(-jnp.abs(x))
    s = u / (2 + u)
    series = 2 / 15
    for n in range(13, 0, -2):
        series = series * s * s + 2 / n
    return jnp.sqrt(jnp.maximum(x, 0) + s * series)


def _sort_key(x: Float32[Array, " 128"]) -> PerThread:
    """Returns integers that compare as the floats do."""
    return _flip_negatives(lax.bitcast_convert_type(x, jnp.int32))


def _flip_negatives(bits: PerThread) -> PerThread:
    """Reverses the order of the negative numbers. It is its own inverse."""
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _warp_max(keys: list[PerThread]) -> PerThread:
    return vectors.warp_max(functools.reduce(jnp.maximum, keys))
