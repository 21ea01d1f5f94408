"""A batch to train on, and which of its tokens each loss counts."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from dsv4_jax import _checks
from dsv4_jax.context.packed import sequence_starts
from dsv4_jax.model import Model
from dsv4_jax.runtime.tokens import checked_sequences


class TrainingBatch(NamedTuple):
    tokens: Int[Array, "b s"]
    segment_ids: Int[Array, "b s"]
    loss_mask: Bool[Array, "b s"]
    """True at the tokens that are to be predicted."""

    @staticmethod
    def checked(
        model: Model, tokens: ArrayLike, segment_ids: ArrayLike | None, mask: ArrayLike | None
    ) -> "TrainingBatch":
        """Checks what a user gave. A traced mask that holds anything but 0 and 1 makes the loss NaN."""
        if not isinstance(model, Model):
            raise ValueError(f"expected a Model, got {type(model).__name__}")
        tokens, segment_ids = checked_sequences(tokens, segment_ids, model.config.vocab_size)
        if mask is None:
            return TrainingBatch(tokens, segment_ids, jnp.ones(tokens.shape, bool))
        if np.shape(mask) != tokens.shape:
            raise ValueError(f"mask must have the shape of tokens, {list(tokens.shape)}, got {list(np.shape(mask))}")

        if on_host := _checks.on_host(mask):
            (mask,) = on_host
            weights = mask[~np.isin(mask, (0, 1))]
            if weights.size:
                raise ValueError(f"mask must hold only 0 and 1, got {weights[0]}: it chooses tokens and weighs none")
            return TrainingBatch(tokens, segment_ids, jnp.asarray(mask != 0))
        mask = jnp.asarray(mask)
        if mask.dtype != bool:  # A token outside the vocabulary is how a traced call fails.
            tokens = jnp.where((mask == 0) | (mask == 1), tokens.astype(jnp.int32), -1)
        return TrainingBatch(tokens, segment_ids, mask != 0)

    def predicts(self, ahead: int) -> Bool[Array, " t"]:
        """True at the tokens of the flat run from which the token so far `ahead` is one to predict."""
        continues_sequence = (~sequence_starts(self.segment_ids) & (self.segment_ids != 0)).ravel()
        counted = jnp.roll(self.loss_mask.ravel(), -ahead)
        for step in range(1, ahead + 1):
            counted = jnp.logical_and(counted, jnp.roll(continues_sequence, -step))
        return counted

    def token_counts(self) -> dict[str, Int[Array, ""]]:
        """How many tokens each loss is a mean over."""
        num_tokens = (self.segment_ids != 0).sum()
        return {
            "cross_entropy": self.predicts(1).sum(),
            "mtp": self.predicts(2).sum(),
            "indexer": num_tokens,
            "balance": num_tokens,
        }
