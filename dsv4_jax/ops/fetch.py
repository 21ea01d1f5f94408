"""Brings the experts that were chosen from host memory to the device, and no others."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from dsv4_jax.ops import dispatch
from dsv4_jax.ops.moe import Experts
from dsv4_jax.ops.routing import Routing
from dsv4_jax.quant.formats import Packed

Stacks = Sequence[Shaped[Array, "experts out in"]]


def in_host_memory(x: Array) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host


@jax.jit
def golden(stacks: Stacks, chosen: Int[Array, " n"]) -> Stacks:
    def one(expert: Array) -> list[Array]:
        index = jax.device_put(jnp.maximum(expert, 0), jax.typeof(stacks[0]).memory_space)
        own = [lax.dynamic_index_in_dim(x, index, allow_negative_indices=False) for x in stacks]
        return [x[0] for x in jax.device_put(own, jax.memory.Space.Device)]

    return lax.map(one, chosen)


def kernel(stacks: Stacks, chosen: Int[Array, " n"]) -> Stacks:
    from pallas_kernels.moe import fetch

    return fetch.matrices(stacks, chosen)


def unsupported_reason(stacks: Stacks) -> str | None:
    shapes = [x.shape[1:] for x in stacks if x.shape[1] % 128 or x.shape[2] % 128]
    return f"the kernel takes rows and bytes in multiples of 128, not {shapes[0]}" if shapes else None


def experts_hit(routing: Routing, experts: Experts, backend: str) -> tuple[Routing, Experts]:
    """The same work, for a stack on the device with room for any routing. The scales are there already."""
    packed = [w for w in experts if isinstance(w, Packed)]
    count, codes = experts.w1.shape[0], [w.codes for w in packed]
    used = (routing.experts.reshape(-1, 1) == jnp.arange(count)).any(axis=0)
    (hit,) = jnp.nonzero(used, size=min(routing.experts.size, count), fill_value=-1)
    codes = dispatch.run("fetch", backend, unsupported_reason(codes), kernel, golden, codes, hit)
    places = jnp.where(routing.experts < 0, -1, jnp.cumsum(used)[routing.experts] - 1)
    own = (Packed(new, w.scales[hit], w.format) for new, w in zip(codes, packed, strict=True))
    return Routing(places, routing.weights), Experts(*own)
