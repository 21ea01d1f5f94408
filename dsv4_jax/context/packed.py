"""The attention metadata of whole sequences, which need no KV cache."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from dsv4_jax.config.config import Config
from dsv4_jax.config.layer_spec import compressions
from dsv4_jax.context.metadata import AttentionMetadata, GroupMetadata, KVRange, WindowMetadata
from dsv4_jax.context.positions import TokenPlaces, indices_of, rotation, rotations
from dsv4_jax.quant.rows import gather


def sequence_starts(segment_ids: Int[Array, "b s"]) -> Bool[Array, "b s"]:
    """True where a sequence, or a run of padding, begins."""
    first_in_row = jnp.arange(segment_ids.shape[1]) == 0
    return first_in_row | (segment_ids != jnp.roll(segment_ids, 1, axis=1))


@functools.partial(jax.jit, static_argnames="config")
def packed_metadata(config: Config, segment_ids: Int[Array, "b s"]) -> AttentionMetadata:
    """For packed sequences: each run of equal ids in a row is one, and 0 is padding."""
    batch, length = segment_ids.shape
    index = jnp.arange(batch * length, dtype=jnp.int32)
    positions = index - lax.cummax(jnp.where(sequence_starts(segment_ids).ravel(), index, 0))
    places = TokenPlaces(segment_ids.ravel() != 0, positions, run_offsets=positions, request_slots=index // length)

    # The table of compressed rows holds the groups of one sequence after another.
    groups = {}
    for compression in compressions(config):
        ratio = compression.ratio
        most_in_row = max(length // ratio, 1)
        ends_group = places.ends_group(ratio)
        groups_before = jnp.cumsum(ends_group) - ends_group
        last_tokens = indices_of(ends_group, batch * most_in_row)
        groups[compression] = GroupMetadata(
            KVRange(groups_before[index - positions], places.finished_groups(ratio), most_in_row),
            places.group_members(last_tokens, compression),
            rotation(config, compression.rope, gather(positions - (ratio - 1), last_tokens)),
        )

    # The table of window rows is the run itself.
    counts = places.window_counts(config.sliding_window)
    window = WindowMetadata(KVRange(index + 1 - counts, counts, min(config.sliding_window, length)))
    return AttentionMetadata(places.token_mask, positions, rotations(config, positions), window, groups)


def sequence_metadata(config: Config, length: int) -> AttentionMetadata:
    """For one sequence of `length` tokens."""
    return packed_metadata(config, jnp.ones((1, length), jnp.int32))
