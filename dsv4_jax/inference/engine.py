"""Generation for many requests that come and go."""

import collections
import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dsv4_jax import _checks, _device
from dsv4_jax.cache.kv_cache import PAGE
from dsv4_jax.inference import step as device
from dsv4_jax.inference.pages import pages_for
from dsv4_jax.inference.plan import MOST_STEPS, Plan, Sizes
from dsv4_jax.inference.request import Request, Settings, check_length, checked_sampling
from dsv4_jax.inference.scheduler import Scheduler, Step
from dsv4_jax.model import Model
from dsv4_jax.parallel.mesh import replicate
from dsv4_jax.parallel.processes import least
from dsv4_jax.runtime.offload import placement as offload
from dsv4_jax.text.tokenizer import Tokenizer

CHUNK_TOKENS, PREFIXES, BURST = 4096, 32, 8


class Stats(NamedTuple):
    waiting: int
    running: int
    pages: int
    free_pages: int
    prefix_pages: int
    """Those that only kept prefixes hold. They are given up when a request needs them."""
    prefilled_tokens: int
    reused_tokens: int
    evictions: int
    drafted: int
    accepted: int


@dataclasses.dataclass
class _Call:
    step: Step
    results: device.Results
    taken: int = 0
    """How many of its steps."""


class Engine:
    """Runs requests together on one paged cache. It works only inside its calls, and is for one thread.

    Args:
        max_requests: how many run at a time. More wait.
        max_len: the most tokens of a request, prompt included. The default is 4096, or the model's limit if less.
        cache_tokens: room for so many tokens in all. The default is `max_requests * max_len`, or what half of the
            free memory holds if that is less.
        draft_tokens: up to 4 tokens that the MTP layer guesses ahead. They change the speed and not the output.
        chunk_tokens: about the most tokens of prompts in a step.
        prefixes: how many prefixes of prompts are kept for later requests to start from.
        burst: the most steps that the device runs on one call, while no prompt waits. That hides the host's time for
            a call, and a new request may wait for twice as many steps. `step` still hands them out one by one.
    """

    def __init__(
        self,
        model: Model,
        *,
        max_requests: int = 64,
        max_len: int | None = None,
        cache_tokens: int | None = None,
        draft_tokens: int = 0,
        chunk_tokens: int = CHUNK_TOKENS,
        prefixes: int = PREFIXES,
        burst: int = BURST,
    ) -> None:
        self._structure, self._weights = _flattened(model)
        self._model = jax.tree.map(lambda _: None, model)  # Without its weights, which may be swapped.
        self._offloaded = offload.host_bytes(model.layers) > 0
        self._tokenizer = functools.cache(functools.partial(Tokenizer, self._model))
        longest = model.config.max_position_embeddings
        self._sizes = Sizes(
            _checks.integer("max_requests", max_requests, 1, 4096),
            _checks.integer("max_len", min(longest, 4096) if max_len is None else max_len, 2, longest),
            checked_drafts(model, draft_tokens),
            _checks.integer("chunk_tokens", chunk_tokens, 1, 65536),
            _checks.integer("prefixes", prefixes, 0, 4096),
        )
        burst = _checks.integer("burst", burst, 1, MOST_STEPS)
        pages = _pages(model, self._sizes, cache_tokens)
        self._layers, self._slots = offload.commit_to_devices(device.empty(model.spec, self._sizes, pages), model)
        self._scheduler, self._streams = Scheduler(self._sizes, pages, burst), itertools.count()
        self._in_flight: collections.deque[_Call] = collections.deque()

    def submit(
        self,
        prompt: str | Sequence[int] | Any,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        *,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        stop_tokens: Collection[int] | None = None,
        rope_offset: int = 0,
        rope_offset_start: int = 0,
    ) -> Request:
        """Queues a prompt, as text or as tokens. One that could never fit is refused.

        Without a `seed`, each request of the engine has random numbers of its own. `stop_tokens` is the config's EOS
        unless given. From position `rope_offset_start` on, rotary positions have `rope_offset` added, down to 0.
        """
        config, most = self._model.config, self._model.config.max_position_embeddings
        tokens = self._tokenizer().encode(prompt) if isinstance(prompt, str) else prompt
        tokens = _checks.integers("the prompt", tokens, ("length",))
        self._model._check_vocabulary(tokens, True)
        stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must be strings that are not empty, got {stop!r:.80}")
        if stop:
            self._tokenizer()  # Raises if there is none.
        ends = config._stop_tokens if stop_tokens is None else stop_tokens
        settings = Settings(
            _checks.integer("max_new_tokens", max_new_tokens, 0),
            *checked_sampling(temperature, top_p, 0 if seed is None else seed),
            stop=stop,
            stop_tokens=frozenset(_checks.integer("each of stop_tokens", t, 0, config.vocab_size - 1) for t in ends),
            rope_offset=_checks.integer("rope_offset", rope_offset, -most, most),
            rope_offset_start=_checks.integer("rope_offset_start", rope_offset_start, 0, most),
        )
        limits = {"max_len": self._sizes.max_len, "cache_tokens": self._scheduler.pages.count * PAGE}
        limits["max_position_embeddings - rope_offset"] = most - settings.rope_offset
        check_length("the prompt", len(tokens), settings.max_new_tokens, **limits)
        if seed is None:
            settings = dataclasses.replace(settings, stream=next(self._streams) % 2**32)
        return self._queue(tokens, settings)

    def step(self) -> list[Request]:
        """Starts a step, and takes in the one before it. Returns the requests that this gave tokens to, or ended."""
        calls, running = self._in_flight, self._scheduler.running
        while calls and not any(running.get(job.request) is job for job in calls[0].step.jobs):
            calls.popleft()
        earlier = bool(calls)
        if len(calls) < 2 and (step := self._scheduler.next_step()):
            calls.append(_Call(step, self._launch(step)))
        return self._take_in() if earlier else []

    def run(self) -> None:
        """Until every request has ended."""
        while self.busy:
            self.step()

    def stream(self, request: Request) -> Iterator[str]:
        """The text of `request`, piece by piece, until it ends. The other requests run meanwhile."""
        self._check_own(request)
        sent = 0
        while True:
            ended, text = request.finish_reason, request.text
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)
            if ended:
                return
            self.step()

    def cancel(self, request: Request) -> None:
        """It keeps the tokens that it has. Does nothing to one that has ended."""
        self._check_own(request)
        if not request.finish_reason:
            request.finish_reason = "cancelled"
            self._scheduler.remove(request)

    def set_weights(self, model: Model) -> None:
        """Takes the weights of a model that differs in nothing else, and compiles nothing.

        Kept prefixes are dropped. Unfinished requests keep their tokens, and go on as if those were their prompt.
        """
        structure, weights = _flattened(model)
        if structure != self._structure or list(map(jax.typeof, weights)) != list(map(jax.typeof, self._weights)):
            raise ValueError("the new model must have the engine's config, numerics, backend, adapters and offload")
        self._weights = weights
        while self._scheduler.running:
            self._scheduler.evict_youngest()
        self.clear_prefixes()

    def clear_prefixes(self) -> None:
        self._scheduler.pages.clear_prefixes()

    def warm_up(self) -> None:
        """Compiles every shape of step, in parallel. Without this each is compiled when it is first needed."""
        plans = self._plans()[::-1]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jobs = [pool.submit(self._lowered(plan).compile) for plan in plans if not self._by_layers(plan)]
            for plan in filter(self._by_layers, plans):
                self._layers, self._slots, _ = device.layer_by_layer(*self._arguments(plan))
            for job in jobs:
                job.result()
        self._copy([(-1, -1)] if self._sizes.prefixes else [])

    @property
    def busy(self) -> bool:
        """Whether any request has yet to end."""
        return bool(self._scheduler.waiting or self._scheduler.running)

    @property
    def stats(self) -> Stats:
        """The counts are since the engine was made. The acceptance rate is `accepted / drafted`."""
        s, pages = self._scheduler, self._scheduler.pages
        kept = pages.count - len(pages.free) - pages.in_use()
        state = len(s.waiting), len(s.running), pages.count, len(pages.free), kept
        return Stats(*state, *(s.counts[name] for name in Stats._fields[len(state) :]))

    def _queue(self, prompt: Any, settings: Settings) -> Request:
        request = Request(np.array(prompt, np.int32), settings, self._tokenizer)
        if not request.finish_reason:
            self._scheduler.add(request)
        return request

    def _check_own(self, request: Request) -> None:
        if not isinstance(request, Request) or not (request.finish_reason or request in self._scheduler):
            raise ValueError(f"expected a request of this engine, got {request!r:.80}")

    def _plans(self) -> list[Plan]:
        """An empty one of each shape."""
        plans = [Plan.empty(self._sizes, rows, 0) for rows in self._sizes.decode_rows]
        return plans + [Plan.empty(self._sizes, 0, tokens) for tokens in self._sizes.prefill_tokens]

    def _arguments(self, plan: Plan) -> tuple[Any, ...]:
        sent = replicate(jax.tree.map(np.asarray, plan), self._model.spec.mesh)
        return self._structure, self._sizes, self._weights, self._layers, self._slots, sent

    def _by_layers(self, plan: Plan) -> bool:
        return self._offloaded and plan.tokens is not None

    def _lowered(self, plan: Plan) -> jax.stages.Lowered:
        return device.program_for(plan).lower(*self._arguments(plan))

    def _launch(self, step: Step) -> device.Results:
        self._copy(step.restores)
        program = device.layer_by_layer if self._by_layers(step.plan) else device.program_for(step.plan)
        self._layers, self._slots, results = program(*self._arguments(step.plan))
        self._copy(step.saves)
        return jax.copy_to_host_async(results)

    def _copy(self, pairs: list[tuple[int, int]]) -> None:
        if pairs:
            padded = np.array(pairs + [(-1, -1)] * (self._sizes.prompts - len(pairs)), np.int32).T
            self._layers, self._slots = device.copy_rings(self._sizes, (self._layers, self._slots), padded)

    def _take_in(self) -> list[Request]:
        """The oldest step that has been started."""
        call, scheduler = self._in_flight[0], self._scheduler
        step, (tokens, logprobs, kept) = call.step, (np.asarray(x)[call.taken].tolist() for x in call.results)
        call.taken += 1
        if call.taken == step.plan.steps:
            self._in_flight.popleft()
        rows, width, changed = len(step.plan.decode.rows), self._sizes.width, []
        for row, job in (*enumerate(step.decoding), *enumerate(step.prefilling, rows)):
            request = job.request
            if not kept[row] or scheduler.running.get(request) is not job:
                continue
            job.in_flight -= 1
            if row < rows and width > 1:
                scheduler.counts["drafted"] += min(width, request._settings.max_new_tokens - len(request.tokens)) - 1
                scheduler.counts["accepted"] += kept[row] - 1
            first = row + min(row, rows) * (width - 1)
            for place in range(first, first + kept[row]):
                request._add(tokens[place], logprobs[place])
                if request.finish_reason:
                    scheduler.remove(request)
                    break
            changed.append(request)
        return changed


def checked_drafts(model: Model, draft_tokens: int) -> int:
    if draft_tokens := _checks.integer("draft_tokens", draft_tokens, 0, 4):
        model._require_mtp()
        if model.mtp[0].attn.ratio:
            raise ValueError("drafting needs an MTP layer without a compressor, as in the released models")
    return draft_tokens


def _flattened(model: Model) -> tuple[Any, list[jax.Array]]:
    """Flattening a model takes longer than a step, so it is done once. Its tokenizer is no reason to compile."""
    if not isinstance(model, Model):
        raise ValueError(f"expected a Model, got {type(model).__name__}")
    model = offload.commit_to_devices(jax.tree.map(jnp.asarray, model), model)
    model._files = None
    weights, structure = jax.tree.flatten(model)
    return _first_seen(structure), weights


@functools.lru_cache(64)
def _first_seen(structure: Any) -> Any:
    """`jit` compares its static arguments at each call, which is quick only for the very object that it has."""
    return structure


def _pages(model: Model, sizes: Sizes, cache_tokens: int | None) -> int:
    def size(pages: int) -> int:
        return _device.bytes_of(device.empty.eval_shape(model.spec, sizes, pages))

    one = pages_for(sizes.max_len)
    if sizes.requests * one * PAGE >= 2**31:
        raise ValueError(f"max_requests × max_len must be below 2^31, got {sizes.requests} × {sizes.max_len}")
    rings, each = 2 * size(1) - size(2), size(2) - size(1)
    if cache_tokens is None:  # In powers of two, so that the shapes do not follow the free memory.
        fitting = min(max(_device.free_memory() // 2 - rings, 1) // max(each, 1), 2**30)
        fitting = least(fitting, model.spec.mesh)
        pages = min(sizes.requests * one, max(one, 1 << fitting.bit_length() >> 1))
    else:
        pages = pages_for(_checks.integer("cache_tokens", cache_tokens, 1, 2**31 - PAGE))
    what = f"a cache for {sizes.requests} requests and {pages * PAGE} tokens"
    _device.fits_device(what, rings + pages * each, "lower max_requests, max_len or cache_tokens")
    return pages
