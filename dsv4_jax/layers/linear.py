"""The linear maps y = x Wᵀ that every layer is built from, and how their random weights are drawn.

DeepSeek-V4 has two kinds. `Linear` is the quantized one, which holds nearly all of the model's bytes: attention's
projections and the experts. `Dense` is never quantized: the embedding, the head, the routers and the compressors.
Either may carry a LoRA `Adapter`.

Attribute names are the checkpoint's, here and in every other module.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, PRNGKeyArray, Shaped, UInt8

from dsv4_jax.config.config import Config
from dsv4_jax.layers.module import Module
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops import invariant_linear, linear, lora
from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import FP8_WEIGHTS, Format, Packed


class Frozen(nnx.Variable):
    """A tensor of the checkpoint that gets no gradient."""


class Adapter(Module):
    """A LoRA adapter. The linear that holds it computes with W + gain · b a in place of W."""

    def __init__(self, a: Float[Array, "rank in"], b: Float[Array, "out rank"], gain: float) -> None:
        self.a = nnx.Param(a)
        self.b = nnx.Param(b)
        self.gain = gain

    @property
    def weights(self) -> lora.LowRank:
        """The adapter as the ops take it."""
        return lora.LowRank(self.a[...], self.b[...], self.gain)


class Adaptable(Module):
    """A linear that `add_lora` can give an adapter."""

    weight: nnx.Variable
    lora: Adapter | None

    @property
    def _adapter(self) -> "lora.LowRank | None":
        return None if self.lora is None else self.lora.weights


class Dense(Adaptable):
    """A linear that is never quantized. Its weight is bfloat16 in a release, and its result is float32.

    Args:
        spec: the model's numerics and backend.
        out: the width of the result.
        width: the width of the input.
        rngs: draws the weight.
        std: the random weight's standard deviation. The default is 1 / √width.
    """

    def __init__(self, spec: Spec, out: int, width: int, rngs: nnx.Rngs, std: float | None = None) -> None:
        self.backend = spec.backend
        self.batch_invariant = spec.batch_invariant
        self.lora = nnx.data(None)
        # Drawn in bfloat16 whatever the numerics, so that one seed gives one model.
        weight = normal(rngs, (out, width), std or width**-0.5, jnp.bfloat16)
        self.weight = nnx.Param(weight.astype(spec.numerics.dtype))

    def __call__(self, x: Float[Array, "... in"]) -> Float32[Array, "... out"]:
        if self.batch_invariant:
            return invariant_linear.dense(x, self.weight[...], self._adapter, self.backend)
        return lora.adapted_dense(x, self.weight[...], self._adapter, self.backend)


class Linear(Adaptable):
    """A quantized linear, or a stack of them with one for each routed expert:

        y = Q(x) Wᵀ,    W[o, i] = code[o, i] · scale[the block of (o, i)]

    A code is an FP8 or FP4 number, and a scale is a power of two. Q rounds the input to FP8 with a scale for each 128
    channels, or to whatever `spec.numerics.inputs` says. The numerics decide Q for the whole model, but each linear
    knows for itself how it holds W:

    - Packed: `weight` has the codes and `scale` the scales, as in a checkpoint. Neither gets a gradient.
    - Unpacked: `weight` is W, a parameter, and `scale` is None. This is so throughout `exact` and `bfloat16`
      numerics, and in any numerics for a linear that an adapter was merged into.
    - Unpacked, with `rounds_weight`: W is `weight` rounded to `format` at each use, and the gradient passes straight
      through. This is quantization-aware training.

    Args:
        spec: the model's numerics and backend.
        shape: (out, in), or (experts, out, in) for a stack.
        rngs: draws the weight.
        format: the codes and the blocks that a release has for this weight.
        gain: the random weight's standard deviation, times √in.
    """

    scale: Frozen | None
    rounds_weight: bool

    def __init__(
        self,
        spec: Spec,
        shape: tuple[int, ...],
        rngs: nnx.Rngs,
        format: Format = FP8_WEIGHTS,
        gain: float = 1,
    ) -> None:
        self.spec = spec
        self.format = format
        self.lora = nnx.data(None)
        # Drawn packed whatever the numerics, so that one seed gives one model.
        packed = packed_normal(rngs.params(), gain * shape[-1] ** -0.5, shape, format)
        if spec.numerics.packed:
            self.hold_packed(packed)
        else:
            self.hold_unpacked(formats.dequantize(packed, spec.numerics.dtype))
            self.rounds_weight = spec.numerics.rounds_weights

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        inputs = self.spec.numerics.inputs
        if self.spec.batch_invariant:
            return invariant_linear.quantized(x, self._invariant_weights, inputs, self.spec.backend)
        return lora.adapted_linear(x, self.matrix, self._adapter, inputs, self.spec.backend)

    def grouped(self, x: Float[Array, "t groups in"]) -> Float[Array, "t out"]:
        """Sends each group of inputs through its own run of W's rows, as the grouped output projection does.

        DeepSeek's reference does not round this projection's input, so there is no Q here.
        """
        if self.spec.batch_invariant:
            return invariant_linear.grouped(x, self._invariant_weights, self.spec.backend)
        return lora.adapted_grouped_linear(x, self.matrix, self._adapter, self.spec.backend)

    @property
    def is_packed(self) -> bool:
        return self.scale is not None

    @property
    def matrix(self) -> linear.Weight:
        """W as the ops take it: a `Packed`, or an array. It does not include the adapter."""
        weight = self.weight.get_value()
        if self.scale is not None:
            return Packed(weight, self.scale.get_value(), self.format)
        if self.rounds_weight:
            return formats.fake_quantize(weight, self.format)
        return weight

    @property
    def _invariant_weights(self) -> invariant_linear.Weights:
        packed = None
        if self.rounds_weight:
            packed = formats.quantize(jax.lax.stop_gradient(self.weight[...]), self.format)
        return invariant_linear.Weights(self.matrix, self._adapter, packed)

    def hold_packed(self, packed: Packed) -> None:
        """Replaces W by codes and scales, as `formats.quantize` gives them."""
        self.weight = Frozen(packed.codes)
        self.scale = Frozen(stored_scales(self.spec.config, packed.scales))
        self.rounds_weight = False

    def hold_unpacked(self, weight: Float[Array, "... out in"]) -> None:
        """Replaces W by a parameter that is used as it is."""
        self.weight = nnx.Param(weight)
        self.scale = nnx.data(None)
        self.rounds_weight = False

    def _summary(self) -> str:
        if self.is_packed:
            return f"{list(self.matrix.shape)} in {self.format}"
        return f"rounded to {self.format}" if self.rounds_weight else "not packed"


def stored_scales(config: Config, scales: UInt8[Array, "..."]) -> Shaped[Array, "..."]:
    """E8M0 bytes in the type that a release gives them: float32 in the -Base releases, whose experts are FP8."""
    if config.expert_dtype == "fp8":
        return formats.powers(scales)
    return jax.lax.bitcast_convert_type(scales, jnp.float8_e8m0fnu)


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float, dtype: DTypeLike = jnp.float32) -> Array:
    """Random weights with mean 0 and standard deviation `std`, drawn in float32 and then cast."""
    return _normal(rngs.params(), std, shape, dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _normal(key: PRNGKeyArray, std: float, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    return (std * jax.random.normal(key, shape, jnp.float32)).astype(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def packed_normal(key: PRNGKeyArray, std: float, shape: tuple[int, ...], format: Format) -> Packed:
    """Random weights in `format`. A stack is drawn one matrix at a time, so that it never exists unpacked."""
    if len(shape) == 2:
        return formats.quantize(_normal(key, std, shape, jnp.float32), format)
    keys = jax.random.split(key, shape[0])
    return jax.lax.map(lambda key: packed_normal(key, std, shape[1:], format), keys)
