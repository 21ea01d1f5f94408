"""What a step asks of the head: the next tokens, the drafters' guesses, and the scores of prompts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int

from dsv4_jax.inference.batch import StepBatch, sampling_options, sampling_params
from dsv4_jax.inference.params import MAX_TOP_LOGPROBS
from dsv4_jax.inference.penalties import Penalties
from dsv4_jax.inference.plan import OptionsRow, Sizes
from dsv4_jax.inference.sampling import Sampled, sample, sample_as_needed, sample_with_options, where_needed
from dsv4_jax.inference.state import DecodeState
from dsv4_jax.model import Model, backbone_stack
from dsv4_jax.ops.mhc import Residual, Streams
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import CONTEXT, ROWS
from dsv4_jax.runtime.predictions import Predictions, Queries, predict

type Guess = Callable[[Float32[Array, "n vocab"], Int[Array, " n"], Int[Array, " n"]], Int[Array, " n"]]
"""Turns a drafter's logits for each row into a draft, given the draft's position and the token before it."""


class _Places(NamedTuple):
    """Where a step samples: at each place of each decoding request, and at each chunk's end."""

    row: Int[Array, " places"]
    offset: Int[Array, " places"]
    """How many of the row's tokens in this step come before it."""


def sample_next_tokens(model: Model, sizes: Sizes, batch: StepBatch, streams: Streams, state: DecodeState) -> Sampled:
    """Samples at each place, from the backbone's last streams."""
    num_decodes = batch.num_decodes
    decode_places = jnp.arange(num_decodes * sizes.width)
    if len(batch.chunk_ends):
        streams = streams[jnp.concatenate([decode_places, batch.chunk_ends])]
    row, offset = jnp.divmod(decode_places, sizes.width)
    places = _Places(
        row=jnp.append(row, jnp.arange(num_decodes, len(batch.query_lens))),
        offset=jnp.append(offset, batch.query_lens[num_decodes:] - 1),
    )

    rows = jax.tree.map(lambda field: field[places.row], batch.rows)
    params = sampling_params(rows, positions=batch.context_lens[places.row] + places.offset + 1)
    logits = backbone_stack(model).output.logits(streams)
    invariant = model.spec.batch_invariant
    if batch.options is None or state.penalties is None:
        if sizes.only_greedy:
            return _on_whole_vocabulary(sample, logits, params.keys, None, None, invariant)
        return _on_whole_vocabulary(sample_as_needed, logits, params, invariant)

    options = jax.tree.map(lambda field: field[places.row], batch.options)
    # A place follows the request's latest token and the drafts up to its own. A chunk's tokens are marked already.
    is_before = (places.row < num_decodes)[:, None] & (jnp.arange(sizes.width) <= places.offset[:, None])
    also_seen = jnp.where(is_before, state.pending_tokens[rows.slot], -1)
    adjusted = _adjusted(logits, state.penalties, rows.slot, options, also_seen)
    return _on_whole_vocabulary(sample_with_options, logits, adjusted, params, sampling_options(options), invariant)


def guess_for(batch: StepBatch, penalties: Penalties | None) -> Guess:
    """How drafts are sampled, so that they most often equal the token that the backbone will sample there.

    They get that token's noise, and the request's bias and penalty. Cutting the unlikely tokens would gain little.
    """

    def guess(logits: Float32[Array, "n vocab"], positions: Int[Array, " n"], latest: Int[Array, " n"]) -> Array:
        if batch.options is not None and penalties is not None:
            logits = _adjusted(logits, penalties, batch.rows.slot, batch.options, latest[:, None])
        params = sampling_params(batch.rows, positions)
        return _on_whole_vocabulary(sample, logits, params.keys, params.temperature, None).tokens

    return guess


def score_chunks(
    model: Model, streams: Streams, next_tokens: Int[Array, " t"], options: OptionsRow[Array]
) -> Predictions:
    """What `dsv4.token_stats` gives for the chunks' tokens, whose streams end the run; or zeros, if no row asks."""
    num_tokens = len(next_tokens)
    residual = Residual(collectives.local_slice(streams[-num_tokens:], CONTEXT))
    queries = Queries(targets=collectives.local_slice(jnp.maximum(next_tokens, 0), CONTEXT))

    def score() -> Predictions:
        local = predict(None, backbone_stack(model).output, residual, queries, top_k=MAX_TOP_LOGPROBS)
        return jax.tree.map(lambda x: collectives.all_gather(x, CONTEXT)[:num_tokens], local)

    # The branch has collectives, so all homes take it together.
    return where_needed(collectives.pmax(options.prompt_logprobs.max(), *ROWS) > 0, score)


def _on_whole_vocabulary(sampler: Callable[..., Sampled], *arguments: object) -> Sampled:
    """The logits have been gathered, so `ops.logprobs` must not take them for a share along the tensor axis."""
    with collectives.alone():
        return sampler(*arguments)


def _adjusted(
    logits: Float32[Array, "b vocab"],
    penalties: Penalties,
    slots: Int[Array, " b"],
    options: OptionsRow[Array],
    also_seen: Int[Array, "b k"],
) -> Float32[Array, "b vocab"]:
    penalty = lax.bitcast_convert_type(options.repetition_penalty, jnp.float32)
    return penalties.applied(logits, jnp.where(options.adjusts_logits, slots, -1), penalty, also_seen)
