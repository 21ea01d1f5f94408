"""Scores the compressed rows that a token sees, and picks the best."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from dsv4_jax.ops import dispatch
from dsv4_jax.ops.common import einsum, map_chunks, map_tokens
from dsv4_jax.ops.kv_view import KVView, row_numbers
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import TENSOR
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, MXFP4, Format, as_stored, powers, quantize
from dsv4_jax.quant.rows import Paged, gather, take, whole

UNSEEN = -1e30
SCORE_BYTES = 1 << 29
"""The most that the kernels' scores take at a time."""

Queries = Float[Array, "t heads d"]
Weights = Float[Array, "t heads"]


def _token_scores(keys: KVView, q: Array, weights: Array, start: Array, count: Array) -> Float[Array, " width"]:
    def against(k: Array) -> Array:
        logits = jax.nn.relu(einsum("kd,hd->kh", k, q))
        return (logits * weights.astype(jnp.float32)).sum(axis=1).astype(q.dtype)

    if len(keys.rows) == keys.width:  # Tokens share one table, which saves gathering it for each.
        scores = jnp.roll(against(whole(keys.rows)), -start)
    else:
        scores = against(take(keys.rows, row_numbers(start, count, None, keys.width)))
    return jnp.where(jnp.arange(keys.width) < count, scores, -jnp.inf)


@jax.jit
def scores(q: Queries, weights: Weights, keys: KVView) -> Float[Array, "t width"]:
    """Σₕ weights[h] · relu(q[h] · k), in the type of q; -inf for keys that the token does not see."""
    score = functools.partial(_token_scores, keys)
    return map_tokens(score, keys.width * q.shape[2], q, weights, keys.start, keys.count)


@functools.partial(jax.jit, static_argnames="k")
def top_k(scores: Float[Array, "... n"], k: int) -> Int[Array, "... k"]:
    """The places of the k best scores above -inf, ascending, and then -1. Of equal scores the first wins."""
    n, scores = scores.shape[-1], as_stored(scores)
    best, places = lax.top_k(jnp.where(scores == 0, 0, scores), k)  # top_k ranks -0 below 0.
    places = jnp.sort(jnp.where(best > -jnp.inf, places, n), axis=-1)
    return jnp.where(places < n, places, -1)


@functools.partial(jax.jit, static_argnames="k")
def golden(q: Queries, weights: Weights, keys: KVView, k: int) -> Int[Array, "t k"]:
    """`top_k` of `scores`, without ever holding all scores."""

    def select(*token: Array) -> Array:
        return top_k(_token_scores(keys, *token), k)

    return map_tokens(select, keys.width * q.shape[2], q, weights, keys.start, keys.count)


def unsupported_reason(q: Queries, k: int) -> str | None:
    _, heads, width = q.shape
    if q.dtype != jnp.bfloat16:
        return f"the kernel takes bfloat16, not {q.dtype}"
    if heads > 64 or width != 128 or k > 4096:
        return f"the kernel takes up to 64 heads of width 128 and 4096 picks, not {heads} of width {width} and {k}"
    return None


def reads_pages(keys: KVView) -> bool:
    """With up to 8 tokens a request, each token reads the packed pages. More share a widened copy of them."""
    return isinstance(keys.rows, Paged) and len(keys.start) * keys.width <= 8 * len(keys.rows)


def _as_fp8(x: Float[Array, "... d"], format: Format) -> tuple[Array, Array]:
    """E4M3 and one scale a row. Of MXFP4 rows, exact for blocks whose scale is within 2^13 of the row's largest."""
    if format == FP8_ACTIVATIONS:
        packed = quantize(x, format)
        return packed.codes, powers(packed.scales[..., 0])
    x = x.astype(jnp.float32)
    exponent = jnp.maximum(lax.bitcast_convert_type(jnp.abs(x).max(axis=-1), jnp.uint32) >> 23, 9) - 8
    down, up = (powers(e.astype(jnp.uint8)) for e in (254 - exponent, exponent))
    return (x * down[..., None]).astype(jnp.float8_e4m3fn), up


def kernel(q: Queries, weights: Weights, keys: KVView, k: int, format: Format | None) -> Int[Array, "t k"]:
    from pallas_kernels.indexer import paged, scoring, shared, top_k

    rows, width, spare = keys.rows, top_k.padded_width(keys.width), scoring.HEADS - q.shape[1]
    q, weights = jnp.pad(q, ((0, 0), (0, spare), (0, 0))), jnp.pad(weights.astype(jnp.float32), ((0, 0), (0, spare)))
    if format is None or format.fnuz:
        score, tables = shared.shared_scores, (whole(rows), jnp.ones(len(rows), jnp.float32))
    elif format == MXFP4 and isinstance(rows, Paged) and reads_pages(keys):
        assert rows.page == scoring.PAGE
        score, tables = paged.paged_scores, (rows.store.codes, rows.store.scales, rows.table)
    else:
        q, scales = _as_fp8(q, format)
        weights *= scales
        if format == FP8_ACTIVATIONS and isinstance(rows, Paged):
            exponents = gather(cast(Array, rows.store.scales).reshape(-1, rows.page, 4), rows.table)[..., 0]
            score = functools.partial(shared.shared_scores, page_table=rows.table, far_apart=reads_pages(keys))
            tables = rows.store.codes, powers(exponents.ravel())
        else:
            score, tables = shared.shared_scores, _as_fp8(whole(rows), format)

    def select(q: Array, weights: Array, start: Array, count: Array) -> Array:
        return top_k.top_k(cast(Any, score)(q, weights, *tables, start, count, width), count, k)

    ranges = keys.start.astype(jnp.int32), keys.count.astype(jnp.int32)
    return map_chunks(select, max(1, SCORE_BYTES // (2 * width)), q, weights, *ranges)


@functools.cache
def _kernel_for(format: Format | None) -> Callable[..., Any]:
    return functools.partial(kernel, format=format)


def select(
    q: Queries, weights: Weights, keys: KVView, k: int, format: Format | None, backend: str
) -> Int[Array, "t k"]:
    """The k best keys of each token. `q` and the keys are rounded to `format` already."""
    return dispatch.run(
        "indexer", backend, unsupported_reason(q, k), _kernel_for(format), golden, q, weights, keys, k=k
    )


def attention_shares(
    logits: Float32[Array, "t heads n"], total: Float32[Array, "t heads"], seen: Bool[Array, "t n"]
) -> Float32[Array, "t n"]:
    """What the indexer learns to predict: p[s] ∝ Σₕ exp(logits[h, s] - total[h]), over the rows that are `seen`.

    The peak is taken out, as a head may give the compressed rows next to nothing.
    """
    logs = jnp.where(seen[:, None], logits, UNSEEN) - total[:, :, None]
    mass = jnp.exp(logs - collectives.pmax(logs.max(axis=(1, 2), keepdims=True), TENSOR)).sum(axis=1)
    mass = collectives.psum(mass, TENSOR)
    return jnp.where(seen, mass / mass.sum(axis=1, keepdims=True), 0)
