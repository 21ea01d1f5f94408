"""The routed experts: the products with w1 and w3, the SwiGLU, and the product with w2.

Quantized weights stream through `dequant_gemm` as they are stored, in training as in inference. Without a gradient or
batch invariance, up to `few_pairs_limit` (token, expert) pairs take `gemv` in its place.
Weights in bfloat16 go through `grouped_gemm`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels import target
from pallas_kernels.gemm import dequant_gemm, dequant_input, gemv
from pallas_kernels.gemm.dequant_input import Arithmetic
from pallas_kernels.gemm.operands import QuantizedWeights
from pallas_kernels.moe import grouped_gemm
from pallas_kernels.moe.schedule import ByPair, BySlot, Schedule, schedule, schedule_few, schedule_one_token, tile_sizes

Activation = Callable[[ByPair, ByPair, Float32[Array, "t k"]], ByPair]
"""From the gate projection, the up projection and the routing weight to the input of w2, in plain JAX."""


class Saved(NamedTuple):
    """What the backward pass needs."""

    slots: Schedule
    gate: BySlot
    up: BySlot


def quantized_experts(
    x: BFloat16[Array, "t d"],
    topk_ids: Int32[Array, "t k"],
    topk_weights: Float32[Array, "t k"],
    weights: Sequence[QuantizedWeights],
    limit: float,
    rounds_input: bool,
) -> tuple[Float32[Array, "t d"], Saved]:
    """Runs each expert on its own tokens.

    Args:
        x: The tokens.
        topk_ids: Each token's experts, of which -1 is none.
        topk_weights: Their routing weights.
        weights: The stacks of w1, w3 and w2.
        limit: The SwiGLU's clamp, or 0 for none.
        rounds_input: Whether the input of every product is rounded to FP8.

    Returns:
        Σ w2(topk_weight · swiglu(w1 x, w3 x)) over each token's experts, and what the backward pass needs.
    """
    w1, w3, w2 = weights
    experts = len(w1.codes)
    arithmetic = Arithmetic(w1.bits, rounds_input)
    sizes = tile_sizes(topk_ids.size, experts, arithmetic.in_fp8)
    capacity = sizes[-1]
    slots = schedule_one_token(topk_ids, capacity) if len(x) == 1 else schedule(topk_ids, experts, capacity)

    tokens = dequant_input.of_activations(x, arithmetic)
    gate, up = dequant_gemm.matmul(tokens, [w1, w3], slots.tiles(slots.token), sizes)
    projections = (lax.collapse(projection, 0, 2) for projection in (gate, up))
    hidden = dequant_input.of_swiglu(*projections, slots.pair.ravel(), topk_weights.ravel(), limit, arithmetic)
    (down,) = dequant_gemm.matmul(hidden, [w2], slots.tiles(slots.own_rows), sizes)
    return slots.combine(down), Saved(slots, gate, up)


def few_pairs_limit() -> int:
    """`gemv` takes fewer launches, but more arithmetic for each weight. Slower memory hides more of that."""
    return 48 if target.has_h200_memory() else 96


def few_pairs(
    x: BFloat16[Array, "t d"],
    topk_ids: Int32[Array, "t k"],
    topk_weights: Float32[Array, "t k"],
    weights: Sequence[QuantizedWeights],
    limit: float,
) -> Float32[Array, "t d"]:
    """Returns the first result of `quantized_experts` with rounded inputs, for up to `few_pairs_limit` pairs."""
    w1, w3, w2 = weights
    picked = schedule_few(topk_ids)
    weighted = picked._replace(topk_weights=topk_weights.ravel())
    hidden = gemv.matmul(x, [w1, w3], weighted, quantize_input=True, swiglu_limit=limit)
    y = gemv.matmul(hidden, [w2], picked, quantize_input=True).reshape(*topk_ids.shape, -1)
    return jnp.where(topk_ids[..., None] >= 0, y.astype(jnp.float32), 0).sum(axis=1)


def bfloat16_experts(
    x: BFloat16[Array, "t d"],
    topk_ids: Int32[Array, "t k"],
    topk_weights: Float32[Array, "t k"],
    weights: Sequence[BFloat16[Array, "experts out in"]],
    activation: Activation,
) -> tuple[Float32[Array, "t d"], Saved]:
    """Returns what `quantized_experts` does. Any rounding of `x` is done, and that of w2's input is `activation`'s."""
    w1, w3, w2 = weights
    slots = schedule(topk_ids, len(w1), grouped_gemm.CAPACITY)
    tokens = slots.by_slot(x)
    gate = grouped_gemm.matmul(tokens, w1, slots, transposed=False)
    up = grouped_gemm.matmul(tokens, w3, slots, transposed=False)
    hidden = activation(slots.by_pair(gate), slots.by_pair(up), topk_weights)
    hidden = lax.optimization_barrier(hidden)  # Else XLA stores it in float32.
    down = grouped_gemm.matmul(slots.by_slot(hidden), w2, slots, transposed=False)
    return slots.combine(down), Saved(slots, gate, up)
