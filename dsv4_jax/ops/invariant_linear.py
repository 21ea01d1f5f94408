"""The linears of `linear.py` and `lora.py`, with the same bits for any number of tokens.

Those choose a kernel by that number, or leave the product to XLA. Here the weights alone decide:

    FP8 weights, with the input rounded to FP8     `block_scaled`, which also adds an adapter's term, or with the
                                                   same bits `block_scaled_few`
    FP8 weights of `grouped_linear`                `dequant_gemm`, or with the same bits `dense_gemm`
    any others                                     `dense_gemm`, on the weights in bfloat16
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from dsv4_jax.ops import dispatch, linear, lora
from dsv4_jax.ops.common import einsum
from dsv4_jax.ops.invariance import by_token, with_gradient_of
from dsv4_jax.ops.linear import Weight
from dsv4_jax.ops.lora import LowRank
from dsv4_jax.quant.formats import Format, Packed, as_stored, dequantize, fake_quantize

Groups = Float[Array, "t groups in"]
"""Each group of inputs has its own run of the matrix's rows."""


class Weights(NamedTuple):
    """All that a linear holds."""

    matrix: Weight
    adapter: LowRank | None = None
    packed: Packed | None = None
    """In quantization-aware training: the same values as `matrix`, so that the kernels are those of inference."""

    @property
    def for_kernels(self) -> Weight:
        return self.matrix if self.packed is None else self.packed


# The product of two plain arrays.


@functools.partial(jax.jit, static_argnames="dtype")
def golden(x: Groups, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Float[Array, "t out"]:
    """Returns each group's product with its run of the rows, side by side. It is summed in float32."""
    _, groups, width = x.shape
    runs = as_stored(matrix).reshape(groups, -1, width)
    of_token = by_token(functools.partial(einsum, "ti,oi->to"))
    products = [of_token(as_stored(x[:, group]), runs[group]) for group in range(groups)]
    return lax.optimization_barrier(jnp.concatenate(products, axis=1).astype(dtype))


def kernel(x: Groups, matrix: Float[Array, "out in"], dtype: DTypeLike) -> Float[Array, "t out"]:
    """Returns what `golden` does."""
    from pallas_kernels.gemm import dense_gemm

    return dense_gemm.matmul(x, matrix, dtype)


def _product(x: Groups, matrix: Array, dtype: DTypeLike, backend: str) -> Float[Array, "t out"]:
    reason = dispatch.unsupported_dtype(jnp.bfloat16, x, matrix)
    return dispatch.run("linear", backend, reason, kernel, golden, x, matrix, dtype=dtype)


# An adapter's term.


def _down(x: Groups, adapter: LowRank, backend: str) -> Float[Array, "t groups rank"]:
    tokens, groups, width = x.shape
    down = _product(x.reshape(-1, 1, width), adapter.a, jnp.float32, backend)
    return (adapter.gain * down).astype(x.dtype).reshape(tokens, groups, -1)


def _with_term(y: Float[Array, "t out"], x: Groups, adapter: LowRank | None, backend: str) -> Float[Array, "t out"]:
    if adapter is None:
        return y
    return lora.add_term(y, _product(_down(x, adapter, backend), adapter.b, jnp.float32, backend))


# FP8 weights.


def _quantized_golden(x: Groups, weight: Weight, adapter: LowRank | None, inputs: Format | None, backend: str) -> Array:
    """With another backend than "xla", its products take the kernel for bfloat16."""
    y = _product(fake_quantize(x, inputs), dequantize(weight, x.dtype), x.dtype, backend)
    return _with_term(y, x, adapter, backend)


def _quantized_kernel(x: Groups, weight: Packed, adapter: LowRank | None, inputs: Format | None) -> Array:
    from pallas_kernels.gemm import block_scaled, block_scaled_few
    from pallas_kernels.quant import activations

    tokens, _, width = x.shape
    if inputs is None:
        return _with_term(linear.grouped_kernel(x, weight, invariant=True), x, adapter, "pallas")
    if adapter is None and block_scaled_few.fits(tokens, width):
        return block_scaled_few.matmul(x[:, 0], linear.stack_of(weight))
    matmul = functools.partial(block_scaled.matmul, *activations.to_fp8(x[:, 0]), linear.stack_of(weight))
    if adapter is None or len(adapter.a) > block_scaled.MOST_RANK:
        return _with_term(matmul()[:tokens], x, adapter, "pallas")
    return matmul(block_scaled.LowRank(_down(x, adapter, "pallas")[:, 0], adapter.b))[:tokens]


_QUANTIZED_GOLDEN = functools.partial(_quantized_golden, backend="xla")


def _forward(x: Groups, weights: Weights, inputs: Format | None, backend: str) -> Float[Array, "t out"]:
    weight = weights.for_kernels
    if inputs is None:
        reason = linear.unsupported_operands(x, weight, groups=x.shape[1])
    else:
        reason = linear.unsupported_reason(x, weight, inputs)
    if reason:
        return _quantized_golden(x, weight, weights.adapter, inputs, backend)
    reason = dispatch.unsupported_dtype(jnp.bfloat16, *jax.tree.leaves(weights.adapter), what="an adapter")
    args = (x, weight, weights.adapter)
    return dispatch.run("linear", backend, reason, _quantized_kernel, _QUANTIZED_GOLDEN, *args, inputs=inputs)


# The ops. Their arguments and results are those of `linear.py`.


def quantized(x: Float[Array, "... in"], weights: Weights, inputs: Format | None, backend: str) -> Array:
    """Returns `linear.linear`, with any adapter's term."""

    def ordinary(x: Array, weights: Weights) -> Array:
        return lora.adapted_linear(x, weights.matrix, weights.adapter, inputs, backend)

    def invariant(x: Array, weights: Weights) -> Array:
        return _forward(x.reshape(-1, 1, x.shape[-1]), weights, inputs, backend).reshape(*x.shape[:-1], -1)

    return with_gradient_of(ordinary, invariant, x, weights)


def grouped(x: Groups, weights: Weights, backend: str) -> Float[Array, "t out"]:
    """Returns `linear.grouped_linear`, with any adapter's term."""

    def ordinary(x: Groups, weights: Weights) -> Array:
        return lora.adapted_grouped_linear(x, weights.matrix, weights.adapter, backend)

    return with_gradient_of(ordinary, functools.partial(_forward, inputs=None, backend=backend), x, weights)


def dense(x: Float[Array, "... in"], matrix: Array, adapter: LowRank | None, backend: str) -> Float32[Array, "... out"]:
    """Returns `linear.dense`, with any adapter's term."""

    def invariant(x: Array, matrix: Array, adapter: LowRank | None) -> Array:
        flat = x.reshape(-1, 1, x.shape[-1])
        y = _with_term(_product(flat, matrix, jnp.float32, backend), flat, adapter, backend)
        return y.reshape(*x.shape[:-1], -1)

    return with_gradient_of(functools.partial(lora.adapted_dense, backend=backend), invariant, x, matrix, adapter)
