"""The losses of a batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Float32, Int

from dsv4_jax import _checks
from dsv4_jax.layers.block import Block
from dsv4_jax.layers.indexer import Indexer
from dsv4_jax.layers.linear import Dense
from dsv4_jax.layers.mhc import HyperHead
from dsv4_jax.layers.moe import MoE
from dsv4_jax.layers.norm import Norm
from dsv4_jax.model import Model, flatten, following
from dsv4_jax.ops.common import map_chunks
from dsv4_jax.ops.mhc import Residual, Streams
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import TENSOR, TOKENS
from dsv4_jax.runtime import metadata as batches
from dsv4_jax.runtime import spread
from dsv4_jax.runtime.offload import placement as offload
from dsv4_jax.runtime.offload.prefetch import Queue
from dsv4_jax.training import parameters
from dsv4_jax.training.losses import balance, indexer
from dsv4_jax.training.recipe import STAGES, Recipe

Metrics = dict[str, Array]
_LOGITS = 1 << 28
"""The most that exist at a time."""


class Rows(NamedTuple):
    tokens: Int[Array, "b s"]
    segment_ids: Int[Array, "b s"]
    mask: Bool[Array, "b s"]

    @staticmethod
    def checked(model: Model, tokens: Any, segment_ids: Any, mask: Any) -> "Rows":
        if not isinstance(model, Model):
            raise ValueError(f"expected a Model, got {type(model).__name__}")
        tokens, segment_ids = model._whole_sequences(tokens, segment_ids)
        mask = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask) != 0
        if mask.shape != tokens.shape:
            raise ValueError(f"mask must have the shape of tokens, {list(tokens.shape)}, got {list(mask.shape)}")
        return Rows(jnp.asarray(tokens), jnp.asarray(segment_ids), mask)

    def predicting(self, ahead: int) -> Bool[Array, " t"]:
        """The places from which the token so far ahead is one to predict."""
        follows = (~batches.begins(self.segment_ids) & (self.segment_ids != 0)).ravel()
        steps = [jnp.roll(follows, -n) for n in range(1, ahead + 1)]
        return functools.reduce(jnp.logical_and, steps, jnp.roll(self.mask.ravel(), -ahead))

    def counts(self) -> Metrics:
        """What each loss is a mean over."""
        real = (self.segment_ids != 0).sum()
        return {
            "cross_entropy": self.predicting(1).sum(),
            "mtp": self.predicting(2).sum(),
            "indexer": real,
            "balance": real,
        }


def cross_entropy(
    head: Dense, x: Float[Array, "t hidden"], targets: Int[Array, " t"], counted: Bool[Array, " t"]
) -> Float32[Array, ""]:
    """Summed over the counted tokens."""

    def of_chunk(x: Array, targets: Array) -> Float32[Array, " t"]:
        logits = head(x)
        targets -= collectives.axis_index(TENSOR) * logits.shape[1]
        own = logits.sum(axis=1, where=targets[:, None] == np.arange(logits.shape[1]))  # A gather's VJP would not fuse.
        whole = jax.nn.logsumexp(collectives.all_gather(jax.nn.logsumexp(logits, axis=1)[None], TENSOR), axis=0)
        return whole - collectives.psum(own, TENSOR)

    nats = map_chunks(of_chunk, max(1, _LOGITS // head.weight.shape[0]), x, targets)
    return collectives.psum(nats.sum(where=counted), *TOKENS)


@functools.cache
def _layer(remat: bool, recall: bool) -> Callable[[Block, Any], tuple[tuple[Residual, Any], Metrics]]:
    def layer(layer: Block, run: Any) -> Any:
        untrained = Indexer(layer.spec, nnx.Rngs(0)) if recall and layer.indexer else None
        return collectives.per_device(layer.spec.mesh, _finished if remat else _own_share, layer, run, untrained)

    return jax.jit(jax.checkpoint(layer) if remat else layer)


@functools.partial(jax.jit, static_argnums=0)
def _nats(mesh: Mesh | None, hc_head: HyperHead, norm: Norm, head: Dense, streams: Streams, *targets: Array) -> Array:
    inputs = jax.checkpoint(lambda: norm(hc_head(streams)))(), *targets  # Else float32 copies of the streams are kept.
    return collectives.per_device(mesh, lambda w, x, _: (None, cross_entropy(w["head"], *x)), {"head": head}, inputs)[1]


def _finished(layer: Block, run: Any, untrained: Indexer | None) -> tuple[tuple[Residual, Any], Metrics]:
    """The next layer waits for this one's losses, and in the backward pass for its weights' gradients.

    In a deep model XLA would else leave both to the end, and keep what they are made from.
    """
    values, residual = jax.lax.optimization_barrier((parameters.values(layer), run[0]))
    (residual, picks), sums = _own_share(parameters.replaced(layer, values), (residual, *run[1:]), untrained)
    residual, sums = jax.lax.optimization_barrier((residual, sums))
    return (residual, picks), sums


def _own_share(layer: Block, run: Any, untrained: Indexer | None) -> tuple[tuple[Residual, Any], Metrics]:
    residual, tokens, batch, sequence, picks = run
    residual, _, (attended, routed, picks, *_) = layer.extend(residual, tokens, [batch], None, picks)
    own, experts = layer.indexer, layer.spec.config.n_routed_experts
    chosen = layer.ffn.gate(routed, tokens).experts if isinstance(layer.ffn, MoE) else jnp.full((len(tokens), 1), -1)
    sums = {"expert_load": balance.counts(chosen, experts, batch.real).sum(axis=0)}
    if gate := layer.balanced_gate:
        sums["balance"] = balance.imbalance(gate, routed, sequence, batch.real)
    if attended is not None and own is not None:
        sums["indexer"] = indexer.divergence(own, attended, batch)
        if untrained is not None:
            sums["recall"], sums["recall_tokens"] = indexer.recall([own, untrained], attended, batch)
    return (residual, picks), collectives.psum(sums, *TOKENS)


def sums_of(model: Model, rows: Rows, stage: str, remat: bool, mtp: bool, recall: bool = False) -> Metrics:
    """Each loss summed over the tokens and the layers, and each layer's load."""
    _checks.one_of("stage", stage, STAGES)
    mesh = model.spec.mesh
    queue = Queue([*model.layers, *list(model.mtp)[:mtp]], rows.tokens.size, offload.ON_THEIR_WAY)
    rows = Rows(*(spread.padded(x, mesh) for x in rows))
    batch = dataclasses.replace(spread.packed(mesh, model.config, rows.segment_ids), dense=stage != "sparse")
    tokens, failed = flatten(rows.tokens, rows.segment_ids != 0, model.config.vocab_size)
    sequence, each = jnp.cumsum(batches.begins(rows.segment_ids)) - 1, []

    def predict(layers: Any, end: Any, streams: Streams, routed_by: Array, ahead: int) -> tuple[Array, Array]:
        def step(_: int, layer: Block, residual: Residual, picks: Any) -> Any:
            return queue.run(_layer(remat, recall), layer, (residual, routed_by, batch, sequence, picks))

        streams, own = spread.layer_by_layer(layers, streams, step)
        each.extend(own)
        targets = jnp.roll(tokens, -ahead), rows.predicting(ahead)
        return streams, _nats(mesh, end.hc_head, end.norm, model.head, streams, *targets)

    streams, nats = predict(model.layers, model, model._start(tokens), tokens, 1)
    sums = {"cross_entropy": jnp.where(failed.any(), jnp.nan, nats), "mtp": jnp.float32(0)}
    if mtp and model.mtp:
        ahead = following(tokens, rows.segment_ids)
        _, sums["mtp"] = predict([model.mtp[0]], model.mtp[0], model._mtp_start(streams, ahead), ahead, 2)
    return sums | _over_layers(each, ("indexer", "balance", *["recall", "recall_tokens"] * recall))


@functools.partial(jax.jit, static_argnums=1)
def _over_layers(each: list[Metrics], names: tuple[str, ...]) -> Metrics:
    sums = {name: sum((own[name] for own in each if name in own), jnp.float32(0)) for name in names}
    return sums | {"expert_load": jnp.stack([own["expert_load"] for own in each])}


def weighted(model: Model, rows: Rows, counts: Metrics, recipe: Recipe, stage: str, step: Any) -> tuple[Array, Metrics]:
    """What `rows` add to the loss of a batch that has `counts`."""
    sums = sums_of(model, rows, stage, recipe.remat, mtp=recipe.mtp_weight > 0)
    means = {name: sums[name] / jnp.maximum(count, 1) for name, count in counts.items()}
    total = means["cross_entropy"] + recipe._mtp_weight(step) * means["mtp"]
    for name, weight in (("indexer", recipe.indexer_weight), ("balance", recipe.balance_weight)):
        total += weight * means[name] if weight else 0
    total = means["indexer"] if stage == "warmup" else total
    return total, sums | means | {"loss": total}


def loss(
    model: Model,
    tokens: Any,
    segment_ids: Any = None,
    mask: Any = None,
    *,
    recipe: Recipe | None = None,
    stage: str = "sparse",
) -> tuple[Float32[Array, ""], Metrics]:
    """The training loss, and its parts: `cross_entropy`, `mtp`, `indexer` and `balance`, with the `expert_load`.

    `mask` is false at tokens that are not to be predicted, such as a prompt's. In the stages "dense" and "warmup"
    attention takes all compressed rows, and in "warmup" the loss is the indexer's alone.
    """
    rows = Rows.checked(model, tokens, segment_ids, mask)
    return weighted(model, rows, rows.counts(), recipe or Recipe(), stage, -1)


def evaluate(model: Model, tokens: Any, segment_ids: Any = None, mask: Any = None, *, stage: str = "sparse") -> Metrics:
    """The mean `cross_entropy` of `targets` tokens, the `expert_load`, and how much attention the indexers find.

    `recall` is the mean share of attention's mass on compressed rows that their picks hold, over the `recall_tokens`
    that have a choice. `recall_untrained` is that of random indexers, and `recall_recent` that of the latest rows.
    """
    rows = Rows.checked(model, tokens, segment_ids, mask)
    sums, targets = sums_of(model, rows, stage, remat=False, mtp=False, recall=True), rows.predicting(1).sum()
    recalls = jnp.broadcast_to(sums["recall"], 3) / jnp.maximum(sums["recall_tokens"], 1)
    return {
        "cross_entropy": sums["cross_entropy"] / jnp.maximum(targets, 1),
        "targets": targets,
        **dict(zip(("recall", "recall_untrained", "recall_recent"), recalls, strict=True)),
        "recall_tokens": sums["recall_tokens"],
        "expert_load": sums["expert_load"],
    }
