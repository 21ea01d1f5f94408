"""The quantized linears, and MTP's way in, which is two of them."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Array, Float32

from dsv4_jax.analysis.conformance import tolerances
from dsv4_jax.analysis.conformance.definition import Case, Definition, Inputs, Output, Parameter
from dsv4_jax.analysis.conformance.random_inputs import RandomInputs
from dsv4_jax.analysis.goldens.rows import rows_of_three_sizes
from dsv4_jax.layers import mtp
from dsv4_jax.ops import common, linear
from dsv4_jax.ops.linear import Weight
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, FP8_WEIGHTS, Packed

DECODE_TOKENS = 9
CHUNK_TOKENS = 41
PREFILL_TOKENS = 137
"""Programs take another path for a few tokens than for many. None of the three fills a tile."""


def add_outliers(x: Float32[np.ndarray, "tokens width"], weights: Sequence[Packed]) -> None:
    """Gives one block in three of `x` a huge value, and zeroes the weights' columns that it meets, all in place.

    A power-of-two scale changes no rounding until values underflow. Beside such an outlier they do, so the result shows
    exactly which values share its scale. Every other token's outlier lies on the edge between two scales.
    """
    columns = np.arange(0, x.shape[1], 3 * FP8_ACTIVATIONS.block[0])
    x[0::2, columns] = 2.0**16
    x[1::2, columns] = -FP8_ACTIVATIONS.largest * 2.0**7
    for weight in weights:
        np.asarray(weight.codes)[..., columns * weight.format.bits // 8] = 0


def _by_size(definition: Definition) -> dict[str, Case]:
    sizes = dict(decode=DECODE_TOKENS, chunk=CHUNK_TOKENS, prefill=PREFILL_TOKENS)
    return {name: functools.partial(definition.draw, tokens=tokens) for name, tokens in sizes.items()}


class Linear(Definition):
    """x Wᵀ, with x first rounded to FP8: in blocks of 128 in `release` numerics, and of 32 in `mxfp8`."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(x=self.activations("... in"), weight=self.weight("out in"))

    @property
    def outputs(self) -> Mapping[str, Output]:
        return dict(y=Output("... channels", tolerances.by_type(self.numerics, tolerances.PRODUCT)))

    def run(self, backend: str, x: Array, weight: Weight) -> Array:
        return linear.linear(x, weight, self.numerics.inputs, backend)

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        inputs = self._ordinary(random, tokens)
        add_outliers(inputs["x"], [inputs["weight"]])
        return inputs

    @property
    def cases(self) -> Mapping[str, Case]:
        return dict(random=functools.partial(self._ordinary, tokens=PREFILL_TOKENS), **_by_size(self), tiny=self._tiny)

    def _ordinary(self, random: RandomInputs, tokens: int) -> Inputs:
        width = self.config.hidden_size
        weight = random.packed(self.config.q_lora_rank, width, format=FP8_WEIGHTS, std=width**-0.5)
        return dict(x=random.normal(tokens, width), weight=weight)

    def _tiny(self, random: RandomInputs) -> Inputs:
        """Tokens of zeros, and tokens so small that the floor of amax decides their scales."""
        inputs = self._ordinary(random, PREFILL_TOKENS)
        inputs["x"] *= 2.0**-29
        inputs["x"][::4] = 0
        return inputs


class GroupedLinear(Definition):
    """Each group of x, unrounded, through its own run of the weight's rows."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(x=self.activations("tokens groups in"), weight=self.weight("out in"))

    @property
    def outputs(self) -> Mapping[str, Output]:
        return dict(y=Output("tokens channels", tolerances.by_type(self.numerics)))

    def run(self, backend: str, x: Array, weight: Weight) -> Array:
        return linear.grouped_linear(x, weight, backend)

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        config = self.config
        width = config.num_attention_heads * config.head_dim // config.o_groups
        return dict(
            x=random.normal(tokens, config.o_groups, width),
            weight=random.packed(config.o_groups * config.o_lora_rank, width, format=FP8_WEIGHTS, std=width**-0.5),
        )

    @property
    def cases(self) -> Mapping[str, Case]:
        return {name: case for name, case in _by_size(self).items() if name != "chunk"}


class MTPProjection(Definition):
    """MTP's first streams: e_proj(enorm(the next token's embedding)) + h_proj(hnorm(stream)), for each stream."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(
            streams=self.activations("tokens n d"),
            embeddings=self.activations("tokens d"),
            enorm=self.activations("d"),
            e_proj=self.weight("d d"),
            hnorm=self.activations("d"),
            h_proj=self.weight("d d"),
        )

    @property
    def outputs(self) -> Mapping[str, Output]:
        return dict(
            projected=Output("tokens streams channels", tolerances.by_type(self.numerics, tolerances.TWO_LINEARS))
        )

    def run(
        self,
        backend: str,
        streams: Array,
        embeddings: Array,
        enorm: Array,
        e_proj: Weight,
        hnorm: Array,
        h_proj: Weight,
    ) -> Array:
        norm = functools.partial(common.norm, eps=self.config.rms_norm_eps)
        project = functools.partial(linear.linear, inputs=self.numerics.inputs, backend=backend)
        return mtp.first_streams(
            streams,
            embeddings,
            functools.partial(norm, weight=enorm),
            functools.partial(project, weight=e_proj),
            functools.partial(norm, weight=hnorm),
            functools.partial(project, weight=h_proj),
        )

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        d = self.config.hidden_size
        return dict(
            streams=rows_of_three_sizes(self.config, random, tokens, self.config.hc_mult, d),
            embeddings=rows_of_three_sizes(self.config, random, tokens, d),
            enorm=random.normal(d),
            e_proj=random.packed(d, d, format=FP8_WEIGHTS, std=d**-0.5),
            hnorm=random.normal(d),
            h_proj=random.packed(d, d, format=FP8_WEIGHTS, std=d**-0.5),
        )

    @property
    def cases(self) -> Mapping[str, Case]:
        return dict(random=functools.partial(self.draw, tokens=CHUNK_TOKENS), block_scales=self._block_scales)

    def _block_scales(self, random: RandomInputs) -> Inputs:
        """The norms' weights put the outliers into the linears' inputs."""
        inputs = self.draw(random, CHUNK_TOKENS)
        for norm, weight in (("enorm", "e_proj"), ("hnorm", "h_proj")):
            add_outliers(inputs[norm][None], [inputs[weight]])
        return inputs
