"""What the ops build batch invariance from (V4 report, section 3.3): a token's bits then depend on nothing but itself.

XLA chooses the order of each sum by the arrays' shapes. Depending on what it fuses, it may also skip a rounding, or
merge a product and a sum. An op escapes that in one of three ways:

- A kernel adds in one order at every size.
- A golden runs `by_token`, so that XLA compiles the very same arithmetic for any batch. On a GPU that is slow.
- What lies between the kernels is `elementwise`, with `order_free_sum` for its sums.

Only values are invariant. Gradients are those of the ordinary ops.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float32, PyTree

from dsv4_jax.ops import varying
from pallas_kernels import target

type Function = Callable[..., Any]
"""Takes trees of arrays by position, and anything static by name. It closes over no array."""

_SUM_BITS = 22
"""`order_free_sum` errs by at most 2^-22."""


def isolated(function: Function, *args: PyTree) -> Any:
    """Returns `function(*args)`, compiled as if it were a program of its own."""
    return lax.optimization_barrier(function(*lax.optimization_barrier(args)))


def by_token(function: Function, token_arguments: int = 1) -> Function:
    """Makes any function batch-invariant, by a loop that gives it one token at a time.

    Args:
        function: Treats each token apart. The first axis of its results is the tokens.
        token_arguments: So many of its first arguments have the tokens for their first axis. The others are shared.

    Returns:
        A function of the same arguments, with the gradient of `function`.
    """

    def in_a_loop(function: Function, *args: PyTree) -> Any:
        def of_token(token: tuple[PyTree, ...]) -> Any:
            batch_of_one = jax.tree.map(lambda x: x[None], token)
            return jax.tree.map(lambda x: x[0], isolated(function, *batch_of_one, *args[token_arguments:]))

        return lax.map(of_token, args[:token_arguments])

    def invariant(*args: PyTree, **static: Any) -> Any:
        bound = functools.partial(function, **static)
        return with_gradient_of(bound, functools.partial(in_a_loop, bound), *args)

    return invariant


def elementwise(function: Function, token_arguments: int = 1) -> Function:
    """Is `by_token` for a function that leaves XLA no sum of floats to order, and is fast on a GPU.

    A CPU still takes the loop, since it has other code for short arrays than for long ones.
    """

    def invariant(*args: PyTree, **static: Any) -> Any:
        if jax.default_backend() == "cpu" and not target.assumed.value:
            return by_token(function, token_arguments)(*args, **static)
        bound = functools.partial(function, **static)
        return with_gradient_of(bound, functools.partial(isolated, bound), *args)

    return invariant


def order_free_sum(x: Float32[Array, "t n"]) -> Float32[Array, " t"]:
    """Sums rows of numbers from 0 to 1 in fixed point, where the order does not matter. It has no gradient.

    Each number is cut into a few digits, which are so short that their sums fit an int32.
    """
    count_bits = x.shape[1].bit_length()
    digit_bits = 30 - count_bits
    total = jnp.where(jnp.isnan(x).any(axis=1), jnp.nan, jnp.float32(0))
    rest = x
    for place in range(digit_bits, count_bits + _SUM_BITS + digit_bits, digit_bits):
        shifted = rest * 2.0**digit_bits
        digits = jnp.round(shifted)
        rest = shifted - digits
        total += digits.astype(jnp.int32).sum(axis=1).astype(jnp.float32) * 2.0**-place
    return total


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def with_gradient_of(ordinary: Function, invariant: Function, *args: PyTree) -> Any:
    """Returns `invariant(*args)`, with the gradient of `ordinary(*args)`.

    Differentiation thus leaves the arithmetic of `invariant` as it is.
    """
    return invariant(*args)


@functools.partial(with_gradient_of.defjvp, symbolic_zeros=True)
def _jvp(ordinary: Function, invariant: Function, args: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> Any:
    d_variables = [None if isinstance(leaf, SymbolicZero) else leaf for leaf in jax.tree.leaves(tangents)]
    variables = [None if d is None else leaf for leaf, d in zip(jax.tree.leaves(args), d_variables, strict=True)]
    _, tangent = jax.jvp(lambda variables: ordinary(*varying.merged(args, variables)), (variables,), (d_variables,))
    return with_gradient_of(ordinary, invariant, *args), tangent
