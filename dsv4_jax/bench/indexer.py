"""Workloads of the indexer: its scores and their top 512, in MXFP4."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dsv4_jax.bench.measure import BYTES_PER_SECOND, FP8_FLOPS, Workload
from dsv4_jax.ops import indexer
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.quant.formats import MXFP4, fake_quantize
from dsv4_jax.quant.rows import Paged, Store

_HEADS = 64
_HEAD_DIM = 128
_PICKS = 512
_KEYS_PER_PAGE = 32
_PACKED_KEY_BYTES = 68  # 128 codes of half a byte, and 4 scales.
_TOLERANCE = 2e-3  # A sum in another order can round a score at the threshold to the next bfloat16.


def prefill(tokens: int = 4096, count: int = 16384) -> Workload:
    """Returns `tokens` tokens that all see the same `count` keys. The floor is the products, in FP8."""
    keys = KVView(_random_keys(count), jnp.zeros(tokens, jnp.int32), jnp.full(tokens, count, jnp.int32), count)
    return _workload(tokens, keys, floor=2 * tokens * count * _HEADS * _HEAD_DIM / FP8_FLOPS)


def decode(requests: int = 16, count: int = 262144) -> Workload:
    """Returns one token of each request, which sees `count` paged keys of its own. The floor is reading them."""
    page_table = jax.random.permutation(jax.random.key(3), requests * count // _KEYS_PER_PAGE)
    pages = Paged(Store.of(_random_keys(requests * count), MXFP4), page_table, _KEYS_PER_PAGE)
    keys = KVView(pages, jnp.arange(requests) * count, jnp.full(requests, count), count)
    return _workload(requests, keys, floor=requests * count * _PACKED_KEY_BYTES / BYTES_PER_SECOND)


def _workload(tokens: int, keys: KVView, floor: float) -> Workload:
    q = fake_quantize(jax.random.normal(jax.random.key(1), (tokens, _HEADS, _HEAD_DIM), jnp.bfloat16), MXFP4)
    weights = jax.random.normal(jax.random.key(2), (tokens, _HEADS), jnp.bfloat16)
    run = functools.partial(indexer.select, k=_PICKS, format=MXFP4)
    return Workload(run, (q, weights, keys), floor, _TOLERANCE, error=_share_missed)


def _random_keys(count: int) -> Array:
    return fake_quantize(jax.random.normal(jax.random.key(0), (count, _HEAD_DIM), jnp.bfloat16), MXFP4)


def _share_missed(got: Array, want: Array) -> float:
    """The share of the golden's picks that the kernel lacks."""
    return 1 - float(jax.vmap(jnp.isin)(want, got).mean())
