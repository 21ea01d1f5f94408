"""The engine's side on the device: it holds the weights and the KV cache, and launches the steps of step.py."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dsv4_jax import _checks, _device
from dsv4_jax.cache.kv_cache import PAGE
from dsv4_jax.inference import step
from dsv4_jax.inference.home import RingCopy
from dsv4_jax.inference.pages import pages_for
from dsv4_jax.inference.params import RequestParams
from dsv4_jax.inference.penalties import Penalties, empty_penalties, first_entry, with_entry
from dsv4_jax.inference.plan import Plan, Sizes
from dsv4_jax.inference.results import StepResults
from dsv4_jax.inference.scheduler import SchedulerOutput
from dsv4_jax.inference.state import EngineState, copy_rings, empty_state
from dsv4_jax.inference.weights import Weights
from dsv4_jax.model import Model
from dsv4_jax.parallel.homes import send_home
from dsv4_jax.parallel.processes import min_over_processes
from dsv4_jax.parallel.sharding import replicate
from dsv4_jax.runtime.offload import placement, slots

_NO_COPY = RingCopy(-1, -1)
_started_shapes: set[Hashable] = set()
"""The engines whose first steps this process has compiled. Asking JAX again would take longer than a step."""


class ModelRunner:
    """Runs what the scheduler plans.

    Every launch donates `state`. If one is interrupted, call `reset`.

    Args:
        model: The model.
        sizes: The engine's.
        num_pages: The pages of each home's KV cache.
        cached_experts: The slots of each offloaded layer.

    Attributes:
        weights: Those of the model, until they are replaced.
        state: The KV cache, and what else each running request carries from step to step.
        expert_slots: The caches of hot experts, if there are any.
    """

    def __init__(self, model: Model, sizes: Sizes, num_pages: int, cached_experts: int) -> None:
        self.sizes = sizes
        self._spec = model.spec
        self._num_pages = num_pages
        self._cached_experts = cached_experts
        self._offloaded_stacks = slots.offloaded_stacks(model.layers)
        self._is_offloaded = placement.host_bytes(model.layers) > 0
        self.weights = Weights.of(model)
        self._embedding_sharding = jnp.asarray(model.embed.weight.get_value()).sharding
        self._allocate()

    def launch(self, scheduled: SchedulerOutput) -> StepResults:
        """Starts one call of the device, and does not wait for it. Returns its results, on their way to the host."""
        self._copy_rings([work.restores for work in scheduled.homes])
        for home, work in enumerate(scheduled.homes):
            for running in work.prefilling:
                if running.request.params.adjusts_logits and not running.is_prefilling:
                    self._start_penalties(home, running.row.slot, running.request.params, running.prefill_tokens)
        results = self._run(scheduled.plan)
        self._copy_rings([work.saves for work in scheduled.homes])
        return jax.copy_to_host_async(results)

    def set_weights(self, weights: Weights) -> None:
        """The slots hold experts of the old weights, so they are emptied."""
        self.weights = weights
        if self.expert_slots is not None:
            self.expert_slots = slots.emptied(self.expert_slots)

    def reset(self) -> None:
        """Replaces the state, which may have been donated, by an empty one."""
        # A traceback may still refer to the old arrays, and the device may lack room for both.
        for array in jax.tree.leaves((self.state, self._penalties, self.expert_slots)):
            if not array.is_deleted():
                array.delete()
        self._allocate()

    def warm_up(self, plain_only: bool) -> None:
        """Compiles every shape of step, in parallel."""
        plans = self.empty_plans()[::-1]  # The largest takes longest, so it starts first.
        if not plain_only:
            plans = [each for plan in plans for each in (plan.with_options(), plan)]
            self._start_penalties(0, -1, RequestParams(max_new_tokens=0), np.zeros(0, np.int32))
        with self._compiling(plans):
            for plan in plans:
                if self._runs_eagerly(plan):
                    self._run(plan)
        if self.sizes.prefixes:
            self._copy_rings([[_NO_COPY]] * self.sizes.homes)

    def compile_first_steps(self, first_plan: Plan, decode_plan: Plan) -> None:
        """Compiles an engine's first step and the decode step that will follow it side by side, and not in turn."""
        shape = (self.weights.structure, self.sizes, self._num_pages, first_plan.options is None)
        if shape in _started_shapes:
            return
        with self._compiling([first_plan, decode_plan]):
            _started_shapes.add(shape)

    def empty_plans(self) -> list[Plan]:
        """A plan of each shape, all padding: those without prompts and then those with, each from the least."""
        decode_plans = [Plan.empty(self.sizes, rows, 0) for rows in self.sizes.decode_rows]
        mixed_plans = [Plan.empty(self.sizes, 0, tokens) for tokens in self.sizes.prefill_tokens]
        return [Plan.joined([plan] * self.sizes.homes) for plan in decode_plans + mixed_plans]

    def lower(self, plan: Plan) -> jax.stages.Lowered:
        """The program for plans of this shape."""
        return self._program_for(plan).lower(*self._arguments(plan))

    @contextlib.contextmanager
    def _compiling(self, plans: list[Plan]) -> Iterator[None]:
        """Lowers the programs in turn. Each compiles in a thread from then on, and is ready at the end of the block."""
        with concurrent.futures.ThreadPoolExecutor() as pool:
            compilations = [pool.submit(self.lower(plan).compile) for plan in plans if not self._runs_eagerly(plan)]
            yield
            for compilation in compilations:
                compilation.result()

    def _empty_state(self) -> EngineState:
        return empty_state(self._spec, self.sizes, self._num_pages)

    def _allocate(self) -> None:
        self.state = self._place(self._empty_state())
        self._penalties: Penalties | None = None
        self.expert_slots: slots.SlotsByLayer | None = None
        if self._cached_experts:
            self.expert_slots = self._place(slots.empty_slots(self._offloaded_stacks, self._cached_experts))

    def _needed_penalties(self) -> Penalties:
        """They take five bytes for each request and each token of the vocabulary, so only options allocate them."""
        spec = self._spec
        penalties = self._penalties or self._place(
            empty_penalties(spec.mesh, self.sizes.requests, spec.config.vocab_size)
        )
        self._penalties = penalties
        return penalties

    def _start_penalties(self, home: int, slot: int, params: RequestParams, tokens: np.ndarray) -> None:
        """Fills a slot's entry. A slot of -1 is padding."""
        mesh = self._spec.mesh
        slots = np.full(self.sizes.homes, -1, np.int32)
        slots[home] = slot
        entry = replicate(first_entry(params, tokens, self._spec.config.vocab_size), mesh)
        self._penalties = with_entry(mesh, self._needed_penalties(), send_home(slots, mesh), entry)

    def _place[T](self, state: T) -> T:
        """Commits a part of the state to the devices. A step may leave it so, and the next would then compile again."""
        if self._spec.mesh is not None:
            return state  # What `shard_map` returns is committed.
        return jax.device_put(state, self._embedding_sharding)

    def _runs_eagerly(self, plan: Plan) -> bool:
        """Prefill with offloaded experts runs layer by layer outside `jit`, so that copies overlap with kernels."""
        return self._is_offloaded and plan.prefill is not None

    def _arguments(self, plan: Plan) -> tuple[Any, ...]:
        device_plan = send_home(jax.tree.map(np.asarray, plan), self._spec.mesh)
        state = self.state if plan.options is None else self.state.with_penalties(self._needed_penalties())
        if plan.prefill is None and len(plan.decode.rows) <= self.sizes.cached_rows:
            state = state._replace(expert_slots=self.expert_slots)
        return self.weights.structure, self.sizes, self.weights.arrays, state, device_plan

    def _run(self, plan: Plan) -> StepResults:
        program = step.eager_step if self._runs_eagerly(plan) else self._program_for(plan)
        state, results = program(*self._arguments(plan))
        if plan.options is not None:
            self._penalties = state.decode_state.penalties
            state = state.with_penalties(None)
        if state.expert_slots is not None:
            self.expert_slots = state.expert_slots
            state = state._replace(expert_slots=None)
        self.state = state
        return results

    def _program_for(self, plan: Plan) -> jax.stages.Wrapped:
        return step.program_for(plan)

    def _copy_rings(self, copies_by_home: list[list[RingCopy]]) -> None:
        if not any(copies_by_home):
            return
        # One shape, so one compilation.
        padded = [copies + [_NO_COPY] * (self.sizes.prompts - len(copies)) for copies in copies_by_home]
        slot_pairs = np.concatenate([np.array(copies, np.int32).T for copies in padded])
        self.state = copy_rings(self._spec.mesh, self.sizes, self.state, send_home(slot_pairs, self._spec.mesh))


def choose_num_pages(model: Model, sizes: Sizes, cache_tokens: int | None, cached_experts: int) -> int:
    """Sizes the KV cache, and refuses one that does not fit the device.

    Args:
        model: The model.
        sizes: The engine's.
        cache_tokens, cached_experts: As for `Engine`.

    Returns:
        The number of pages of each home.
    """
    one_home = dataclasses.replace(model.spec, mesh=None)

    def cache_bytes(num_pages: int) -> int:
        return _device.bytes_of(empty_state.eval_shape(one_home, sizes, num_pages))

    pages_per_request = pages_for(sizes.max_len)
    if sizes.requests * pages_per_request * PAGE >= 2**31:
        limit = "2^31" if sizes.homes == 1 else f"{sizes.homes} × 2^31"
        raise ValueError(f"max_requests × max_len must be below {limit}, got {sizes.all_requests} × {sizes.max_len}")
    page_bytes = cache_bytes(2) - cache_bytes(1)
    ring_bytes = cache_bytes(1) - page_bytes
    slot_bytes = slots.slot_bytes(slots.offloaded_stacks(model.layers), cached_experts) if cached_experts else 0

    if cache_tokens is None:
        num_offloaded = sum(map(placement.is_offloaded, (*model.layers, *model.mtp)))
        in_flight_bytes = placement.in_flight_bytes(model.config, num_offloaded)
        budget = max((_device.free_memory() - slot_bytes - in_flight_bytes) // 2 - ring_bytes, 1)
        # A model without compressed layers has pages of no size.
        affordable = min_over_processes(min(budget // max(page_bytes, 1), 2**30), model.spec.mesh)
        # Down to a power of two, so that the shapes do not follow the free memory.
        affordable = 2 ** affordable.bit_length() // 2
        num_pages = min(sizes.requests * pages_per_request, max(pages_per_request, affordable))
    else:
        all_pages = pages_for(_checks.integer("cache_tokens", cache_tokens, 1, sizes.homes * (2**31 - PAGE)))
        # A request lies on one home, so each has room for the longest that `cache_tokens` allows.
        num_pages = max(-(-all_pages // sizes.homes), min(all_pages, pages_per_request))
    _device.fits_device(
        f"a {'cache' if sizes.homes == 1 else 'home'} for {sizes.requests} requests and {num_pages * PAGE} tokens",
        slot_bytes + ring_bytes + num_pages * page_bytes,
        "lower max_requests, max_len or cache_tokens",
    )
    return num_pages
