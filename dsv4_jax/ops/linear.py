"""y = x Wᵀ, for a weight that may be packed."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from dsv4_jax.ops import dispatch
from dsv4_jax.ops.common import einsum
from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import Format, Packed, dequantize, fake_quantize

Weight = Packed | Float[Array, "... out in"]
Input = Packed | Float[Array, "... in"]
"""If packed, it stands for bfloat16."""

FEW, SHORT = 16, 64
"""Up to so many tokens the weights go straight to registers; and up to so many, reading them takes the time."""


def _rounded(x: Input, inputs: Format | None) -> Float[Array, "... in"]:
    return dequantize(x, jnp.bfloat16) if isinstance(x, Packed) else fake_quantize(x, inputs)


@functools.partial(jax.jit, static_argnames="inputs")
def golden(x: Input, weight: Weight, inputs: Format | None) -> Float[Array, "... out"]:
    """`x` is first rounded to the format `inputs`."""
    x = _rounded(x, inputs)
    return einsum("...i,oi->...o", x, dequantize(weight, x.dtype)).astype(x.dtype)


@jax.jit
def grouped_golden(x: Float[Array, "t groups in"], weight: Weight) -> Float[Array, "t out"]:
    """Each group of inputs goes through its own run of the weight's rows. `x` is not rounded."""
    runs = dequantize(weight, x.dtype).reshape(x.shape[1], -1, x.shape[2])
    return einsum("tgi,goi->tgo", x, runs).astype(x.dtype).reshape(len(x), -1)


def unsupported_reason(x: Input, weight: Weight, groups: int = 1) -> str | None:
    if not isinstance(weight, Packed) or weight.format != formats.FP8_WEIGHTS:
        return "the kernel takes FP8 weights with a scale for each 128 × 128"
    if not isinstance(x, Packed) and x.dtype != jnp.bfloat16:
        return f"the kernel takes bfloat16, not {x.dtype}"
    out, width = weight.shape[0] // groups, weight.shape[1]
    if out % 128 or width % 128:
        return f"the kernel takes widths that are multiples of 128, not {width} and {out}"
    return None


def stack_of(weight: Packed, groups: int = 1) -> Any:
    """As the kernels take it."""
    from pallas_kernels.gemm.operands import QuantizedWeights

    return QuantizedWeights(
        *(x.reshape(groups, -1, x.shape[1]) for x in (weight.codes, formats.exponents(weight.scales)))
    )


def kernel(x: Input, weight: Packed, inputs: Format) -> Float[Array, "... out"]:
    from pallas_kernels.gemm import block_scaled, gemv, linear
    from pallas_kernels.quant import activations

    lead, matrix = x.shape[:-1], stack_of(weight)
    x = jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), x)
    if math.prod(lead) <= FEW:
        return gemv.matmul(dequantize(x, jnp.bfloat16), [matrix], quantize_input=True).reshape(*lead, -1)
    if math.prod(lead) <= SHORT:
        return linear.matmul(_rounded(x, inputs)[:, None], matrix).reshape(*lead, -1)
    codes, scales = (x.codes, formats.powers(x.scales).T) if isinstance(x, Packed) else activations.to_fp8(x)
    return block_scaled.matmul(codes, scales, matrix).reshape(*lead, -1)


def grouped_kernel(x: Float[Array, "t groups in"], weight: Packed) -> Float[Array, "t out"]:
    from pallas_kernels.gemm import gemv, linear

    matrix = stack_of(weight, x.shape[1])
    y = gemv.matmul(x.reshape(-1, x.shape[2]), [matrix]) if len(x) <= FEW else linear.matmul(x, matrix)
    return y.reshape(len(x), -1)


def _input_gradient(d_y: Float[Array, "... out"], x: Array, weight: Packed, groups: int) -> Float[Array, "... in"]:
    from pallas_kernels.gemm import linear

    d_y = d_y.reshape(-1, groups, weight.shape[0] // groups)
    return linear.input_gradient(d_y, stack_of(weight, groups)).reshape(x.shape)


_GRADIENT = dispatch.Gradient(
    lambda x, weight, inputs: (kernel(x, weight, inputs), None),
    lambda args, _, d_y, inputs: (_input_gradient(d_y, args[0], args[1], 1), None),
)
_GROUPED_GRADIENT = dispatch.Gradient(
    lambda x, weight: (grouped_kernel(x, weight), None),
    lambda args, _, d_y: (_input_gradient(d_y, args[0], args[1], args[0].shape[1]), None),
)


def _better_widened(tokens: int, backend: str) -> bool:
    return backend == "auto" and tokens > 4 * SHORT


def _is_plain(weight: Weight) -> bool:
    """Then the op is XLA's own matmul, which needs no kernel."""
    return not isinstance(weight, Packed) and weight.dtype == jnp.bfloat16


def linear(x: Input, weight: Weight, inputs: Format | None, backend: str) -> Float[Array, "... out"]:
    if _is_plain(weight):
        return golden(x, weight, inputs)
    why = unsupported_reason(x, weight)
    if inputs != formats.FP8_ACTIVATIONS:
        why = why or "the kernel takes inputs rounded to FP8 in blocks of 128"
    gradient = None if isinstance(x, Packed) or _better_widened(math.prod(x.shape[:-1]), backend) else _GRADIENT
    return dispatch.run("linear", backend, why, kernel, golden, x, weight, gradient=gradient, inputs=inputs)


def grouped_linear(x: Float[Array, "t groups in"], weight: Weight, backend: str) -> Float[Array, "t out"]:
    if _is_plain(weight):
        return grouped_golden(x, weight)
    why = unsupported_reason(x, weight, x.shape[1])
    if _better_widened(len(x), backend):
        why = why or f"above {4 * SHORT} tokens, widening the weights once and a plain matmul are faster"
    functions = grouped_kernel, grouped_golden
    return dispatch.run("grouped_linear", backend, why, *functions, x, weight, gradient=_GROUPED_GRADIENT)


def _dense_golden(x: Float[Array, "... in"], weight: Float[Array, "out in"]) -> Float32[Array, "... out"]:
    return einsum("...i,oi->...o", x, weight)


def _dense_kernel(x: Float[Array, "t in"], weight: Float[Array, "out in"]) -> Float32[Array, "t out"]:
    from pallas_kernels.gemm import gemv

    return gemv.matmul(x, [weight[None]], dtype=jnp.float32)


def dense(x: Float[Array, "... in"], weight: Float[Array, "out in"], backend: str) -> Float32[Array, "... out"]:
    """For a weight that is never packed. That is XLA's own matmul, but for a few tokens."""
    fits = x.dtype == weight.dtype == jnp.bfloat16 and len(weight) % 16 == weight.shape[1] % 128 == 0
    if x.ndim != 2 or len(x) > FEW or not fits or weight.size >= 2**31:
        return _dense_golden(x, weight)
    return dispatch.run("linear", backend, None, _dense_kernel, _dense_golden, x, weight)
