"""The attention metadata of requests that have a KV cache: for prefill, decode and the verification of drafts."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from dsv4_jax.cache.kv_cache import PAGE, SPARE, ring_size
from dsv4_jax.config.config import Config
from dsv4_jax.config.layer_spec import Compression, compressions
from dsv4_jax.context.metadata import AttentionMetadata, GroupMetadata, KVRange, WindowMetadata
from dsv4_jax.context.positions import TokenPlaces, indices_of, rotation, rotations
from dsv4_jax.quant.rows import gather, slots


class RopeShift(NamedTuple):
    """From position `start` on, RoPE takes a token's position plus `offset`."""

    offset: Int[Array, " b"]
    start: Int[Array, " b"]

    def applied(self, positions: Int[Array, "..."], request: Int[Array, "..."]) -> Int[Array, "..."]:
        """Returns the positions that RoPE takes, given which request each token is of."""
        return jnp.maximum(positions + jnp.where(positions >= self.start[request], self.offset[request], 0), 0)


class Requests(NamedTuple):
    """What a run adds to each of its requests."""

    context_lens: Int[Array, " b"]
    """The tokens that the KV cache holds already."""
    query_lens: Int[Array, " b"]
    """The tokens that the run adds."""
    slots: Int[Array, " b"] | None = None
    """Which rings are the request's. None is its place in the batch."""
    shared_lens: Int[Array, " b"] | None = None
    """Its pages for so many tokens are a prefix that other requests share, and are not written."""
    rope_shift: RopeShift | None = None


class _Layout(NamedTuple):
    """Where the requests lie in the run, and in the page table."""

    request_of_token: Int[Array, " t"]
    query_starts: Int[Array, " b"]
    padded_query_len: int | None
    """The tokens of the run that each request has, if that is the same for all."""
    page_table: Int[Array, " pages"]
    page_starts: Int[Array, " b"]
    max_pages: int
    """Of one request."""


@functools.partial(jax.jit, static_argnames=("config", "length"))
def padded_metadata(
    config: Config, requests: Requests, length: int, page_table: Int[Array, "b pages"]
) -> AttentionMetadata:
    """For a run in which each request is padded to `length` tokens, and has its own row of the page table."""
    batch, max_pages = page_table.shape
    index = jnp.arange(batch, dtype=jnp.int32)
    layout = _Layout(
        request_of_token=jnp.repeat(index, length),
        query_starts=index * length,
        padded_query_len=length,
        page_table=page_table.ravel(),
        page_starts=index * max_pages,
        max_pages=max_pages,
    )
    return _metadata(config, requests, layout)


@functools.partial(jax.jit, static_argnames=("config", "num_tokens", "max_pages"))
def ragged_metadata(
    config: Config, requests: Requests, num_tokens: int, page_table: Int[Array, " pages"], max_pages: int
) -> AttentionMetadata:
    """For a run in which one request's tokens follow another's, as do the pages that each has filled by their end."""
    pages = -(-(requests.context_lens + requests.query_lens) // PAGE)
    query_starts = jnp.cumsum(requests.query_lens) - requests.query_lens
    layout = _Layout(
        request_of_token=_owners(query_starts, num_tokens),
        query_starts=query_starts,
        padded_query_len=None,
        page_table=page_table,
        page_starts=jnp.cumsum(pages) - pages,
        max_pages=max_pages,
    )
    return _metadata(config, requests, layout)


def _owners(starts: Int[Array, " b"], size: int) -> Int[Array, " size"]:
    """The request of each of `size` places, given where each request's places start."""
    return jnp.searchsorted(starts, jnp.arange(size), side="right", method="compare_all") - 1


def _metadata(config: Config, requests: Requests, layout: _Layout) -> AttentionMetadata:
    request = layout.request_of_token
    request_slots = jnp.arange(len(layout.query_starts)) if requests.slots is None else requests.slots
    run_offsets = jnp.arange(len(request), dtype=jnp.int32) - layout.query_starts[request]
    places = TokenPlaces(
        token_mask=run_offsets < requests.query_lens[request],
        positions=requests.context_lens[request] + run_offsets,
        run_offsets=run_offsets,
        request_slots=request_slots[request],
    )
    return AttentionMetadata(
        places.token_mask,
        places.positions,
        rotations(config, _rope_positions(places.positions, requests, layout)),
        _window(config.sliding_window, places, requests, request_slots, layout),
        {kind: _groups(config, kind, places, requests, layout) for kind in compressions(config)},
        layout.page_table,
    )


def _rope_positions(positions: Int[Array, " t"], requests: Requests, layout: _Layout) -> Int[Array, " t"]:
    if requests.rope_shift is None:
        return positions
    return requests.rope_shift.applied(positions, layout.request_of_token)


def _ring_slots(span: int, places: TokenPlaces, requests: Requests, layout: _Layout) -> Int[Array, " t"]:
    """Where each token goes in its request's ring. Tokens that later ones of the run would overwrite get -1."""
    size = ring_size(span)
    stays = places.token_mask & (places.run_offsets >= requests.query_lens[layout.request_of_token] - size)
    return jnp.where(stays, places.request_slots * size + places.positions % size, -1)


def _groups(
    config: Config, compression: Compression, places: TokenPlaces, requests: Requests, layout: _Layout
) -> GroupMetadata:
    """The table of compressed rows is the page table's rows."""
    ratio = compression.ratio
    rows_a_page = PAGE // ratio
    request = layout.request_of_token
    kv_range = KVRange(
        layout.page_starts[request] * rows_a_page, places.finished_groups(ratio), layout.max_pages * rows_a_page
    )

    batch = len(layout.query_starts)
    if layout.padded_query_len is None:
        max_groups = len(request) // ratio + batch
    else:
        max_groups = batch * -(-layout.padded_query_len // ratio)
    is_written = True if requests.shared_lens is None else places.positions >= requests.shared_lens[request]
    last_tokens = indices_of(places.ends_group(ratio) & is_written, max_groups)

    first_positions = _rope_positions(places.positions - (ratio - 1), requests, layout)
    new_rows = gather(kv_range.start + kv_range.count - 1, last_tokens, -1)
    return GroupMetadata(
        kv_range,
        places.group_members(last_tokens, compression),
        rotation(config, compression.rope, gather(first_positions, last_tokens)),
        page_slots=slots(layout.page_table, rows_a_page, new_rows),
        ring_slots=_ring_slots(compression.span, places, requests, layout),
    )


def _window(
    span: int, places: TokenPlaces, requests: Requests, request_slots: Int[Array, " b"], layout: _Layout
) -> WindowMetadata:
    """The table of window rows has, for each request, the `span - 1` rows before its tokens and then its tokens."""
    num_tokens = len(layout.request_of_token)
    request_index = jnp.arange(len(layout.query_starts))
    carried = span - 1
    num_rows = num_tokens + len(request_index) * carried
    if layout.padded_query_len is None:
        request_of_row = _owners(layout.query_starts + request_index * carried, num_rows)
    else:
        request_of_row = jnp.repeat(request_index, carried + layout.padded_query_len)

    token_of_row = jnp.arange(num_rows) - (request_of_row + 1) * carried
    query_start = layout.query_starts[request_of_row]
    position = requests.context_lens[request_of_row] + token_of_row - query_start
    row_sources = request_slots[request_of_row] * ring_size(span) + position % ring_size(span)
    fits_ring = layout.padded_query_len is not None and layout.padded_query_len <= SPARE
    if not fits_ring:
        from_run_or_ring = jnp.where(token_of_row >= query_start, token_of_row, num_tokens + row_sources)
        row_sources = jnp.where(position < 0, -1, from_run_or_ring)

    counts = places.window_counts(span)
    starts = jnp.arange(num_tokens, dtype=jnp.int32) + layout.request_of_token * carried + span - counts
    ring_slots = _ring_slots(span, places, requests, layout)
    return WindowMetadata(KVRange(starts, counts, span), row_sources, ring_slots, fits_ring)
