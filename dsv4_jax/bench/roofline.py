"""The least time and memory that a whole model's work takes, from its shapes."""

from collections.abc import Sequence

import numpy as np

from dsv4_jax import _device
from dsv4_jax.bench.measure import BF16_FLOPS, BYTES, FP8_FLOPS
from dsv4_jax.cache.kv_cache import group_span
from dsv4_jax.config.config import Config
from dsv4_jax.model import Model
from dsv4_jax.training import parameters


def decode_seconds(model: Model, hit: Sequence[int]) -> float:
    """Reading the head, each layer's own weights, and the experts that were hit."""
    size = _device.bytes_of(model.head)
    for layer, count in zip(model.layers, hit, strict=True):
        size += sum(x.nbytes for name, x in parameters.values(layer, object).items() if "tid2eid" not in name)
        size -= _device.bytes_of(layer.ffn.experts) * (1 - count / model.config.n_routed_experts)
    return size / BYTES


def prefill_seconds(model: Model, tokens: int) -> float:
    """The products, each at the rate of the type that the release multiplies in."""
    c, seconds, seen = model.config, 0.0, np.arange(1, tokens + 1)
    for layer, ratio in zip(model.layers, c.compress_ratios, strict=False):
        for name, x in parameters.values(layer, object).items():
            if x.ndim == 3 and name.endswith("weight"):
                seconds += 2 * tokens * c.num_experts_per_tok * c.hidden_size * c.moe_intermediate_size / FP8_FLOPS
            elif x.ndim == 2 and name.endswith("weight"):
                seconds += 2 * tokens * x.size / (FP8_FLOPS if x.itemsize == 1 and "wo_a" not in name else BF16_FLOPS)
        groups = seen // ratio if ratio else 0 * seen
        rows = np.minimum(seen, c.sliding_window) + (np.minimum(groups, c.index_topk) if ratio == 4 else groups)
        seconds += 4 * c.num_attention_heads * c.head_dim * int(rows.sum()) / BF16_FLOPS
        seconds += 2 * c.index_n_heads * c.index_head_dim * int(groups.sum()) * (ratio == 4) / FP8_FLOPS
    return seconds


def cache_bytes(c: Config, tokens: int) -> int:
    """Packed as released: the window, the compressed rows, the indexer's keys, and the unfinished groups."""
    packed = c.head_dim - c.qk_rope_head_dim
    row, key, size = packed * 65 / 64 + 2 * c.qk_rope_head_dim, c.index_head_dim * 17 / 32, 0.0
    for ratio in c.compress_ratios[: c.num_hidden_layers]:
        size += c.sliding_window * row
        if ratio:
            size += tokens // ratio * (row + key * (ratio == 4))
            size += 8 * group_span(ratio) ** 2 // ratio * (c.head_dim + c.index_head_dim * (ratio == 4))
    return round(size)
