"""A batch as one flat run of tokens, with all that depends on the batch alone worked out once.

Training, prefill and decode differ only here: in which rows are carried in from before the run, and in where
the run's own rows are kept.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dsv4_jax.cache.kv_cache import PAGE, SPARE, group_span
from dsv4_jax.config.config import Config
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.ops.rope import Rotation, frequencies
from dsv4_jax.parallel import collectives
from dsv4_jax.quant.rows import Rows, gather, slots


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVRange:
    """The run of rows that each token sees in some table."""

    start: Int[Array, " t"]
    count: Int[Array, " t"]
    width: int = dataclasses.field(metadata={"static": True})

    def into(self, rows: Rows) -> KVView:
        return KVView(rows, self.start, self.count, self.width)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    reach: KVRange
    source: Int[Array, " rows"] | None = None
    """With a cache: the table that `reach` refers to, as rows of the run followed by the ring."""
    ring_slot: Int[Array, " t"] | None = None
    in_ring: bool = dataclasses.field(default=False, metadata={"static": True})
    """The run fits the ring's spare places. It is written first, and `source` numbers the ring's rows alone."""


class Groups(NamedTuple):
    """The groups that the run finishes at one ratio, and then spare ones up to a fixed number."""

    reach: KVRange
    members: Int[Array, "groups span"]
    """Rows of the run followed by the ring; -1 for none."""
    rotation: Rotation
    page_slot: Int[Array, " groups"] | None = None
    ring_slot: Int[Array, " t"] | None = None
    made_at: Int[Array, " rows"] | None = None
    """If devices share the groups: where each row of the table is, among those of one device after another."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionMetadata:
    real: Bool[Array, " t"]
    """False for padding."""
    positions: Int[Array, " t"]
    """In each token's sequence."""
    rotations: dict[bool, Rotation]
    """For layers without a compressor and for those with one."""
    window: Window
    groups: dict[int, Groups]
    """By ratio."""
    table: Int[Array, " pages"] | None = None
    """With a cache: the pages of one request after another."""
    dense: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether attention takes all compressed rows and asks no indexer, as early in training."""
    split: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    """The axes of the mesh over which the run is split, of which this is one device's share."""

    def reached(self, x: Float[Array, "t d"], span: int) -> Float[Array, "rows d"]:
        """The rows of the run that windows or groups of `span` tokens refer to, given this device's."""
        if not self.split:
            return x
        if self.window.ring_slot is not None:
            return collectives.all_gather(x, *self.split)[: len(self.window.ring_slot)]
        return jnp.concatenate([collectives.preceding_rows(x, span - 1, *self.split), x])


class Spans(NamedTuple):
    """What a run adds to each of its requests: `new` tokens after the `past` that the cache holds."""

    past: Int[Array, " b"]
    new: Int[Array, " b"]
    slot: Int[Array, " b"] | None = None
    """Which rings are the request's. None is its place in the batch."""
    shared: Int[Array, " b"] | None = None
    """Its pages for so many tokens are others' too, and are not written."""
    rope_offset: tuple[Int[Array, " b"], Int[Array, " b"]] | None = None
    """From the second number's position on, the first is added to rotary positions."""


class _Tokens(NamedTuple):
    real: Bool[Array, " t"]
    position: Int[Array, " t"]
    """In the token's sequence."""
    offset: Int[Array, " t"]
    """The tokens of that sequence that come before it in this run."""
    slot: Int[Array, " t"]


def begins(segment_ids: Int[Array, "b s"]) -> Bool[Array, "b s"]:
    """Where a sequence, or a run of padding, begins."""
    return (jnp.arange(segment_ids.shape[1]) == 0) | (segment_ids != jnp.roll(segment_ids, 1, axis=1))


@functools.partial(jax.jit, static_argnames="config")
def packed(config: Config, segment_ids: Int[Array, "b s"]) -> AttentionMetadata:
    """Whole sequences: each run of equal ids in a row is one, and 0 is padding."""
    length, ids = segment_ids.shape[1], segment_ids.ravel()
    index = jnp.arange(len(ids), dtype=jnp.int32)
    position = index - lax.cummax(jnp.where(begins(segment_ids).ravel(), index, 0))
    tokens = _Tokens(ids != 0, position, position, index // length)

    groups = {}
    for ratio in _ratios(config):
        ends, count = _ends(tokens, ratio), _finished(tokens, ratio)
        start = (jnp.cumsum(ends) - ends)[index - position]
        last = _last_tokens(ends, len(segment_ids) * max(length // ratio, 1))
        reach = KVRange(start, count, max(length // ratio, 1))
        groups[ratio] = _groups(config, tokens, position - (ratio - 1), ratio, last, reach)
    seen = _in_window(config, tokens)
    window = Window(KVRange(index + 1 - seen, seen, min(config.sliding_window, length)))
    return AttentionMetadata(tokens.real, position, _rotations(config, position), window, groups)


def single(config: Config, length: int) -> AttentionMetadata:
    return packed(config, jnp.ones((1, length), jnp.int32))


@functools.partial(jax.jit, static_argnames=("config", "length"))
def in_rows(config: Config, spans: Spans, length: int, table: Int[Array, "b pages"]) -> AttentionMetadata:
    """Each request has `length` places of the run, and a row of the table."""
    pages, each = table.shape[1], jnp.arange(len(table), dtype=jnp.int32)
    return _continued(
        config, spans, jnp.repeat(each, length), each * length, table.ravel(), each * pages, pages, length
    )


@functools.partial(jax.jit, static_argnames=("config", "tokens", "most_pages"))
def ragged(
    config: Config, spans: Spans, tokens: int, table: Int[Array, " pages"], most_pages: int
) -> AttentionMetadata:
    """One request's tokens follow another's, and in the table so do the pages that each has filled by their end."""
    pages = -(-(spans.past + spans.new) // PAGE)
    first, first_page = jnp.cumsum(spans.new) - spans.new, jnp.cumsum(pages) - pages
    return _continued(config, spans, _owners(first, tokens), first, table, first_page, most_pages, None)


def _owners(first: Int[Array, " b"], places: int) -> Int[Array, " places"]:
    return jnp.searchsorted(first, jnp.arange(places), side="right", method="compare_all") - 1


def _continued(
    config: Config,
    spans: Spans,
    request: Int[Array, " t"],
    first: Int[Array, " b"],
    table: Int[Array, " pages"],
    first_page: Int[Array, " b"],
    most_pages: int,
    length: int | None,
) -> AttentionMetadata:
    (past, new), each, index = spans[:2], jnp.arange(len(first)), jnp.arange(len(request), dtype=jnp.int32)
    slot, offset = each if spans.slot is None else spans.slot, index - first[request]
    tokens = _Tokens(offset < new[request], past[request] + offset, offset, slot[request])

    def rotary(position: Int[Array, " t"]) -> Int[Array, " t"]:
        if spans.rope_offset is None:
            return position
        by, start = (x[request] for x in spans.rope_offset)
        return jnp.maximum(position + jnp.where(position >= start, by, 0), 0)

    def ring_slot(span: int) -> Int[Array, " t"]:
        size = span + SPARE
        stays = tokens.real & (offset >= new[request] - size)
        return jnp.where(stays, tokens.slot * size + tokens.position % size, -1)

    groups, writes = {}, True if spans.shared is None else tokens.position >= spans.shared[request]
    for ratio in _ratios(config):
        page = PAGE // ratio
        reach = KVRange(first_page[request] * page, _finished(tokens, ratio), most_pages * page)
        most = len(request) // ratio + len(first) if length is None else len(first) * -(-length // ratio)
        last = _last_tokens(_ends(tokens, ratio) & writes, most)
        groups[ratio] = _groups(config, tokens, rotary(tokens.position - (ratio - 1)), ratio, last, reach)._replace(
            page_slot=slots(table, page, gather(reach.start + reach.count - 1, last, -1)),
            ring_slot=ring_slot(group_span(ratio)),
        )

    # The window's table has, for each request, the rows that it carries in and then its places of the run.
    span, seen, in_ring = config.sliding_window, _in_window(config, tokens), length is not None and length <= SPARE
    places, size = len(request) + len(first) * (span - 1), span + SPARE
    owner = _owners(first + each * (span - 1), places) if length is None else jnp.repeat(each, span - 1 + length)
    in_run = jnp.arange(places) - (owner + 1) * (span - 1)
    position = past[owner] + in_run - first[owner]
    source = slot[owner] * size + position % size
    if not in_ring:
        source = jnp.where(position < 0, -1, jnp.where(in_run >= first[owner], in_run, len(request) + source))
    reach = KVRange(index + request * (span - 1) + span - seen, seen, span)
    window = Window(reach, source, ring_slot(span), in_ring)
    return AttentionMetadata(
        tokens.real, tokens.position, _rotations(config, rotary(tokens.position)), window, groups, table
    )


def _ratios(config: Config) -> list[int]:
    return sorted(set(config.compress_ratios) - {0})


def _rotations(config: Config, position: Int[Array, " t"]) -> dict[bool, Rotation]:
    return {kind: Rotation.at(position, frequencies(config, kind)) for kind in (False, True)}


def _in_window(config: Config, tokens: _Tokens) -> Int[Array, " t"]:
    return jnp.where(tokens.real, jnp.minimum(tokens.position + 1, config.sliding_window), 0)


def _ends(tokens: _Tokens, ratio: int) -> Bool[Array, " t"]:
    return tokens.real & (tokens.position % ratio == ratio - 1)


def _finished(tokens: _Tokens, ratio: int) -> Int[Array, " t"]:
    return jnp.where(tokens.real, (tokens.position + 1) // ratio, 0)


def _last_tokens(ends: Bool[Array, " t"], groups: int) -> Int[Array, " groups"]:
    return jnp.nonzero(ends, size=groups, fill_value=-1)[0].astype(jnp.int32)


def _groups(
    config: Config, tokens: _Tokens, rotary: Int[Array, " t"], ratio: int, last: Int[Array, " groups"], reach: KVRange
) -> Groups:
    """`rotary` is the position that a group has if it ends at that token."""
    span = group_span(ratio)
    back, size = jnp.arange(span - 1, -1, -1, dtype=jnp.int32), span + SPARE
    position, offset, slot = (gather(x, last, -1)[:, None] for x in tokens[1:])
    in_ring = len(tokens.real) + slot * size + (position - back) % size
    members = jnp.where(back > position, -1, jnp.where(back <= offset, last[:, None] - back, in_ring))
    return Groups(reach, members, Rotation.at(gather(rotary, last), frequencies(config, compressed=True)))
