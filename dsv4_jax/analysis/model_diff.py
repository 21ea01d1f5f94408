"""Where two versions of a model part, op by op."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dsv4_jax.analysis.compare import Comparison, compare
from dsv4_jax.analysis.intermediates import one_sequence
from dsv4_jax.layers.attention import Attention
from dsv4_jax.layers.block import Block
from dsv4_jax.layers.moe import MoE
from dsv4_jax.model import Model, logits_of
from dsv4_jax.ops.attention import attention
from dsv4_jax.ops.mhc import Residual, Streams
from dsv4_jax.runtime.metadata import AttentionMetadata, single


class Row(NamedTuple):
    layer: int | None
    op: str
    comparison: Comparison

    def __repr__(self) -> str:
        return f"{self.op}{f' in layer {self.layer}' * (self.layer is not None)} {self.comparison}"


@dataclasses.dataclass(frozen=True, repr=False)
class Parting:
    rows: list[Row]
    """Each op, in the order in which they run. Both models' take the reference's inputs, so errors do not add up."""
    drift: list[float]
    """After each layer, the relative error of the streams when each model runs on its own."""

    @property
    def first(self) -> Row | None:
        return next((row for row in self.rows if not row.comparison), None)

    def __repr__(self) -> str:
        lines = [f"The first op that parts: {self.first}" if self.first else "No op parts."]
        lines += [f"{'' if layer is None else layer:>3} {op:<18} {result}" for layer, op, result in self.rows]
        return "\n".join([*lines, "Drift after each layer: " + ", ".join(f"{x:.2g}" for x in self.drift)])


def compare_models(model: Model, reference: Model, tokens: Any, **tolerance: float) -> Parting:
    """Runs one sequence through two backends or numerics modes of one model. `tolerance` is that of `compare`."""
    tokens, _ = one_sequence(model, one_sequence(reference, tokens)[0])
    if model.config != reference.config or model.config.use_index_cache:
        raise ValueError("the two models must have the same config, without use_index_cache")
    rows, drift, batch = [], [], single(model.config, len(tokens))

    def both(layer: int | None, op: str, activations: Any, *others: Any) -> Any:
        def run(m: Model) -> Any:
            own = jax.tree.map(lambda x: x if x.dtype == jnp.int32 else x.astype(m.spec.numerics.dtype), activations)
            return _run(op, m if layer is None else m.layers[layer], own, *others)

        want = run(reference)
        rows.append(Row(layer, op, compare(run(model), want, **tolerance, as_sets=True)))
        return want

    streams, own = both(None, "embedding", tokens), model._start(tokens)
    for i, (layer, other) in enumerate(zip(model.layers, reference.layers, strict=True)):
        streams = _through(functools.partial(both, i), (layer, other), streams, tokens, batch)
        own = layer(own, tokens)
        drift.append(compare(own, streams).error)
    both(None, "head", streams)
    return Parting(rows, drift)


def _through(
    both: Callable[..., Any], pair: tuple[Block, Block], streams: Streams, tokens: Array, batch: AttentionMetadata
) -> Any:
    attn = pair[1].attn
    if not all(isinstance(layer.attn, Attention) and isinstance(layer.ffn, MoE) for layer in pair):
        raise ValueError("a model with attention or an ffn of your own cannot be compared op by op")
    (_, x, mix), rotation = both("hyper_attn", streams), batch.rotations[attn.ratio > 0]
    qr = both("latent", x)
    q, sources = both("queries", qr, rotation), [batch.window.reach.into(both("window_rows", x, rotation))]
    if attn.compressor:
        sources.append(batch.groups[attn.ratio].reach.into(both("compressor", x, batch)))
    if attn.indexer:
        both("index_keys", x, batch)
        sources[1] = sources[1].pick(both("indexer", (x, qr), batch))
    y = both("output_projection", both("attention", (q, tuple(sources))), rotation)
    streams, x, mix = both("hyper_ffn", (streams, y), mix)
    y = both("experts", x, both("routing", x, tokens)) + both("shared_expert", x)
    return Residual(streams, (y.astype(x.dtype), mix)).settled()


_OPS: dict[str, Callable[..., Any]] = {
    "embedding": lambda m, tokens: m._start(tokens),
    "hyper_attn": lambda m, streams: m.hc_attn.step(Residual(streams), m.attn_norm),
    "latent": lambda m, x: m.attn.latent(x),
    "queries": lambda m, qr, rotation: m.attn.queries(qr, rotation),
    "window_rows": lambda m, x, rotation: m.attn.rows(x, rotation, m.spec.numerics.rows),
    "compressor": lambda m, x, batch: m.attn.compressor.extend(x, batch, None)[0].rows,
    "index_keys": lambda m, x, batch: m.attn.indexer.compressor.extend(x, batch, None)[0].rows,
    "indexer": lambda m, x, batch: m.attn._selected(m.attn.indexer(*x), batch.groups[4].reach.count),
    "attention": lambda m, x: attention(x[0], x[1], m.attn.attn_sink[...], m.spec.backend)[0],
    "output_projection": lambda m, o, rotation: m.attn.output(o, rotation),
    "hyper_ffn": lambda m, x, mix: m.hc_ffn.step(Residual(x[0], (x[1], mix)), m.ffn_norm),
    "routing": lambda m, x, tokens: _by_expert(m.ffn.gate(x, tokens)),
    "experts": lambda m, x, routing: m.ffn.experts(x, routing),
    "shared_expert": lambda m, x: m.ffn.shared_experts(x),
    "head": lambda m, streams: logits_of(m.hc_head, m.norm, m.head, streams),
}


def _by_expert(routing: Any) -> Any:
    return type(routing)(*jax.lax.sort((routing.experts, routing.weights)))


@functools.partial(jax.jit, static_argnums=0)
def _run(op: str, *args: Any) -> Any:
    return _OPS[op](*args)
