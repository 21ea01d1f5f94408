"""Workloads of training a few layers at the released size."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from dsv4_jax.bench.measure import BF16_FLOPS, BYTES, Workload
from dsv4_jax.config.config import Config
from dsv4_jax.model import Model, abstract
from dsv4_jax.training import parameters
from dsv4_jax.training.losses import objective
from dsv4_jax.training.recipe import Recipe


def gradients(layers: int = 4, tokens: int = 2048) -> Workload:
    """The language loss and its gradients, in bfloat16 but for the routed experts, which are packed and frozen."""
    config = Config.preset("flash").first_layers(layers)
    model = Model(config, rngs=nnx.Rngs(0), numerics="bfloat16", frozen_experts=True)
    spec, values = model.spec, parameters.values(model)
    recipe = Recipe(remat=False, indexer_weight=0, balance_weight=0)

    def run(arrays: list[Array], tokens: Array, backend: str) -> Any:
        model = jax.tree.unflatten(jax.tree.structure(abstract(dataclasses.replace(spec, backend=backend))), arrays)
        own = {name: value for name, value in parameters.values(model).items() if ".indexer." not in name}
        return jax.value_and_grad(
            lambda own: objective.loss(parameters.replaced(model, own), tokens, recipe=recipe)[0]
        )(own)

    def error(got: Any, want: Any) -> float:
        """Of the loss, or of all gradients as one vector."""
        pairs = [(got[1][name].astype(jnp.float32), value.astype(jnp.float32)) for name, value in want[1].items()]
        squares = jnp.array([(jnp.square(a - b).sum(), jnp.square(b).sum()) for a, b in pairs]).sum(axis=0)
        return float(jnp.maximum(jnp.sqrt(squares[0] / squares[1]), jnp.abs(got[0] / want[0] - 1)))

    dense = sum(value.size for name, value in values.items() if name != "embed.weight")
    experts = layers * config.n_routed_experts * 3 * config.hidden_size * config.moe_intermediate_size
    floor = 6 * tokens * dense / BF16_FLOPS + 2 * experts * 17 / 32 / BYTES
    args = jax.tree.leaves(model), jax.random.randint(jax.random.key(0), (1, tokens), 0, config.vocab_size)
    # Each side rounds some 200 results to bfloat16 along the way, by up to 2^-8, and a few tokens change experts.
    return Workload(run, args, floor, 5e-2, error, wall=True)
