"""The loop of `dsv4 train`."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dsv4_jax import _device
from dsv4_jax.model import Model
from dsv4_jax.ops.attention import deterministic
from dsv4_jax.parallel.mesh import replicate
from dsv4_jax.runtime.offload.placement import host_bytes
from dsv4_jax.training.data.packing import Packed
from dsv4_jax.training.folder import RunFolder
from dsv4_jax.training.losses.objective import evaluate
from dsv4_jax.training.step import TrainState, train_step

_MOST_SKIPPED = 20
"""In a row."""
_evaluate = jax.jit(evaluate, static_argnames="stage")
_RECALLS = ("recall", "recall_recent", "recall_untrained")


@dataclasses.dataclass(frozen=True)
class Loop:
    training: Packed
    validation: Packed
    validation_bytes: int
    batch: int
    seed: int
    validate_every: int
    save_every: int
    deterministic: bool

    def run(self, state: TrainState, folder: RunFolder) -> TrainState:
        recipe, first, skipped, console = state.recipe, int(state.step), 0, Console(stderr=True, highlight=False)
        say = functools.partial(console.print, markup=False, soft_wrap=True)
        if first:
            say(f"Resuming after step {first}.")
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Compiling", total=recipe.steps, completed=first)
            steps = self._compile(state, {recipe.stage(step) for step in range(first, recipe.steps)})
            for step in range(first + 1, recipe.steps + 1):
                stage = recipe.stage(step - 1)
                start = time.perf_counter()
                state, metrics = steps[stage](state, *self._batch(state, step - 1))
                metrics = _on_host(metrics)
                metrics["seconds"] = round(time.perf_counter() - start, 4)
                folder.log("training", step, metrics | _summary(metrics["expert_load"]) | {"stage": stage})
                progress.update(task, completed=step, description=f"{stage}, loss {metrics['cross_entropy']:.3f}")
                if skipped := (skipped + 1) * metrics["skipped"]:
                    say(f"Step {step} was not finite, and changed nothing.")
                if skipped == _MOST_SKIPPED:
                    raise ValueError(f"{skipped} steps in a row were not finite: check the weights and the rate")
                if step % self.validate_every == 0 and (scores := self.validate(state.model, recipe.accumulation)):
                    folder.log("validation", step, scores)
                    say(f"Step {step}: {describe(scores)}")
                if step % self.save_every == 0 or step == recipe.steps:
                    folder.save(state)
        if memory := _device.default_device().memory_stats():
            say(f"The device's memory peaked at {memory['peak_bytes_in_use'] / 1e9:.1f} GB.")
        return state

    def _batch(self, state: TrainState, step: int) -> Packed:
        return replicate(self.training.batch(step, self.batch, self.seed), state.model.spec.mesh)

    def _compile(self, state: TrainState, stages: set[str]) -> dict[str, Callable[..., Any]]:
        """All stages at once, so that one that does not fit fails before the first step."""
        if host_bytes(state.model) and not self.deterministic:  # So deep a model compiles far sooner layer by layer.
            return {stage: functools.partial(train_step, stage=stage) for stage in stages}
        options = {"xla_gpu_deterministic_ops": True} if self.deterministic else None
        step = jax.jit(train_step, static_argnames="stage", donate_argnums=0, compiler_options=options)
        batch, mode = self._batch(state, 0), deterministic if self.deterministic else contextlib.nullcontext
        with concurrent.futures.ThreadPoolExecutor() as pool:
            with mode():
                jobs = {stage: pool.submit(step.lower(state, *batch, stage=stage).compile) for stage in stages}
            return {stage: job.result() for stage, job in jobs.items()}

    def validate(self, model: Model, accumulation: int) -> dict[str, Any]:
        """With the indexers choosing, as in generation. Empty if nothing was held out."""
        batches = (replicate(batch, model.spec.mesh) for batch in self.validation.batches(self.batch // accumulation))
        run = evaluate if host_bytes(model) else _evaluate
        parts = [_on_host(replicate(run(model, *batch), model.spec.mesh)) for batch in batches]
        if not parts:
            return {}

        def total(name: str, weight: str) -> tuple[float, float]:
            return sum(part[name] * part[weight] for part in parts), sum(part[weight] for part in parts)

        nats, targets = total("cross_entropy", "targets")
        scores = {"cross_entropy": nats / max(targets, 1), "bits_per_byte": nats / math.log(2) / self.validation_bytes}
        for name in _RECALLS:
            held, tokens = total(name, "recall_tokens")
            scores |= {name: held / tokens} if tokens else {}
        return scores | _summary(np.sum([part["expert_load"] for part in parts], axis=0).tolist())


def _on_host(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value.tolist() for name, value in jax.device_get(metrics).items()}


def _summary(load: list[list[int]]) -> dict[str, Any]:
    """For each layer, the load of its busiest expert over the mean."""
    return {"expert_load": [round(max(layer) * len(layer) / max(sum(layer), 1), 3) for layer in load]}


def describe(scores: dict[str, Any]) -> str:
    text = f"validation loss {scores['cross_entropy']:.4f}, {scores['bits_per_byte']:.4f} bits a byte"
    if "recall" in scores:
        text += ", indexer recall {:.3f} (most recent {:.3f}, untrained {:.3f})".format(*map(scores.get, _RECALLS))
    return text + f", busiest expert {max(scores['expert_load']):.2f} × the mean"
