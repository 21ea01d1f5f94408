"""A forward pass that also gives what its layers worked out on the way."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int

from dsv4_jax import _checks
from dsv4_jax.layers.attention import Attention, checked_picks
from dsv4_jax.layers.block import Block, Notes
from dsv4_jax.layers.compressor import Compressor
from dsv4_jax.layers.moe import MoE
from dsv4_jax.model import Model, flatten, logits_of
from dsv4_jax.ops import compressor
from dsv4_jax.ops.attention import attention
from dsv4_jax.ops.common import einsum, map_tokens
from dsv4_jax.ops.indexer import attention_shares
from dsv4_jax.ops.mhc import Residual
from dsv4_jax.quant.formats import Format, fake_quantize
from dsv4_jax.quant.numerics import RELEASE
from dsv4_jax.quant.rows import whole
from dsv4_jax.runtime import spread
from dsv4_jax.runtime.metadata import AttentionMetadata, single

NAMES = (
    "gates",
    "index_scores",
    "index_target",
    "picks",
    "attention_mass",
    "routing",
    "hyper",
    "quantization_error",
    "streams",
)
Seen = dict[int, dict[str, Any]]


def inspect(
    model: Model,
    tokens: Any,
    names: str | Iterable[str] | None = None,
    layers: Iterable[int] | None = None,
    *,
    picks: Mapping[int, Any] | None = None,
) -> tuple[Float32[Array, "t vocab"], Seen]:
    """The logits of one sequence, and `seen[layer][name]`. Only what is asked for is computed.

    Args:
        names: any of "gates", "index_scores", "index_target", "picks", "attention_mass", "routing", "hyper",
            "quantization_error" and "streams". The default is all. A layer leaves out what it does not have.
        layers: the default is all.
        picks: for some layers of ratio 4, the groups [T, k] that each token attends to in place of its indexer's.
    """
    tokens, failed = one_sequence(model, tokens)
    names = NAMES if names is None else [names] if isinstance(names, str) else list(names)
    for name in names:
        _checks.one_of("each of names", name, NAMES)
    count, batch = len(model.layers), single(model.config, len(tokens))
    layers = range(count) if layers is None else [_checks.integer("each of layers", i, 0, count - 1) for i in layers]
    given = {i: [checked_picks(f"picks[{i}]", own, len(tokens))] for i, own in (picks or {}).items()}
    for i in given:
        _checks.one_of("a layer of picks", i, [i for i, layer in enumerate(model.layers) if layer.indexer])

    def run(i: int, layer: Block, residual: Residual, picks: Any) -> Any:
        residual, _, notes = layer.extend(residual, tokens, [batch], None, given.get(i, picks))
        return (residual, notes.picks), i in layers and _probed(tuple(names), layer, notes, residual, tokens, batch)

    streams, seen = spread.layer_by_layer(model.layers, model._start(tokens), run)
    logits = jax.jit(logits_of)(model.hc_head, model.norm, model.head, streams)
    return jnp.where(failed, jnp.nan, logits), {i: seen[i] for i in sorted(layers)}


def one_sequence(model: Model, tokens: Any) -> tuple[Int[Array, " t"], Bool[Array, " 1"]]:
    if not isinstance(model, Model) or model.spec.mesh is not None:
        raise ValueError("expected a Model on one device: load its first layers without a mesh")
    tokens = _checks.integers("tokens", tokens, ("length",))
    model._check_vocabulary(tokens, True)
    return flatten(tokens[None], True, model.config.vocab_size)


@functools.partial(jax.jit, static_argnums=0)
def _probed(
    names: tuple[str, ...], layer: Block, notes: Notes, residual: Residual, tokens: Array, batch: AttentionMetadata
) -> dict[str, Any]:
    probes = {"hyper": lambda: dict(zip(("attn", "ffn"), notes.mixes, strict=True)), "streams": residual.settled}
    if isinstance(layer.ffn, MoE):
        probes["routing"] = lambda: layer.ffn.gate(notes.routed, tokens)
    if isinstance(layer.attn, Attention):
        probes |= _of_attention(layer.attn, notes, batch)
    return {name: probes[name]() for name in names if name in probes}


def _of_attention(attn: Attention, notes: Notes, batch: AttentionMetadata) -> dict[str, Callable[[], Any]]:
    x, picks, pooling, indexer = notes.attending, notes.picks and notes.picks[0], attn.compressor, attn.indexer
    probes: dict[str, Callable[[], Any]] = {
        "attention_mass": lambda: _mass(attn, x, batch, picks),
        "quantization_error": lambda: _rounding_errors(attn, notes, batch),
    }
    if pooling:
        probes["gates"] = lambda: compressor.members(pooling.inputs(x, batch), None)[1][: len(x) // attn.ratio].mean(2)
    if indexer:
        probes |= {"picks": lambda: picks, "index_scores": lambda: indexer.scores(x, attn.latent(x))}
        probes["index_target"] = lambda: _target(attn, x, batch)
    return probes


def _mass(attn: Attention, x: Array, batch: AttentionMetadata, picks: Any) -> Float32[Array, "t heads 3"]:
    """On the sink, the window and the compressed rows: a softmax of the logs of each one's share of the denominator."""
    qr, sink = attn.latent(x), attn.attn_sink[...]
    q, (sources, _) = attn.queries(qr, batch.rotations[attn.ratio > 0]), attn.sources(x, qr, batch, None, picks)
    logs = [attention(q, (keys,), jnp.full_like(sink, -1e30), "xla")[1] for keys in sources]
    logs += [jnp.float32(-jnp.inf)] * (2 - len(sources))
    return jax.nn.softmax(jnp.stack(jnp.broadcast_arrays(sink, *logs), axis=-1))


def _target(attn: Attention, x: Array, batch: AttentionMetadata) -> Float32[Array, "t groups"]:
    """How attention would share its mass among the groups if it took them all, which the indexer learns to predict."""
    qr, dense = attn.latent(x), dataclasses.replace(batch, dense=True)
    q, (sources, _) = attn.queries(qr, batch.rotations[True]), attn.sources(x, qr, dense, None)
    rows, (_, total) = whole(sources[1].rows)[: len(x) // 4], attention(q, sources, attn.attn_sink[...], "xla")

    def of_token(q: Array, total: Array, count: Array) -> Array:
        logits, seen = einsum("hd,nd->hn", q, rows) * q.shape[1] ** -0.5, jnp.arange(len(rows)) < count
        return attention_shares(logits[None], total[None], seen[None])[0] if len(rows) else logits[0]

    return map_tokens(of_token, q.shape[1] * max(len(rows), 1), q, total, sources[1].count)


def _rounding_errors(attn: Attention, notes: Notes, batch: AttentionMetadata) -> dict[str, Float32[Array, ""]]:
    """Relative, in the L2 norm. Where the model's numerics do not round, it is what the release's formats would do."""
    x, own, rotary = notes.attending, attn.spec.numerics, attn.spec.config.qk_rope_head_dim
    inputs, rows, index = own.inputs or RELEASE.inputs, own.rows or RELEASE.rows, own.index or RELEASE.index

    def error(x: Float[Array, "... d"], format: Format | None, plain: int = 0) -> Float32[Array, ""]:
        x = x.astype(jnp.float32)
        rounded = x[..., : x.shape[-1] - plain]
        return jnp.linalg.norm(fake_quantize(rounded, format) - rounded) / jnp.maximum(jnp.linalg.norm(x), 1e-30)

    def pooled(module: Compressor) -> Array:
        return compressor.golden(
            module.inputs(x, batch), None, compressor.RowOptions(module.for_indexer, None, module.norm.eps)
        )

    errors = {"attention input": error(x, inputs), "experts' input": error(notes.routed, inputs)}
    errors["window rows"] = error(attn.rows(x, batch.rotations[attn.ratio > 0], None), rows, rotary)
    if attn.compressor:
        errors["compressed rows"] = error(pooled(attn.compressor), rows, rotary)
    if attn.indexer:
        errors["index queries"] = error(attn.indexer.rows(attn.latent(x), batch, None), index)
        errors["index keys"] = error(pooled(attn.indexer.compressor), index)
    return errors
