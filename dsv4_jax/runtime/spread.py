"""A run of tokens, and the layers that it goes through, spread over a mesh.

Whole sequences are split by row, and each row's tokens over the context axis. With a cache, every device holds all
of it and writes all of it, and takes its share of the run's queries.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from dsv4_jax.cache.kv_cache import LayerState
from dsv4_jax.config.config import Config
from dsv4_jax.layers.block import MTP, Block
from dsv4_jax.ops.mhc import Residual, Streams
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import CONTEXT, ROWS, TOKENS, size_of
from dsv4_jax.quant.rows import gather
from dsv4_jax.runtime import metadata as batches
from dsv4_jax.runtime.metadata import AttentionMetadata, Groups
from dsv4_jax.runtime.offload.prefetch import Queue


def padded(x: Any, mesh: Mesh | None) -> Any:
    """A batch with zeros added, so that its rows and its length divide."""
    if mesh is None:
        return x
    return jnp.pad(
        x, [(0, -size % size_of(mesh.shape, axes)) for size, axes in zip(x.shape, (ROWS, (CONTEXT,)), strict=True)]
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def packed(mesh: Mesh | None, config: Config, segment_ids: Int[Array, "b s"]) -> AttentionMetadata:
    """For `padded` ids. On a mesh, each array of the result is one device's after another's."""

    def own(_: None, ids: Array, __: None) -> tuple[AttentionMetadata, None]:
        batch = batches.packed(config, collectives.all_gather(ids, CONTEXT).reshape(-1, segment_ids.shape[1]))
        return _context_share(batch) if collectives.axis_size(CONTEXT) > 1 else batch, None

    return collectives.per_device(mesh, own, None, segment_ids.ravel())[0]


def _own_queries(batch: AttentionMetadata, axes: tuple[str, ...]) -> AttentionMetadata:
    own = functools.partial(jax.tree.map, lambda x: collectives.local_slice(x, *axes))
    window = dataclasses.replace(batch.window, reach=own(batch.window.reach))
    groups = {ratio: x._replace(reach=own(x.reach)) for ratio, x in batch.groups.items()}
    shares = {name: own(getattr(batch, name)) for name in ("real", "positions", "rotations")}
    return dataclasses.replace(batch, **shares, window=window, groups=groups, split=axes)


def _context_share(batch: AttentionMetadata) -> AttentionMetadata:
    """A group belongs to the device that has its last token."""
    batch = _own_queries(batch, (CONTEXT,))
    tokens, reach = len(batch.real), batch.window.reach
    first = collectives.axis_index(CONTEXT) * tokens

    def own(ratio: int, groups: Groups) -> Groups:
        most, span, last = -(-tokens // ratio), groups.members.shape[1], groups.members[:, -1]
        owner = jnp.where(last >= 0, last // tokens, -1)
        place = jnp.arange(len(owner)) - jnp.searchsorted(
            jnp.where(last >= 0, owner, collectives.axis_size(CONTEXT)), owner
        )
        mine = jnp.nonzero(owner == collectives.axis_index(CONTEXT), size=most, fill_value=-1)[0]
        members = gather(groups.members, mine, -1)
        return groups._replace(
            members=jnp.where(members >= 0, members - first + span - 1, -1),
            rotation=jax.tree.map(lambda x: gather(x, mine), groups.rotation),
            made_at=jnp.where(last >= 0, owner * most + place, -1),
        )

    reach = dataclasses.replace(reach, start=reach.start - first + reach.width - 1)
    groups = {ratio: own(ratio, groups) for ratio, groups in batch.groups.items()}
    return dataclasses.replace(batch, window=dataclasses.replace(batch.window, reach=reach), groups=groups)


def through(
    layers: Sequence[Block],
    start: Callable[..., Streams],
    inputs: Sequence[Array],
    parts: Sequence[AttentionMetadata],
    states: Sequence[LayerState] | None,
    donate: bool = False,
) -> tuple[Streams, tuple[Any, ...]]:
    """The streams after `layers`, and their new states. Without states, the one part is from `packed`.

    `start` makes the first streams from `inputs`, the last of which is the tokens. `donate` uses the states up.
    """
    mesh, back = layers[0].spec.mesh, None
    if mesh and states:
        order, back = _orders([len(part.real) for part in parts], size_of(mesh.shape, TOKENS))
        inputs, parts = [gather(jnp.asarray(x), jnp.asarray(order)) for x in inputs], _shares(mesh, list(parts))

    queue, streams = Queue(layers, len(inputs[-1])), start(*inputs)
    extend = _on_mesh if mesh else _in_place if donate else _extend

    def run(i: int, layer: Block, residual: Residual, picks: Any) -> Any:
        own = residual, inputs[-1], parts, picks
        return queue.run(extend, layer, own, states[i] if states else None)

    streams, new_states = layer_by_layer(layers, streams, run)
    return streams if back is None else streams[back], tuple(new_states)


def layer_by_layer(
    layers: Iterable[Block], streams: Streams, run: Callable[[int, Block, Residual, Any], Any]
) -> tuple[Streams, list[Any]]:
    """The last streams, and what else each layer gave. A layer that reuses picks gets the latest that were made.

    `run(index, layer, residual, picks)` returns `(residual, picks), other`.
    """
    residual, picks, others = Residual(streams), None, []
    for index, layer in enumerate(layers):
        (residual, new), other = run(index, layer, residual, picks if layer.reuses_picks else None)
        picks, others = new or picks, [*others, other]
    return residual.settled(), others


def _orders(lengths: list[int], devices: int) -> tuple[np.ndarray, np.ndarray]:
    """Each device has its share of one part after another. Which token is at each place, and the reverse."""
    runs = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    order = np.hstack([np.pad(run, (0, -len(run) % devices), constant_values=-1).reshape(devices, -1) for run in runs])
    return order.ravel(), np.argsort(order.ravel())[order.size - sum(lengths) :]


@functools.partial(jax.jit, static_argnums=0)
def _shares(mesh: Mesh, parts: list[AttentionMetadata]) -> list[AttentionMetadata]:
    return collectives.per_device(
        mesh, lambda _, __, parts: ([_own_queries(p, TOKENS) for p in parts], None), None, None, parts
    )[0]


def _extend(layer: Block, run: Any, state: LayerState | None) -> Any:
    residual, tokens, parts, picks = run
    residual, state, notes = layer.extend(residual, tokens, parts, state, picks)
    return (residual, notes.picks), state


_in_place = jax.jit(_extend, donate_argnums=2)


@jax.jit
def _on_mesh(layer: Block, run: Any, state: LayerState | None) -> Any:
    return collectives.per_device(layer.spec.mesh, _extend, layer, run, state)


@jax.jit
@jax.checkpoint
def projected(mtp: MTP, streams: Streams, embedded: Array) -> Streams:
    return collectives.per_device(
        mtp.spec.mesh, lambda mtp, run, _: (mtp.project(*run), None), mtp, (streams, embedded)
    )[0]
