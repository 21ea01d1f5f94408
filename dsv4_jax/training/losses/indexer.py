"""How far an indexer is from attention's own distribution over the compressed rows.

`total` is attention's whole denominator, with the window and the sink. All of it is worked out for a chunk of tokens at
a time, backward too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from dsv4_jax.layers.attention import Attended
from dsv4_jax.layers.indexer import Indexer
from dsv4_jax.ops.common import einsum, map_chunks
from dsv4_jax.ops.indexer import UNSEEN, attention_shares
from dsv4_jax.ops.kv_view import KVView, row_numbers
from dsv4_jax.quant.rows import gather
from dsv4_jax.runtime.metadata import AttentionMetadata

_CHUNK_VALUES = 1 << 26


@dataclasses.dataclass(frozen=True)
class _View:
    """The rows that a chunk of tokens sees: each token's picks, or else one run that holds those of all."""

    rows: Int[Array, "... n"]
    seen: Bool[Array, "t n"]

    @staticmethod
    def of(keys: KVView, start: Array, count: Array, picks: Array | None) -> "_View":
        if picks is not None:
            rows = row_numbers(start, count, picks, keys.width)
            return _View(rows, rows >= 0)
        first = jnp.where(count > 0, start, len(keys.rows)).min()
        rows = first + jnp.arange(min(len(keys.rows), keys.width + len(start) // 4 + 1))
        return _View(rows, (rows >= start[:, None]) & (rows < (start + count)[:, None]))

    def products(self, q: Float[Array, "t heads d"], table: Any) -> Float32[Array, "t heads n"]:
        spec = "thd,tnd->thn" if self.rows.ndim == 2 else "thd,nd->thn"
        return einsum(spec, q, gather(table, self.rows).astype(q.dtype))

    def logits(self, q: Float[Array, "t heads d"], keys: KVView) -> Float32[Array, "t heads n"]:
        return jnp.where(self.seen[:, None], self.products(q, keys.rows) * q.shape[2] ** -0.5, UNSEEN)


def _chunked(function: Callable[..., Any], keys: KVView, heads: int, d: int, *args: Any) -> Any:
    """Calls `function(view, *args)` on chunks."""
    if keys.picks is None:  # A run grows with the chunk.
        most = min(2 * keys.width + 256, _CHUNK_VALUES // (heads * keys.width))
    else:
        most = _CHUNK_VALUES // (keys.width * max(heads, d))
    reach = keys.start, keys.count, keys.picks
    return map_chunks(lambda reach, *own: function(_View.of(keys, *reach), *own), max(most, 1), reach, *args)


def divergence(indexer: Indexer, attended: Attended, batch: AttentionMetadata) -> Float32[Array, ""]:
    """Σₜ KL(p ‖ softmax of the index scores), over the rows that attention took. Only the indexer gets a gradient."""
    x, qr, q, total, keys = lax.stop_gradient(attended)
    table = cast(Array, indexer.compressor.extend(x, batch, None)[0].rows)
    table = table.astype(jnp.float32)  # The type in which its gradient is summed.

    def of_chunk(view: _View, q: Array, total: Array, index_q: Array, weights: Array) -> Float32[Array, " t"]:
        p = attention_shares(view.logits(q, keys), total, view.seen)
        scores = (jax.nn.relu(view.products(index_q, table)) * weights[:, :, None]).sum(axis=1)
        guess = jax.nn.log_softmax(jnp.where(view.seen, scores, UNSEEN))
        return (jax.scipy.special.xlogy(p, p) - p * guess).sum(axis=1)

    index_q, weights = indexer.queries(x, qr, batch)
    return _chunked(of_chunk, keys, max(q.shape[1], index_q.shape[1]), q.shape[2], q, total, index_q, weights).sum()


def recall(
    indexers: list[Indexer], attended: Attended, batch: AttentionMetadata
) -> tuple[Float32[Array, " ways"], Array]:
    """Σₜ of the share of p, over all visible rows, that each indexer's picks hold, and then the most recent rows.

    Only tokens that see more rows than are picked count. Their number is the second result.
    """
    x, qr, q, total, taken = attended
    keys = batch.groups[4].reach.into(taken.rows)
    picks = [indexer.extend(x, qr, batch, None)[0] for indexer in indexers]
    k = picks[0].shape[1]
    picks.append(keys.count[:, None] - 1 - jnp.arange(k))

    def of_chunk(view: _View, q: Array, total: Array, start: Array, own: Array | None, picks: list[Array]) -> Array:
        def among(picks: Array) -> Bool[Array, "t n"]:
            places = jnp.where(picks >= 0, start[:, None] + picks - view.rows[0], len(view.rows))
            return jnp.zeros_like(view.seen).at[jnp.arange(len(q))[:, None], places].set(True, mode="drop")

        logits = view.logits(q, keys)
        if own is not None:  # The denominator lacks the rows that attention left out.
            total = jnp.logaddexp(total, jax.nn.logsumexp(jnp.where(among(own)[:, None], UNSEEN, logits), axis=2))
        p = attention_shares(logits, total, view.seen)
        return jnp.stack([p.sum(axis=1, where=among(way)) for way in picks], axis=1)

    held, counts = _chunked(of_chunk, keys, *q.shape[1:], q, total, keys.start, taken.picks, picks), keys.count > k
    return held.sum(axis=0, where=counts[:, None]), counts.sum()
