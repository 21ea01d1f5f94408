"""The routed experts as three products in bfloat16, which leaves the gate and up projections for the backward pass.

Packed weights stream as they are stored, both ways, and get no gradient. Weights in bfloat16 get one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.gemm import dequant_gemm
from pallas_kernels.gemm.operands import QuantizedWeights, Tokens
from pallas_kernels.moe import grouped_gemm
from pallas_kernels.moe.schedule import Schedule, schedule, tile_sizes
from pallas_kernels.quant import dequant, dequant_transposed

Weight = QuantizedWeights | BFloat16[Array, "experts out in"]
Slots = BFloat16[Array, "tiles capacity width"]
Pairs = BFloat16[Array, "t k width"]
"""XLA works on these, as up to half of the slots are empty."""
Hidden = Callable[[Pairs, Pairs, Float32[Array, "t k"]], Pairs]
"""From gate, up and gain to the input of w2."""


class Saved(NamedTuple):
    slots: Schedule
    gate: Pairs
    up: Pairs


def forward(
    x: BFloat16[Array, "t d"],
    chosen: Int32[Array, "t k"],
    gains: Float32[Array, "t k"],
    weights: Sequence[Weight],
    hidden: Hidden,
) -> tuple[Float32[Array, "t d"], Saved]:
    """`weights` is w1, w3 and w2."""
    w1, w3, w2 = weights
    if isinstance(w1, QuantizedWeights):
        slots = schedule(chosen, len(w1.codes), tile_sizes(chosen.size, len(w1.codes))[-1])
    else:
        slots = schedule(chosen, len(w1), grouped_gemm.CAPACITY)
    gate, up = (_in_pairs(_product(x, w, slots), slots) for w in (w1, w3))
    h = lax.optimization_barrier(hidden(gate, up, gains))  # Else XLA stores it in float32.
    return slots.combine(_product(h, w2, slots)), Saved(slots, gate, up)


def backward(
    x: BFloat16[Array, "t d"],
    gains: Float32[Array, "t k"],
    weights: Sequence[Weight],
    hidden: Hidden,
    saved: Saved,
    d_y: BFloat16[Array, "t d"],
) -> tuple[BFloat16[Array, "t d"], Float32[Array, "t k"], list[Array] | None]:
    """The gradients of x, the gains and the weights."""
    (w1, w3, w2), (slots, gate, up) = weights, saved

    def in_order(y: Array, width: int) -> Array:
        return dequant_transposed.in_order(y, w1.bits)[..., :width] if isinstance(w1, QuantizedWeights) else y

    h, pull = jax.vjp(hidden, gate, up, gains)
    d_h = in_order(_in_pairs(_product(d_y, w2, slots, transposed=True), slots), h.shape[2])
    d_gate, d_up, d_gains = pull(lax.optimization_barrier(d_h))
    d_x = sum(slots.combine(_product(d, w, slots, transposed=True)) for d, w in ((d_gate, w1), (d_up, w3)))
    d_x = in_order(jnp.asarray(d_x, x.dtype), x.shape[1])
    if isinstance(w1, QuantizedWeights):
        return d_x, d_gains, None
    pairs = (d_gate, x), (d_up, x), (d_y, h)
    return d_x, d_gains, [grouped_gemm.outer(_in_slots(a, slots), _in_slots(b, slots), slots) for a, b in pairs]


def _in_pairs(y: Slots, slots: Schedule) -> Pairs:
    return lax.collapse(y, 0, 2).at[slots.place].get(mode="fill", fill_value=0)


def _rows(x: Array, slots: Schedule) -> tuple[BFloat16[Array, "rows width"], Int32[Array, "tiles capacity"]]:
    """`x` has a row for each token, or one for each pair. The second result is each slot's."""
    return (x, slots.token) if x.ndim == 2 else (lax.collapse(x, 0, 2), slots.pair)


def _in_slots(x: Array, slots: Schedule) -> Slots:
    x, rows = _rows(x, slots)
    return x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _product(x: Array, weight: Weight, slots: Schedule, transposed: bool = False) -> Slots:
    """Each slot's row of `x` by its expert."""
    if not isinstance(weight, QuantizedWeights):
        return grouped_gemm.matmul(_in_slots(x, slots), weight, slots, transposed)
    x, rows = _rows(x, slots)
    tiles, capacity = slots.tiles(rows), rows.shape[1]
    sizes = (capacity,) if capacity <= 16 else (capacity // 2, 3 * capacity // 4, capacity)
    if transposed:
        return dequant_gemm.transposed_matmul(x, weight, tiles, sizes)
    return dequant_gemm.matmul(Tokens(dequant.interleave(x, weight.bits)), weight, tiles, sizes)
