"""The benchmarks, at the released models' shapes, on random data."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from dsv4_jax.bench import (
    attention,
    batch_invariance,
    compressor,
    indexer,
    latency,
    linear,
    mhc,
    moe,
    serving,
    startup,
    training,
    whole,
)
from dsv4_jax.bench.measure import Workload

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "attention_prefill": functools.partial(attention.prefill, heads=64, picks=512),
    "attention_prefill_pro": functools.partial(attention.prefill, heads=128, picks=1024),
    "attention_chunk": functools.partial(attention.prefill, heads=64, picks=512, cached=True),
    "attention_decode": attention.decode,
    "attention_train": attention.train,
    "attention_train_4096_rows": functools.partial(attention.train, pool=4096),
    "indexer_prefill": indexer.prefill,
    "indexer_decode": indexer.decode,
    "moe_prefill": functools.partial(moe.routed, tokens=8192),
    "moe_prefill_skewed": functools.partial(moe.routed, tokens=8192, skew=1.0),
    "moe_decode": functools.partial(moe.routed, tokens=16),
    "linear_prefill": functools.partial(linear.queries, tokens=4096),
    "linear_decode": functools.partial(linear.queries, tokens=16),
    "compressor_prefill": compressor.prefill,
    "hyper_prefill": functools.partial(mhc.step, tokens=8192),
    "hyper_decode": functools.partial(mhc.step, tokens=16),
    "train_4_layers": training.gradients,
}


class OfModel(NamedTuple):
    run: Callable[..., dict[str, Any]]
    layers: int | None
    """None takes the whole config, and no weights."""
    checkpoint: str | None = None
    """What it runs on unless told otherwise. None is Flash with random weights."""
    profiled: bool = False


def _timed(run: Callable[..., dict[str, Any]], layers: int, **sizes: int) -> OfModel:
    return OfModel(functools.partial(run, **sizes), layers, profiled=True)


OF_MODELS = {
    "prefill_4_layers": _timed(latency.prefill, 4, tokens=4096),
    "decode_4_layers_b1": _timed(latency.decode, 4, requests=1, context=4096),
    "decode_4_layers_b16": _timed(latency.decode, 4, requests=16, context=4096),
    "prefill_16_layers": _timed(latency.prefill, 16, tokens=8192),
    "decode_16_layers_b1": _timed(latency.decode, 16, requests=1, context=8192),
    "decode_16_layers_b16": _timed(latency.decode, 16, requests=16, context=8192),
    "decode_16_layers_1m": _timed(latency.decode, 16, requests=1, context=1_048_000),
    "long_prompts": OfModel(latency.long_prompts, 4),
    "whole_generation": OfModel(whole.generation, None, profiled=True),
    "whole_lora": OfModel(whole.lora, None, profiled=True),
    "loading": OfModel(startup.loading, 2),
    "compiling": OfModel(startup.compiling, None),
    "engine": OfModel(serving.many_requests, 4),
    "speculation": OfModel(serving.speculation, 2**31, "demo"),
    "neighbours": OfModel(batch_invariance.neighbours, 1),
}
