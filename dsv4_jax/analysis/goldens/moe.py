"""The MoE's ops: the router, the routed experts and the shared expert."""

import functools
from collections.abc import Mapping

import numpy as np
from jaxtyping import Array

from dsv4_jax.analysis import real_ranges
from dsv4_jax.analysis.conformance import tolerances
from dsv4_jax.analysis.conformance.definition import Case, Definition, Inputs, Output, Parameter, float32, int32
from dsv4_jax.analysis.conformance.random_inputs import RandomInputs
from dsv4_jax.analysis.goldens.linear import DECODE_TOKENS, PREFILL_TOKENS, add_outliers
from dsv4_jax.ops import linear, moe, routing
from dsv4_jax.ops.linear import Weight
from dsv4_jax.quant.formats import FP8_WEIGHTS, MXFP4, Format

_ROUTED_TOKENS = 515
"""Few tokens have close scores."""
_FP4_MINUS_SIX = 0x0F
_MOST_EXPERTS_IN_A_CASE = 12
"""All 256 of Flash's would make each case 3.4 GB."""


class Routing(Definition):
    """The experts with the best √softplus(logit) + bias, and their scores, scaled to a fixed sum."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(logits=float32("tokens experts"), bias=float32("experts"))

    @property
    def outputs(self) -> Mapping[str, Output]:
        return dict(
            experts=Output("tokens experts", tolerances.FLOAT32_CHOICE, is_choice=True),
            weights=Output("tokens members", tolerances.FLOAT32, follows="experts"),
        )

    def run(self, backend: str, logits: Array, bias: Array) -> routing.Routing:
        return routing.route(logits, bias, self.config.num_experts_per_tok, self.config.routed_scaling_factor, backend)

    def scores(self, logits: Array, bias: Array) -> Array:
        return routing.biased_scores(logits, bias)

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        experts = self.config.n_routed_experts
        return dict(logits=random.normal(tokens, experts), bias=real_ranges.router_bias(random.numpy, experts))

    @property
    def cases(self) -> Mapping[str, Case]:
        return dict(
            random=functools.partial(self.draw, tokens=_ROUTED_TOKENS),
            extreme_logits=self._extreme_logits,
            negative_biases=self._negative_biases,
            ties=self._ties,
        )

    def _extreme_logits(self, random: RandomInputs) -> Inputs:
        """exp overflows on some tokens' logits, and 1 + exp is 1 on all of others'."""
        inputs = self.draw(random, _ROUTED_TOKENS)
        inputs["logits"][0::2] *= 60
        inputs["logits"][1::2] -= 20
        return inputs

    def _negative_biases(self, random: RandomInputs) -> Inputs:
        """Every biased score is below 0, so 0 cannot stand for an expert that is taken already."""
        inputs = self.draw(random, _ROUTED_TOKENS)
        return inputs | dict(bias=-inputs["bias"])

    def _ties(self, random: RandomInputs) -> Inputs:
        """The biases are equal, as at the start of training, and the logits have a few values."""
        inputs = self.draw(random, _ROUTED_TOKENS)
        return dict(logits=inputs["logits"].round(), bias=np.zeros_like(inputs["bias"]))


class _SwiGLU(Definition):
    """What the routed experts and the shared one have in common."""

    gradient_tolerance = tolerances.CLAMPED_GRADIENT

    @property
    def outputs(self) -> Mapping[str, Output]:
        return dict(y=Output("tokens channels", tolerances.by_type(self.numerics, tolerances.TWO_LINEARS)))

    def draw_case(self, random: RandomInputs, tokens: int) -> Inputs:
        return self.draw(random, tokens)

    def draw_swiglu(self, random: RandomInputs, tokens: int, stack: tuple[int, ...], format: Format) -> Inputs:
        hidden = self.config.hidden_size
        inner = self.config.moe_intermediate_size
        gain = self.config.swiglu_limit / 2 or 1  # The clamp is then some two standard deviations out.
        return dict(
            x=random.normal(tokens, hidden),
            w1=random.packed(*stack, inner, hidden, format=format, std=gain * hidden**-0.5),
            w3=random.packed(*stack, inner, hidden, format=format, std=gain * hidden**-0.5),
            w2=random.packed(*stack, hidden, inner, format=format, std=gain**-2 * inner**-0.5),
        )

    @property
    def cases(self) -> Mapping[str, Case]:
        return dict(
            random=functools.partial(self.draw_case, tokens=PREFILL_TOKENS),
            decode=functools.partial(self.draw_case, tokens=DECODE_TOKENS),
            clamped=self._clamped,
            small=self._small,
            closed_gates=self._closed_gates,
            block_scales=self._block_scales,
        )

    def _clamped(self, random: RandomInputs) -> Inputs:
        """Most values reach the clamps."""
        inputs = self.draw_case(random, PREFILL_TOKENS)
        return inputs | dict(x=4 * inputs["x"])

    def _small(self, random: RandomInputs) -> Inputs:
        """The gates stay where SiLU bends. Some tokens are so small that the floor of amax rounds w2's input to 0."""
        inputs = self.draw_case(random, PREFILL_TOKENS)
        inputs["x"] /= 8
        inputs["x"][::16] *= 2.0**-20
        return inputs

    def _closed_gates(self, random: RandomInputs) -> Inputs:
        """Half of the gates are far below -limit, and the others so near 0 that a clamp from below would show."""
        inputs = self.draw_case(random, PREFILL_TOKENS)
        inputs["x"] *= 2.0**-12
        inputs["x"][:, 0] = 2.0**10
        w1 = inputs["w1"]
        w1.codes[..., 0::2, 0] = 0
        w1.codes[..., 1::2, 0] = _FP4_MINUS_SIX if w1.format.bits == 4 else -128
        return inputs

    def _block_scales(self, random: RandomInputs) -> Inputs:
        inputs = self.draw_case(random, PREFILL_TOKENS)
        add_outliers(inputs["x"], [inputs["w1"], inputs["w3"]])
        return inputs


class SharedExpert(_SwiGLU):
    """w2(swiglu(w1 x, w3 x)), with each linear's input rounded as in `linear`."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(
            x=self.activations("tokens hidden"),
            w1=self.weight("inner hidden"),
            w3=self.weight("inner hidden"),
            w2=self.weight("hidden inner"),
        )

    def run(self, backend: str, x: Array, w1: Weight, w3: Weight, w2: Weight) -> Array:
        hidden = moe.gated(x, w1, w3, self.config.swiglu_limit, self.numerics.inputs, backend)
        return linear.linear(hidden, w2, self.numerics.inputs, backend)

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        return self.draw_swiglu(random, tokens, (), FP8_WEIGHTS)


class RoutedExperts(_SwiGLU):
    """Σ w2(weight · swiglu(w1 x, w3 x)) over each token's experts, with each linear's input rounded as in `linear`."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(
            x=self.activations("tokens hidden"),
            experts=int32("tokens k", indexes="experts"),
            weights=float32("tokens k"),
            w1=self.weight("experts inner hidden"),
            w3=self.weight("experts inner hidden"),
            w2=self.weight("experts hidden inner"),
        )

    def run(self, backend: str, x: Array, experts: Array, weights: Array, w1: Weight, w3: Weight, w2: Weight) -> Array:
        chosen = routing.Routing(experts, weights)
        limit = self.config.swiglu_limit
        return moe.routed_experts(x, chosen, moe.Experts(w1, w3, w2), limit, self.numerics.inputs, backend)

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        return self._draw(random, tokens, self.config.n_routed_experts)

    def draw_case(self, random: RandomInputs, tokens: int) -> Inputs:
        most = max(_MOST_EXPERTS_IN_A_CASE, self.config.num_experts_per_tok)
        return self._draw(random, tokens, min(self.config.n_routed_experts, most))

    def _draw(self, random: RandomInputs, tokens: int, count: int) -> Inputs:
        config = self.config
        k = config.num_experts_per_tok
        inputs = self.draw_swiglu(random, tokens, (count,), MXFP4 if config.expert_dtype == "fp4" else FP8_WEIGHTS)
        scores = np.exp(random.normal(tokens, k) / 2)
        weights = config.routed_scaling_factor * scores / scores.sum(axis=1, keepdims=True)
        return inputs | dict(experts=random.distinct(tokens, k, among=count), weights=weights)

    @property
    def cases(self) -> Mapping[str, Case]:
        return {**super().cases, "skewed": self._skewed, "padding": self._padding}

    def _skewed(self, random: RandomInputs) -> Inputs:
        """All tokens take the last experts, and the others get none."""
        inputs = self.draw_case(random, PREFILL_TOKENS)
        k = self.config.num_experts_per_tok
        return inputs | dict(experts=inputs["w1"].shape[0] - 1 - random.distinct(PREFILL_TOKENS, k, among=k))

    def _padding(self, random: RandomInputs) -> Inputs:
        """Padding has no expert at all, and under expert parallelism a token has none for those that are elsewhere."""
        inputs = self.draw_case(random, PREFILL_TOKENS)
        inputs["experts"][random.normal(*inputs["experts"].shape) > 0.5] = -1
        inputs["experts"][-5:] = -1
        return inputs
