"""Workloads of the indexer."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from dsv4_jax.bench.measure import BYTES, FP8_FLOPS, Workload
from dsv4_jax.ops import indexer
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.quant.formats import MXFP4, fake_quantize
from dsv4_jax.quant.rows import Paged, Store

_HEADS, _WIDTH, _PICKS, _PAGE = 64, 128, 512, 32
_TOLERANCE = 2e-3  # A sum in another order can round a score at the threshold to the next bfloat16.


def _missed(got: Array, want: Array) -> float:
    """The share of the golden's picks that are missing."""
    return 1 - float(jax.vmap(jnp.isin)(want, got).mean())


def _workload(tokens: int, keys: KVView, floor: float) -> Workload:
    q = fake_quantize(jax.random.normal(jax.random.key(1), (tokens, _HEADS, _WIDTH), jnp.bfloat16), MXFP4)
    weights = jax.random.normal(jax.random.key(2), (tokens, _HEADS), jnp.bfloat16)
    run = functools.partial(indexer.select, k=_PICKS, format=MXFP4)
    return Workload(run, (q, weights, keys), floor, _TOLERANCE, _missed)


def _rows(count: int) -> Array:
    return fake_quantize(jax.random.normal(jax.random.key(0), (count, _WIDTH), jnp.bfloat16), MXFP4)


def prefill(tokens: int = 4096, count: int = 16384) -> Workload:
    zeros = jnp.zeros(tokens, jnp.int32)
    keys = KVView(_rows(count), zeros, zeros + count, count)
    return _workload(tokens, keys, 2 * tokens * count * _HEADS * _WIDTH / FP8_FLOPS)


def decode(requests: int = 16, count: int = 262144) -> Workload:
    table = jax.random.permutation(jax.random.key(3), requests * count // _PAGE)
    pages = Paged(Store.of(_rows(requests * count), MXFP4), table, _PAGE)
    keys = KVView(pages, jnp.arange(requests) * count, jnp.full(requests, count), count)
    return _workload(requests, keys, requests * count * 68 / BYTES)
