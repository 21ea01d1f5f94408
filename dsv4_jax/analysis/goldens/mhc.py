"""The op of mHC: one sublayer's write to the streams, and the next one's read."""

import functools
import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Array

from dsv4_jax.analysis import real_ranges
from dsv4_jax.analysis.conformance import tolerances
from dsv4_jax.analysis.conformance.definition import Case, Definition, Inputs, Output, Parameter, float32
from dsv4_jax.analysis.conformance.random_inputs import RandomInputs
from dsv4_jax.analysis.goldens.linear import DECODE_TOKENS, PREFILL_TOKENS
from dsv4_jax.ops import mhc


class HyperConnection(Definition):
    """Adds y to the streams by `mix`, which is pre, post and comb. Gives them, the next normed input and its mix."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(
            streams=self.activations("tokens n d"),
            y=self.activations("tokens d"),
            mix=float32("tokens 2n+n²"),
            gain=self.activations("d"),
            fn=float32("2n+n² n·d"),
            base=float32("2n+n²"),
            scale=float32("parts"),
        )

    @property
    def outputs(self) -> Mapping[str, Output]:
        return dict(
            streams=Output("tokens streams channels", tolerances.by_type(self.numerics)),
            x=Output("tokens channels", tolerances.by_type(self.numerics, tolerances.FUSED)),
            mix=Output(
                "tokens coefficients", tolerances.by_type(self.numerics, tolerances.MIX, tolerances.FLOAT32_MIX)
            ),
        )

    def run(
        self, backend: str, streams: Array, y: Array, mix: Array, gain: Array, fn: Array, base: Array, scale: Array
    ) -> tuple[Array, Array, Array]:
        constants = mhc.Constants(self.config.hc_sinkhorn_iters, self.config.hc_eps, self.config.rms_norm_eps)
        residual = mhc.Residual(streams, pending=(y, mhc.Mix(mix)))
        step = mhc.step(residual, mhc.Weights(fn, base, scale), gain, constants, backend)
        return step.streams, step.x, step.mix.numbers

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        n = self.config.hc_mult
        d = self.config.hidden_size
        mix_width = 2 * n + n * n
        return dict(
            streams=random.normal(tokens, n, d),
            y=random.normal(tokens, d),
            mix=1 / (1 + np.exp(-random.normal(tokens, mix_width))),
            gain=random.normal(d),
            fn=random.normal(mix_width, n * d) * (n * d) ** -0.5,
            base=real_ranges.hc_base(random.numpy, n),
            scale=real_ranges.hc_scale(random.numpy),
        )

    @property
    def cases(self) -> Mapping[str, Case]:
        return dict(
            random=functools.partial(self.draw, tokens=PREFILL_TOKENS),
            decode=functools.partial(self.draw, tokens=DECODE_TOKENS),
            small_streams=self._small_streams,
            large_logits=self._large_logits,
        )

    def _small_streams(self, random: RandomInputs) -> Inputs:
        """The eps of both norms counts."""
        inputs = self.draw(random, PREFILL_TOKENS)
        size = math.sqrt(self.config.rms_norm_eps)
        return inputs | dict(streams=size * inputs["streams"], y=size * inputs["y"])

    def _large_logits(self, random: RandomInputs) -> Inputs:
        """exp overflows on the logits of `comb`, unless their largest is first taken off."""
        inputs = self.draw(random, PREFILL_TOKENS)
        inputs["base"][2 * self.config.hc_mult :] += 90
        return inputs
