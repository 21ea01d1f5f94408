"""Expert parallelism by all-to-all: each (token, expert) pair goes to its expert's device, and its result comes home.

Shapes are static and routing is not, so the pairs travel in rounds. A round has the same room for each peer, and there
are as many rounds as the fullest pair of devices needs. So no skew drops a token, and neither the mesh nor the number
of tokens sizes the experts' buffers. At home, a token's results are added in the order of its choices.

The backward pass runs the same rounds, and keeps nothing but the arguments. Pair p is choice p % k of token p // k.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jaxtyping import Array, Float, Float32, Int, PyTree

from dsv4_jax.ops import varying
from dsv4_jax.ops.moe import Experts, Hidden
from dsv4_jax.ops.routing import Routing
from dsv4_jax.parallel import collectives
from dsv4_jax.quant.formats import Format, Packed, as_stored, dequantize, quantize
from dsv4_jax.quant.rows import gather, scatter

ROUNDS_AT_EVEN_LOAD = 4
"""More rounds would send less padding, and give the experts fewer tokens for each read of their weights."""
LEAST_PAIRS_IN_A_ROUND = 1 << 12
MOST_PAIRS_IN_A_ROUND = 6 << 13

type ExpertsOp = Callable[..., Float32[Array, "t d"]]
"""Takes tokens, their `Routing` and stacks of weights, and sums the results of each token's experts."""
type Stacks = tuple[Experts, ...]
"""The weights that an `ExpertsOp` takes: those of this device's experts."""


def slots_per_peer(pairs: int, devices: int) -> int:
    """How many of its `pairs` a device can send to each of the `devices` in one round."""
    in_a_round = min(max(pairs // ROUNDS_AT_EVEN_LOAD, LEAST_PAIRS_IN_A_ROUND), MOST_PAIRS_IN_A_ROUND)
    return min(-(-in_a_round // devices), pairs)


def run_in_rounds(
    op: ExpertsOp, x: Hidden, routing: Routing, stacks: Stacks, axes: tuple[str, ...], wire_format: Format | None
) -> Float32[Array, "t d"]:
    """Returns what `op` would give for this device's tokens if all experts were here.

    Args:
        op: runs this device's experts. To it, each pair that arrives is a token with one expert.
        x: the tokens, which no other device along `axes` has.
        routing: numbers all experts, of which each device has an equal run. -1 is none.
        stacks: this device's experts.
        axes: the mesh axes that split the experts.
        wire_format: what `op` rounds its tokens to, if anything. They then travel in it, which changes no value.
    """
    exchange = _Exchange(op, axes, stacks[0].w1.shape[0], wire_format, collectives.current_mesh())
    return _differentiable(exchange, x, routing, stacks)


class _Exchange(NamedTuple):
    """What is static."""

    op: ExpertsOp
    axes: tuple[str, ...]
    local_experts: int
    wire_format: Format | None
    on_mesh: Callable[[], AbstractContextManager[object]]


class Schedule(NamedTuple):
    """Which of this device's pairs go to which peer in which round."""

    by_expert: Int[Array, " pairs"]
    """The pairs, sorted. So a round reaches few of a peer's experts, and those have many tokens."""
    bounds: Int[Array, " peers+1"]
    """Where in `by_expert` each peer's pairs begin, and where the last one's end."""
    slots: int
    rounds: Int[Array, ""]
    """The same on all peers."""

    @staticmethod
    def of(experts: Int[Array, "t k"], local_experts: int, axes: tuple[str, ...]) -> "Schedule":
        peers = collectives.axis_size(*axes)
        first_experts = jnp.arange(peers + 1) * local_experts
        bounds = (experts.reshape(-1, 1) < first_experts).sum(axis=0)  # Pairs with no expert come before the first.
        slots = slots_per_peer(experts.size, peers)
        rounds = collectives.pmax(-(-jnp.diff(bounds).max() // slots), *axes)
        return Schedule(jnp.argsort(experts.ravel()), bounds, slots, rounds)

    def pairs(self, round_number: Int[Array, ""]) -> Int[Array, " peers*slots"]:
        """Those of one round, for one peer after another, with -1 in each spare slot."""
        places = self.bounds[:-1, None] + round_number * self.slots + jnp.arange(self.slots)
        return gather(self.by_expert, jnp.where(places < self.bounds[1:, None], places, -1), -1).ravel()


class _Outbox(NamedTuple):
    """This device's pairs, as they travel."""

    tokens: Hidden | Packed
    routing: Routing
    """Numbers each expert as its own device does."""
    dtype: Any

    @staticmethod
    def of(exchange: _Exchange, x: Hidden, routing: Routing) -> "_Outbox":
        tokens = x if exchange.wire_format is None else quantize(x, exchange.wire_format)
        return _Outbox(tokens, routing._replace(experts=routing.experts % exchange.local_experts), x.dtype)

    def send(self, pairs: Int[Array, " n"], axes: tuple[str, ...]) -> tuple[Float[Array, "n d"], Routing]:
        """Returns the pairs that arrive here, as tokens with one expert each."""
        k = self.routing.experts.shape[1]
        tokens = jax.tree.map(lambda table: gather(table, pairs // k), self.tokens)
        experts = gather(self.routing.experts.reshape(-1, 1), pairs, -1)
        weights = gather(self.routing.weights.reshape(-1, 1), pairs)
        tokens, routing = collectives.all_to_all((tokens, Routing(experts, weights)), *axes)
        return dequantize(tokens, self.dtype), routing


def _sum_by_token(by_pair: Float[Array, "pairs d"], k: int) -> Float32[Array, "t d"]:
    """Adds as the kernels do on one device: in float32, from the first choice to the last."""
    by_choice = by_pair.reshape(-1, k, by_pair.shape[1])
    total = jnp.float32(0)
    for choice in range(k):
        total += as_stored(by_choice[:, choice])
    return total


def _zeros_after(earlier: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros that wait for `earlier`. XLA would else fill all layers' buffers in one kernel, at the step's start."""
    zero, _ = lax.optimization_barrier((jnp.zeros((), dtype), earlier))
    return jnp.broadcast_to(zero, shape)


def _rounds(exchange: _Exchange, x: Hidden, routing: Routing, stacks: Stacks) -> Float32[Array, "t d"]:
    axes = exchange.axes
    with exchange.on_mesh():
        schedule = Schedule.of(routing.experts, exchange.local_experts, axes)
        outbox = _Outbox.of(exchange, x, routing)

        def one_round(number: Int[Array, ""], by_pair: Float[Array, "pairs d"]) -> Float[Array, "pairs d"]:
            pairs = schedule.pairs(number)
            results = exchange.op(*outbox.send(pairs, axes), *stacks)
            results = results.astype(x.dtype)  # An expert's result has that type, so this rounds nothing.
            return scatter(by_pair, pairs, collectives.all_to_all(results, *axes))

        # XLA would make constant zeros for all layers at once, in one kernel, and hold them until each layer's turn.
        zeros = jnp.full((routing.experts.size, x.shape[1]), jnp.minimum(schedule.rounds, 0), x.dtype)
        by_pair = lax.fori_loop(0, schedule.rounds, one_round, zeros)
    return _sum_by_token(by_pair, routing.experts.shape[1])


# The VJP. JAX cannot reverse a loop whose length depends on the data.

_differentiable = jax.custom_vjp(_rounds, nondiff_argnums=(0,))


class _Saved(NamedTuple):
    x: Hidden
    routing: Routing
    stacks: Stacks
    trained: varying.Varying
    """Of `stacks`."""


class _Gradients(NamedTuple):
    tokens: Float[Array, "pairs d"]
    routing_weights: Float32[Array, "pairs 1"]
    trained: list[Float32[Array, "..."] | None]


def _forward(exchange: _Exchange, *primals: PyTree) -> tuple[Float32[Array, "t d"], _Saved]:
    x, routing, stacks = custom_vjp_primal_tree_values(primals)
    trained = varying.perturbed(primals[2])
    return _rounds(exchange, x, routing, stacks), _Saved(x, routing, stacks, trained)


def _backward(exchange: _Exchange, saved: _Saved, d_y: Float32[Array, "t d"]) -> tuple[PyTree, ...]:
    x, routing, stacks, trained = saved
    axes = exchange.axes
    k = routing.experts.shape[1]
    d_y = d_y.astype(x.dtype)  # As the op does first of all.

    def run(experts: Int[Array, "n 1"], tokens: Hidden, weights: Float32[Array, "n 1"], trained: list[Any]) -> Array:
        return exchange.op(tokens, Routing(experts, weights), *varying.merged(stacks, trained)).astype(x.dtype)

    with exchange.on_mesh():
        schedule = Schedule.of(routing.experts, exchange.local_experts, axes)
        outbox = _Outbox.of(exchange, x, routing)

        def one_round(number: Int[Array, ""], total: _Gradients) -> _Gradients:
            pairs = schedule.pairs(number)
            tokens, arrived = outbox.send(pairs, axes)
            d_results = collectives.all_to_all(gather(d_y, pairs // k), *axes)
            _, pull_back = jax.vjp(functools.partial(run, arrived.experts), tokens, arrived.weights, trained)
            d_tokens, d_weights, d_trained = pull_back(d_results)
            d_tokens, d_weights = collectives.all_to_all((d_tokens, d_weights), *axes)
            return _Gradients(
                scatter(total.tokens, pairs, d_tokens),
                scatter(total.routing_weights, pairs, d_weights),
                jax.tree.map(jnp.add, total.trained, d_trained),
            )

        zeros = _Gradients(
            _zeros_after(d_y, (routing.experts.size, x.shape[1]), x.dtype),
            _zeros_after(d_y, (routing.experts.size, 1), routing.weights.dtype),
            jax.tree.map(lambda weight: _zeros_after(d_y, weight.shape, jnp.float32), trained),
        )
        total = lax.fori_loop(0, schedule.rounds, one_round, zeros)

    d_x = _sum_by_token(total.tokens, k).astype(x.dtype)
    d_routing = routing._replace(experts=None, weights=total.routing_weights.reshape(-1, k))
    d_trained = jax.tree.map(lambda gradient, weight: gradient.astype(weight.dtype), total.trained, trained)
    return d_x, d_routing, jax.tree.structure(stacks).unflatten(d_trained)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
