"""The mixture of experts: a gate, the routed experts and one shared expert."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Float32, Int

from dsv4_jax.layers.linear import Dense, Frozen, Linear
from dsv4_jax.layers.module import Module
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops import fetch, linear, moe
from dsv4_jax.ops.routing import Routing, route, routing_weights
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import EXPERT, TENSOR
from dsv4_jax.quant.formats import FP8_WEIGHTS, MXFP4, Format

Hidden = Float[Array, "t hidden"]


class Gate(Module):
    """Chooses experts by token id if `hashed`, and else by score. Scores weigh them either way."""

    def __init__(self, spec: Spec, hashed: bool, rngs: nnx.Rngs) -> None:
        self.spec, self.hashed, c = spec, hashed, spec.config
        self.weight = Dense(spec, c.n_routed_experts, c.hidden_size, rngs).weight
        if hashed:
            draws = jax.random.uniform(rngs.params(), (c.vocab_size, c.n_routed_experts), jnp.float32)
            self.tid2eid = Frozen(jax.lax.top_k(draws, c.num_experts_per_tok)[1])
        else:
            self.bias = Frozen(jnp.zeros(c.n_routed_experts, jnp.float32))

    def __call__(self, x: Hidden, tokens: Int[Array, " t"]) -> Routing:
        c = self.spec.config
        logits = self._logits(x)
        if not self.hashed:
            return route(logits, self.bias[...], c.num_experts_per_tok, c.routed_scaling_factor, self.spec.backend)
        experts = self.tid2eid[...][tokens]
        return Routing(experts, routing_weights(logits, experts, c.routed_scaling_factor))

    def _logits(self, x: Hidden) -> Float32[Array, "t experts"]:
        return linear.dense(x, self.weight[...], self.spec.backend)


class _SwiGLU(Module):
    def __init__(self, spec: Spec, stack: tuple[int, ...], format: Format, rngs: nnx.Rngs) -> None:
        self.spec, hidden, inner = spec, spec.config.hidden_size, spec.config.moe_intermediate_size
        self.w1 = Linear(spec, (*stack, inner, hidden), rngs, format)
        self.w3 = Linear(spec, (*stack, inner, hidden), rngs, format)
        self.w2 = Linear(spec, (*stack, hidden, inner), rngs, format, gain=0.5)


class SharedExpert(_SwiGLU):
    def __init__(self, spec: Spec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, (), FP8_WEIGHTS, rngs)

    def __call__(self, x: Hidden) -> Hidden:
        limit, inputs = self.spec.config.swiglu_limit, self.spec.numerics.inputs
        if all(type(w) is Linear and w.lora is None for w in (self.w1, self.w3)):
            return self.w2(moe.gated(x, self.w1.matrix, self.w3.matrix, limit, inputs, self.spec.backend))
        return self.w2(moe.swiglu(self.w1(x), self.w3(x), limit).astype(x.dtype))


class RoutedExperts(_SwiGLU):
    """All of a layer's routed experts, stacked."""

    def __init__(self, spec: Spec, rngs: nnx.Rngs) -> None:
        format = MXFP4 if spec.config.expert_dtype == "fp4" else FP8_WEIGHTS
        if spec.frozen_experts:
            spec = dataclasses.replace(spec, numerics=dataclasses.replace(spec.numerics, packed=True))
        super().__init__(spec, (spec.config.n_routed_experts,), format, rngs)

    def __call__(self, x: Hidden, routing: Routing) -> Float32[Array, "t hidden"]:
        experts = moe.Experts(self.w1.matrix, self.w3.matrix, self.w2.matrix)
        limit, inputs = self.spec.config.swiglu_limit, self.spec.numerics.inputs
        if collectives.axis_size(EXPERT, TENSOR) > 1:  # Every token visits every device, so no skew overflows anything.
            x, chosen, weights = (collectives.all_gather(own, EXPERT) for own in (x, *routing))
            chosen -= collectives.axis_index(EXPERT, TENSOR) * (count := experts.w1.shape[0])
            routing = Routing(jnp.where((chosen >= 0) & (chosen < count), chosen, -1), weights)
        if fetch.in_host_memory(self.w1.weight.get_value()):
            routing, experts = fetch.experts_hit(routing, experts, self.spec.backend)
        y = moe.routed_experts(x, routing, experts, limit, inputs, self.spec.backend)
        return collectives.psum(collectives.psum_scatter(y, EXPERT), TENSOR)


class MoE(Module):
    def __init__(self, spec: Spec, hashed: bool, rngs: nnx.Rngs) -> None:
        self.gate = Gate(spec, hashed, rngs)
        self.experts = RoutedExperts(spec, rngs)
        self.shared_experts = SharedExpert(spec, rngs)

    def __call__(self, x: Hidden, tokens: Int[Array, " t"], real: Bool[Array, " t"] | None = None) -> Hidden:
        """Tokens that are not `real` go to no routed expert."""
        routing = self.gate(x, tokens)
        if real is not None:
            routing = Routing(jnp.where(real[:, None], routing.experts, -1), routing.weights)
        return (self.experts(x, routing) + self.shared_experts(x)).astype(x.dtype)
