"""The modules that only hold a weight, and how random weights are drawn.

Attribute names are the checkpoint's, here and in every other module.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from dsv4_jax.config.config import Config
from dsv4_jax.layers.module import Module
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops import linear
from dsv4_jax.ops.common import einsum
from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import FP8_WEIGHTS, Format, Packed


class Frozen(nnx.Variable):
    """A tensor of the checkpoint that gets no gradient."""


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float, dtype: DTypeLike = jnp.float32) -> Array:
    return _normal(rngs.params(), std, shape, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _normal(key: Array, std: float, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return (std * jax.random.normal(key, shape, jnp.float32)).astype(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def packed_normal(key: Array, std: float, shape: tuple[int, ...], format: Format) -> Packed:
    """A stack is drawn one matrix at a time, so that it never exists unpacked."""
    if len(shape) == 2:
        return formats.quantize(_normal(key, std, shape, jnp.float32), format)
    return jax.lax.map(lambda key: packed_normal(key, std, shape[1:], format), jax.random.split(key, shape[0]))


def stored_scales(config: Config, scales: Array) -> Array:
    """E8M0 bytes in the type that a checkpoint gives them: the -Base releases have float32."""
    if config.expert_dtype == "fp8":
        return formats.powers(scales)
    return jax.lax.bitcast_convert_type(scales, jnp.float8_e8m0fnu)


class Adapter(Module):
    """LoRA: the linear that holds this has `gain · b a` added to its weight."""

    def __init__(self, a: Float[Array, "rank in"], b: Float[Array, "out rank"], gain: float) -> None:
        self.a, self.b, self.gain = nnx.Param(a), nnx.Param(b), gain

    def __call__(self, x: Float[Array, "... groups in"]) -> Float32[Array, "... out"]:
        """Each group of inputs has its own run of the outputs."""
        low = (self.gain * einsum("...i,ri->...r", x, self.a[...])).astype(x.dtype)
        runs = self.b[...].reshape(x.shape[-2], -1, low.shape[-1])
        return jax.lax.collapse(einsum("gor,...gr->...go", runs, low), -2)  # In the other order it lies transposed.


class Adaptable(Module):
    lora: Adapter | None

    def _adapted(self, y: Float[Array, "... out"], x: Float[Array, "... groups in"]) -> Float[Array, "... out"]:
        """Without the barrier, XLA keeps the adapter's float32 result, and every reader of the sum reads both terms."""
        return y if self.lora is None else jax.lax.optimization_barrier((y + self.lora(x)).astype(y.dtype))


class Dense(Adaptable):
    """A linear that is never quantized. Its result is float32."""

    def __init__(self, spec: Spec, out: int, width: int, rngs: nnx.Rngs, std: float | None = None) -> None:
        self.backend, self.lora = spec.backend, nnx.data(None)
        weight = normal(rngs, (out, width), std or width**-0.5, jnp.bfloat16)
        self.weight = nnx.Param(weight.astype(spec.numerics.dtype))

    def __call__(self, x: Float[Array, "... in"]) -> Float32[Array, "... out"]:
        return self._adapted(linear.dense(x, self.weight[...], self.backend), x[..., None, :])


class Linear(Adaptable):
    """A linear, or a stack of them, that a checkpoint holds in `format`."""

    def __init__(
        self,
        spec: Spec,
        shape: tuple[int, ...],
        rngs: nnx.Rngs,
        format: Format = FP8_WEIGHTS,
        gain: float = 1,
    ) -> None:
        self.spec, self.format, self.lora = spec, format, nnx.data(None)
        packed = packed_normal(rngs.params(), gain * shape[-1] ** -0.5, shape, format)
        if spec.numerics.packed:
            self.weight = Frozen(packed.codes)
            self.scale = Frozen(stored_scales(spec.config, packed.scales))
        else:
            self.weight = nnx.Param(formats.dequantize(packed, spec.numerics.dtype))

    def _summary(self) -> str:
        packed = self.spec.numerics.packed
        return f"{list(self.matrix.shape)} in {self.format}" if packed else f"saved in {self.format}"

    @property
    def matrix(self) -> linear.Weight:
        if self.spec.numerics.packed:
            return Packed(self.weight.get_value(), self.scale.get_value(), self.format)
        return formats.fake_quantize(
            self.weight.get_value(), self.format if self.spec.numerics.rounds_weights else None
        )

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        y = linear.linear(x, self.matrix, self.spec.numerics.inputs, self.spec.backend)
        return self._adapted(y, x[..., None, :])

    def grouped(self, x: Float[Array, "t groups in"]) -> Float[Array, "t out"]:
        """Each group of inputs through its own run of the rows."""
        return self._adapted(linear.grouped_linear(x, self.matrix, self.spec.backend), x)
