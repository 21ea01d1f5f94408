"""Linears with a LoRA adapter.

    y = linear(x) + gain · (x aᵀ) bᵀ

The adapter's term is added to the linear's rounded result, so an adapter of zeros changes no bit. Made apart, the term
and the sum would cross memory more often than the linear itself does. So for a long run of tokens, the linear's kernel
adds the term, and the input's gradient is a single product with W + gain · b a.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from dsv4_jax.ops import dispatch, linear
from dsv4_jax.ops.common import einsum, rounded_einsum
from dsv4_jax.ops.linear import Weight
from dsv4_jax.quant.formats import Format, Packed, dequantize

_KERNEL_MOST_RANK = 64

Groups = Float[Array, "... groups in"]
"""Each group of inputs has its own run of the rows of W and of b. Only `wo_a` has more than one."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRank:
    """An adapter's weights."""

    a: Float[Array, "rank in"]
    b: Float[Array, "out rank"]
    gain: float = dataclasses.field(metadata={"static": True})

    def down(self, x: Float[Array, "... in"]) -> Float[Array, "... rank"]:
        """Returns gain · x aᵀ, in the type of `x`."""
        return (self.gain * einsum("...i,ri->...r", x, self.a)).astype(x.dtype)

    def term(self, x: Groups) -> Float32[Array, "... out"]:
        """Returns gain · (x aᵀ) bᵀ."""
        b_by_group = self.b.reshape(x.shape[-2], -1, self.b.shape[1])
        # With the operands in the other order, the result would lie transposed in memory.
        return lax.collapse(einsum("gor,...gr->...go", b_by_group, self.down(x)), -2)


def add_term(y: Float[Array, "... out"], term: Float32[Array, "... out"]) -> Float[Array, "... out"]:
    """Returns a linear's result with its adapter's term, in the type of that result."""
    # Without the barrier, XLA keeps the float32 term, and every reader of the sum reads both.
    return lax.optimization_barrier((y + term).astype(y.dtype))


# The golden and the kernel, which both take one group.


def golden(x: Groups, weight: Weight, adapter: LowRank, inputs: Format | None, backend: str = "xla") -> Array:
    """Returns y by the equation at the top of this file. With another backend, that is the linear's."""
    return add_term(linear.linear(x[..., 0, :], weight, inputs, backend), adapter.term(x))


def kernel(x: Groups, weight: Packed, adapter: LowRank, inputs: Format) -> Float[Array, "... out"]:
    """Returns what `golden` does."""
    from pallas_kernels.gemm import block_scaled
    from pallas_kernels.quant import activations

    flat = x.reshape(-1, x.shape[-1])
    term = block_scaled.LowRank(adapter.down(flat), adapter.b)
    codes, scales = activations.to_fp8(flat)
    y = block_scaled.matmul(codes, scales, linear.stack_of(weight), term)
    return y[: len(flat)].reshape(*x.shape[:-2], -1)


# The gradient. Packed weights get none, and the input's passes straight through its rounding.

type _Forward = Callable[[Groups, Packed, LowRank], Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_merged_gradient(forward: _Forward, x: Groups, weight: Packed, adapter: LowRank) -> Float[Array, "... out"]:
    return forward(x, weight, adapter)


@_with_merged_gradient.defjvp
def _merged_jvp(
    forward: _Forward, primals: tuple[Groups, Packed, LowRank], tangents: tuple[Groups, Packed, LowRank]
) -> tuple[Array, Array]:
    """The merged matrix is rounded to bfloat16, as the cotangent is. The forward pass would lose small steps so."""
    x, weight, adapter = primals
    d_x, _, d_adapter = tangents
    merged = dequantize(weight, jnp.float32) + adapter.gain * einsum("or,ri->oi", adapter.b, adapter.a)
    merged_by_group = merged.astype(x.dtype).reshape(x.shape[-2], -1, x.shape[-1])
    by_input = lax.collapse(rounded_einsum("...gi,goi->...go", d_x, merged_by_group), -2)
    _, by_adapter = jax.jvp(lambda adapter: adapter.term(x), (adapter,), (d_adapter,))
    return _with_merged_gradient(forward, x, weight, adapter), by_input + by_adapter.astype(x.dtype)


def _is_long_and_packed(x: Groups, weight: Weight, adapter: LowRank, backend: str) -> bool:
    in_bfloat16 = x.dtype == adapter.a.dtype == adapter.b.dtype == jnp.bfloat16
    return isinstance(weight, Packed) and in_bfloat16 and linear.prefers_dequantizing(math.prod(x.shape[:-2]), backend)


# The ops.


def adapted_linear(
    x: Float[Array, "... in"], weight: Weight, adapter: LowRank | None, inputs: Format | None, backend: str
) -> Float[Array, "... out"]:
    """Returns `linear.linear` of the other arguments, with any adapter's term."""
    if adapter is None:
        return linear.linear(x, weight, inputs, backend)
    one_group = x[..., None, :]
    if not _is_long_and_packed(one_group, weight, adapter, backend):
        return golden(one_group, weight, adapter, inputs, backend)

    def forward(x: Groups, weight: Packed, adapter: LowRank) -> Array:
        if len(adapter.a) > _KERNEL_MOST_RANK:
            return golden(x, weight, adapter, inputs, backend)
        reason = linear.unsupported_reason(x, weight, inputs)
        return dispatch.run("linear", backend, reason, kernel, golden, x, weight, adapter, inputs=inputs)

    return _with_merged_gradient(forward, one_group, weight, adapter)


def adapted_grouped_linear(
    x: Float[Array, "t groups in"], weight: Weight, adapter: LowRank | None, backend: str
) -> Float[Array, "t out"]:
    """Returns `linear.grouped_linear` of the other arguments, with any adapter's term."""
    if adapter is None:
        return linear.grouped_linear(x, weight, backend)

    def forward(x: Groups, weight: Weight, adapter: LowRank) -> Array:
        return add_term(linear.grouped_linear(x, weight, backend), adapter.term(x))

    if _is_long_and_packed(x, weight, adapter, backend):
        return _with_merged_gradient(forward, x, weight, adapter)
    return forward(x, weight, adapter)


def adapted_dense(
    x: Float[Array, "... in"], weight: Float[Array, "out in"], adapter: LowRank | None, backend: str
) -> Float32[Array, "... out"]:
    """Returns `linear.dense` of the other arguments, with any adapter's term."""
    y = linear.dense(x, weight, backend)
    return y if adapter is None else add_term(y, adapter.term(x[..., None, :]))
