"""One step of training, as a pure function and compiled: on the language-modelling loss, or on a user's own."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float32, Int, Int32

from dsv4_jax import _checks, _device
from dsv4_jax.layers.block import Block
from dsv4_jax.layers.linear import Frozen
from dsv4_jax.layers.moe import RoutedExperts
from dsv4_jax.model import Model
from dsv4_jax.parallel import sharding
from dsv4_jax.parallel.mesh import axis_sizes
from dsv4_jax.runtime.offload import placement
from dsv4_jax.startup.options import FOR_TRAINING
from dsv4_jax.training import parameters
from dsv4_jax.training.gradients import Gradients, PartialLoss, accumulated
from dsv4_jax.training.losses import balance, dspark
from dsv4_jax.training.losses.batch import TrainingBatch
from dsv4_jax.training.losses.given import GivenLoss, LossFunction, check_constants, lists_as_arrays
from dsv4_jax.training.losses.objective import Losses, Metrics, weighted_loss
from dsv4_jax.training.parameters import FlatModel, Values
from dsv4_jax.training.recipe import Recipe
from dsv4_jax.training.update import GivenOptimizer, OptimizerState, Update, in_group, updated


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
    _given_optimizer: GivenOptimizer = dataclasses.field(metadata={"static": True})

    @staticmethod
    def create(
        model: Model, recipe: Recipe | None = None, optimizer: optax.GradientTransformation | None = None
    ) -> "TrainState":
        """Starts training.

        Args:
            model: its every `nnx.Param` is trained: with adapters those alone, and never a packed weight. A DSpark
                drafter trains only after `freeze_backbone`, and then alone.
            recipe: by default `Recipe()`.
            optimizer: any optax optimizer, in place of the recipe's Muon, AdamW, rate and weight decay. It is given
                float32 parameters, in a dictionary by attribute path. The recipe still clips and accumulates.

        Returns:
            The state before the first step. It shares the model's arrays.
        """
        recipe = recipe or Recipe()
        if not isinstance(model, Model) or not isinstance(recipe, Recipe):
            raise ValueError(f"expected a Model and a Recipe, got {type(model).__name__} and {type(recipe).__name__}")
        if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
            raise ValueError(f"optimizer must be one of optax, such as optax.adam(1e-4), got {optimizer!r:.60}")
        mesh = model.spec.mesh
        model = sharding.shard_params(model, mesh)  # Else the first step would move a user's module, and both compile.

        def start(values: Values) -> OptimizerState:
            return sharding.shard_params(OptimizerState.start(values, recipe, optimizer), mesh)

        values = parameters.trained(model)
        if not _checks.tracing():
            size = sharding.bytes_per_device(jax.eval_shape(start, values), axis_sizes(mesh))
            _device.fits_device("the optimizer", size, "use LoRA or frozen_experts, or take fewer layers")
        masters, optimizers = jax.jit(start)(values)
        state = TrainState(model, recipe, sharding.replicate(jnp.int32(0), mesh), masters, optimizers, optimizer)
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
        update, metrics = _compiled_language_step(*_without_optimizer(self), batch, stage)
        return _next_state(self, FlatModel(self.model), update), metrics

    def advance_with(self, loss_fn: LossFunction, *batch: Any) -> tuple["TrainState", Metrics]:
        """`optimize`, compiled as `advance` is, once for each loss function and each shape of batch.

        As under any `jax.jit`, what `loss_fn` closes over is read only when it is compiled. So pass a reference model,
        and any number that changes, in `batch`. Their arrays are not copied.

        Example:
            state, metrics = state.advance_with(dpo_loss, base, chosen, rejected)
        """
        if placement.host_bytes((self.model, batch)):
            return optimize(self, loss_fn, *batch)
        update, metrics = _compiled_given_step(*_without_optimizer(self), loss_fn, _checked_arguments(loss_fn, batch))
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
        The next state, and the metrics of `loss` with `loss`, `gradient_norm`, `skipped` and, for the recipe's own
        optimizer, `learning_rate`. If the loss or a gradient is not finite, the step is skipped: it is counted, and
        changes nothing else. A weight whose gradient is zero throughout keeps its value. After `freeze_backbone` the
        loss is the drafter's, and its parts are `cross_entropy`, `l1` and `confidence`.
    """
    _check_state(state)
    batch = TrainingBatch.checked(state.model, tokens, segment_ids, mask)
    flat = FlatModel(state.model)
    update, metrics = _language_step(state, flat, batch, stage)
    return _placed(_next_state(state, flat, update), metrics, state.model.spec.mesh)


def optimize(state: TrainState, loss_fn: LossFunction, *batch: Any) -> tuple[TrainState, Metrics]:
    """Takes one step on a loss of your own. `TrainState.advance_with` is this function, compiled.

    It clips, accumulates, updates and skips as `train_step` does, but moves no router's bias. Without `jit` it runs
    layer by layer, and compiles each kind of layer once, so `loss_fn` may close over other models at no cost. To jit
    it, pass `static_argnums=1`.

    Args:
        state: from `TrainState.create`, or from the step before.
        loss_fn: `loss_fn(model, *batch)` returns the loss, and a dictionary of metrics.
        *batch: pytrees. The recipe's `accumulation` cuts their arrays along the first axis, and the parts' losses and
            metrics are averaged. Scalars and modules, such as a reference model, are not cut.

    Returns:
        The next state, and the metrics of `loss_fn` with those that `train_step` adds.

    Example:
        def reinforce(model, tokens, advantages):
            return -(advantages * dsv4.logprobs(model, tokens)).mean(), {}

        state, metrics = dsv4.optimize(state, reinforce, tokens, advantages)
    """
    _check_state(state)
    flat = FlatModel(state.model)
    update, metrics = _given_step(state, flat, loss_fn, _checked_arguments(loss_fn, batch))
    return _placed(_next_state(state, flat, update), metrics, state.model.spec.mesh)


def biases(model: Model) -> dict[str, int]:
    """The names of the routers' biases that training moves, each with its row of `expert_load`. Adapters move none."""
    if parameters.is_adapted(model):
        return {}
    blocks = _trained_blocks(model)
    return {
        f"{path}.ffn.gate.bias": row for row, (path, block) in enumerate(blocks.items()) if balance.balanced_gate(block)
    }


def _trained_blocks(model: Model) -> dict[str, Block]:
    """The blocks that the loss reaches, by attribute path."""
    if parameters.trains_drafter(model):
        return {f"mtp.{index}": stage for index, stage in enumerate(model.mtp)}
    blocks = {f"layers.{index}": block for index, block in enumerate(model.layers)}
    if model.config._has_mtp:
        blocks["mtp.0"] = model.mtp[0]
    return blocks


def _next_state(state: TrainState, flat: FlatModel[Model], update: Update) -> TrainState:
    masters, optimizers = update.optimizer_state
    model = flat.replaced(update.variables)
    return dataclasses.replace(state, model=model, step=state.step + 1, _masters=masters, _optimizers=optimizers)


def _check_state(state: TrainState) -> None:
    if not isinstance(state, TrainState):
        raise ValueError(f"expected a TrainState, got {type(state).__name__}: use TrainState.create(model)")


def _checked_arguments(loss_fn: LossFunction, batch: tuple[Any, ...]) -> tuple[Any, ...]:
    if not callable(loss_fn):
        raise ValueError(f"loss_fn must be a function of the model and the batch, got {type(loss_fn).__name__}")
    return lists_as_arrays(batch)


# The two kinds of step. Each returns only what changes, as `jit` would copy any frozen weight that it returned.


def _language_step(
    state: TrainState, flat: FlatModel[Model], batch: TrainingBatch, stage: str
) -> tuple[Update, Metrics]:
    recipe = state.recipe
    recipe._check_batch(len(batch.tokens))
    partial_loss, rows = _objective(state, batch, stage)
    packed_experts = [Frozen(experts.pack()) for experts in _quantization_aware_experts(state.model)]

    def loss(model: Model, micro_batch: Any) -> tuple[Float32[Array, ""], Losses]:
        for experts, packed in zip(_quantization_aware_experts(model), packed_experts, strict=True):
            experts.packed = packed
        return partial_loss(model, micro_batch)

    trained = _parameters(state, flat)
    if stage == "warmup":
        trained = in_group(trained, "indexer")
    measured = accumulated(loss, flat, trained, rows, recipe.accumulation)
    expert_load = measured.losses.metrics["expert_load"]
    bias_rows = {} if stage == "warmup" else biases(state.model)
    loads = {name: expert_load[row] for name, row in bias_rows.items() if row < len(expert_load)}
    return _apply(state, flat, measured, loads)


def _objective(state: TrainState, batch: TrainingBatch, stage: str) -> tuple[PartialLoss, Any]:
    """The backbone's loss or the drafter's, with the rows that its micro-batches are cut from."""
    recipe = state.recipe
    if not parameters.trains_drafter(state.model):
        counts = batch.token_counts()
        return functools.partial(weighted_loss, token_counts=counts, recipe=recipe, stage=stage, step=state.step), batch
    _checks.one_of("the stage in which a drafter trains", stage, ["sparse"])
    blocks = dspark.Blocks.drawn(batch, recipe.anchor_share, state.model.config.dspark_block_size, seed=state.step)
    return functools.partial(dspark.weighted_loss, total_weight=blocks.weights.sum(), remat=recipe.remat), blocks


def _quantization_aware_experts(model: Model) -> list[RoutedExperts]:
    experts = (block.routed_experts for block in _trained_blocks(model).values())
    return [stack for stack in experts if stack is not None and stack.is_quantization_aware]


def _given_step(
    state: TrainState, flat: FlatModel[Model], loss_fn: LossFunction, batch: tuple[Any, ...]
) -> tuple[Update, Metrics]:
    loss = GivenLoss(loss_fn, batch, state.recipe)
    measured = accumulated(loss, flat, _parameters(state, flat), loss.rows, state.recipe.accumulation)
    return _apply(state, flat, measured, loads={})


def _parameters(state: TrainState, flat: FlatModel[Model]) -> Values:
    variables = flat.values(object)
    return {name: variables[name] for name in state._masters}


def _apply(
    state: TrainState, flat: FlatModel[Model], measured: Gradients, loads: dict[str, Int[Array, " experts"]]
) -> tuple[Update, Metrics]:
    variables = flat.values(object)
    metrics, state_updates = measured.losses
    changing = {name: variables[name] for name in (*measured.gradients, *loads, *state_updates)}
    before = Update(changing, OptimizerState(state._masters, state._optimizers))
    measured = measured._replace(
        losses=Losses({"loss": metrics["loss"]}, state_updates)
    )  # So all losses share a trace.
    mesh = state.model.spec.mesh
    update, update_metrics = updated(before, measured, loads, state.recipe, state._given_optimizer, state.step, mesh)
    return update, metrics | update_metrics


# Both, compiled. `state` comes without its optimizer's state, so that `old` alone is donated.


def _without_optimizer(state: TrainState) -> tuple[TrainState, OptimizerState]:
    return dataclasses.replace(state, _masters={}, _optimizers={}), OptimizerState(state._masters, state._optimizers)


def _rejoined(state: TrainState, old: OptimizerState) -> tuple[TrainState, FlatModel[Model]]:
    return dataclasses.replace(state, _masters=old.masters, _optimizers=old.optimizers), FlatModel(state.model)


def _placed[T](result: T, metrics: Metrics, mesh: Mesh | None) -> tuple[T, Metrics]:
    return sharding.shard_params(result, mesh), sharding.replicate(metrics, mesh)


@functools.partial(jax.jit, static_argnames="stage", donate_argnames="old", compiler_options=FOR_TRAINING)
def _compiled_language_step(
    state: TrainState, old: OptimizerState, batch: TrainingBatch, stage: str
) -> tuple[Update, Metrics]:
    return _placed(*_language_step(*_rejoined(state, old), batch, stage), state.model.spec.mesh)


@functools.partial(jax.jit, static_argnames="loss_fn", donate_argnames="old", compiler_options=FOR_TRAINING)
def _compiled_given_step(
    state: TrainState, old: OptimizerState, loss_fn: LossFunction, batch: tuple[Any, ...]
) -> tuple[Update, Metrics]:
    def checked_loss_fn(*arguments: Any) -> Any:
        check_constants(loss_fn, arguments)
        return loss_fn(*arguments)

    return _placed(*_given_step(*_rejoined(state, old), checked_loss_fn, batch), state.model.spec.mesh)
