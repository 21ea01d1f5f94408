"""The indexer's loss: how far its scores are from attention's own distribution over the compressed rows.

That distribution, the target, is p[s] ∝ Σₕ exp(logit[h, s] - lse[h]). The LSE is that of attention's whole softmax,
with the sliding window and the sink. All is computed for a chunk of tokens at a time, in the backward pass too.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from dsv4_jax.context.attention import AttentionContext
from dsv4_jax.context.block import Hidden, TopKIndices
from dsv4_jax.context.metadata import AttentionMetadata
from dsv4_jax.layers.block import Block
from dsv4_jax.layers.indexer import Indexer, QueryLatent
from dsv4_jax.ops.attention import Heads, norm_and_rope
from dsv4_jax.ops.common import einsum, map_chunks
from dsv4_jax.ops.indexer import UNSEEN, attention_shares
from dsv4_jax.ops.kv_view import KVView, row_numbers
from dsv4_jax.quant.rows import gather, whole

_CHUNK_VALUES = 1 << 26
"""The most values that one array of a chunk holds."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IndexerLossInputs:
    """What the loss needs to know of a layer's attention."""

    TAPS: ClassVar[frozenset[str]] = frozenset({"hyper_attn", "latent", "queries", "lse", "attended_kv"})

    x: Hidden
    latent: QueryLatent
    queries: Heads
    """Attention's, after their norm and RoPE."""
    lse: Float32[Array, "t heads"]
    compressed_kv: KVView
    """The compressed rows that attention took."""

    @staticmethod
    def of(block: Block, tapped: dict[str, Any], metadata: AttentionMetadata) -> "IndexerLossInputs":
        rotation = metadata.rotations[block.layer_spec.attention.rope]
        queries = norm_and_rope(tapped["queries"], rotation, block.spec.config.rms_norm_eps)
        _window, compressed_kv = tapped["attended_kv"]
        return IndexerLossInputs(tapped["hyper_attn"].x, tapped["latent"], queries, tapped["lse"], compressed_kv)


class Recall(NamedTuple):
    sums: Float32[Array, " ways"]
    """For each indexer, and then for picking the latest rows."""
    num_tokens: Int[Array, ""]


def divergence(indexer: Indexer, inputs: IndexerLossInputs, metadata: AttentionMetadata) -> Float32[Array, ""]:
    """Σₜ KL(p ‖ softmax of the index scores), over the rows that attention took. Only the indexer gets a gradient."""
    inputs = lax.stop_gradient(inputs)
    index = indexer.score_inputs(inputs.x, inputs.latent, AttentionContext(metadata))
    index_keys = whole(index.keys.rows).astype(jnp.float32)  # The type in which their gradient is summed.

    def of_chunk(rows: _ChunkRows, queries: Heads, lse: Array, index_queries: Array, weights: Array) -> Array:
        target = attention_shares(rows.attention_logits(queries, inputs.compressed_kv), lse, rows.visible)
        scores = (jax.nn.relu(rows.products(index_queries, index_keys)) * weights[:, :, None]).sum(axis=1)
        log_prediction = jax.nn.log_softmax(jnp.where(rows.visible, scores, UNSEEN))
        return (jax.scipy.special.xlogy(target, target) - target * log_prediction).sum(axis=1)

    _, heads, head_dim = inputs.queries.shape
    chunking = _Chunking(inputs.compressed_kv, indexer, max(heads, index.queries.shape[1]), head_dim)
    return chunking.map(of_chunk, inputs.queries, inputs.lse, index.queries, index.head_weights).sum()


def recall(indexers: Sequence[Indexer], inputs: IndexerLossInputs, metadata: AttentionMetadata) -> Recall:
    """Σₜ of the share of p, taken over all visible rows, that some picks hold.

    Only the tokens that have a choice count: those that see more rows than are picked.
    """
    all_kv = metadata.groups[indexers[0].compressor.compression].kv_range.view(inputs.compressed_kv.rows)
    ways = [indexer.forward(inputs.x, inputs.latent, AttentionContext(metadata)) for indexer in indexers]
    k = ways[0].shape[1]
    ways.append(all_kv.count[:, None] - 1 - jnp.arange(k))

    def of_chunk(
        rows: _ChunkRows, queries: Heads, lse: Array, start: Array, attended: Array | None, ways: list[TopKIndices]
    ) -> Float32[Array, "t ways"]:
        def is_picked(picks: TopKIndices) -> Bool[Array, "t n"]:
            columns = jnp.where(picks >= 0, start[:, None] + picks - rows.numbers[0], len(rows.numbers))
            return jnp.zeros_like(rows.visible).at[jnp.arange(len(picks))[:, None], columns].set(True, mode="drop")

        logits = rows.attention_logits(queries, all_kv)
        if attended is not None:  # The LSE lacks the rows that attention left out.
            left_out = jnp.where(is_picked(attended)[:, None], UNSEEN, logits)
            lse = jnp.logaddexp(lse, jax.nn.logsumexp(left_out, axis=2))
        target = attention_shares(logits, lse, rows.visible)
        return jnp.stack([target.sum(axis=1, where=is_picked(picks)) for picks in ways], axis=1)

    _, heads, head_dim = inputs.queries.shape
    chunking = _Chunking(all_kv, indexers[0], heads, head_dim)
    shares = chunking.map(of_chunk, inputs.queries, inputs.lse, all_kv.start, inputs.compressed_kv.picks, ways)
    has_choice = all_kv.count > k
    return Recall(shares.sum(axis=0, where=has_choice[:, None]), has_choice.sum())


class _ChunkRows(NamedTuple):
    """The compressed rows that a chunk of tokens sees."""

    numbers: Int[Array, "t n"] | Int[Array, " n"]
    """Each token's picks; or, without picks, one run of rows that holds those of all the tokens."""
    visible: Bool[Array, "t n"]

    def products(
        self, queries: Float[Array, "t heads d"], table: Float[Array, "rows d"]
    ) -> Float32[Array, "t heads n"]:
        subscripts = "thd,tnd->thn" if self.numbers.ndim == 2 else "thd,nd->thn"
        return einsum(subscripts, queries, gather(table, self.numbers).astype(queries.dtype))

    def attention_logits(self, queries: Heads, kv: KVView) -> Float32[Array, "t heads n"]:
        logits = self.products(queries, whole(kv.rows)) * queries.shape[2] ** -0.5
        return jnp.where(self.visible[:, None], logits, UNSEEN)


class _Chunking(NamedTuple):
    """Cuts the tokens that see `kv` into chunks whose arrays stay below `_CHUNK_VALUES`."""

    kv: KVView
    indexer: Indexer
    heads: int
    head_dim: int

    def map(self, function: Callable[..., Array], *per_token: Any) -> Array:
        """Calls `function(rows, *per_token)` on each chunk, and joins the results."""
        kv = self.kv
        if kv.picks is None:  # The run of rows grows with the chunk.
            chunk_size = min(2 * kv.width + 256, _CHUNK_VALUES // (self.heads * kv.width))
        else:
            chunk_size = _CHUNK_VALUES // (kv.width * max(self.heads, self.head_dim))

        def of_chunk(start: Array, count: Array, picks: Array | None, *per_token: Any) -> Array:
            return function(self._rows(start, count, picks), *per_token)

        return map_chunks(of_chunk, max(chunk_size, 1), kv.start, kv.count, kv.picks, *per_token)

    def _rows(self, start: Int[Array, " t"], count: Int[Array, " t"], picks: TopKIndices | None) -> _ChunkRows:
        if picks is not None:
            numbers = row_numbers(start, count, picks, self.kv.width)
            return _ChunkRows(numbers, numbers >= 0)
        table_size = len(self.kv.rows)
        first = jnp.where(count > 0, start, table_size).min()
        groups_in_chunk = len(start) // self.indexer.compressor.compression.ratio + 1
        numbers = first + jnp.arange(min(table_size, self.kv.width + groups_in_chunk))
        return _ChunkRows(numbers, (numbers >= start[:, None]) & (numbers < (start + count)[:, None]))
