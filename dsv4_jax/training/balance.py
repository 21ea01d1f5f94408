"""What keeps the experts evenly loaded: a bias on their choice, and a small loss for each sequence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from dsv4_jax.model.moe import Gate, Hidden
from dsv4_jax.ops import moe


def _counts(experts: Int[Array, "t k"], number: int, real: Bool[Array, " t"]) -> Int[Array, "t experts"]:
    return (experts[:, :, None] == jnp.arange(number)).sum(axis=1) * real[:, None]


def load(gate: Gate, x: Hidden, tokens: Int[Array, " t"], real: Bool[Array, " t"]) -> Int[Array, " experts"]:
    return _counts(gate(x, tokens).experts, gate.spec.config.n_routed_experts, real).sum(axis=0)


def imbalance(gate: Gate, x: Hidden, sequence: Int[Array, " t"], real: Bool[Array, " t"]) -> Float32[Array, ""]:
    """Σₑ f[e] · P[e] of each sequence, times its length, summed. It is 1 a token where the load is even.

    f is how often an expert is in the top k without the bias, over its even share. P is its mean share of the scores.
    """
    logits, k = gate._logits(x), gate.spec.config.num_experts_per_tok
    experts = logits.shape[1]
    chosen = _counts(moe.best_experts(logits, jnp.zeros(experts), k, gate.spec.backend), experts, real)
    counts = jax.ops.segment_sum(chosen, sequence, len(x), indices_are_sorted=True)[sequence]
    return (experts * counts / jnp.maximum(counts.sum(axis=1, keepdims=True), 1) * moe.shares(logits)).sum()


def nudged(bias: Float32[Array, " experts"], load: Int[Array, " experts"], rate: float) -> Float32[Array, " experts"]:
    return bias + rate * jnp.sign(load.mean() - load)
