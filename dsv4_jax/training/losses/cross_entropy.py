"""The language-modelling loss, computed in chunks so that the logits of all tokens never exist at once."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Float32, Int

from dsv4_jax.layers.head import OutputHead
from dsv4_jax.layers.linear import Dense
from dsv4_jax.ops.common import map_chunks
from dsv4_jax.ops.mhc import Streams
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import TENSOR, TOKENS

_MAX_LOGITS = 1 << 28
"""The most that exist at a time."""


def cross_entropy(
    head: Dense, hidden: Float[Array, "t hidden"], targets: Int[Array, " t"], counted: Bool[Array, " t"]
) -> Float32[Array, ""]:
    """The loss in nats, summed over the counted tokens of all devices. The tensor axis splits the vocabulary."""

    def of_chunk(hidden: Float[Array, "t hidden"], targets: Int[Array, " t"]) -> Float32[Array, " t"]:
        logits = head(hidden)
        local_vocab = logits.shape[1]
        local_targets = targets - collectives.axis_index(TENSOR) * local_vocab
        # This is a masked sum, as the VJP of a gather would not fuse.
        target_logits = logits.sum(axis=1, where=local_targets[:, None] == np.arange(local_vocab))
        local_lse = jax.nn.logsumexp(logits, axis=1)
        lse = jax.nn.logsumexp(collectives.all_gather(local_lse[None], TENSOR), axis=0)
        return lse - collectives.psum(target_logits, TENSOR)

    nats = map_chunks(of_chunk, max(1, _MAX_LOGITS // head.weight.shape[0]), hidden, targets)
    return collectives.psum(nats.sum(where=counted), *TOKENS)


@functools.partial(jax.jit, static_argnames="mesh")
def summed_cross_entropy(
    mesh: Mesh | None, output: OutputHead, streams: Streams, targets: Int[Array, " t"], counted: Bool[Array, " t"]
) -> Float32[Array, ""]:
    """`cross_entropy` from a stack's last streams."""
    hidden = jax.checkpoint(lambda: output.hidden(streams))()  # Else float32 copies of the streams are kept.

    def on_device(weights: dict[str, Dense], sharded: tuple[Array, ...], _replicated: None) -> tuple[None, Array]:
        return None, cross_entropy(weights["head"], *sharded)

    # The key "head" is the name by which the sharding rules know this weight.
    return collectives.per_device(mesh, on_device, {"head": output.head}, (hidden, targets, counted))[1]
