"""One device's part of a LoRA step on a long row, run on one GPU with copies in place of the collectives.

The device receives its own tokens back, so its experts have the mean load. The times leave out the network.
"""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from dsv4_jax.bench.latency import prompts
from dsv4_jax.bench.measure import Results, wall_time
from dsv4_jax.config.config import Config
from dsv4_jax.context.packed import sequence_metadata
from dsv4_jax.context.remat import Remat
from dsv4_jax.model import Model, backbone_stack
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import AXES, CONTEXT
from dsv4_jax.runtime.context_sharding import context_share
from dsv4_jax.runtime.forward import forward
from dsv4_jax.runtime.predictions import Queries, predict
from dsv4_jax.startup.options import FOR_TRAINING
from dsv4_jax.training import parameters
from dsv4_jax.training.lora import add_lora
from dsv4_jax.training.losses.auxiliary import AuxiliaryLosses

_LAYERS = 4


def long_row(config: Config, devices: int, length: int) -> Results:
    """Times the forward and backward pass of a few layers, as ranks along the context axis would run them.

    Args:
        config: The model's sizes. Its first four layers are drawn at random.
        devices: The size of the context axis.
        length: The tokens of the whole row.

    Returns:
        The µs of the first and the last rank; and of the last with the layers' inputs in host memory, or with its
        tokens in one piece and not in a zigzag.
    """
    model = model_of_a_rank(config.first_layers(min(_LAYERS, config.num_hidden_layers)), devices)
    tokens = prompts(model, length // devices)
    last = devices - 1
    cases = {
        "first_rank_us": Rank(0, devices),
        "last_rank_us": Rank(last, devices),
        "last_rank_inputs_in_host_memory_us": Rank(last, devices, remat="host"),
        "last_rank_in_one_piece_us": Rank(last, devices, pieces=1),
    }
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {name: pool.submit(gradients.lower(rank, model, tokens).compile) for name, rank in cases.items()}
    return {name: round(wall_time(job.result(), model, tokens)) for name, job in jobs.items()}


def model_of_a_rank(config: Config, devices: int) -> Model:
    """A model with adapters, and with only the first of so many devices' routed experts."""
    model = add_lora(Model(config, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))
    stacks = {name: value for name, value in parameters.values(model, nnx.Variable).items() if ".experts." in name}
    return parameters.replaced(model, {name: stack[: len(stack) // devices] for name, stack in stacks.items()})


@dataclasses.dataclass(frozen=True)
class Rank:
    """A device along the context axis. Its methods stand in for the collectives of `jax.lax`."""

    index: int
    devices: int
    pieces: int = 2
    remat: Remat = True

    def axis_size(self, _axes: Sequence[str]) -> int:
        return self.devices

    def axis_index(self, _axes: Sequence[str]) -> int:
        return self.index

    def psum[T](self, x: T, _axes: Sequence[str]) -> T:
        return x

    pmax = pmean = psum

    def all_gather(self, x: Array, _axes: Sequence[str], axis: int, tiled: bool) -> Array:
        return _copied(jnp.concatenate([x] * self.devices, axis))

    def psum_scatter(self, x: Array, _axes: Sequence[str], tiled: bool) -> Array:
        return x.reshape(self.devices, -1, *x.shape[1:]).sum(axis=0)

    def all_to_all(self, x: Array, _axes: Sequence[str], split_axis: int, concat_axis: int, tiled: bool) -> Array:
        """Reverses the peers, which the way home undoes."""
        by_peer = _copied(x).reshape(self.devices, -1, *x.shape[1:])
        return _copied(by_peer[::-1].reshape(x.shape))

    def ppermute(self, x: Array, _axis: str, _moves: object) -> Array:
        return _copied(x)


def _copied(x: Array) -> Array:
    """Has XLA write `x` to memory, as a collective would need it."""
    return lax.optimization_barrier(x)


@functools.partial(jax.jit, static_argnums=0, compiler_options=FOR_TRAINING)
def gradients(rank: Rank, model: Model, tokens: Int[Array, " t"]) -> parameters.Values:
    """Those of the next token's loss and the layers' own losses, on this rank's tokens of one long sequence."""

    def loss(trained: parameters.Values) -> Array:
        stack = backbone_stack(parameters.replaced(model, trained))
        metadata = context_share(sequence_metadata(model.config, rank.devices * len(tokens)), rank.pieces)
        hooks = [AuxiliaryLosses(jnp.zeros_like(tokens), with_recall=False, trains_indexer=True)] * len(stack.blocks)
        output = forward(stack, tokens, [metadata], per_layer=hooks, remat=rank.remat)
        of_layers = sum(layer.get("indexer", 0) + layer.get("balance", 0) for layer in output.summaries)
        return of_layers - predict(None, stack.output, output.residual, Queries(jnp.roll(tokens, -1))).logprobs.sum()

    with collectives.standing_in(rank, dict.fromkeys(AXES, 1) | {CONTEXT: rank.devices}):
        return jax.grad(loss)(parameters.values(model))
