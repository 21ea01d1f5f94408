"""The least time and memory that a whole model's work takes on an H100, from its shapes alone."""

from collections.abc import Sequence

import numpy as np

from dsv4_jax import _device
from dsv4_jax.bench.measure import BF16_FLOPS, BYTES_PER_SECOND, FP8_FLOPS
from dsv4_jax.config.config import Config
from dsv4_jax.config.layer_spec import AttentionSpec, layer_specs
from dsv4_jax.layers.block import Block
from dsv4_jax.model import Model
from dsv4_jax.training import parameters

MXFP4_BYTES = 1 / 2 + 1 / 32
"""The bytes of a value in MXFP4, with its share of a scale."""
_FP8_ROW_BYTES = 1 + 1 / 64
"""The same for the KV cache's FP8."""


def decode_seconds(model: Model, hit: Sequence[int]) -> float:
    """Returns the time to read the head, each layer's dense weights, and the `hit[i]` experts that layer i uses."""
    bytes_read = _device.bytes_of(model.head)
    for layer, experts_hit in zip(model.layers, hit, strict=True):
        tensors = parameters.values(layer, object)
        # Of a hash table, a token reads one row.
        bytes_read += sum(tensor.nbytes for name, tensor in tensors.items() if "tid2eid" not in name)
        bytes_read -= _device.bytes_of(layer.ffn.experts) * (1 - experts_hit / model.config.n_routed_experts)
    return bytes_read / BYTES_PER_SECOND


def prefill_seconds(model: Model, tokens: int) -> float:
    """Returns the time of a prompt's products, each at the rate of the type that the release multiplies in."""
    config = model.config
    return sum(
        tokens * _linears_seconds(layer, config) + _attention_seconds(attention, config, tokens)
        for layer, attention in zip(model.layers, _backbone_attention(config), strict=True)
    )


def cache_bytes(config: Config, tokens: int) -> int:
    """Returns what the maths needs of a KV cache for one sequence, packed as released.

    That is the window, the compressed rows, the indexer's keys, and the projections of unfinished groups.
    """
    nope_dims = config.head_dim - config.qk_rope_head_dim
    row_bytes = nope_dims * _FP8_ROW_BYTES + 2 * config.qk_rope_head_dim
    size = 0.0
    for attention in _backbone_attention(config):
        size += config.sliding_window * row_bytes
        compression = attention.compression
        if compression is None:
            continue
        key_dims = config.index_head_dim if attention.has_indexer else 0
        size += tokens // compression.ratio * (row_bytes + key_dims * MXFP4_BYTES)
        projected_dims = compression.series * (config.head_dim + key_dims)
        size += compression.span * projected_dims * 2 * 4  # A value and a gate, in float32.
    return round(size)


def _backbone_attention(config: Config) -> list[AttentionSpec]:
    return [layer.attention for layer in layer_specs(config)[: config.num_hidden_layers]]


def _linears_seconds(layer: Block, config: Config) -> float:
    """For one token."""
    seconds = 0.0
    for name, tensor in parameters.values(layer, object).items():
        if not name.endswith("weight"):
            continue
        if tensor.ndim == 3:  # A stack of routed experts.
            flops = 2 * config.num_experts_per_tok * config.hidden_size * config.moe_intermediate_size
            seconds += flops / FP8_FLOPS
        elif tensor.ndim == 2:
            multiplies_in_fp8 = tensor.itemsize == 1 and "wo_a" not in name  # The input of wo_a is not rounded.
            seconds += 2 * tensor.size / (FP8_FLOPS if multiplies_in_fp8 else BF16_FLOPS)
    return seconds


def _attention_seconds(attention: AttentionSpec, config: Config, tokens: int) -> float:
    """The two products of attention, and that of any indexer, for a whole prompt."""
    context = np.arange(1, tokens + 1)
    window = np.minimum(context, config.sliding_window)
    compressed = context // attention.ratio if attention.ratio else np.zeros_like(context)
    indexer_flops = 0
    if attention.has_indexer:
        indexer_flops = 2 * config.index_n_heads * config.index_head_dim * int(compressed.sum())
        compressed = np.minimum(compressed, config.index_topk)
    attention_flops = 4 * config.num_attention_heads * config.head_dim * int((window + compressed).sum())
    return attention_flops / BF16_FLOPS + indexer_flops / FP8_FLOPS
