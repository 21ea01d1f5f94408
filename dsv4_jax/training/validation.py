"""A model's scores on the held-out rows of a run."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dsv4_jax import _progress
from dsv4_jax.model import Model
from dsv4_jax.parallel.sharding import replicate
from dsv4_jax.runtime.offload.placement import committed, host_bytes
from dsv4_jax.startup.options import CUBLAS_FIRST_CHOICE
from dsv4_jax.training.data.dataset import Dataset
from dsv4_jax.training.losses import dspark
from dsv4_jax.training.losses.objective import Metrics, evaluate

Scores = dict[str, Any]
"""Python's numbers, and lists of them, by name: an entry of the log."""

_RECALLS = ("recall", "recall_recent", "recall_untrained")
_JITTED = {
    function: jax.jit(function, compiler_options=CUBLAS_FIRST_CHOICE) for function in (evaluate, dspark.evaluate)
}


def validate(model: Model, dataset: Dataset, batch_size: int, of_drafter: bool = False) -> Scores:
    """Scores the held-out rows, with the indexers choosing as they do in generation.

    Args:
        model: What to score.
        dataset: Has the rows.
        batch_size: How many rows are run at a time.
        of_drafter: Whether to score the model's DSpark drafter, and not its backbone.

    Returns:
        `cross_entropy`, `bits_per_byte`, `expert_load`, and the indexers' recalls if any token had a choice. A drafter
        has the terms of its loss, `agreement` and `expert_load`. It is empty if nothing was held out.
    """
    batches = _evaluated(dspark.evaluate if of_drafter else evaluate, model, dataset, batch_size)
    if not batches:
        return {}
    scores = _drafter_scores(batches) if of_drafter else _backbone_scores(batches, dataset)
    scores["expert_load"] = load_imbalance(np.sum([batch["expert_load"] for batch in batches], axis=0).tolist())
    return scores


def _evaluated(function: Callable[..., Metrics], model: Model, dataset: Dataset, batch_size: int) -> list[Scores]:
    model = committed(model)  # So that a model in training and its export share a program.
    mesh = model.spec.mesh
    run = function if host_bytes(model) else _JITTED[function]  # Offloaded experts are fetched outside `jit`.
    num_batches = math.ceil(len(dataset.validation) / batch_size)
    batches = []
    with _progress.task("Validating", num_batches, "batches") as task:
        for batch in dataset.validation.batches(batch_size):
            batches.append(to_python(replicate(run(model, *replicate(batch, mesh)), mesh)))
            task.advance()
    return batches


def _backbone_scores(batches: list[Scores], dataset: Dataset) -> Scores:
    targets = sum(batch["targets"] for batch in batches)
    nats = sum(batch["cross_entropy"] * batch["targets"] for batch in batches)
    scores: Scores = {
        "cross_entropy": nats / max(targets, 1),
        "bits_per_byte": nats / math.log(2) / dataset.validation_bytes,
    }
    if recall_tokens := sum(batch["recall_tokens"] for batch in batches):
        for name in _RECALLS:
            scores[name] = sum(batch[name] * batch["recall_tokens"] for batch in batches) / recall_tokens
    return scores


def _drafter_scores(batches: list[Scores]) -> Scores:
    def mean(name: str, over: str) -> float:
        return sum(batch[name] * batch[over] for batch in batches) / max(sum(batch[over] for batch in batches), 1)

    return {name: mean(name, over="weight") for name in dspark.TERMS} | {"agreement": mean("agreement", over="blocks")}


def to_python(metrics: dict[str, jax.Array]) -> Scores:
    """Brings the metrics of a step to the host, as numbers and lists."""
    return {name: value.tolist() for name, value in jax.device_get(metrics).items()}


def load_imbalance(expert_load: list[list[int]]) -> list[float]:
    """For each layer, the tokens of its busiest expert over the mean of its experts."""
    return [round(max(layer) * len(layer) / max(sum(layer), 1), 3) for layer in expert_load]


def describe(scores: Scores) -> str:
    """The result of `validate`, for the terminal."""
    parts = [f"validation loss {scores['cross_entropy']:.4f}"]
    if "agreement" in scores:
        parts.append(f"L1 distance {scores['l1']:.4f}, about {scores['agreement']:.2f} drafts accepted a block")
    else:
        parts.append(f"{scores['bits_per_byte']:.4f} bits a byte")
    if "recall" in scores:
        baselines = f"most recent {scores['recall_recent']:.3f}, untrained {scores['recall_untrained']:.3f}"
        parts.append(f"indexer recall {scores['recall']:.3f} ({baselines})")
    parts.append(f"busiest expert {max(scores['expert_load']):.2f} × the mean")
    return ", ".join(parts)
