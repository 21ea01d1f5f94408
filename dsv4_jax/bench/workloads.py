"""The benchmarks, at the released models' shapes, on random data."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from dsv4_jax.bench import attention, compressor, hyper, indexer, linear, moe, neighbours, serving, training
from dsv4_jax.bench.measure import Workload
from dsv4_jax.model.model import Model

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "attention_prefill": functools.partial(attention.prefill, heads=64, picks=512),
    "attention_prefill_pro": functools.partial(attention.prefill, heads=128, picks=1024),
    "attention_chunk": functools.partial(attention.prefill, heads=64, picks=512, cached=True),
    "attention_decode": attention.decode,
    "attention_train": attention.train,
    "indexer_prefill": indexer.prefill,
    "indexer_decode": indexer.decode,
    "moe_prefill": functools.partial(moe.routed, tokens=8192),
    "moe_prefill_skewed": functools.partial(moe.routed, tokens=8192, skew=1.0),
    "moe_decode": functools.partial(moe.routed, tokens=16),
    "linear_prefill": functools.partial(linear.queries, tokens=4096),
    "linear_decode": functools.partial(linear.queries, tokens=16),
    "compressor_prefill": compressor.prefill,
    "hyper_prefill": functools.partial(hyper.step, tokens=8192),
    "hyper_decode": functools.partial(hyper.step, tokens=16),
    "train_4_layers": training.gradients,
}


class OfModel(NamedTuple):
    run: Callable[[Model], dict[str, Any]]
    layers: int
    checkpoint: str | None = None
    """What it runs on unless told otherwise. None is Flash with random weights."""


OF_MODELS = {
    "engine": OfModel(serving.many_requests, 4),
    "speculation": OfModel(serving.speculation, 2**31, "demo"),
    "neighbours": OfModel(neighbours.neighbours, 1),
}
