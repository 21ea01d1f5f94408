"""Workloads of sparse attention."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from dsv4_jax.bench.measure import BF16_FLOPS, BYTES, Workload
from dsv4_jax.ops.attention import attention
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.quant.formats import FP8_ROWS
from dsv4_jax.quant.rows import Paged, Store

_WIDTH, _WINDOW, _COMPRESSED = 512, 128, 16384
_TOLERANCE = 6e-3  # Both sides round the probabilities and the output to bfloat16, by 2^-9 each.


def _picks(key: PRNGKeyArray, tokens: int, count: int, pool: int = _COMPRESSED) -> Int[Array, "tokens count"]:
    return jax.lax.top_k(jax.random.uniform(key, (tokens, pool)), count)[1]


def _paged(key: PRNGKeyArray, rows: int, page: int) -> Paged:
    store = Store.of(jax.random.normal(key, (rows, _WIDTH), jnp.bfloat16), FP8_ROWS, plain=64)
    return Paged(store, jax.random.permutation(key, rows // page), page)


def prefill(heads: int, picks: int, cached: bool = False, tokens: int = 4096, pool: int = _COMPRESSED) -> Workload:
    """Each token sees a full window, and rows of its own, drawn from the compressed ones without order."""
    keys = jax.random.split(jax.random.key(0), 5)
    q = jax.random.normal(keys[0], (tokens, heads, _WIDTH), jnp.bfloat16)
    recent = jax.random.normal(keys[1], (tokens + _WINDOW - 1, _WIDTH), jnp.bfloat16)
    older = _paged(keys[2], pool, 32) if cached else jax.random.normal(keys[2], (pool, _WIDTH), q.dtype)
    zeros = jnp.zeros(tokens, jnp.int32)
    window = KVView(recent, jnp.arange(tokens), zeros + _WINDOW, _WINDOW)
    compressed = KVView(older, zeros, zeros + picks, picks, _picks(keys[3], tokens, picks, pool))
    flops = 4 * tokens * heads * (_WINDOW + picks) * _WIDTH
    args = q, (window, compressed), jax.random.normal(keys[4], (heads,))
    return Workload(attention, args, flops / BF16_FLOPS, _TOLERANCE)


def train(pool: int = _COMPRESSED) -> Workload:
    """`prefill`, and the gradients of its output for the queries, the rows and the sink."""
    forward = prefill(heads=64, picks=512, pool=pool)

    def run(q: Array, sources: tuple[KVView, ...], sink: Array, d_out: Array, backend: str) -> tuple[Array, ...]:
        out, pull = jax.vjp(lambda *args: attention(*args, backend=backend)[0], q, sources, sink)
        d_q, d_sources, d_sink = pull(d_out)
        return out, d_q, *(keys.rows for keys in d_sources), d_sink

    d_out = jax.random.normal(jax.random.key(1), forward.args[0].shape, jnp.bfloat16)
    # The golden sums each row's 128 terms in bfloat16, rounding each time by up to 2^-8.
    return Workload(run, (*forward.args, d_out), 3.5 * forward.floor, 3e-2)


def decode(requests: int = 64, heads: int = 64, picks: int = 512) -> Workload:
    """One token of each request, from its own ring and its own pages."""
    keys, each = jax.random.split(jax.random.key(0), 5), jnp.arange(requests)
    q = jax.random.normal(keys[0], (requests, heads, _WIDTH), jnp.bfloat16)
    ring, pages = _paged(keys[1], requests * _WINDOW, 1), _paged(keys[2], requests * _COMPRESSED, 32)
    window = KVView(ring, each * _WINDOW, jnp.full(requests, _WINDOW), _WINDOW)
    compressed = KVView(pages, each * _COMPRESSED, jnp.full(requests, picks), picks, _picks(keys[3], requests, picks))
    size = requests * (584 * (_WINDOW + picks) + 4 * heads * _WIDTH)
    args = q, (window, compressed), jax.random.normal(keys[4], (heads,))
    return Workload(attention, args, size / BYTES, _TOLERANCE)
