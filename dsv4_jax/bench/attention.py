"""Workloads of sparse attention, as in a CSA layer: a full sliding window, and picks among the compressed rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from dsv4_jax.bench.measure import BF16_FLOPS, BYTES_PER_SECOND, Workload
from dsv4_jax.ops.attention import attention
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.quant.formats import FP8_ROWS
from dsv4_jax.quant.rows import Paged, Store

_HEAD_DIM = 512
_ROTARY_DIMS = 64
_WINDOW = 128
_COMPRESSED_ROWS = 16384
_ROWS_PER_PAGE = 32
_PACKED_ROW_BYTES = 584  # 448 codes, 64 rotary dims in bfloat16, and 8 bytes for the scales.
_TOLERANCE = 6e-3  # Both sides round the probabilities and the output to bfloat16, by 2^-9 each.


def prefill(heads: int, picks: int, cached: bool = False, tokens: int = 4096, pool: int = _COMPRESSED_ROWS) -> Workload:
    """Makes the attention of one long prompt.

    Args:
        heads: The number of query heads.
        picks: The compressed rows that each token attends to. They are drawn for each token apart, in no order.
        cached: Whether the compressed rows lie in FP8 pages, as for a chunk of a prompt.
        tokens: The prompt's length.
        pool: How many compressed rows there are.

    Returns:
        The workload, whose floor is its products.
    """
    q_key, window_key, compressed_key, picks_key, sink_key = jax.random.split(jax.random.key(0), 5)
    q = jax.random.normal(q_key, (tokens, heads, _HEAD_DIM), jnp.bfloat16)
    sink = jax.random.normal(sink_key, (heads,))

    window_rows = _plain_rows(window_key, tokens + _WINDOW - 1)
    window = KVView(window_rows, jnp.arange(tokens), jnp.full(tokens, _WINDOW, jnp.int32), _WINDOW)
    compressed = KVView(
        _paged_rows(compressed_key, pool, _ROWS_PER_PAGE) if cached else _plain_rows(compressed_key, pool),
        start=jnp.zeros(tokens, jnp.int32),
        count=jnp.full(tokens, picks, jnp.int32),
        width=picks,
        picks=_random_picks(picks_key, tokens, picks, pool),
    )
    flops = 4 * tokens * heads * (_WINDOW + picks) * _HEAD_DIM
    return Workload(attention, (q, (window, compressed), sink), flops / BF16_FLOPS, _TOLERANCE)


def train(pool: int = _COMPRESSED_ROWS) -> Workload:
    """Returns `prefill` among `pool` compressed rows, with the gradients for the queries, the rows and the sink."""
    forward = prefill(heads=64, picks=512, pool=pool)

    def run(q: Array, sources: tuple[KVView, ...], sink: Array, d_out: Array, backend: str) -> tuple[Array, ...]:
        out, pullback = jax.vjp(lambda *args: attention(*args, backend=backend)[0], q, sources, sink)
        d_q, d_sources, d_sink = pullback(d_out)
        return out, d_q, *(source.rows for source in d_sources), d_sink

    d_out = jax.random.normal(jax.random.key(1), forward.args[0].shape, jnp.bfloat16)
    floor = 3.5 * forward.floor  # The backward pass has five products, beside the forward pass's two.
    tolerance = 3e-2  # The golden sums each row's 128 terms in bfloat16, rounding each time by up to 2^-8.
    return Workload(run, (*forward.args, d_out), floor, tolerance)


def decode(requests: int = 64, heads: int = 64, picks: int = 512) -> Workload:
    """Returns one token of each request, which reads its own part of the FP8 cache. The floor is those bytes."""
    q_key, window_key, compressed_key, picks_key, sink_key = jax.random.split(jax.random.key(0), 5)
    q = jax.random.normal(q_key, (requests, heads, _HEAD_DIM), jnp.bfloat16)
    sink = jax.random.normal(sink_key, (heads,))

    ring = _paged_rows(window_key, requests * _WINDOW, rows_per_page=1)
    window = KVView(ring, jnp.arange(requests) * _WINDOW, jnp.full(requests, _WINDOW), _WINDOW)
    compressed = KVView(
        _paged_rows(compressed_key, requests * _COMPRESSED_ROWS, _ROWS_PER_PAGE),
        start=jnp.arange(requests) * _COMPRESSED_ROWS,
        count=jnp.full(requests, picks),
        width=picks,
        picks=_random_picks(picks_key, requests, picks, _COMPRESSED_ROWS),
    )
    bytes_moved = requests * (_WINDOW + picks) * _PACKED_ROW_BYTES + 2 * q.nbytes  # The output is as large as q.
    return Workload(attention, (q, (window, compressed), sink), bytes_moved / BYTES_PER_SECOND, _TOLERANCE)


def _random_picks(key: PRNGKeyArray, tokens: int, picks: int, pool: int) -> Int[Array, "tokens picks"]:
    _, places = jax.lax.top_k(jax.random.uniform(key, (tokens, pool)), picks)
    return places


def _plain_rows(key: PRNGKeyArray, rows: int) -> Array:
    return jax.random.normal(key, (rows, _HEAD_DIM), jnp.bfloat16)


def _paged_rows(key: PRNGKeyArray, rows: int, rows_per_page: int) -> Paged:
    """Rows in FP8, in pages that lie in no order."""
    store = Store.of(_plain_rows(key, rows), FP8_ROWS, plain=_ROTARY_DIMS)
    return Paged(store, jax.random.permutation(key, rows // rows_per_page), rows_per_page)
