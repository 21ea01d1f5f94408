"""What keeps the experts evenly loaded: a bias on their choice, and a small loss for each sequence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from dsv4_jax.layers.moe import Gate, Hidden
from dsv4_jax.ops.routing import route, shares
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import CONTEXT


def counts(experts: Int[Array, "t k"], number: int, real: Bool[Array, " t"]) -> Int[Array, "t experts"]:
    return (experts[:, :, None] == jnp.arange(number)).sum(axis=1) * real[:, None]


def imbalance(gate: Gate, x: Hidden, sequence: Int[Array, " t"], real: Bool[Array, " t"]) -> Float32[Array, ""]:
    """Σₑ f[e] · P[e] of each sequence, times its length, summed. It is 1 a token where the load is even.

    f is how often an expert is in the top k without the bias, over its even share. P is its mean share of the scores.
    """
    logits, k = gate._logits(x), gate.spec.config.num_experts_per_tok
    experts = logits.shape[1]
    chosen = counts(route(logits, jnp.zeros(experts), k, 1, gate.spec.backend).experts, experts, real)
    totals = _of_own_sequence(chosen, sequence)
    return (experts * totals / jnp.maximum(totals.sum(axis=1, keepdims=True), 1) * shares(logits)).sum()


def _of_own_sequence(counts: Int[Array, "t experts"], sequence: Int[Array, " t"]) -> Int[Array, "t experts"]:
    """Each token gets the sum over its sequence. Only a device's first and last sequence can go on on another."""
    number = sequence - sequence[0]
    sums = jax.ops.segment_sum(counts, number, len(counts), indices_are_sorted=True)
    if collectives.axis_size(CONTEXT) > 1:
        ends = jnp.stack([0, number[-1]])
        sent = sums[ends] * jnp.stack([1, number[-1] > 0])[:, None]
        names, received = collectives.all_gather(sequence[0] + ends, CONTEXT), collectives.all_gather(sent, CONTEXT)
        sums = sums.at[ends].set((received * (names == sequence[0] + ends[:, None])[:, :, None]).sum(axis=1))
    return sums[number]


def nudged(bias: Float32[Array, " experts"], load: Int[Array, " experts"], rate: float) -> Float32[Array, " experts"]:
    return bias + rate * jnp.sign(load.mean() - load)
