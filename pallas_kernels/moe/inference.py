"""The routed experts: each runs on its own tokens."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.gemm import dequant_gemm, gemv
from pallas_kernels.gemm.operands import QuantizedWeights, Tokens
from pallas_kernels.moe.schedule import in_eights, schedule, tile_sizes
from pallas_kernels.quant import activations, dequant

FEW_PAIRS = 192


def routed_experts(
    x: BFloat16[Array, "t d"],
    rounded: Callable[[Array], Array],
    chosen: Int32[Array, "t k"],
    gains: Float32[Array, "t k"],
    weights: Sequence[QuantizedWeights],
    limit: float,
) -> Float32[Array, "t d"]:
    """Σ w2(gain · swiglu(w1 x, w3 x)) over each token's experts, of which -1 is none.

    `weights` is w1, w3 and w2. `rounded` rounds x to FP8, which XLA fuses with its neighbours for a short batch.
    """
    if chosen.size <= FEW_PAIRS:
        picked = gemv.Picked(*in_eights(chosen))
        hidden = gemv.matmul(
            x, weights[:2], picked._replace(gains=gains.ravel()), quantize_input=True, swiglu_limit=limit
        )
        y = gemv.matmul(hidden, weights[2:], picked, quantize_input=True).reshape(*chosen.shape, -1)
        return jnp.where(chosen[..., None] >= 0, y.astype(jnp.float32), 0).sum(axis=1)
    experts, bits = len(weights[0].codes), weights[0].bits
    sizes = tile_sizes(chosen.size, experts)
    slots = schedule(chosen, experts, capacity := sizes[-1])

    def run(x: Tokens, weights: Sequence[QuantizedWeights], sizes: tuple[int, ...]) -> Array:
        own_gains, own = gains.ravel()[slots.pair], jnp.arange(slots.pair.size).reshape(slots.pair.shape)
        hidden = dequant_gemm.swiglu(x, weights[0], weights[1], slots.tiles(slots.token), sizes, own_gains, limit)
        return dequant_gemm.matmul(hidden, weights[2], slots.tiles(own), sizes)

    def in_bfloat16() -> Array:
        return run(Tokens(dequant.interleave(rounded(x), bits)), weights, sizes if capacity <= 64 else (capacity,))

    if bits == 4 and capacity > 64:
        # Long batches run on the FP8 tensor cores if that is exact. The check reads 6% of the weights, and looks at
        # the very ones that are used, however they came into the model.
        tops, narrow = zip(*map(_span, weights), strict=True)

        def in_fp8() -> Array:
            codes, scales = activations.to_fp8(x, interleaved=True)
            own = Tokens(codes, scales.T[slots.token].swapaxes(1, 2))
            return run(own, [w._replace(top=top) for w, top in zip(weights, tops, strict=True)], sizes)

        return slots.combine(lax.cond(jnp.stack(narrow).all(), in_fp8, in_bfloat16))
    return slots.combine(in_bfloat16())


def _span(weight: QuantizedWeights) -> tuple[Int32[Array, "experts out"], Array]:
    """Each row's largest exponent, and whether every row widens to FP8 under it."""
    experts, out, blocks = weight.exponents.shape
    words = lax.bitcast_convert_type(weight.exponents.reshape(experts, out, blocks // 4, 4), jnp.int32)
    four = [words >> shift & 255 for shift in (0, 8, 16, 24)]  # XLA reduces bytes slowly.
    most, least = functools.reduce(jnp.maximum, four).max(axis=2), functools.reduce(jnp.minimum, four).min(axis=2)
    return most, (most - least <= dequant.FP8_SPAN).all()
