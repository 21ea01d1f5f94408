"""The three kinds of linear. Weights are [out, in] as in a checkpoint, and none has a bias.

linear:          y = quantize(x) Wᵀ           W may be packed
grouped_linear:  y[g] = x[g] W[g]ᵀ            W[g] is the g-th run of W's rows, and x is not rounded
dense:           y = x Wᵀ, in float32         W is never packed
"""

import functools
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from dsv4_jax.ops import dispatch
from dsv4_jax.ops.common import einsum, rounded_einsum
from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import Format, Packed, dequantize, fake_quantize

if TYPE_CHECKING:
    from pallas_kernels.gemm.operands import QuantizedWeights

Weight = Packed | Float[Array, "... out in"]
Input = Packed | Float[Array, "... in"]
"""If packed, it stands for bfloat16."""

FEW = 16
"""Up to so many tokens, a GEMV reads the weights straight into registers."""
LONG = 256
"""Above so many tokens, dequantizing the weights once beforehand beats a kernel that does so for each tile."""


# The goldens.


@functools.partial(jax.jit, static_argnames="inputs")
def golden(x: Input, weight: Weight, inputs: Format | None) -> Float[Array, "... out"]:
    """Returns x Wᵀ in the type of `x`, which is first rounded to the format `inputs`."""
    x = _rounded(x, inputs)
    return rounded_einsum("...i,oi->...o", x, dequantize(weight, x.dtype))


@jax.jit
def grouped_golden(x: Float[Array, "t groups in"], weight: Weight) -> Float[Array, "t out"]:
    """Returns each group's product with its own run of the weight's rows, side by side."""
    tokens, groups, width = x.shape
    runs = dequantize(weight, x.dtype).reshape(groups, -1, width)
    return rounded_einsum("tgi,goi->tgo", x, runs).reshape(tokens, -1)


def _dense_golden(x: Float[Array, "... in"], weight: Float[Array, "out in"]) -> Float32[Array, "... out"]:
    return einsum("...i,oi->...o", x, weight)


def _rounded(x: Input, inputs: Format | None) -> Float[Array, "... in"]:
    return dequantize(x, jnp.bfloat16) if isinstance(x, Packed) else fake_quantize(x, inputs)


# The dispatch rules.


def unsupported_reason(x: Input, weight: Weight, inputs: Format | None) -> str | None:
    """Returns why the kernels of `linear` cannot take these arguments, or None if they can."""
    if reason := unsupported_operands(x, weight, groups=1):
        return reason
    input_format = x.format if isinstance(x, Packed) else inputs
    if input_format != formats.FP8_ACTIVATIONS:
        return "the kernel takes inputs rounded to FP8 in blocks of 128"
    return None


def unsupported_operands(x: Input, weight: Weight, groups: int) -> str | None:
    """The part of the rule that `linear` and `grouped_linear` share."""
    if not isinstance(weight, Packed) or weight.format != formats.FP8_WEIGHTS:
        return "the kernel takes FP8 weights with a scale for each 128 × 128"
    if not isinstance(x, Packed) and (reason := dispatch.unsupported_dtype(jnp.bfloat16, x)):
        return reason
    out = weight.shape[0] // groups
    width = weight.shape[1]
    if out % 128 or width % 128:
        return f"the kernel takes widths that are multiples of 128, not {width} and {out}"
    return None


def _is_plain_matmul(weight: Weight) -> bool:
    """With bfloat16 weights the op is XLA's own matmul. No kernel is missed, so not even "pallas" refuses it."""
    return not isinstance(weight, Packed) and weight.dtype == jnp.bfloat16


def prefers_dequantizing(tokens: int, backend: str) -> bool:
    """Returns whether the gradient through packed weights is left to XLA, which dequantizes them once."""
    return backend == "auto" and tokens > LONG


def _dense_fits_gemv(x: Float[Array, "... in"], weight: Float[Array, "out in"]) -> bool:
    out, width = weight.shape
    has_few_tokens = x.ndim == 2 and len(x) <= FEW
    is_tiled = out % 16 == 0 and width % 128 == 0 and weight.size < 2**31
    return has_few_tokens and is_tiled and x.dtype == weight.dtype == jnp.bfloat16


# The kernels.


def kernel(x: Input, weight: Packed, inputs: Format) -> Float[Array, "... out"]:
    """Returns what `golden` does, by the kernel that suits the number of tokens."""
    from pallas_kernels.gemm import block_scaled, gemv
    from pallas_kernels.quant import activations

    token_axes = x.shape[:-1]
    tokens = math.prod(token_axes)
    matrix = stack_of(weight)
    x = jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), x)
    if tokens <= FEW:
        y = gemv.matmul(dequantize(x, jnp.bfloat16), [matrix], quantize_input=True)
    elif isinstance(x, Packed):
        y = block_scaled.matmul(x.codes, formats.powers(x.scales).T.astype(jnp.bfloat16), matrix)
    else:
        codes, scales = activations.to_fp8(x)
        y = block_scaled.matmul(codes, scales, matrix)[:tokens]
    return y.reshape(*token_axes, -1)


def grouped_kernel(x: Float[Array, "t groups in"], weight: Packed, invariant: bool = False) -> Float[Array, "t out"]:
    """Returns what `grouped_golden` does. All but the GEMV add in one order, so they give a token the same bits."""
    from pallas_kernels.gemm import dense_gemm, gemv, linear

    tokens, groups, width = x.shape
    if tokens > LONG:
        return dense_gemm.matmul(x, dequantize(weight, x.dtype), x.dtype)
    matrices = stack_of(weight, groups)
    if tokens > FEW or invariant:
        return linear.matmul(x, matrices).reshape(tokens, -1)
    return gemv.matmul(x.reshape(-1, width), [matrices]).reshape(tokens, -1)


def _dense_kernel(x: Float[Array, "t in"], weight: Float[Array, "out in"]) -> Float32[Array, "t out"]:
    from pallas_kernels.gemm import gemv

    return gemv.matmul(x, [weight[None]], dtype=jnp.float32)


def stack_of(weight: Packed, groups: int = 1) -> "QuantizedWeights":
    """Returns a packed matrix as the kernels take it: a stack of `groups` matrices, with E8M0 bytes for scales."""
    from pallas_kernels.gemm.operands import QuantizedWeights

    exponents = formats.exponents(weight.scales)
    return QuantizedWeights(
        weight.codes.reshape(groups, -1, weight.codes.shape[1]), exponents.reshape(groups, -1, exponents.shape[1])
    )


# Their VJPs: d_x = d_y W. Packed weights get no gradient, and the input's passes straight through its rounding.


def _forward(x: Float[Array, "... in"], weight: Packed, inputs: Format) -> tuple[Array, None]:
    return kernel(x, weight, inputs), None


def _backward(args: tuple[Array, Packed], saved: None, d_y: Array, inputs: Format) -> tuple[Array, None]:
    x, weight = args
    return _input_gradient(d_y, weight, groups=1).reshape(x.shape), None


def _grouped_forward(x: Float[Array, "t groups in"], weight: Packed) -> tuple[Array, None]:
    return grouped_kernel(x, weight), None


def _grouped_backward(args: tuple[Array, Packed], saved: None, d_y: Array) -> tuple[Array, None]:
    x, weight = args
    return _input_gradient(d_y, weight, groups=x.shape[1]).reshape(x.shape), None


def _input_gradient(d_y: Float[Array, "... out"], weight: Packed, groups: int) -> Float[Array, "t groups in"]:
    from pallas_kernels.gemm import linear

    d_y = d_y.reshape(-1, groups, weight.shape[0] // groups)
    return linear.input_gradient(d_y, stack_of(weight, groups))


# The ops.


def linear(x: Input, weight: Weight, inputs: Format | None, backend: str) -> Float[Array, "... out"]:
    """Applies a linear that the release holds in FP8.

    Args:
        x: The input, with any leading axes.
        weight: The matrix, packed or not.
        inputs: The format that `x` is first rounded to, or None.
        backend: One of `dispatch.BACKENDS`.

    Returns:
        x Wᵀ, in the type of `x`.
    """
    if _is_plain_matmul(weight):
        return golden(x, weight, inputs)
    reason = unsupported_reason(x, weight, inputs)
    takes_goldens_vjp = isinstance(x, Packed) or prefers_dequantizing(math.prod(x.shape[:-1]), backend)
    gradient = None if takes_goldens_vjp else dispatch.Gradient(_forward, _backward)
    return dispatch.run("linear", backend, reason, kernel, golden, x, weight, gradient=gradient, inputs=inputs)


def grouped_linear(x: Float[Array, "t groups in"], weight: Weight, backend: str) -> Float[Array, "t out"]:
    """Applies `wo_a`, the first half of attention's grouped output projection.

    Args:
        x: The heads' outputs, by group.
        weight: The groups' matrices, one below the other, packed or not.
        backend: One of `dispatch.BACKENDS`.

    Returns:
        The groups' results side by side, in the type of `x`.
    """
    if _is_plain_matmul(weight):
        return grouped_golden(x, weight)
    reason = unsupported_operands(x, weight, groups=x.shape[1])
    gradient = None if prefers_dequantizing(len(x), backend) else dispatch.Gradient(_grouped_forward, _grouped_backward)
    return dispatch.run("grouped_linear", backend, reason, grouped_kernel, grouped_golden, x, weight, gradient=gradient)


def dense(x: Float[Array, "... in"], weight: Float[Array, "out in"], backend: str) -> Float32[Array, "... out"]:
    """Applies a linear that is never quantized, such as a router's or the head. A few tokens take the GEMV kernel.

    Args:
        x: The input, with any leading axes.
        weight: The matrix.
        backend: One of `dispatch.BACKENDS`. Where the kernel does not fit, even "pallas" takes XLA's own matmul.

    Returns:
        x Wᵀ, in float32.
    """
    if not _dense_fits_gemv(x, weight):
        return _dense_golden(x, weight)
    return dispatch.run("linear", backend, None, _dense_kernel, _dense_golden, x, weight)
