"""The routed experts as three products in bfloat16, which leaves the gate and up projections for the backward pass.

Quantized weights stream through `dequant_gemm` as they are stored, both ways, and get no gradient. Weights in bfloat16
go through `grouped_gemm`, and get one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.gemm import dequant_gemm
from pallas_kernels.gemm.operands import QuantizedWeights, Tokens, Weights
from pallas_kernels.moe import grouped_gemm
from pallas_kernels.moe.schedule import Schedule, schedule, tile_sizes
from pallas_kernels.quant import dequant_transposed, interleave

BySlot = BFloat16[Array, "tiles capacity width"]
"""A row for each slot, as the kernels give them."""
ByPair = BFloat16[Array, "t k width"]
"""A row for each pair. XLA works on these, since up to half of the slots are empty."""
Activation = Callable[[ByPair, ByPair, Float32[Array, "t k"]], ByPair]
"""From the gate projection, the up projection and the routing weight to the input of w2."""


class Saved(NamedTuple):
    """What `forward` keeps for `backward`."""

    slots: Schedule
    gate: ByPair
    up: ByPair


class Gradients(NamedTuple):
    """The result of `backward`."""

    x: BFloat16[Array, "t d"]
    topk_weights: Float32[Array, "t k"]
    weights: list[BFloat16[Array, "experts out in"]] | None
    """Those of w1, w3 and w2, or None if they are quantized."""


class _Gathered(NamedTuple):
    """An input, and which of its rows each slot reads."""

    table: BFloat16[Array, "rows width"]
    rows: Int32[Array, "tiles capacity"]


def forward(
    x: BFloat16[Array, "t d"],
    topk_ids: Int32[Array, "t k"],
    topk_weights: Float32[Array, "t k"],
    weights: Sequence[Weights],
    hidden: Activation,
) -> tuple[Float32[Array, "t d"], Saved]:
    """Runs each expert on its own tokens.

    Args:
        x: The tokens, already rounded if the numerics ask for it.
        topk_ids: Each token's experts, of which -1 is none.
        topk_weights: Their routing weights.
        weights: The stacks of w1, w3 and w2.
        hidden: The activation, in plain JAX.

    Returns:
        Σ w2(hidden(w1 x, w3 x, topk_weight)) over each token's experts, and what `backward` needs.
    """
    w1, w3, w2 = weights
    if isinstance(w1, QuantizedWeights):
        experts = len(w1.codes)
        slots = schedule(topk_ids, experts, tile_sizes(topk_ids.size, experts)[-1])
    else:
        slots = schedule(topk_ids, len(w1), grouped_gemm.CAPACITY)
    gate = _by_pair(_product(x, w1, slots), slots)
    up = _by_pair(_product(x, w3, slots), slots)
    activated = lax.optimization_barrier(hidden(gate, up, topk_weights))  # Else XLA stores it in float32.
    return slots.combine(_product(activated, w2, slots)), Saved(slots, gate, up)


def backward(
    x: BFloat16[Array, "t d"],
    topk_weights: Float32[Array, "t k"],
    weights: Sequence[Weights],
    hidden: Activation,
    saved: Saved,
    d_y: BFloat16[Array, "t d"],
) -> Gradients:
    """Pulls a cotangent back through `forward`.

    Args:
        x: As given to `forward`, and so are `topk_weights`, `weights` and `hidden`.
        saved: What `forward` returned.
        d_y: The cotangent of its result.

    Returns:
        The gradients of the tokens, the routing weights and the experts' weights.
    """
    w1, w3, w2 = weights
    slots = saved.slots

    def restore_order(y: Array, width: int) -> Array:
        """Puts a transposed product's columns in order. That is left until its rows are fewest."""
        if isinstance(w1, QuantizedWeights):
            return dequant_transposed.restore_order(y, w1.bits)[..., :width]
        return y

    activated, pull_back = jax.vjp(hidden, saved.gate, saved.up, topk_weights)
    d_activated = restore_order(_by_pair(_product(d_y, w2, slots, transposed=True), slots), activated.shape[2])
    d_gate, d_up, d_topk_weights = pull_back(lax.optimization_barrier(d_activated))
    d_x = sum(slots.combine(_product(d, w, slots, transposed=True)) for d, w in ((d_gate, w1), (d_up, w3)))
    d_x = restore_order(jnp.asarray(d_x, x.dtype), x.shape[1])
    if isinstance(w1, QuantizedWeights):
        return Gradients(d_x, d_topk_weights, None)

    def weight_gradient(d_output: Array, inputs: Array) -> Array:
        return grouped_gemm.weight_gradient(_by_slot(d_output, slots), _by_slot(inputs, slots), slots)

    d_weights = [weight_gradient(d_gate, x), weight_gradient(d_up, x), weight_gradient(d_y, activated)]
    return Gradients(d_x, d_topk_weights, d_weights)


def _gathered(x: Array, slots: Schedule) -> _Gathered:
    """`x` has a row for each token, or is `ByPair`."""
    if x.ndim == 2:
        return _Gathered(x, slots.token)
    return _Gathered(lax.collapse(x, 0, 2), slots.pair)


def _by_pair(y: BySlot, slots: Schedule) -> ByPair:
    return lax.collapse(y, 0, 2).at[slots.slot].get(mode="fill", fill_value=0)


def _by_slot(x: Array, slots: Schedule) -> BySlot:
    """Gathers each slot's row of `x`, and zeros for an empty slot."""
    table, rows = _gathered(x, slots)
    return table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _product(x: Array, weight: Weights, slots: Schedule, transposed: bool = False) -> BySlot:
    """Multiplies each slot's row of `x` by its expert's Wᵀ, or if `transposed` by W."""
    if not isinstance(weight, QuantizedWeights):
        return grouped_gemm.matmul(_by_slot(x, slots), weight, slots, transposed)
    table, rows = _gathered(x, slots)
    tiles = slots.tiles(rows)
    capacity = rows.shape[1]
    sizes = (capacity,) if capacity <= 16 else (capacity // 2, 3 * capacity // 4, capacity)
    if transposed:
        return dequant_gemm.transposed_matmul(table, weight, tiles, sizes)
    return dequant_gemm.matmul(Tokens(interleave.for_bfloat16(table, weight.bits)), weight, tiles, sizes)
