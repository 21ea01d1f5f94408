"""The routed experts: the products with w1 and w3, the SwiGLU, and the product with w2.

Quantized weights stream through `dequant_gemm` as they are stored, in training as in inference. Without a gradient or
batch invariance, up to `FEW_PAIRS` (token, expert) pairs take `gemv` in its place.
Weights in bfloat16 go through `grouped_gemm`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Bool, Float32, Int32

from pallas_kernels.gemm import dequant_gemm, dequant_input, gemv
from pallas_kernels.gemm.dequant_input import Arithmetic
from pallas_kernels.gemm.operands import QuantizedWeights
from pallas_kernels.moe import grouped_gemm
from pallas_kernels.moe.schedule import ByPair, BySlot, Schedule, schedule, schedule_few, schedule_one_token, tile_sizes

FEW_PAIRS = 192

Activation = Callable[[ByPair, ByPair, Float32[Array, "t k"]], ByPair]
"""From the gate projection, the up projection and the routing weight to the input of w2, in plain JAX."""


class Saved(NamedTuple):
    """What the backward pass needs."""

    slots: Schedule
    gate: BySlot
    up: BySlot


class _Products(NamedTuple):
    gate: BySlot
    up: BySlot
    down: BySlot


def quantized_experts(
    x: BFloat16[Array, "t d"],
    topk_ids: Int32[Array, "t k"],
    topk_weights: Float32[Array, "t k"],
    weights: Sequence[QuantizedWeights],
    limit: float,
    rounds_input: bool,
    invariant: bool = False,
) -> tuple[Float32[Array, "t d"], Saved]:
    """Runs each expert on its own tokens.

    Args:
        x: The tokens.
        topk_ids: Each token's experts, of which -1 is none.
        topk_weights: Their routing weights.
        weights: The stacks of w1, w3 and w2.
        limit: The SwiGLU's clamp, or 0 for none.
        rounds_input: Whether the input of every product is rounded to FP8.
        invariant: Whether a short batch takes the arithmetic of a long one.

    Returns:
        Σ w2(topk_weight · swiglu(w1 x, w3 x)) over each token's experts, and what the backward pass needs.
    """
    experts = len(weights[0].codes)
    bits = weights[0].bits
    sizes = tile_sizes(topk_ids.size, experts)
    capacity = sizes[-1]
    slots = schedule_one_token(topk_ids, capacity) if len(x) == 1 else schedule(topk_ids, experts, capacity)
    in_bfloat16 = Arithmetic(bits, rounds_input)
    run = functools.partial(_run, x, topk_weights, weights, limit)
    is_short = capacity <= 64 and not invariant
    if bits == 8 or is_short or not rounds_input:
        products, _ = run(slots, sizes, in_bfloat16)
        return slots.combine(products.down), Saved(slots, products.gate, products.up)

    # Long batches run on the FP8 tensor cores. The pairs for which that loses bits run again in bfloat16, so no token's
    # result depends on another's.
    products, lost_bits = run(slots, sizes, in_bfloat16._replace(in_fp8=True))
    assert lost_bits is not None
    ids_to_repeat = jnp.where(lost_bits, topk_ids, -1)

    def repeat(products: _Products) -> _Products:
        repeated = schedule(ids_to_repeat, experts, capacity)
        exact, _ = run(repeated, (capacity,), in_bfloat16)
        return jax.tree.map(functools.partial(slots.overwritten, repeated), products, exact)

    products = lax.cond((ids_to_repeat >= 0).any(), repeat, lambda products: products, products)
    return slots.combine(products.down), Saved(slots, products.gate, products.up)


def _run(
    x: BFloat16[Array, "t d"],
    topk_weights: Float32[Array, "t k"],
    weights: Sequence[QuantizedWeights],
    limit: float,
    slots: Schedule,
    sizes: tuple[int, ...],
    arithmetic: Arithmetic,
) -> tuple[_Products, Bool[Array, "t k"] | None]:
    """Returns the products of the pairs in `slots`; and in FP8, the pairs whose weights or inputs have lost bits."""
    w1, w3, w2 = weights
    tokens = dequant_input.of_activations(x, arithmetic)
    gate_and_up = dequant_gemm.matmul(tokens.tokens, [w1, w3], slots.tiles(slots.token), sizes)
    projections = [lax.collapse(projection, 0, 2) for projection in gate_and_up.products]
    pairs = slots.pair.ravel()
    hidden = dequant_input.of_swiglu(*projections, topk_weights.ravel()[pairs], pairs >= 0, limit, arithmetic)
    down = dequant_gemm.matmul(hidden.tokens, [w2], slots.tiles(slots.numbers), sizes)
    products = _Products(*gate_and_up.products, *down.products)
    if not arithmetic.in_fp8:
        return products, None

    assert tokens.has_small_block is not None and hidden.has_small_block is not None
    assert gate_and_up.fits_fp8 is not None and down.fits_fp8 is not None
    weights_fit = (gate_and_up.fits_fp8 & down.fits_fp8)[slots.tile]
    return products, ~weights_fit | tokens.has_small_block[: len(x), None] | hidden.has_small_block[slots.slot]


def few_pairs(
    x: BFloat16[Array, "t d"],
    topk_ids: Int32[Array, "t k"],
    topk_weights: Float32[Array, "t k"],
    weights: Sequence[QuantizedWeights],
    limit: float,
) -> Float32[Array, "t d"]:
    """Returns the first result of `quantized_experts` with rounded inputs, for up to `FEW_PAIRS` pairs."""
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
