"""One step of training, as a pure function."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int32

from dsv4_jax import _checks, _device
from dsv4_jax.layers.linear import Adapter
from dsv4_jax.model import Model
from dsv4_jax.parallel import mesh as meshes
from dsv4_jax.runtime.offload import placement as offload
from dsv4_jax.training import optimizer, parameters
from dsv4_jax.training.losses import balance, objective
from dsv4_jax.training.losses.objective import Metrics, Rows
from dsv4_jax.training.parameters import Values
from dsv4_jax.training.recipe import Recipe

_PARTS = ("indexer", "rest")
"""Each has an optimizer of its own, so that the warm-up leaves that of the rest as it is."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    model: Model
    recipe: Recipe
    step: Int32[Array, ""]
    _masters: Values
    """The model's parameters in float32."""
    _optimizers: dict[str, Any]

    @staticmethod
    def create(model: Model, recipe: Recipe | None = None) -> "TrainState":
        """Trains every `nnx.Param` of `model`: with adapters those alone, and never a packed weight."""
        recipe = recipe or Recipe()
        if not isinstance(model, Model) or not isinstance(recipe, Recipe):
            raise ValueError(f"expected a Model and a Recipe, got {type(model).__name__} and {type(recipe).__name__}")

        def start(values: Values) -> tuple[Values, dict[str, Any]]:
            masters = {name: jnp.array(value, jnp.float32) for name, value in values.items()}
            direction = optimizer.direction(recipe.weight_decay)
            return meshes.shard_params((masters, {part: direction.init(_part(masters, part)) for part in _PARTS}), mesh)

        values, mesh = parameters.values(model), model.spec.mesh
        if not _checks.tracing():
            size = meshes.bytes_each(jax.eval_shape(start, values), meshes.sizes_of(mesh))
            _device.fits_device("the optimizer", size, "use LoRA or frozen_experts, or take fewer layers")
        state = TrainState(model, recipe, meshes.replicate(jnp.int32(0), mesh), *jax.jit(start)(values))
        return offload.commit_to_devices(state, model)


def _part(values: Values, part: str) -> Values:
    return {name: value for name, value in values.items() if (".indexer." in name) == (part == "indexer")}


def biases(model: Model) -> dict[str, int]:
    """The routers' biases that training moves, each with the number of its layer. Under adapters they stay."""
    layers = [(f"layers.{i}", layer) for i, layer in enumerate(model.layers)] + [("mtp.0", m) for m in model.mtp][:1]
    adapted = any(isinstance(node, Adapter) for _, node in nnx.iter_graph(model))
    return {f"{at}.ffn.gate.bias": i for i, (at, layer) in enumerate(layers) if layer.balanced_gate and not adapted}


def train_step(
    state: TrainState, tokens: Any, segment_ids: Any = None, mask: Any = None, *, stage: str = "sparse"
) -> tuple[TrainState, Metrics]:
    """The next state, and the metrics of `loss` with `loss`, `gradient_norm`, `learning_rate` and `skipped`.

    Jit it with `static_argnames="stage"` and `donate_argnums=0`. Without `jit` it runs layer by layer, and compiles
    each kind of layer once. If the loss or a gradient is not finite, the step is `skipped`: it is counted, and changes
    nothing else.
    """
    if not isinstance(state, TrainState):
        raise ValueError(f"expected a TrainState, got {type(state).__name__}: use TrainState.create(model)")
    model, parts = state.model, _PARTS[:1] if stage == "warmup" else _PARTS
    rows, flat = Rows.checked(model, tokens, segment_ids, mask), parameters.Flat(model)
    values = flat.values(object)
    trained = {name: values[name] for part in parts for name in _part(state._masters, part)}
    gradients, metrics = _gradients(state, flat, trained, rows, stage)
    load = metrics["expert_load"]
    moving = {name: (values[name], load[i]) for name, i in biases(model).items() if stage != "warmup" and i < len(load)}
    old = state._masters, state._optimizers, trained
    (masters, optimizers, new), own = _update(parts, state.recipe, state.step, old, gradients, moving, metrics["loss"])
    state = TrainState(flat.replaced(new), state.recipe, state.step + 1, masters, optimizers)
    return meshes.shard_params(state, model.spec.mesh), meshes.replicate(metrics | own, model.spec.mesh)


@functools.partial(jax.jit, static_argnums=0)
def _update(
    parts: tuple[str, ...], recipe: Recipe, step: Array, old: Any, gradients: Values, moving: Any, loss: Array
) -> tuple[Any, Metrics]:
    """The masters, the optimizers and the model's values, from the `old` ones. A `moving` bias comes with its load."""
    gradients = _in_float32(gradients)
    size, rate = optax.tree.norm(gradients), recipe.rate(step)
    finite = jnp.isfinite(size) & jnp.isfinite(loss)
    if recipe.clip:
        gradients = optax.tree.scale(recipe.clip / jnp.maximum(size, recipe.clip), gradients)

    masters, optimizers = map(dict, old[:2])
    for part in parts:
        own, direction = _part(masters, part), optimizer.direction(recipe.weight_decay)
        updates, optimizers[part] = direction.update(_part(gradients, part), optimizers[part], own)
        masters |= optax.tree.add_scale(own, -rate, updates)
    moved = {name: balance.nudged(bias, load, recipe.bias_rate) for name, (bias, load) in moving.items()}
    before = *old[:2], {name: bias for name, (bias, _) in moving.items()}
    masters, optimizers, moved = optax.tree.where(finite, (masters, optimizers, moved), before)
    values = {name: masters[name].astype(value.dtype) for name, value in old[2].items()} | moved
    metrics = {"gradient_norm": jnp.asarray(size), "learning_rate": rate, "skipped": ~finite}
    return (masters, optimizers, values), metrics


def _in_float32(values: Values) -> Values:
    return {name: x.astype(jnp.float32) for name, x in values.items()}


def _gradients(
    state: TrainState, flat: parameters.Flat[Model], values: Values, rows: Rows, stage: str
) -> tuple[Values, Metrics]:
    """Summed in float32 over the parts of the batch, each weighted by its tokens."""
    counts, parts = rows.counts(), state.recipe.accumulation
    state.recipe._check_batch(len(rows.tokens))

    def of_part(rows: Rows) -> tuple[Values, Metrics]:
        def loss(values: Values) -> tuple[Array, Metrics]:
            return objective.weighted(flat.replaced(values), rows, counts, state.recipe, stage, state.step)

        return jax.grad(loss, has_aux=True)(values)

    if parts == 1:
        return of_part(rows)

    def widened(rows: Rows) -> tuple[Values, Metrics]:
        gradients, metrics = of_part(rows)
        return _in_float32(gradients), metrics

    stacked = jax.tree.map(lambda x: x.reshape(parts, -1, x.shape[1]), rows)
    if not _checks.tracing():
        return functools.reduce(optax.tree.add, map(widened, map(Rows, *stacked)))
    once = jax.jit(widened)
    zeros = optax.tree.zeros_like(once.eval_shape(jax.tree.map(lambda x: x[0], stacked)))
    return jax.lax.scan(lambda total, rows: (optax.tree.add(total, once(rows)), None), zeros, stacked)[0]
