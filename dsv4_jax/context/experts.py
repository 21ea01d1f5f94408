"""The context of an MoE sublayer: it brings tokens and their experts together, wherever the experts are."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32

from dsv4_jax.context.taps import TappedContext
from dsv4_jax.ops import fetch
from dsv4_jax.ops.moe import Experts
from dsv4_jax.ops.routing import Routing
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import EXPERT, TENSOR
from dsv4_jax.quant.formats import Packed


class Dispatched(NamedTuple):
    """The work of this device's experts."""

    x: Float[Array, "tokens hidden"]
    routing: Routing
    """Numbers the experts of `experts`. A token has -1 for those that are elsewhere."""
    experts: Experts


@dataclasses.dataclass
class MoEContext(TappedContext):
    """For one call of one layer's MoE, on the tokens of all sub-batches."""

    token_mask: Bool[Array, " t"] | None = None
    """False for padding. None says that there is none."""

    def drop_padding(self, routing: Routing) -> Routing:
        """Sends padding to no expert."""
        if self.token_mask is None:
            return routing
        return Routing(jnp.where(self.token_mask[:, None], routing.experts, -1), routing.weights)

    def dispatch(self, x: Float[Array, "t hidden"], routing: Routing, experts: Experts, backend: str) -> Dispatched:
        """Brings tokens to the device that has their experts, and experts from host memory to the device."""
        if collectives.axis_size(EXPERT, TENSOR) > 1:
            # Every token visits every device, so no skew of the routing overflows a buffer.
            x = collectives.all_gather(x, EXPERT)
            chosen = collectives.all_gather(routing.experts, EXPERT)
            weights = collectives.all_gather(routing.weights, EXPERT)
            num_local = experts.w1.shape[0]
            local = chosen - collectives.axis_index(EXPERT, TENSOR) * num_local
            routing = Routing(jnp.where((local >= 0) & (local < num_local), local, -1), weights)
        if isinstance(experts.w1, Packed) and fetch.in_host_memory(experts.w1.codes):
            routing, experts = fetch.experts_hit(routing, experts, backend)
        return Dispatched(x, routing, experts)

    def combine(self, y: Float32[Array, "tokens hidden"]) -> Float32[Array, "t hidden"]:
        """Undoes `dispatch`: sums what all devices' experts gave for this device's tokens."""
        return collectives.psum(collectives.psum_scatter(y, EXPERT), TENSOR)
