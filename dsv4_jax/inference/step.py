"""Steps on the device: the forward pass, sampling, and then accepting and making drafts.

A draft is accepted if it is the very token that is sampled at its place. So the output is that of plain decoding, at
any temperature. The drafter samples with the same noise, which makes such a match likely.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float32, Int, PRNGKeyArray

from dsv4_jax.cache.kv_cache import LayerState, empty_backbone, empty_layer
from dsv4_jax.config.config import Config
from dsv4_jax.config.layer_spec import attention_spec
from dsv4_jax.context.metadata import AttentionMetadata
from dsv4_jax.inference.pages import pages_for
from dsv4_jax.inference.plan import MOST_STEPS, Plan, Row, Sizes
from dsv4_jax.inference.sampling import keys_of, sample, sample_as_needed
from dsv4_jax.layers.spec import Spec
from dsv4_jax.model import Model, backbone_stack, mtp_stack
from dsv4_jax.ops.mhc import Streams
from dsv4_jax.parallel.mesh import replicate
from dsv4_jax.quant.rows import gather, scatter
from dsv4_jax.runtime.cached_metadata import Requests, RopeShift, padded_metadata, ragged_metadata
from dsv4_jax.runtime.forward import forward

Layers = tuple[LayerState, ...]


class Slots(NamedTuple):
    """What each running request carries from step to step, besides the layers' cache."""

    lengths: Int[Array, " requests"]
    pending: Int[Array, "requests width"]
    """Its latest token, which the cache does not hold yet, and the drafts after it."""
    drafter: LayerState | None


class Draws(NamedTuple):
    keys: PRNGKeyArray
    temperature: Float32[Array, " n"]
    top_p: Float32[Array, " n"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty(spec: Spec, sizes: Sizes, pages: int) -> tuple[Layers, Slots]:
    config, slots = spec.config, sizes.requests + sizes.prefixes
    lengths, pending = jnp.zeros(sizes.requests, jnp.int32), jnp.zeros((sizes.requests, sizes.width), jnp.int32)
    layers = empty_backbone(config, spec.numerics, slots, pages)
    drafter = empty_layer(config, spec.numerics, attention_spec(0), slots, pages) if sizes.drafts else None
    return replicate((layers, Slots(lengths, pending, drafter)), spec.mesh)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_rings(sizes: Sizes, state: tuple[Layers, Slots], pairs: Int[Array, "2 n"]) -> tuple[Layers, Slots]:
    """From one row of slots to the other. -1 is none."""

    def copy(ring: Array) -> Array:
        size = len(ring) // (sizes.requests + sizes.prefixes)
        sources, targets = (pairs[:, :, None] * size + jnp.arange(size)).reshape(2, -1)
        rows, ring = lax.optimization_barrier((gather(ring, sources), ring))  # Else XLA copies the ring.
        return scatter(ring, targets, rows)

    layers, slots = state
    drafter = slots.drafter and slots.drafter.map_rings(copy)
    return tuple(layer.map_rings(copy) for layer in layers), slots._replace(drafter=drafter)


class _Run(NamedTuple):
    rows: Row
    """Of both parts, as are `past` and `new`."""
    past: Int[Array, " n"]
    new: Int[Array, " n"]
    tokens: Int[Array, " t"]
    parts: list[AttentionMetadata]
    ends: Int[Array, " chunks"]
    """Where in the run each chunk's last token is."""


def _spans(rows: Row, past: Array, new: Array) -> Requests:
    return Requests(past, new, rows.slot, rows.shared, RopeShift(rows.rope_offset, rows.rope_offset_start))


def run_of(config: Config, sizes: Sizes, slots: Slots, plan: Plan) -> _Run:
    count = len(plan.decode.rows)
    rows = Row(*jnp.concatenate([part.rows for part in plan[:2] if part]).T)
    decoding = jnp.arange(len(rows.slot)) < count
    past = jnp.minimum(jnp.where(decoding, slots.lengths[rows.slot], rows.past), rows.end)
    new = jnp.where(decoding, jnp.minimum(rows.end - past, sizes.width), rows.end - past)
    spans = _spans(rows, past, new)
    first, second = jax.tree.map(lambda x: x[:count], spans), jax.tree.map(lambda x: x[count:], spans)
    parts = [padded_metadata(config, first, sizes.width, plan.decode.table)]
    tokens = slots.pending[rows.slot[:count]].ravel()
    if plan.prefill is not None and plan.tokens is not None:
        tokens, table = jnp.concatenate([tokens, plan.tokens[0]]), plan.prefill.table
        parts.append(ragged_metadata(config, second, plan.tokens.shape[1], table, pages_for(sizes.max_len)))
    return _Run(rows, past, new, tokens, parts, count * sizes.width + jnp.cumsum(second.query_lens) - 1)


def _draws(rows: Row, position: Int[Array, " n"]) -> Draws:
    """For the tokens at these positions."""
    settings = (lax.bitcast_convert_type(bits, jnp.float32) for bits in (rows.temperature, rows.top_p))
    return Draws(keys_of(rows.seed, rows.stream, position - rows.prompt_length), *settings)


class Results(NamedTuple):
    tokens: Int[Array, "steps places"]
    """At each place of the first part, and at each chunk's end."""
    logprobs: Float32[Array, "steps places"]
    kept: Int[Array, "steps n"]
    """How many of its tokens each row keeps."""


def advance(
    structure: Any, sizes: Sizes, weights: list[Array], layers: Layers, slots: Slots, plan: Plan
) -> tuple[Layers, Slots, Results]:
    """One step with prompts, or `plan.steps` without."""
    model = jax.tree.unflatten(structure, weights)

    def step(layers: Layers, slots: Slots) -> tuple[Layers, Slots, Results]:
        run = run_of(model.config, sizes, slots, plan)
        streams, layers, *_ = forward(backbone_stack(model), run.tokens, run.parts, kv_states=layers)
        return replicate((layers, *_finish(model, sizes, run, slots, plan, streams)), model.spec.mesh)

    def further(i: Array, carry: tuple[Layers, Slots, Results]) -> tuple[Layers, Slots, Results]:
        layers, slots, new = step(*carry[:2])
        return layers, slots, jax.tree.map(lambda old, own: lax.dynamic_update_slice(old, own, (i, 0)), carry[2], new)

    if plan.tokens is not None:
        return step(layers, slots)
    rows = len(plan.decode.rows)
    places = jnp.zeros((MOST_STEPS, rows * sizes.width), jnp.int32)
    results = Results(places, places.astype(jnp.float32), places[:, :rows])
    return replicate(lax.fori_loop(0, plan.steps, further, (layers, slots, results)), model.spec.mesh)


# The loop runs on the GPU as one graph, in which kernels that do not depend on each other run side by side.
_ONE_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    "xla_gpu_graph_min_graph_size": 1,  # A loop counts as one.
    "xla_disable_hlo_passes": "rematerialization",  # On a full GPU it searches for minutes, and has nothing to save.
}
_mixed, _decoding = (
    jax.jit(advance, static_argnums=(0, 1), donate_argnums=(3, 4), compiler_options=own) for own in (None, _ONE_GRAPH)
)


def program_for(plan: Plan) -> Any:
    """`advance`, jitted."""
    return _decoding if plan.tokens is None else _mixed


def layer_by_layer(
    structure: Any, sizes: Sizes, weights: list[Array], layers: Layers, slots: Slots, plan: Plan
) -> tuple[Layers, Slots, Results]:
    """`advance` with prompts, outside `jit`: on a GPU that is nearly full, XLA lets no copy run beside a kernel."""
    model = jax.tree.unflatten(structure, weights)
    run = run_alone(model.config, sizes, slots, plan)
    streams, layers, *_ = forward(backbone_stack(model), run.tokens, run.parts, kv_states=layers, donate=True)
    model.layers = nnx.List()
    return layers, *_finish_alone(model, sizes, run, slots, plan, streams)


def _finish(model: Model, sizes: Sizes, run: _Run, slots: Slots, plan: Plan, streams: Streams) -> tuple[Slots, Results]:
    """Samples at each place of the first part and at each chunk's end."""
    count = len(plan.decode.rows)
    owner, offset = jnp.divmod(jnp.arange(count * sizes.width), sizes.width)
    places = jnp.concatenate([jnp.arange(count * sizes.width), run.ends])
    owner, offset = jnp.append(owner, jnp.arange(count, len(run.new))), jnp.append(offset, run.new[count:] - 1)

    draws = _draws(Row(*(x[owner] for x in run.rows)), run.past[owner] + offset + 1)
    logits = backbone_stack(model).output.logits(streams if plan.tokens is None else streams[places])
    logits, draws, drafting = replicate((logits, draws, streams if sizes.drafts else None), model.spec.mesh)
    tokens, logprobs = sample_as_needed(logits, *draws)
    slots, kept = _settle(model, sizes, run, slots, plan, tokens, drafting)
    return slots, Results(tokens[None], logprobs[None], kept[None])


run_alone, _finish_alone = jax.jit(run_of, static_argnums=(0, 1)), jax.jit(_finish, static_argnums=1, donate_argnums=3)


def _settle(
    model: Model, sizes: Sizes, run: _Run, slots: Slots, plan: Plan, sampled: Int[Array, " places"], streams: Any
) -> tuple[Slots, Int[Array, " n"]]:
    """Accepts drafts and makes new ones. The second result is how many of its sampled tokens each row keeps."""
    count = len(plan.decode.rows)
    split = count * sizes.width
    drafts, verdicts = slots.pending[run.rows.slot[:count], 1:], sampled[:split].reshape(count, -1)[:, :-1]
    kept = jnp.minimum(1 + jnp.cumprod(drafts == verdicts, axis=1).sum(axis=1), run.new[:count])
    last = jnp.maximum(jnp.arange(count) * sizes.width + kept - 1, 0)
    lengths = run.past + jnp.concatenate([kept, run.new[count:]])
    kept = jnp.concatenate([kept, run.rows.samples[count:]])
    pending, drafter = jnp.concatenate([sampled[last], sampled[split:]])[:, None], slots.drafter

    if streams is not None:
        following = sampled[:split]
        if plan.tokens is not None:
            ends = jnp.where(kept[count:] > 0, run.ends, -1)
            following = scatter(jnp.concatenate([following, plan.tokens[1]]), ends, sampled[split:])
        assert drafter is not None
        ahead, (drafter,), *_ = forward(mtp_stack(model), following, run.parts, streams=streams, kv_states=[drafter])
        latest = ahead[jnp.concatenate([last, run.ends])]
        drafts, drafter = _draft(model, sizes, run.rows, lengths, kept > 0, latest, drafter)
        pending = jnp.concatenate([pending, drafts], axis=1)

    slot = jnp.where(kept > 0, run.rows.slot, -1)
    return Slots(scatter(slots.lengths, slot, lengths), scatter(slots.pending, slot, pending), drafter), kept


def _draft(
    model: Model, sizes: Sizes, rows: Row, lengths: Array, active: Array, streams: Streams, state: Any
) -> tuple[Int[Array, "n drafts"], Any]:
    """From the drafter's streams at each row's last position, and then from its own.

    The rows that those leave in its window lie past the length, and the next step overwrites them.
    """
    mtp, no_pages = mtp_stack(model), jnp.zeros((len(lengths), 1), jnp.int32)

    def guess(streams: Streams, position: Array) -> Array:
        keys, temperature, _ = _draws(rows, position)
        return sample(mtp.output.logits(streams), keys, temperature, None)[0]

    def further(carry: Any, ahead: Array) -> tuple[Any, Array]:
        streams, token, state = carry
        batch = padded_metadata(model.config, _spans(rows, lengths + ahead, active.astype(jnp.int32)), 1, no_pages)
        streams, (state,), *_ = forward(mtp, token, [batch], streams=streams, kv_states=[state])
        token = guess(streams, lengths + ahead + 2)
        return (streams, token, state), token

    first = guess(streams, lengths + 1)
    if sizes.drafts == 1:
        return first[:, None], state
    (_, _, state), later = lax.scan(further, (streams, first, state), jnp.arange(sizes.drafts - 1))
    return jnp.concatenate([first[None], later]).T, state
