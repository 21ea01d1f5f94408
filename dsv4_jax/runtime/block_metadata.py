"""The attention metadata of DSpark's blocks, whose slots all see the same rows: the context's latest, and each other.

A stage keeps the context's rows as any layer keeps its window, so attention runs as it always does. The table of
window rows has, for each block, the `sliding_window` rows before its anchor and then the rows of its slots.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dsv4_jax.cache.kv_cache import SPARE, ring_size
from dsv4_jax.config.config import Config
from dsv4_jax.context.metadata import AttentionMetadata, KVRange, WindowMetadata
from dsv4_jax.context.positions import rotations
from dsv4_jax.quant.rows import gather
from dsv4_jax.runtime.cached_metadata import Requests


@functools.partial(jax.jit, static_argnames="config")
def packed_blocks(config: Config, positions: Int[Array, " t"], anchors: Int[Array, " n"]) -> AttentionMetadata:
    """For blocks within whole sequences. A stage's KV state has a context row for each token of their flat run.

    Args:
        config: the model's.
        positions: of each of those tokens, in its sequence.
        anchors: where in the run each block's anchor is, or -1 for padding.
    """
    context_rows = anchors[:, None] + jnp.arange(-config.sliding_window, 0)
    context_lens = gather(positions, anchors)
    return _blocks(config, context_lens, anchors >= 0, context_rows, _slot_positions(config, context_lens), None)


@functools.partial(jax.jit, static_argnames="config")
def cached_blocks(config: Config, requests: Requests) -> AttentionMetadata:
    """For a block after the tokens that each request has in the KV cache. A request of no `query_lens` is padding."""
    size = ring_size(config.sliding_window)
    context_lens = requests.context_lens
    request_slots = jnp.arange(len(context_lens)) if requests.slots is None else requests.slots
    ring_starts = request_slots[:, None] * size
    context_rows = ring_starts + (context_lens[:, None] + jnp.arange(-config.sliding_window, 0)) % size
    positions = _slot_positions(config, context_lens)

    # In the ring's spare slots the block's rows lie past the request's length, where they count for nothing later.
    ring_slots = ring_starts + positions % size if config.dspark_block_size <= SPARE else None
    if shift := requests.rope_shift:
        positions = shift.applied(positions, request=jnp.arange(len(positions))[:, None])
    return _blocks(config, context_lens, requests.query_lens > 0, context_rows, positions, ring_slots)


def _slot_positions(config: Config, context_lens: Int[Array, " n"]) -> Int[Array, "n slots"]:
    return context_lens[:, None] + jnp.arange(config.dspark_block_size, dtype=jnp.int32)


def _blocks(
    config: Config,
    context_lens: Int[Array, " n"],
    block_mask: Bool[Array, " n"],
    context_rows: Int[Array, "n window"],
    rope_positions: Int[Array, "n slots"],
    ring_slots: Int[Array, "n slots"] | None,
) -> AttentionMetadata:
    """`context_rows` and `ring_slots` number rows of a stage's KV state. Without `ring_slots` no row is stored."""
    window = config.sliding_window
    num_blocks, num_slots = rope_positions.shape
    num_tokens = num_blocks * num_slots
    token_mask = jnp.repeat(block_mask, num_slots)

    num_absent = jnp.maximum(window - context_lens, 0)
    starts = jnp.arange(num_blocks, dtype=jnp.int32) * (window + num_slots) + num_absent
    counts = jnp.where(block_mask, window + num_slots - num_absent, 0)
    kv_range = KVRange(jnp.repeat(starts, num_slots), jnp.repeat(counts, num_slots), window + num_slots)

    if ring_slots is None:
        in_state = jnp.where(jnp.arange(window) < num_absent[:, None], -1, num_tokens + context_rows)
        in_run = jnp.arange(num_tokens).reshape(num_blocks, num_slots)
        rows = WindowMetadata(kv_range, jnp.hstack([in_state, in_run]).ravel(), jnp.full(num_tokens, -1))
    else:
        stored_at = jnp.where(token_mask, ring_slots.ravel(), -1)
        rows = WindowMetadata(kv_range, jnp.hstack([context_rows, ring_slots]).ravel(), stored_at, fits_ring=True)
    positions = _slot_positions(config, context_lens).ravel()
    return AttentionMetadata(token_mask, positions, rotations(config, rope_positions.ravel()), rows, groups={})
