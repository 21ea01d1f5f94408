"""What follows from each token's place in its sequence, with and without a KV cache."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dsv4_jax.cache.kv_cache import ring_size
from dsv4_jax.config.config import Config
from dsv4_jax.config.layer_spec import Compression, Rope
from dsv4_jax.ops.rope import Rotation, frequencies
from dsv4_jax.quant.rows import gather


class TokenPlaces(NamedTuple):
    """Where each token of a run stands."""

    token_mask: Bool[Array, " t"]
    positions: Int[Array, " t"]
    """In the token's sequence."""
    run_offsets: Int[Array, " t"]
    """How many tokens of that sequence come before it in this run."""
    request_slots: Int[Array, " t"]
    """Which rings of the KV cache are its request's."""

    def window_counts(self, sliding_window: int) -> Int[Array, " t"]:
        """How many rows each token's sliding window holds, its own included."""
        return jnp.where(self.token_mask, jnp.minimum(self.positions + 1, sliding_window), 0)

    def ends_group(self, ratio: int) -> Bool[Array, " t"]:
        return self.token_mask & (self.positions % ratio == ratio - 1)

    def finished_groups(self, ratio: int) -> Int[Array, " t"]:
        """How many compressed rows each token sees: those of the groups that end at it or before it."""
        return jnp.where(self.token_mask, (self.positions + 1) // ratio, 0)

    def group_members(self, last_tokens: Int[Array, " groups"], compression: Compression) -> Int[Array, "groups span"]:
        """`GroupMetadata.members` of the groups that end at `last_tokens`."""
        positions = gather(self.positions, last_tokens, -1)[:, None]
        run_offsets = gather(self.run_offsets, last_tokens, -1)[:, None]
        request_slots = gather(self.request_slots, last_tokens, -1)[:, None]

        steps_back = jnp.arange(compression.span - 1, -1, -1, dtype=jnp.int32)
        size = ring_size(compression.span)
        in_ring = len(self.token_mask) + request_slots * size + (positions - steps_back) % size
        in_run = last_tokens[:, None] - steps_back
        return jnp.where(steps_back > positions, -1, jnp.where(steps_back <= run_offsets, in_run, in_ring))


def indices_of(ends_group: Bool[Array, " t"], groups: int) -> Int[Array, " groups"]:
    """Where in the run the groups end, padded with -1."""
    return jnp.nonzero(ends_group, size=groups, fill_value=-1)[0].astype(jnp.int32)


def rotation(config: Config, rope: Rope, positions: Int[Array, " n"]) -> Rotation:
    return Rotation.at(positions, frequencies(config, rope == "compressed"))


def rotations(config: Config, positions: Int[Array, " t"]) -> dict[Rope, Rotation]:
    """`AttentionMetadata.rotations`."""
    return {rope: rotation(config, rope, positions) for rope in ("plain", "compressed")}
