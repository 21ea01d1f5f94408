"""The benchmarks, at the released models' shapes, on random data."""

import functools
from collections.abc import Callable

from dsv4_jax.bench import attention, indexer, moe
from dsv4_jax.bench.measure import Workload

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "attention_prefill": functools.partial(attention.prefill, heads=64, picks=512),
    "attention_prefill_pro": functools.partial(attention.prefill, heads=128, picks=1024),
    "indexer_prefill": indexer.prefill,
    "indexer_decode": indexer.decode,
    "moe_prefill": functools.partial(moe.routed, tokens=8192),
    "moe_prefill_skewed": functools.partial(moe.routed, tokens=8192, skew=1.0),
    "moe_decode": functools.partial(moe.routed, tokens=16),
}
