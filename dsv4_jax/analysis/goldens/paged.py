"""What the ops on the paged KV cache share: their requests' inputs, and the way from those to the model's own types."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dsv4_jax.analysis.conformance.arguments import check_range
from dsv4_jax.analysis.conformance.definition import Case, Definition, Inputs, Parameter, int32
from dsv4_jax.analysis.conformance.random_inputs import RandomInputs
from dsv4_jax.analysis.goldens import batches
from dsv4_jax.analysis.goldens.batches import Batch
from dsv4_jax.cache.kv_cache import PAGE
from dsv4_jax.config.config import Config
from dsv4_jax.context.metadata import AttentionMetadata
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import Format, Packed
from dsv4_jax.quant.rows import SCALES_PER_WORD, Paged, Store, gather
from dsv4_jax.runtime.cached_metadata import Requests, ragged_metadata

CacheRows = Packed | Float[Array, "places rows width"]
"""A part of the KV cache: rows by page, or by slot. It is packed if the mode has a format for it."""

LENGTHS = dict(context_lens=int32("requests"), query_lens=int32("requests", counts="tokens"))
SLOTS = dict(slots=int32("requests"))
PAGE_TABLE = dict(page_table=int32("requests table", indexes="pages"))


class OnPagedCache(Definition):
    """An op that takes the tokens of one request after another, and then padding."""

    has_gradient = False

    def draw_batch(self, batch: Batch, random: RandomInputs) -> Inputs:
        """Draws the inputs for these requests. All of the cache is random, whether it is valid or stale."""
        raise NotImplementedError

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        return self.draw_batch(batches.random_batch(self.config, random, tokens), random)

    @property
    def cases(self) -> Mapping[str, Case]:
        return batches.hard_cases(self.config, self.draw_batch)

    def cache_rows(self, axes: str, format: Format | None) -> Parameter:
        return Parameter(self.numerics.dtype, axes, format=format)

    def check_values(self, integers: Mapping[str, np.ndarray], lengths: Mapping[str, int]) -> None:
        ends = integers["context_lens"].astype(np.int64) + integers["query_lens"]
        check_range("context_lens", integers["context_lens"], 0, self.config.max_position_embeddings)
        check_range("context_lens + query_lens", ends, 0, self.config.max_position_embeddings)
        if integers["query_lens"].sum() > lengths["tokens"]:
            raise ValueError(
                f"query_lens sum to {integers['query_lens'].sum()}, and there are {lengths['tokens']} tokens"
            )
        if "slots" in integers:
            check_range("slots", integers["slots"], 0, lengths["slots"] - 1)
            if len(np.unique(integers["slots"])) < len(ends):
                raise ValueError("slots must differ, since each request needs a ring of its own")
        if "page_table" in integers:
            has_room = np.cumprod(integers["page_table"] >= 0, axis=1).sum(axis=1) * PAGE >= ends
            if not has_room.all():
                request = has_room.argmin()
                raise ValueError(f"page_table lacks a page for the {ends[request]} tokens of request {request}")


def one_layer(config: Config, ratio: int) -> Config:
    """The config of a model that has one layer of this ratio, so that metadata is built for that ratio and no other."""
    cut = config.first_layers(1)
    return dataclasses.replace(cut, compress_ratios=(ratio,), num_nextn_predict_layers=0)


def metadata_of(
    config: Config, ratio: int, tokens: int, requests: Requests, page_table: Int[Array, "requests width"] | None
) -> AttentionMetadata:
    """The engine's metadata for these requests. Without a page table it serves the sliding window alone."""
    if page_table is None:
        page_table = jnp.zeros((len(requests.query_lens), 1), jnp.int32)
    width = page_table.shape[1]
    is_filled = jnp.arange(width) * PAGE < (requests.context_lens + requests.query_lens)[:, None]
    (places,) = jnp.nonzero(is_filled.ravel(), size=is_filled.size, fill_value=-1)
    return ragged_metadata(one_layer(config, ratio), requests, tokens, gather(page_table.ravel(), places), width)


def to_store(rows: CacheRows, rotary: Float[Array, "places rows dims"] | None, dtype: jax.typing.DTypeLike) -> Store:
    """Joins rows, and the rotary dims that follow each, as the model holds them. No bit changes."""
    rows, rotary = jax.tree.map(lambda part: jax.lax.collapse(part, 0, 2), (rows, rotary))
    if not isinstance(rows, Packed):
        return Store.of(rows if rotary is None else jnp.concatenate([rows, rotary], axis=1))
    scales = jnp.pad(formats.exponents(rows.scales), ((0, 0), (0, -rows.scales.shape[1] % SCALES_PER_WORD)))
    return Store(rows.codes, scales, rotary, rows.format, dtype)


def from_store(store: Store, like: CacheRows) -> tuple[CacheRows, Float[Array, "places rows dims"] | None]:
    """Undoes `to_store`, given the rows that it took."""
    if isinstance(like, Packed):
        assert store.codes is not None and store.scales is not None
        parts = (Packed(store.codes, store.scales[:, : like.scales.shape[-1]], like.format), store.plain)
    else:
        assert store.plain is not None
        rows, rotary = jnp.split(store.plain, [like.shape[-1]], axis=1)
        parts = (rows, rotary if rotary.size else None)
    return jax.tree.map(lambda part: part.reshape(*like.shape[:2], -1), parts)


def compressed_rows(metadata: AttentionMetadata, pages: Store) -> KVView:
    """The rows of `pages` that each token sees, given the metadata of a layer that has a compressor."""
    ((compression, groups),) = metadata.groups.items()
    assert metadata.page_table is not None
    return groups.kv_range.view(Paged(pages, metadata.page_table, PAGE // compression.ratio))
