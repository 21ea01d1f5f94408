"""An engine's step on the device: the forward pass, sampling, and then verifying drafts and making new ones.

On a mesh, each home runs all of this on its own plan and state, inside one `shard_map`. So the code of a step, a
drafter's too, is that of one device. Homes meet only in the routed experts, and where `data` gathers the weights.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from dsv4_jax.inference.batch import StepBatch, prepare_batch
from dsv4_jax.inference.drafters.choice import drafter_of
from dsv4_jax.inference.drafters.interface import Observed
from dsv4_jax.inference.drafters.verify import verify_drafts
from dsv4_jax.inference.params import MAX_TOP_LOGPROBS
from dsv4_jax.inference.plan import MAX_BURST, Plan, Sizes
from dsv4_jax.inference.results import StepResults
from dsv4_jax.inference.sampler import guess_for, sample_next_tokens, score_chunks
from dsv4_jax.inference.state import DecodeState, EngineState
from dsv4_jax.inference.weights import ModelStructure
from dsv4_jax.layers.dspark import Features
from dsv4_jax.model import Model, backbone_stack
from dsv4_jax.ops.mhc import Streams
from dsv4_jax.parallel.homes import per_home_with_weights
from dsv4_jax.parallel.sharding import replicate
from dsv4_jax.quant.rows import scatter
from dsv4_jax.runtime.forward import Output, forward
from dsv4_jax.runtime.offload import placement
from dsv4_jax.startup import lowered
from dsv4_jax.startup.options import CUBLAS_FIRST_CHOICE


def engine_step(
    structure: ModelStructure, sizes: Sizes, weights: list[Array], state: EngineState, plan: Plan
) -> tuple[EngineState, StepResults]:
    """Runs a plan: one step if it has prompts, and else a burst of `plan.steps`.

    If all of the model is on one device, a program that an earlier process has lowered may stand in for tracing.
    """
    model: Model = jax.tree.unflatten(structure, weights)
    mesh = model.spec.mesh
    if mesh is not None:
        run = functools.partial(_run_plan_of_home, sizes)
        state, results = per_home_with_weights(mesh, run, model, state, plan)
        return state, replicate(results, mesh)  # Every process hands out the tokens of all homes.
    if placement.host_bytes(weights):
        return _run_plan(sizes, lambda: model, state, plan)

    def in_plain_containers(weights: list[Array], state: EngineState, plan: Plan) -> tuple[list[Array], list]:
        state, results = _run_plan(sizes, lambda: jax.tree.unflatten(structure, weights), state, plan)
        return jax.tree.leaves(state), list(results)

    description = f"engine_step of {structure} with {sizes}"
    state_leaves, results = lowered.call(in_plain_containers, description, weights, state, plan)
    return jax.tree.unflatten(jax.tree.structure(state), state_leaves), StepResults(*results)


def _run_plan_of_home(
    sizes: Sizes, gather_model: Callable[[], Model], state: EngineState, plan: Plan
) -> tuple[EngineState, StepResults]:
    def local_model() -> Model:
        model = gather_model()
        model.spec = dataclasses.replace(model.spec, mesh=None)  # Its arrays are one device's by now.
        return model

    return _run_plan(sizes, local_model, state, plan)


def _run_plan(
    sizes: Sizes, get_model: Callable[[], Model], state: EngineState, plan: Plan
) -> tuple[EngineState, StepResults]:
    def one_step(state: EngineState) -> tuple[EngineState, StepResults]:
        model = get_model()
        batch = prepare_batch(model.config, sizes, state.decode_state, plan)
        output = _run_backbone(model, sizes, batch, state)
        decode_state, results = _sample_verify_and_draft(
            model, sizes, plan, batch, output.streams, output.features, state.decode_state
        )
        return EngineState(output.kv_states, decode_state, output.expert_slots), results

    if plan.prefill is not None:
        return one_step(state)

    def burst_step(index: Array, carry: tuple[EngineState, StepResults]) -> tuple[EngineState, StepResults]:
        state, results = carry
        state, latest = one_step(state)
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=index, axis=0)
        return state, jax.tree.map(write, results, latest)

    return lax.fori_loop(0, plan.steps, burst_step, (state, _empty_results(sizes, plan)))


def _empty_results(sizes: Sizes, plan: Plan) -> StepResults:
    """Room for the results of the longest burst."""
    num_decodes = len(plan.decode.rows)
    zeros = jnp.zeros((MAX_BURST, num_decodes * sizes.width), jnp.int32)
    results = StepResults(tokens=zeros, logprobs=zeros.astype(jnp.float32), num_kept=zeros[:, :num_decodes])
    if sizes.drafts:
        results = results._replace(num_drafted=results.num_kept)
    if plan.options is None:
        return results
    top = jnp.zeros((*zeros.shape, MAX_TOP_LOGPROBS), jnp.int32)
    return results._replace(sampled_logprobs=results.logprobs, top_tokens=top, top_logprobs=top.astype(jnp.float32))


def eager_step(
    structure: ModelStructure, sizes: Sizes, weights: list[Array], state: EngineState, plan: Plan
) -> tuple[EngineState, StepResults]:
    """`engine_step` for a plan with prompts, layer by layer outside `jit`.

    Offloaded experts need this: in one program on a GPU that is nearly full, XLA lets no copy run beside a kernel.
    """
    model: Model = jax.tree.unflatten(structure, weights)
    batch = jitted_prepare_batch(model.config, sizes, state.decode_state, plan)
    output = _run_backbone(model, sizes, batch, state, donate=True)
    model.layers = nnx.List()  # The rest needs none of them, and `jit` would flatten them all.
    decode_state, results = _jitted_rest(model, sizes, plan, batch, output.streams, output.features, state.decode_state)
    return EngineState(output.kv_states, decode_state), results


def _run_backbone(model: Model, sizes: Sizes, batch: StepBatch, state: EngineState, donate: bool = False) -> Output:
    return forward(
        backbone_stack(model),
        batch.tokens,
        batch.sub_batches,
        kv_states=state.kv_cache,
        expert_slots=state.expert_slots,
        feature_layers=model.config.dspark_target_layer_ids if sizes.drafts else (),
        donate=donate,
    )


def _sample_verify_and_draft(
    model: Model,
    sizes: Sizes,
    plan: Plan,
    batch: StepBatch,
    streams: Streams,
    features: Features | None,
    state: DecodeState,
) -> tuple[DecodeState, StepResults]:
    """All of a step that follows the backbone's forward pass, which gave `streams` and `features`."""
    sampled = sample_next_tokens(model, sizes, batch, streams, state)
    drafts = state.pending_tokens[batch.rows.slot[: batch.num_decodes], 1:]
    verified = verify_drafts(batch, drafts, sampled.tokens)

    penalties = state.penalties
    if penalties is not None:  # The KV cache has taken each request's latest token and the drafts that were accepted.
        decode_slots = batch.rows.slot[: batch.num_decodes]
        is_cached = jnp.arange(sizes.width) < verified.num_kept[: batch.num_decodes, None]
        penalties = penalties.with_seen(decode_slots, jnp.where(is_cached, state.pending_tokens[decode_slots], -1))

    pending_tokens = verified.last_tokens[:, None]
    slots = jnp.where(verified.num_kept > 0, batch.rows.slot, -1)
    results = StepResults(num_kept=verified.num_kept, **sampled._asdict())
    drafter_state = state.drafter
    survival = state.survival
    if drafter_state is not None:
        observed = Observed(plan, batch, streams, features, verified)
        proposal = drafter_of(model.config).propose(model, sizes, observed, drafter_state, guess_for(batch, penalties))
        pending_tokens = jnp.concatenate([pending_tokens, proposal.drafts], axis=1)
        drafter_state = proposal.kv_states
        if survival is not None and proposal.survival is not None:
            survival = scatter(survival, slots, proposal.survival)
        results = results._replace(num_drafted=jnp.maximum(batch.query_lens[: batch.num_decodes] - 1, 0))

    state = DecodeState(
        context_lens=scatter(state.context_lens, slots, verified.context_lens),
        pending_tokens=scatter(state.pending_tokens, slots, pending_tokens),
        drafter=drafter_state,
        survival=survival,
        penalties=penalties,
    )
    if batch.options is not None and plan.tokens is not None:
        scores = score_chunks(model, streams, jnp.asarray(plan.tokens[1]), batch.options)
        results = results._replace(
            prompt_logprobs=scores.logprobs,
            prompt_top_tokens=scores.top_tokens,
            prompt_top_logprobs=scores.top_logprobs,
        )
    return state, jax.tree.map(lambda x: x[None], results)


# A burst runs on the GPU as one CUDA graph, in which kernels that do not depend on each other run side by side.
# XLA orders a loop in it only through the kernels of the loop's condition, so every condition needs one.
_ONE_CUDA_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    "xla_gpu_graph_min_graph_size": 1,  # A loop counts as one.
    "xla_disable_hlo_passes": "rematerialization",  # On a full GPU it searches for minutes, and has nothing to save.
}
_STATIC = ("structure", "sizes")
jit_step = functools.partial(jax.jit, engine_step, static_argnames=_STATIC, donate_argnames="state")
mixed_program = jit_step(compiler_options=CUBLAS_FIRST_CHOICE)
burst_program = jit_step(compiler_options=_ONE_CUDA_GRAPH)
jitted_prepare_batch = jax.jit(prepare_batch, static_argnames=("config", "sizes"))
_jitted_rest = jax.jit(_sample_verify_and_draft, static_argnames="sizes", donate_argnames="state")


def program_for(plan: Plan) -> jax.stages.Wrapped:
    """`engine_step`, jitted with the options for this kind of plan."""
    return burst_program if plan.prefill is None else mixed_program
