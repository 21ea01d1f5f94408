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
from jaxtyping import Array, Bool, Int

from dsv4_jax.cache.state import PAGE, SPARE, group_span
from dsv4_jax.config import Config
from dsv4_jax.formats.rows import Rows, gather, slots
from dsv4_jax.ops.keys import Keys
from dsv4_jax.ops.rope import Rotation, frequencies


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reach:
    """The run of rows that each token sees in some table."""

    start: Int[Array, " t"]
    count: Int[Array, " t"]
    width: int = dataclasses.field(metadata={"static": True})

    def into(self, rows: Rows) -> Keys:
        return Keys(rows, self.start, self.count, self.width)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    reach: Reach
    source: Int[Array, " rows"] | None = None
    """With a cache: the table that `reach` refers to, as rows of the run followed by the ring."""
    ring_slot: Int[Array, " t"] | None = None
    in_ring: bool = dataclasses.field(default=False, metadata={"static": True})
    """The run fits the ring's spare places. It is written first, and `source` numbers the ring's rows alone."""


class Groups(NamedTuple):
    """The groups that the run finishes at one ratio, and then spare ones up to a fixed number."""

    reach: Reach
    members: Int[Array, "groups span"]
    """Rows of the run followed by the ring; -1 for none."""
    rotation: Rotation
    page_slot: Int[Array, " groups"] | None = None
    ring_slot: Int[Array, " t"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    real: Bool[Array, " t"]
    """False for padding."""
    rotations: dict[bool, Rotation]
    """For layers without a compressor and for those with one."""
    window: Window
    groups: dict[int, Groups]
    """By ratio."""
    table: Int[Array, " pages"] | None = None
    """With a cache: the pages of one request after another."""
    dense: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether attention takes all compressed rows and asks no indexer, as early in training."""


class _Tokens(NamedTuple):
    real: Bool[Array, " t"]
    position: Int[Array, " t"]
    """In the token's sequence."""
    offset: Int[Array, " t"]
    """The tokens of that sequence that come before it in this run."""
    request: Int[Array, " t"]


def begins(segment_ids: Int[Array, "b s"]) -> Bool[Array, "b s"]:
    """Where a sequence, or a run of padding, begins."""
    return (jnp.arange(segment_ids.shape[1]) == 0) | (segment_ids != jnp.roll(segment_ids, 1, axis=1))


@functools.partial(jax.jit, static_argnames="config")
def packed(config: Config, segment_ids: Int[Array, "b s"]) -> Batch:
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
        groups[ratio] = _groups(config, tokens, ratio, last, Reach(start, count, max(length // ratio, 1)))
    seen = _in_window(config, tokens)
    window = Window(Reach(index + 1 - seen, seen, min(config.sliding_window, length)))
    return Batch(tokens.real, _rotations(config, position), window, groups)


def single(config: Config, length: int) -> Batch:
    return packed(config, jnp.ones((1, length), jnp.int32))


@functools.partial(jax.jit, static_argnames=("config", "length"))
def continued(
    config: Config, past: Int[Array, " b"], new: Int[Array, " b"], length: int, table: Int[Array, "b pages"]
) -> Batch:
    """Rows of `length` tokens, of which the first `new` continue a request that has `past` in the cache."""
    requests, pages = table.shape
    request, offset = jnp.divmod(jnp.arange(requests * length, dtype=jnp.int32), length)
    tokens = _Tokens(offset < new[request], past[request] + offset, offset, request)

    def ring_slot(span: int) -> Int[Array, " t"]:
        size = span + SPARE
        stays = tokens.real & (offset >= new[request] - size)
        return jnp.where(stays, request * size + tokens.position % size, -1)

    groups = {}
    for ratio in _ratios(config):
        capacity = pages * PAGE // ratio
        reach = Reach(request * capacity, _finished(tokens, ratio), capacity)
        last = _last_tokens(_ends(tokens, ratio), requests * -(-length // ratio))
        groups[ratio] = _groups(config, tokens, ratio, last, reach)._replace(
            page_slot=slots(table.ravel(), PAGE // ratio, gather(reach.start + reach.count - 1, last, -1)),
            ring_slot=ring_slot(group_span(ratio)),
        )

    span, seen = config.sliding_window, _in_window(config, tokens)
    if length <= SPARE:
        position, size = past[:, None] + jnp.arange(1 - span, length), span + SPARE
        source = jnp.arange(requests)[:, None] * size + position % size
    else:
        source = _look_back(tokens, jnp.arange(1, requests + 1) * length - 1, span - 1 + length, span)
    reach = Reach(request * source.shape[1] + span + offset - seen, seen, span)
    window = Window(reach, source.ravel(), ring_slot(span), in_ring=length <= SPARE)
    return Batch(tokens.real, _rotations(config, tokens.position), window, groups, table.ravel())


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


def _look_back(tokens: _Tokens, last: Int[Array, " n"], count: int, span: int) -> Int[Array, "n count"]:
    """The `count` tokens up to each of `last`, as rows of the run followed by rings that hold `span`."""
    back, size = jnp.arange(count - 1, -1, -1, dtype=jnp.int32), span + SPARE
    position, offset, request = (gather(x, last, -1)[:, None] for x in tokens[1:])
    in_ring = len(tokens.real) + request * size + (position - back) % size
    return jnp.where(back > position, -1, jnp.where(back <= offset, last[:, None] - back, in_ring))


def _groups(config: Config, tokens: _Tokens, ratio: int, last: Int[Array, " groups"], reach: Reach) -> Groups:
    span, first_position = group_span(ratio), gather(tokens.position, last) - (ratio - 1)
    rotation = Rotation.at(first_position, frequencies(config, compressed=True))
    return Groups(reach, _look_back(tokens, last, span, span), rotation)
