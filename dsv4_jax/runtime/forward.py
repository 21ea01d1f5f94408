"""The forward pass: the one loop over layers, for training, prefill, decode, drafts, inspection and benchmarks.

It owns all that is about how a block runs and not about what it computes: `shard_map`, remat, donation and the
prefetching of offloaded experts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Int

from dsv4_jax import _checks
from dsv4_jax.cache.kv_cache import LayerState
from dsv4_jax.context.block import BlockContext, TopKIndices
from dsv4_jax.context.metadata import AttentionMetadata
from dsv4_jax.context.module_state import StateUpdates, under
from dsv4_jax.context.remat import CHOICES, Remat, checkpoint, keep_on_host
from dsv4_jax.context.taps import Taps
from dsv4_jax.layers.block import Block
from dsv4_jax.layers.dspark import Features, features_of
from dsv4_jax.ops.expert_slots import ExpertSlots
from dsv4_jax.ops.mhc import Residual, Streams
from dsv4_jax.parallel import collectives
from dsv4_jax.parallel.mesh import CONTEXT, TOKENS
from dsv4_jax.runtime.context_sharding import from_zigzag, to_zigzag
from dsv4_jax.runtime.hooks import LayerHook
from dsv4_jax.runtime.offload.prefetch import ExpertPrefetcher
from dsv4_jax.runtime.offload.slots import SlotsByLayer
from dsv4_jax.runtime.predictions import invariant_streams
from dsv4_jax.runtime.query_sharding import TokenOrder, shard_queries
from dsv4_jax.runtime.stack import Stack


class Output(NamedTuple):
    residual: Residual
    """After the last block."""
    kv_states: tuple[LayerState, ...]
    """Each block's new part of the KV cache, if there is one."""
    summaries: list[Any]
    """What each block's hook gave, or None."""
    state_updates: StateUpdates
    """What modules changed as they ran, by path in the model."""
    features: Features | None = None
    """What a DSpark drafter reads, if `feature_layers` were given."""
    expert_slots: SlotsByLayer | None = None
    """The new caches of hot experts, if there are any."""

    @property
    def streams(self) -> Streams:
        """The streams with the last block's output written. `Stack.output` makes logits of them."""
        return self.residual.settled()


def forward(
    stack: Stack,
    tokens: Int[Array, " t"],
    sub_batches: Sequence[AttentionMetadata],
    *,
    streams: Streams | None = None,
    kv_states: Sequence[LayerState] | None = None,
    home_axes: tuple[str, ...] = (),
    expert_slots: SlotsByLayer | None = None,
    per_layer: Sequence[LayerHook | None] | None = None,
    feature_layers: Sequence[int] = (),
    remat: Remat = False,
    donate: bool = False,
    prefetcher: ExpertPrefetcher | None = None,
) -> Output:
    """Runs a flat run of tokens through a stack's blocks.

    Args:
        stack: the backbone, or a drafter.
        tokens: one sub-batch after another.
        sub_batches: their metadata. Without a KV cache there is one, from `sharded_packed_metadata`.
        streams: what a drafter builds on.
        kv_states: each block's part of the KV cache.
        home_axes: `ROWS`, if tokens, metadata and cache are split by home over the stack's mesh.
        expert_slots: each offloaded block's cache of hot experts, with a slot for every (token, expert) pair.
        per_layer: a hook, or None, for each block.
        feature_layers: the blocks whose outputs make `Output.features`.
        remat: whether the backward pass computes each block again, and so keeps only its input and what
            `context/remat.py` marks. With "host", the input is kept in host memory.
        donate: whether a call outside `jit` updates `kv_states` in place, and so uses them up.
        prefetcher: one that spans several calls. By default this call has its own.
    """
    _checks.one_of("remat", remat, CHOICES)
    order = None
    if kv_states is not None and (stack.mesh is not None or collectives.axis_size(CONTEXT) > 1):
        order = TokenOrder.of(stack.mesh, home_axes, sub_batches)
        tokens, streams = jax.tree.map(order.apply, (tokens, streams))
        sub_batches = shard_queries(stack.mesh, home_axes, sub_batches)
    if prefetcher is None:
        prefetcher = ExpertPrefetcher(stack.blocks.values(), len(tokens))
    run_block = _block_program(stack.mesh, home_axes, remat, donate)

    residual = Residual(stack.first_streams(tokens, streams))
    in_zigzag = sub_batches[0].pieces > 1
    if in_zigzag:
        residual, tokens = to_zigzag(stack.mesh, (residual, tokens))
        per_layer = per_layer and _dealt_hooks(stack.mesh, per_layer)
    topk_indices_by_ratio: dict[int, Sequence[TopKIndices]] = {}
    new_kv_states = []
    new_slots = []
    summaries = []
    layer_features = []
    state_updates: StateUpdates = {}
    for index, (path, block) in enumerate(stack.blocks.items()):
        attention = block.layer_spec.attention
        inputs = _TokenInputs(
            residual,
            tokens,
            sub_batches,
            topk_indices=topk_indices_by_ratio.get(attention.ratio) if attention.reuses_topk else None,
            hook=per_layer[index] if per_layer else None,
            expert_slots=expert_slots[index] if expert_slots else None,
        )
        by_token, by_layer = prefetcher.run(run_block, block, inputs, kv_states[index] if kv_states else None)
        residual = by_token.residual
        if by_token.topk_indices:
            topk_indices_by_ratio[attention.ratio] = by_token.topk_indices
        if by_layer.kv_state is not None:
            new_kv_states.append(by_layer.kv_state)
        if index in feature_layers:
            layer_features.append(features_of(residual))
        new_slots.append(by_token.expert_slots)
        summaries.append(by_layer.summary)
        state_updates |= under(path, by_layer.state_updates)

    features = jnp.concatenate(layer_features, axis=1) if layer_features else None
    if in_zigzag:
        residual, features = from_zigzag(stack.mesh, (residual, features))
    if stack.output.hc_head.spec.batch_invariant:
        residual = Residual(invariant_streams(stack.mesh, stack.output, residual))
    if order is not None:
        residual = Residual(order.undo(residual.settled()))
        features = jax.tree.map(order.undo, features)
    slots_by_layer = tuple(new_slots) if expert_slots else None
    return Output(residual, tuple(new_kv_states), summaries, state_updates, features, slots_by_layer)


def _dealt_hooks(mesh: Mesh | None, hooks: Sequence[LayerHook | None]) -> list[LayerHook | None]:
    """The hooks with their arrays in a zigzag. One that serves several blocks is dealt once."""
    dealt = to_zigzag(mesh, list({id(hook): hook for hook in hooks}.values()))
    places = list(dict.fromkeys(map(id, hooks)))
    return [dealt[places.index(id(hook))] for hook in hooks]


class _TokenInputs(NamedTuple):
    """What a block takes that a mesh splits by token. The prefetcher needs the residual to come first."""

    residual: Residual
    tokens: Int[Array, " t"]
    sub_batches: Sequence[AttentionMetadata]
    topk_indices: Sequence[TopKIndices] | None
    hook: LayerHook | None
    expert_slots: ExpertSlots | None
    """A mesh has none."""


class _TokenOutputs(NamedTuple):
    """What a block gives that a mesh splits by token. The prefetcher needs the residual to come first."""

    residual: Residual
    topk_indices: Sequence[TopKIndices] | None
    expert_slots: ExpertSlots | None


class _LayerOutputs(NamedTuple):
    """What a block gives that is the same on all devices, or for `kv_state` on those of a home."""

    kv_state: LayerState | None
    summary: Any
    state_updates: StateUpdates


type _BlockOutputs = tuple[_TokenOutputs, _LayerOutputs]
type _BlockProgram = Callable[[Block, _TokenInputs, LayerState | None], _BlockOutputs]


def _run_block(block: Block, inputs: _TokenInputs, kv_state: LayerState | None) -> _BlockOutputs:
    """One block and its hook, on this device's tokens."""
    hook = inputs.hook
    taps = hook.taps(block) if hook else Taps()
    ctx = BlockContext(inputs.sub_batches, kv_state, inputs.topk_indices, inputs.expert_slots, taps=taps)
    residual = block.forward(inputs.residual, inputs.tokens, ctx)
    summary = _summarize(hook, block, ctx.tapped, inputs.sub_batches[0]) if hook else None
    state_updates = {path: collectives.agreed(value, *TOKENS) for path, value in ctx.state_updates.items()}
    by_token = _TokenOutputs(residual, ctx.topk_indices, ctx.expert_slots)
    return by_token, _LayerOutputs(ctx.kv_state, summary, state_updates)


@jax.jit
def _summarize(hook: LayerHook, block: Block, tapped: dict[str, Any], metadata: AttentionMetadata) -> Any:
    return hook.summarize(block, tapped, metadata)


def _run_block_in_order(block: Block, inputs: _TokenInputs, kv_state: LayerState | None) -> _BlockOutputs:
    """`_run_block`, after which the next block waits for the hook, and in the backward pass for the weights' gradients.

    In a deep model XLA would else leave both to the end, and keep all that they are made from, which undoes remat.
    """
    structure, parameters, other_variables = nnx.split(block, nnx.Param, ...)
    parameters, residual = lax.optimization_barrier((parameters, inputs.residual))
    block = nnx.merge(structure, parameters, other_variables)
    by_token, by_layer = _run_block(block, inputs._replace(residual=residual), kv_state)
    residual, summary = lax.optimization_barrier((by_token.residual, by_layer.summary))
    return by_token._replace(residual=residual), by_layer._replace(summary=summary)


def _run_block_from_host(block: Block, inputs: _TokenInputs, kv_state: LayerState | None) -> _BlockOutputs:
    """`_run_block_in_order`, whose backward pass takes the residual from host memory."""
    return _run_block_in_order(block, inputs._replace(residual=keep_on_host(inputs.residual)), kv_state)


@functools.cache
def _block_program(mesh: Mesh | None, home_axes: tuple[str, ...], remat: Remat, donate: bool) -> _BlockProgram:
    """`_run_block`, as these options need it. The cache keeps each `jit`, and so its traces."""
    if mesh is None and not remat and not donate:
        return _run_block  # Its sublayers are jitted, and blocks of different kinds share some of those.
    run = {False: _run_block, True: _run_block_in_order, "host": _run_block_from_host}[remat]

    by_home = PartitionSpec(home_axes)
    specs = (by_home, _LayerOutputs._make([by_home, PartitionSpec(), PartitionSpec()]))

    def on_devices(block: Block, inputs: _TokenInputs, kv_state: LayerState | None) -> _BlockOutputs:
        return collectives.per_device(mesh, run, block, inputs, kv_state, specs)

    return jax.jit(checkpoint(on_devices, remat), donate_argnums=(2,) if donate else ())
