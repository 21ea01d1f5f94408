"""Which of a step's sampled tokens stand.

A draft is accepted if it is the very token that is sampled at its place. So the output is that of plain decoding, at
any temperature. A drafter samples with the same noise, which makes such a match likely.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from dsv4_jax.inference.batch import StepBatch


class Verified(NamedTuple):
    """The outcome of a step, for each of its `n` rows."""

    sampled: Int[Array, " places"]
    """The token sampled at each place of each decoding request, and then at each chunk's end."""
    num_kept: Int[Array, " n"]
    """How many of its sampled tokens the row keeps. That is 0 for padding, and for a chunk that ends no prompt."""
    context_lens: Int[Array, " n"]
    """The tokens that the KV cache now holds, without the rejected drafts."""
    last_tokens: Int[Array, " n"]
    """The last token that the row keeps."""
    last_places: Int[Array, " n"]
    """Where in the run that token was sampled."""


def verify_drafts(batch: StepBatch, drafts: Int[Array, "decodes drafts"], sampled: Int[Array, " places"]) -> Verified:
    """A decoding request keeps the token sampled after its latest, and one more for each draft that was right."""
    num_decodes, num_drafts = drafts.shape
    width = 1 + num_drafts
    decode_places = num_decodes * width

    at_drafts = sampled[:decode_places].reshape(num_decodes, width)[:, :-1]
    num_accepted = jnp.cumprod(drafts == at_drafts, axis=1).sum(axis=1)
    num_kept = jnp.minimum(1 + num_accepted, batch.query_lens[:num_decodes])
    last_places = jnp.maximum(jnp.arange(num_decodes) * width + num_kept - 1, 0)

    return Verified(
        sampled,
        num_kept=jnp.concatenate([num_kept, batch.rows.samples[num_decodes:]]),
        context_lens=batch.context_lens + jnp.concatenate([num_kept, batch.query_lens[num_decodes:]]),
        last_tokens=jnp.concatenate([sampled[last_places], sampled[decode_places:]]),
        last_places=jnp.concatenate([last_places, batch.chunk_ends]),
    )
