"""Each op on plain arrays, with inputs to try it on: what a port to other hardware has to match.

Random inputs from N(0, 1) would pass many wrong ports: every block would have the same scale, and neither the sink nor
the clamp would matter. So each op's inputs are drawn to make its details count.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsv4_jax.analysis import real_ranges
from dsv4_jax.analysis.op import Definition, Inputs, Op, Parameter
from dsv4_jax.analysis.random_inputs import RandomInputs
from dsv4_jax.config import layer_spec
from dsv4_jax.config.config import Config
from dsv4_jax.ops import attention, common, compressor, indexer, linear, mhc, moe, rope, routing
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, FP8_ROWS, FP8_WEIGHTS, MXFP4, Packed

_RELEASED_RATIOS = (4, 128)

_bfloat16 = functools.partial(Parameter, jnp.bfloat16)
_float32 = functools.partial(Parameter, jnp.float32)
_int32 = functools.partial(Parameter, jnp.int32)
_weight = functools.partial(Parameter, jnp.bfloat16, may_be_packed=True)


def goldens(config: Config) -> dict[str, Op]:
    """Gives every op on its own, to check a port against.

    Args:
        config: The sizes of the ops, such as `Config.preset("flash")`.

    Returns:
        The ops by name. There is a compressor for the ratios 4 and 128, and for any other that the config has.

    Example:
        >>> op = goldens(Config.preset("flash"))["norm"]
        >>> inputs = op.inputs(tokens=16)
        >>> bool(dsv4.compare(my_norm(**inputs), op.golden(**inputs)))
        True
    """
    if not isinstance(config, Config):
        raise ValueError(f"config must be a Config, such as Config.preset('flash'), got {config!r:.80}")
    ratios = sorted({*_RELEASED_RATIOS, *config.compress_ratios} - {0})
    definitions = {
        "attention": _ATTENTION,
        "index_scores": _INDEX_SCORES,
        "indexer": _INDEXER,
        **{f"compressor_{ratio}": _compressor(ratio, for_indexer=False) for ratio in ratios},
        "index_compressor": _compressor(layer_spec.CSA_RATIO, for_indexer=True),
        "routing": _ROUTING,
        "moe": _MOE,
        "linear": _LINEAR,
        "grouped_linear": _GROUPED_LINEAR,
        "hyper": _HYPER,
        "rope": _ROPE,
        "hadamard": _HADAMARD,
        "norm": _NORM,
    }
    return {name: Op(name, config, definition) for name, definition in definitions.items()}


# Attention.


def _attention(config: Config, backend: str, q: Array, rows: Array, indices: Array, sink: Array) -> attention.Result:
    """softmax(q·rows[indices] / √d, sink) · rows[indices], and the log of its denominator. Index -1 is no row."""
    all_rows = _first_rows(rows, jnp.full(len(q), len(rows), jnp.int32))
    return attention.attention(q, (all_rows.pick(indices),), sink, backend)


def _first_rows(rows: Array, count: Array) -> KVView:
    return KVView(rows, jnp.zeros_like(count), count, len(rows))


def _draw_attention(config: Config, random: RandomInputs, tokens: int) -> Inputs:
    k = config.sliding_window + config.index_topk
    is_picked = random.float32(tokens, k) < 1.5  # About one index in 15 is -1.
    return dict(
        q=random.bfloat16(tokens, config.num_attention_heads, config.head_dim),
        rows=random.bfloat16(2 * k, config.head_dim),
        indices=jnp.where(is_picked, random.distinct(tokens, k, among=2 * k), -1),
        sink=math.log(k) + random.float32(config.num_attention_heads),  # It weighs about as much as all rows together.
    )


_ATTENTION = Definition(
    _attention,
    _draw_attention,
    dict(
        q=_bfloat16("tokens heads d"),
        rows=_bfloat16("rows d"),
        indices=_int32("tokens k", indexes="rows"),
        sink=_float32("heads"),
    ),
)


# The indexer.


def _index_scores(config: Config, backend: str, q: Array, weights: Array, keys: Array, visible: Array) -> Array:
    """Σₕ weights[h] · relu(q[h] · key) for each token's first `visible` keys, and -inf for the others."""
    return indexer.scores(q, weights, _first_rows(keys, visible))


def _indexer(config: Config, backend: str, q: Array, weights: Array, keys: Array, visible: Array) -> Array:
    """The places of the best index_scores, ascending, and then -1. Of equal scores the first wins."""
    k = min(config.index_topk, len(keys))
    return indexer.select(q, weights, _first_rows(keys, visible), k, MXFP4, backend)


def _draw_indexer(config: Config, random: RandomInputs, tokens: int) -> Inputs:
    heads = config.index_n_heads
    key_count = 4 * config.index_topk

    def in_mxfp4(rows: int) -> Array:
        return random.packed(rows, config.index_head_dim, format=MXFP4, std=1).dequantize(jnp.bfloat16)

    return dict(
        q=in_mxfp4(tokens * heads).reshape(tokens, heads, -1),
        weights=random.bfloat16(tokens, heads),
        keys=in_mxfp4(key_count),
        # From fewer than are picked up to all. NumPy computes this, as the product can pass 2^31.
        visible=jnp.asarray(np.arange(1, tokens + 1) * key_count // tokens, jnp.int32),
    )


_INDEXER_PARAMETERS = dict(
    q=_bfloat16("tokens heads d"),
    weights=_bfloat16("tokens heads"),
    keys=_bfloat16("keys d"),
    visible=_int32("tokens", counts="keys"),
)
_INDEX_SCORES = Definition(_index_scores, _draw_indexer, _INDEXER_PARAMETERS, has_kernel=False)
_INDEXER = Definition(_indexer, _draw_indexer, _INDEXER_PARAMETERS)


# The compressors.


@functools.cache  # So that jit knows the functions again.
def _compressor(ratio: int, for_indexer: bool) -> Definition:
    compression = layer_spec.attention_spec(ratio).compression
    assert compression is not None
    series = compression.series
    span = compression.span

    def run(config: Config, backend: str, values: Array, gates: Array, ape: Array, weight: Array) -> Array:
        """A row for each finished group: Σ values · softmax(gates + ape), then norm, RoPE, any Hadamard, rounding."""
        if ape.shape != (ratio, series * len(weight)):
            raise ValueError(f"ape must have shape {[ratio, series * len(weight)]}, got {list(ape.shape)}")
        groups = len(values) // ratio
        if groups == 0:
            return jnp.zeros((0, len(weight)), weight.dtype)
        first_tokens = jnp.arange(groups, dtype=jnp.int32) * ratio
        members = first_tokens[:, None] + jnp.arange(ratio - span, ratio, dtype=jnp.int32)
        rotation = rope.Rotation.at(first_tokens, rope.frequencies(config, compressed=True))
        inputs = compressor.Inputs(values, gates, jnp.maximum(members, -1), ape, weight, rotation)
        options = compressor.RowOptions(for_indexer, MXFP4 if for_indexer else FP8_ROWS, config.rms_norm_eps)
        return compressor.compress(inputs, None, options, backend)

    def draw(config: Config, random: RandomInputs, tokens: int) -> Inputs:
        d = config.index_head_dim if for_indexer else config.head_dim
        return dict(
            values=random.float32(tokens, series * d),
            gates=random.float32(tokens, series * d),
            ape=random.float32(ratio, series * d),
            weight=random.bfloat16(d),
        )

    parameters = dict(
        values=_float32("tokens width"),
        gates=_float32("tokens width"),
        ape=_float32("ratio width"),
        weight=_bfloat16("d"),
    )
    return Definition(run, draw, parameters, has_kernel=ratio in _RELEASED_RATIOS)


# The MoE.


def _routing(config: Config, backend: str, logits: Array, bias: Array) -> routing.Routing:
    """The experts with the best √softplus(logit) + bias, and their scores, scaled to a fixed sum."""
    return routing.route(logits, bias, config.num_experts_per_tok, config.routed_scaling_factor, backend)


def _draw_routing(config: Config, random: RandomInputs, tokens: int) -> Inputs:
    return dict(
        logits=random.float32(tokens, config.n_routed_experts),
        bias=jnp.asarray(real_ranges.router_bias(random.numpy, config.n_routed_experts)),
    )


_ROUTING = Definition(_routing, _draw_routing, dict(logits=_float32("tokens experts"), bias=_float32("experts")))


def _moe(
    config: Config, backend: str, x: Array, experts: Array, weights: Array, w1: Packed, w3: Packed, w2: Packed
) -> Array:
    """Σ w2(weight · swiglu(w1 x, w3 x)) over each token's experts, with each linear's input rounded to FP8."""
    chosen = routing.Routing(experts, weights)
    return moe.routed_experts(x, chosen, moe.Experts(w1, w3, w2), config.swiglu_limit, FP8_ACTIVATIONS, backend)


def _draw_moe(config: Config, random: RandomInputs, tokens: int) -> Inputs:
    count = config.n_routed_experts
    k = config.num_experts_per_tok
    hidden = config.hidden_size
    inner = config.moe_intermediate_size
    stack = functools.partial(random.packed, count, format=MXFP4 if config.expert_dtype == "fp4" else FP8_WEIGHTS)
    gain = config.swiglu_limit / 2 or 1  # The clamp is then two standard deviations out, where a few percent reach it.
    return dict(
        x=random.bfloat16(tokens, hidden),
        experts=random.distinct(tokens, k, among=count),
        weights=jax.nn.softmax(random.float32(tokens, k)),
        w1=stack(inner, hidden, std=gain * hidden**-0.5),
        w3=stack(inner, hidden, std=gain * hidden**-0.5),
        w2=stack(hidden, inner, std=gain**-2 * inner**-0.5),
    )


_MOE = Definition(
    _moe,
    _draw_moe,
    dict(
        x=_bfloat16("tokens hidden"),
        experts=_int32("tokens k", indexes="experts"),
        weights=_float32("tokens k"),
        w1=_weight("experts inner hidden"),
        w3=_weight("experts inner hidden"),
        w2=_weight("experts hidden inner"),
    ),
)


# The linears.


def _linear(config: Config, backend: str, x: Array, weight: Packed) -> Array:
    """x Wᵀ, with x rounded to FP8 in blocks of 128."""
    return linear.linear(x, weight, FP8_ACTIVATIONS, backend)


def _draw_linear(config: Config, random: RandomInputs, tokens: int) -> Inputs:
    # A power-of-two scale changes no rounding until values underflow. So every other block of x is 2^16 times smaller,
    # which E4M3 cannot span under one scale, and the weight's columns make up for it, so that all blocks count.
    width = config.hidden_size
    is_small = np.arange(width) // FP8_ACTIVATIONS.block[0] % 2 == 1
    sizes = np.where(is_small, 2.0**-8, 2.0**8).astype(np.float32)
    return dict(
        x=(random.bfloat16(tokens, width) * sizes).astype(jnp.bfloat16),
        weight=random.packed(config.q_lora_rank, width, format=FP8_WEIGHTS, std=width**-0.5, column_gains=1 / sizes),
    )


_LINEAR = Definition(_linear, _draw_linear, dict(x=_bfloat16("... in"), weight=_weight("out in")))


def _grouped_linear(config: Config, backend: str, x: Array, weight: Packed) -> Array:
    """Each group of x, unrounded, through its own run of the weight's rows."""
    return linear.grouped_linear(x, weight, backend)


def _draw_grouped_linear(config: Config, random: RandomInputs, tokens: int) -> Inputs:
    width = config.num_attention_heads * config.head_dim // config.o_groups
    return dict(
        x=random.bfloat16(tokens, config.o_groups, width),
        weight=random.packed(config.o_groups * config.o_lora_rank, width, format=FP8_WEIGHTS, std=width**-0.5),
    )


_GROUPED_LINEAR = Definition(
    _grouped_linear, _draw_grouped_linear, dict(x=_bfloat16("tokens groups in"), weight=_weight("out in"))
)


# mHC.


def _hyper(
    config: Config, backend: str, streams: Array, y: Array, mix: Array, gain: Array, **weights: Array
) -> tuple[Array, Array, Array]:
    """Adds y to the streams by `mix`, which is pre, post and comb. Gives them, the next normed input and its mix."""
    constants = mhc.Constants(config.hc_sinkhorn_iters, config.hc_eps, config.rms_norm_eps)
    residual = mhc.Residual(streams, pending=(y, mhc.Mix(mix)))
    step = mhc.step(residual, mhc.Weights(**weights), gain, constants, backend)
    return step.streams, step.x, step.mix.numbers


def _draw_hyper(config: Config, random: RandomInputs, tokens: int) -> Inputs:
    n = config.hc_mult
    d = config.hidden_size
    mix_width = 2 * n + n * n
    return dict(
        streams=random.bfloat16(tokens, n, d),
        y=random.bfloat16(tokens, d),
        mix=jax.nn.sigmoid(random.float32(tokens, mix_width)),
        gain=random.bfloat16(d),
        fn=random.float32(mix_width, n * d) * (n * d) ** -0.5,
        base=jnp.asarray(real_ranges.hc_base(random.numpy, n)),
        scale=jnp.asarray(real_ranges.hc_scale(random.numpy)),
    )


_HYPER = Definition(
    _hyper,
    _draw_hyper,
    dict(
        streams=_bfloat16("tokens n d"),
        y=_bfloat16("tokens d"),
        mix=_float32("tokens 2n+n²"),
        gain=_bfloat16("d"),
        fn=_float32("2n+n² n·d"),
        base=_float32("2n+n²"),
        scale=_float32("parts"),
    ),
)


# The ops that have no kernel of their own.


def _rope(config: Config, backend: str, x: Array, positions: Array) -> tuple[Array, Array]:
    """x rotated as in a layer without a compressor, and as in one with, which has another base and YaRN."""
    plain = rope.Rotation.at(positions, rope.frequencies(config, compressed=False))
    with_yarn = rope.Rotation.at(positions, rope.frequencies(config, compressed=True))
    return rope.rotate(x, plain), rope.rotate(x, with_yarn)


def _draw_rope(config: Config, random: RandomInputs, tokens: int) -> Inputs:
    stride = max(config.max_position_embeddings // tokens, 1)  # YaRN and float32's rounding show only far out.
    return dict(x=random.bfloat16(tokens, config.head_dim), positions=jnp.arange(tokens) * stride)


_ROPE = Definition(_rope, _draw_rope, dict(x=_bfloat16("tokens ... d"), positions=_int32("tokens")), has_kernel=False)


def _hadamard(config: Config, backend: str, x: Array) -> Array:
    """The orthonormal Hadamard transform in Sylvester's order."""
    if x.shape[-1].bit_count() != 1:
        raise ValueError(f"the width of x must be a power of two, got {x.shape[-1]}")
    return rope.hadamard(x)


def _draw_hadamard(config: Config, random: RandomInputs, tokens: int) -> Inputs:
    return dict(x=random.bfloat16(tokens, config.index_head_dim))


_HADAMARD = Definition(_hadamard, _draw_hadamard, dict(x=_bfloat16("... d")), has_kernel=False)


def _norm(config: Config, backend: str, x: Array, weight: Array) -> Array:
    """x / √(mean(x²) + eps) · weight"""
    return common.norm(x, weight, config.rms_norm_eps)


def _draw_norm(config: Config, random: RandomInputs, tokens: int) -> Inputs:
    # The rows have three sizes in turn. In the smallest, eps counts.
    sizes = np.resize(np.array([math.sqrt(config.rms_norm_eps), 1, 256], np.float32), (tokens, 1))
    return dict(
        x=(random.bfloat16(tokens, config.hidden_size) * sizes).astype(jnp.bfloat16),
        weight=random.bfloat16(config.hidden_size),
    )


_NORM = Definition(_norm, _draw_norm, dict(x=_bfloat16("... d"), weight=_bfloat16("d")), has_kernel=False)
