"""One step of training, as a pure function: the gradients, the optimizer's update and the routers' new biases."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float32, Int, Int32

from dsv4_jax import _checks, _device
from dsv4_jax.context.module_state import StateUpdates
from dsv4_jax.model import Model
from dsv4_jax.parallel import sharding
from dsv4_jax.parallel.mesh import axis_sizes
from dsv4_jax.runtime.offload import placement
from dsv4_jax.training import optimizer, parameters
from dsv4_jax.training.losses import balance
from dsv4_jax.training.losses.batch import TrainingBatch
from dsv4_jax.training.losses.objective import Losses, Metrics, weighted_loss
from dsv4_jax.training.parameters import FlatModel, Values
from dsv4_jax.training.recipe import Recipe

_PARAMETER_GROUPS = ("indexer", "rest")
"""Each has an optimizer of its own, so that the indexers' warm-up leaves that of the rest as it is."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """A model in training, with its optimizer. Make one with `TrainState.create`.

    Attributes:
        model: the model after the latest step.
        recipe: the schedule and the loss's weights.
        step: how many steps have been taken.
    """

    model: Model
    recipe: Recipe
    step: Int32[Array, ""]
    _masters: Values
    """The model's parameters in float32."""
    _optimizers: dict[str, optax.OptState]
    """By parameter group."""

    @staticmethod
    def create(model: Model, recipe: Recipe | None = None) -> "TrainState":
        """Starts training.

        Args:
            model: its every `nnx.Param` is trained: with adapters those alone, and never a packed weight.
            recipe: by default `Recipe()`.

        Returns:
            The state before the first step. It shares the model's arrays.
        """
        recipe = recipe or Recipe()
        if not isinstance(model, Model) or not isinstance(recipe, Recipe):
            raise ValueError(f"expected a Model and a Recipe, got {type(model).__name__} and {type(recipe).__name__}")
        mesh = model.spec.mesh

        def start(values: Values) -> _OptimizerState:
            masters = {name: jnp.array(value, jnp.float32) for name, value in values.items()}
            direction = optimizer.direction(recipe.weight_decay)
            optimizers = {group: direction.init(_in_group(masters, group)) for group in _PARAMETER_GROUPS}
            return sharding.shard_params(_OptimizerState(masters, optimizers), mesh)

        values = parameters.values(model)
        if not _checks.tracing():
            size = sharding.bytes_per_device(jax.eval_shape(start, values), axis_sizes(mesh))
            _device.fits_device("the optimizer", size, "use LoRA or frozen_experts, or take fewer layers")
        state = TrainState(model, recipe, sharding.replicate(jnp.int32(0), mesh), *jax.jit(start)(values))
        return placement.commit_to_devices(state, model)

    def advance(
        self,
        tokens: ArrayLike,
        segment_ids: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        *,
        stage: str = "sparse",
    ) -> tuple["TrainState", Metrics]:
        """`train_step`, compiled, with the optimizer's state updated in place. The arguments and results are the same.

        This state cannot be advanced again. No array of any model is used up, and frozen weights are not copied, so
        the base of a LoRA model and any engine on it live on.

        Example:
            for tokens in batches:
                state, metrics = state.advance(tokens)
        """
        if placement.host_bytes(self.model):  # Only outside `jit` do the experts' copies run beside the kernels.
            return train_step(self, tokens, segment_ids, mask, stage=stage)
        batch = TrainingBatch.checked(self.model, tokens, segment_ids, mask)
        old = _OptimizerState(self._masters, self._optimizers)
        update, metrics = _compiled_step(self.model, self.recipe, self.step, old, batch, stage)
        return _next_state(self, FlatModel(self.model), update), metrics


def train_step(
    state: TrainState,
    tokens: ArrayLike,
    segment_ids: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    stage: str = "sparse",
) -> tuple[TrainState, Metrics]:
    """Takes one step on a batch. `TrainState.advance` is this function, compiled.

    Without `jit` it runs layer by layer, and compiles each kind of layer once. To jit it, pass
    `static_argnames="stage"`. Donating the state then uses up all of the model's arrays, the frozen ones included.

    Args:
        state: from `TrainState.create`, or from the step before.
        tokens, segment_ids, mask, stage: as for `loss`.

    Returns:
        The next state, and the metrics of `loss` with `loss`, `gradient_norm`, `learning_rate` and `skipped`. If the
        loss or a gradient is not finite, the step is skipped: it is counted, and changes nothing else.
    """
    if not isinstance(state, TrainState):
        raise ValueError(f"expected a TrainState, got {type(state).__name__}: use TrainState.create(model)")
    batch = TrainingBatch.checked(state.model, tokens, segment_ids, mask)
    flat = FlatModel(state.model)
    update, metrics = _step(state, flat, batch, stage)
    mesh = state.model.spec.mesh
    return sharding.shard_params(_next_state(state, flat, update), mesh), sharding.replicate(metrics, mesh)


def biases(model: Model) -> dict[str, int]:
    """The names of the routers' biases that training moves, each with its row of `expert_load`. Adapters move none."""
    if parameters.is_adapted(model):
        return {}
    blocks = {f"layers.{index}": block for index, block in enumerate(model.layers)}
    if model.mtp:
        blocks["mtp.0"] = model.mtp[0]
    return {
        f"{path}.ffn.gate.bias": row for row, (path, block) in enumerate(blocks.items()) if balance.balanced_gate(block)
    }


class _OptimizerState(NamedTuple):
    masters: Values
    optimizers: dict[str, optax.OptState]


class _Update(NamedTuple):
    """All that a step changes."""

    variables: Values
    """Those of the model that changed, by name."""
    optimizer_state: _OptimizerState


class _Gradients(NamedTuple):
    gradients: Values
    losses: Losses


def _next_state(state: TrainState, flat: FlatModel[Model], update: _Update) -> TrainState:
    return TrainState(flat.replaced(update.variables), state.recipe, state.step + 1, *update.optimizer_state)


@functools.partial(jax.jit, static_argnames="stage", donate_argnames="old")
def _compiled_step(
    model: Model, recipe: Recipe, step: Int32[Array, ""], old: _OptimizerState, batch: TrainingBatch, stage: str
) -> tuple[_Update, Metrics]:
    """Returns only what changes, as `jit` would copy any frozen weight that it returned."""
    update, metrics = _step(TrainState(model, recipe, step, *old), FlatModel(model), batch, stage)
    return sharding.shard_params(update, model.spec.mesh), sharding.replicate(metrics, model.spec.mesh)


def _step(state: TrainState, flat: FlatModel[Model], batch: TrainingBatch, stage: str) -> tuple[_Update, Metrics]:
    groups = ("indexer",) if stage == "warmup" else _PARAMETER_GROUPS
    variables = flat.values(object)
    trained = {name: variables[name] for group in groups for name in _in_group(state._masters, group)}
    gradients, losses = _accumulated_gradients(state, flat, trained, batch, stage)

    expert_load = losses.metrics["expert_load"]
    bias_rows = {} if stage == "warmup" else biases(state.model)
    loads = {name: expert_load[row] for name, row in bias_rows.items() if row < len(expert_load)}
    changing = {name: variables[name] for name in (*trained, *loads, *losses.state_updates)}
    before = _Update(changing, _OptimizerState(state._masters, state._optimizers))
    update, metrics = _optimize(groups, state.recipe, state.step, before, _Gradients(gradients, losses), loads)
    return update, losses.metrics | metrics


@functools.partial(jax.jit, static_argnames="groups")
def _optimize(
    groups: tuple[str, ...],
    recipe: Recipe,
    step: Int32[Array, ""],
    before: _Update,
    measured: _Gradients,
    loads: dict[str, Int[Array, " experts"]],
) -> tuple[_Update, Metrics]:
    """Clips the gradients, and updates the parameter `groups`, the biases that have `loads` and the modules' state."""
    gradients = _in_float32(measured.gradients)
    gradient_norm = optax.tree.norm(gradients)
    learning_rate = recipe.rate(step)
    is_finite = jnp.isfinite(gradient_norm) & jnp.isfinite(measured.losses.metrics["loss"])
    if recipe.clip:
        gradients = optax.tree.scale(recipe.clip / jnp.maximum(gradient_norm, recipe.clip), gradients)

    masters = dict(before.optimizer_state.masters)
    optimizers = dict(before.optimizer_state.optimizers)
    direction = optimizer.direction(recipe.weight_decay)
    for group in groups:
        group_masters = _in_group(masters, group)
        updates, optimizers[group] = direction.update(_in_group(gradients, group), optimizers[group], group_masters)
        masters |= optax.tree.add_scale(group_masters, -learning_rate, updates)

    untrained = dict(measured.losses.state_updates)
    for name, load in loads.items():
        untrained[name] = balance.updated_bias(before.variables[name], load, recipe.bias_rate)

    optimizer_state, untrained = optax.tree.where(
        is_finite,
        (_OptimizerState(masters, optimizers), untrained),
        (before.optimizer_state, {name: before.variables[name] for name in untrained}),
    )
    trained = {name: optimizer_state.masters[name].astype(before.variables[name].dtype) for name in gradients}
    metrics = {"gradient_norm": jnp.asarray(gradient_norm), "learning_rate": learning_rate, "skipped": ~is_finite}
    return _Update(trained | untrained, optimizer_state), metrics


def _accumulated_gradients(
    state: TrainState, flat: FlatModel[Model], trained: Values, batch: TrainingBatch, stage: str
) -> _Gradients:
    """The gradients and losses of the micro-batches, each weighted by its tokens, and summed in float32."""
    recipe = state.recipe
    recipe._check_batch(len(batch.tokens))
    token_counts = batch.token_counts()

    def of_micro_batch(micro_batch: TrainingBatch, module_state: StateUpdates) -> _Gradients:
        def loss(trained: Values) -> tuple[Float32[Array, ""], Losses]:
            model = flat.replaced(trained | module_state)
            return weighted_loss(model, micro_batch, token_counts, recipe, stage, state.step)

        return _Gradients(*jax.grad(loss, has_aux=True)(trained))

    if recipe.accumulation == 1:
        return of_micro_batch(batch, {})

    def added(total: _Gradients | None, new: _Gradients) -> _Gradients:
        """Modules' state is not summed: each micro-batch starts from what the one before left."""
        sums = (_in_float32(new.gradients), new.losses.metrics)
        if total is not None:
            sums = optax.tree.add((total.gradients, total.losses.metrics), sums)
        return _Gradients(sums[0], Losses(sums[1], new.losses.state_updates))

    micro_batches = jax.tree.map(lambda x: x.reshape(recipe.accumulation, -1, x.shape[1]), batch)
    first = jax.tree.map(lambda x: x[0], micro_batches)
    if not _checks.tracing():
        total = added(None, of_micro_batch(first, {}))
        for index in range(1, recipe.accumulation):
            micro_batch = TrainingBatch(*(x[index] for x in micro_batches))
            total = added(total, of_micro_batch(micro_batch, total.losses.state_updates))
        return total

    traced_once = jax.jit(of_micro_batch)
    shapes = traced_once.eval_shape(first, {})
    variables = flat.values(object)
    module_state = {name: variables[name] for name in shapes.losses.state_updates}
    gradients, metrics = optax.tree.zeros_like((shapes.gradients, shapes.losses.metrics))

    def accumulate(total: _Gradients, micro_batch: TrainingBatch) -> tuple[_Gradients, None]:
        return added(total, traced_once(micro_batch, total.losses.state_updates)), None

    return jax.lax.scan(accumulate, _Gradients(_in_float32(gradients), Losses(metrics, module_state)), micro_batches)[0]


def _in_group(values: Values, group: str) -> Values:
    return {name: value for name, value in values.items() if (".indexer." in name) == (group == "indexer")}


def _in_float32(values: Values) -> Values:
    return {name: value.astype(jnp.float32) for name, value in values.items()}
