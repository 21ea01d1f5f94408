"""Each op on plain arrays, with inputs to try it on: what a port to other hardware has to match."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dsv4_jax.analysis.op import Draw, Inputs, Op
from dsv4_jax.config.config import Config
from dsv4_jax.ops import attention, common, compressor, indexer, linear, mhc, moe, rope
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.ops.routing import Routing, route
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, FP8_ROWS, FP8_WEIGHTS, MXFP4, Packed
from dsv4_jax.runtime.metadata import single


def goldens(config: Config) -> dict[str, Op]:
    """Every op at the sizes of `config`, by name."""
    if not isinstance(config, Config):
        raise ValueError(f"config must be a Config, such as Config.preset('flash'), got {config!r:.80}")
    return {name: Op(name, config, *rest) for name, rest in _OPS.items()}


def _attention(c: Config, backend: str, q: Array, rows: Array, indices: Array, sink: Array) -> Any:
    """softmax(q·rows[indices] / √d, sink) · rows[indices], and the log of its denominator. Index -1 is no row."""
    zeros = jnp.zeros(len(q), jnp.int32)
    return attention.attention(q, (KVView(rows, zeros, zeros + len(rows), len(rows)).pick(indices),), sink, backend)


def _attention_inputs(c: Config, draw: Draw, t: int) -> Inputs:
    k, heads = c.sliding_window + c.index_topk, c.num_attention_heads
    indices = jnp.where(draw.wide(t, k) < 1.5, draw.distinct(t, k, 2 * k), -1)
    return dict(q=draw(t, heads, c.head_dim), rows=draw(2 * k, c.head_dim), indices=indices, sink=draw.wide(heads))


def _visible(keys: Array, visible: Array) -> KVView:
    return KVView(keys, jnp.zeros_like(visible), visible, len(keys))


def _index_scores(c: Config, backend: str, q: Array, weights: Array, keys: Array, visible: Array) -> Any:
    """Σₕ weights[h] · relu(q[h] · key) for each token's first `visible` keys, and -inf for the others."""
    return indexer.scores(q, weights, _visible(keys, visible))


def _indexer(c: Config, backend: str, q: Array, weights: Array, keys: Array, visible: Array) -> Any:
    """The places of the best index_scores, ascending, and then -1. Of equal scores the first wins."""
    return indexer.select(q, weights, _visible(keys, visible), min(c.index_topk, len(keys)), MXFP4, backend)


def _indexer_inputs(c: Config, draw: Draw, t: int) -> Inputs:
    count, heads, d = 4 * c.index_topk, c.index_n_heads, c.index_head_dim
    q, keys = draw(t, heads, d, format=MXFP4), draw(count, d, format=MXFP4)
    return dict(q=q, weights=draw(t, heads), keys=keys, visible=(jnp.arange(t) + 1) * count // t)


def _compressor(ratio: int, for_indexer: bool) -> tuple[Callable[..., Any], Callable[..., Inputs]]:
    def run(c: Config, backend: str, values: Array, gates: Array, ape: Array, weight: Array) -> Any:
        """A row for each finished group: Σ values · softmax(gates + ape), then norm, RoPE, any Hadamard, rounding."""
        groups = single(dataclasses.replace(c, compress_ratios=(ratio,) * c.num_hidden_layers), len(values)).groups[
            ratio
        ]
        style = compressor.RowOptions(for_indexer, MXFP4 if for_indexer else FP8_ROWS, c.rms_norm_eps)
        inputs = compressor.Inputs(values, gates, groups.members, ape, weight, groups.rotation)
        return compressor.compress(inputs, None, style, backend)[: len(values) // ratio]

    def inputs(c: Config, draw: Draw, t: int) -> Inputs:
        d = c.index_head_dim if for_indexer else c.head_dim
        width = 2 * d if ratio == 4 else d
        return dict(values=draw.wide(t, width), gates=draw.wide(t, width), ape=draw.wide(ratio, width), weight=draw(d))

    return run, inputs


def _routing(c: Config, backend: str, logits: Array, bias: Array) -> Any:
    """The experts with the best √softplus(logit) + bias, and their scores, scaled to a fixed sum."""
    return route(logits, bias, c.num_experts_per_tok, c.routed_scaling_factor, backend)


def _routing_inputs(c: Config, draw: Draw, t: int) -> Inputs:
    return dict(logits=draw.wide(t, c.n_routed_experts), bias=draw.wide(c.n_routed_experts) / 10)


def _moe(c: Config, backend: str, x: Array, experts: Array, weights: Array, w1: Any, w3: Any, w2: Any) -> Any:
    """Σ w2(weight · swiglu(w1 x, w3 x)) over each token's experts, with each linear's input rounded to FP8."""
    stacks, routing = moe.Experts(w1, w3, w2), Routing(experts, weights)
    return moe.routed_experts(x, routing, stacks, c.swiglu_limit, FP8_ACTIVATIONS, backend)


def _moe_inputs(c: Config, draw: Draw, t: int) -> Inputs:
    count, k, hidden, inner = c.n_routed_experts, c.num_experts_per_tok, c.hidden_size, c.moe_intermediate_size
    stack = functools.partial(draw.weight, count, format=MXFP4 if c.expert_dtype == "fp4" else FP8_WEIGHTS)
    routing = dict(experts=draw.distinct(t, k, count), weights=jax.nn.softmax(draw.wide(t, k)))
    return dict(x=draw(t, hidden), **routing, w1=stack(inner, hidden), w3=stack(inner, hidden), w2=stack(hidden, inner))


def _linear(c: Config, backend: str, x: Array, weight: Packed) -> Any:
    """x Wᵀ, with x rounded to FP8 in blocks of 128."""
    return linear.linear(x, weight, FP8_ACTIVATIONS, backend)


def _linear_inputs(c: Config, draw: Draw, t: int) -> Inputs:
    return dict(x=draw(t, c.hidden_size), weight=draw.weight(c.q_lora_rank, c.hidden_size))


def _grouped_linear(c: Config, backend: str, x: Array, weight: Packed) -> Any:
    """Each group of x, unrounded, through its own run of the weight's rows."""
    return linear.grouped_linear(x, weight, backend)


def _grouped_linear_inputs(c: Config, draw: Draw, t: int) -> Inputs:
    width = c.num_attention_heads * c.head_dim // c.o_groups
    return dict(x=draw(t, c.o_groups, width), weight=draw.weight(c.o_groups * c.o_lora_rank, width))


def _hyper(c: Config, backend: str, streams: Array, y: Array, mix: Array, gain: Array, **weights: Array) -> Any:
    """Adds y to the streams by `mix`, which is pre, post and comb. Gives them, the next normed input and its mix."""
    constants = mhc.Constants(c.hc_sinkhorn_iters, c.hc_eps, c.rms_norm_eps)
    residual = mhc.Residual(streams, (y, mhc.Mix(mix)))
    streams, x, following = mhc.step(residual, mhc.Weights(**weights), gain, constants, backend)
    return streams, x, following.numbers


def _hyper_inputs(c: Config, draw: Draw, t: int) -> Inputs:
    n, d = c.hc_mult, c.hidden_size
    weights = dict(fn=draw.wide(n * (n + 2), n * d) * (n * d) ** -0.5, base=draw.wide(n * (n + 2)), scale=draw.wide(3))
    mix = jax.nn.sigmoid(draw.wide(t, n * (n + 2)))
    return dict(streams=draw(t, n, d), y=draw(t, d), mix=mix, gain=draw(d), **weights)


def _rope(c: Config, backend: str, x: Float[Array, "t ... d"], positions: Array) -> Any:
    """x turned as in a layer without a compressor, and as in one with, which has another base and YaRN."""
    return tuple(rope.rotate(x, rope.Rotation.at(positions, rope.frequencies(c, kind))) for kind in (False, True))


def _rope_inputs(c: Config, draw: Draw, t: int) -> Inputs:
    return dict(x=draw(t, c.head_dim), positions=jnp.arange(t) * max(c.max_position_embeddings // t, 1))


def _hadamard(c: Config, backend: str, x: Array) -> Any:
    """The orthonormal Hadamard transform in Sylvester's order."""
    return rope.hadamard(x)


def _norm(c: Config, backend: str, x: Array, weight: Array) -> Any:
    """x / √(mean(x²) + eps) · weight"""
    return common.norm(x, weight, c.rms_norm_eps)


_OPS: dict[str, tuple[Any, ...]] = {
    "attention": (_attention, _attention_inputs),
    "index_scores": (_index_scores, _indexer_inputs, False),
    "indexer": (_indexer, _indexer_inputs),
    "compressor_4": _compressor(4, False),
    "compressor_128": _compressor(128, False),
    "index_compressor": _compressor(4, True),
    "routing": (_routing, _routing_inputs),
    "moe": (_moe, _moe_inputs),
    "linear": (_linear, _linear_inputs),
    "grouped_linear": (_grouped_linear, _grouped_linear_inputs),
    "hyper": (_hyper, _hyper_inputs),
    "rope": (_rope, _rope_inputs, False),
    "hadamard": (_hadamard, lambda c, draw, t: dict(x=draw(t, c.index_head_dim)), False),
    "norm": (_norm, lambda c, draw, t: dict(x=draw(t, c.hidden_size), weight=draw(c.hidden_size)), False),
}
