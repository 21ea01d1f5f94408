"""The routed experts without gradients, as two launches: w1 and w3 with the SwiGLU, and then w2.

Up to `FEW_PAIRS` (token, expert) pairs run on `gemv`, and more on `dequant_gemm`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Bool, Float32, Int32

from pallas_kernels.gemm import dequant_gemm, gemv
from pallas_kernels.gemm.operands import QuantizedWeights, Tokens
from pallas_kernels.moe.schedule import schedule, schedule_few, tile_sizes
from pallas_kernels.quant import activations, dequant, interleave

FEW_PAIRS = 192


class _ScaleRange(NamedTuple):
    row_max_exponent: Int32[Array, "experts out"]
    fits_fp8: Bool[Array, ""]
    """Whether every row converts to FP8 exactly under its largest scale."""


def routed_experts(
    x: BFloat16[Array, "t d"],
    rounded: Callable[[Array], Array],
    topk_ids: Int32[Array, "t k"],
    topk_weights: Float32[Array, "t k"],
    weights: Sequence[QuantizedWeights],
    limit: float,
) -> Float32[Array, "t d"]:
    """Runs each expert on its own tokens. The input of every product is rounded to FP8.

    Args:
        x: The tokens.
        rounded: Rounds `x` to FP8 and keeps it in bfloat16. It is plain JAX, so that XLA fuses it with its neighbours.
        topk_ids: Each token's experts, of which -1 is none.
        topk_weights: Their routing weights.
        weights: The stacks of w1, w3 and w2.
        limit: The SwiGLU's clamp, or 0 for none.

    Returns:
        Σ w2(topk_weight · swiglu(w1 x, w3 x)) over each token's experts.
    """
    if topk_ids.size <= FEW_PAIRS:
        return _few_pairs(x, topk_ids, topk_weights, weights, limit)
    experts = len(weights[0].codes)
    bits = weights[0].bits
    sizes = tile_sizes(topk_ids.size, experts)
    capacity = sizes[-1]
    slots = schedule(topk_ids, experts, capacity)

    def run(x: Tokens, weights: Sequence[QuantizedWeights], sizes: tuple[int, ...]) -> Array:
        w1, w3, w2 = weights
        slot_weights = topk_weights.ravel()[slots.pair]
        hidden_rows = jnp.arange(slots.pair.size).reshape(slots.pair.shape)
        hidden = dequant_gemm.swiglu_matmul(x, w1, w3, slots.tiles(slots.token), sizes, slot_weights, limit)
        return dequant_gemm.matmul(hidden, w2, slots.tiles(hidden_rows), sizes)

    def in_bfloat16() -> Array:
        tokens = Tokens(interleave.for_bfloat16(rounded(x), bits))
        return run(tokens, weights, sizes if capacity <= 64 else (capacity,))

    if bits == 8 or capacity <= 64:
        return slots.combine(in_bfloat16())

    # Long batches run on the FP8 tensor cores if that is exact. The check reads 6% of the weights, and looks at the
    # very ones that are used, however they came into the model.
    ranges = [_scale_range(matrix) for matrix in weights]

    def in_fp8() -> Array:
        codes, scales = activations.to_fp8(x, interleaved=True)
        tokens = Tokens(codes, scales.T[slots.token].swapaxes(1, 2))
        with_maxima = [
            matrix._replace(row_max_exponent=scale_range.row_max_exponent)
            for matrix, scale_range in zip(weights, ranges, strict=True)
        ]
        return run(tokens, with_maxima, sizes)

    all_fit = jnp.stack([scale_range.fits_fp8 for scale_range in ranges]).all()
    return slots.combine(lax.cond(all_fit, in_fp8, in_bfloat16))


def _few_pairs(
    x: BFloat16[Array, "t d"],
    topk_ids: Int32[Array, "t k"],
    topk_weights: Float32[Array, "t k"],
    weights: Sequence[QuantizedWeights],
    limit: float,
) -> Float32[Array, "t d"]:
    w1, w3, w2 = weights
    picked = schedule_few(topk_ids)
    weighted = picked._replace(topk_weights=topk_weights.ravel())
    hidden = gemv.matmul(x, [w1, w3], weighted, quantize_input=True, swiglu_limit=limit)
    y = gemv.matmul(hidden, [w2], picked, quantize_input=True).reshape(*topk_ids.shape, -1)
    return jnp.where(topk_ids[..., None] >= 0, y.astype(jnp.float32), 0).sum(axis=1)


def _scale_range(weight: QuantizedWeights) -> _ScaleRange:
    experts, out, blocks = weight.exponents.shape
    # XLA reduces bytes slowly, so they are read as words.
    words = lax.bitcast_convert_type(weight.exponents.reshape(experts, out, blocks // 4, 4), jnp.int32)
    exponents = [words >> shift & 255 for shift in (0, 8, 16, 24)]
    largest = functools.reduce(jnp.maximum, exponents).max(axis=2)
    least = functools.reduce(jnp.minimum, exponents).min(axis=2)
    return _ScaleRange(largest, (largest - least <= dequant.FP8_SPAN).all())
