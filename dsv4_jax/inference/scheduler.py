"""Decides, on the host, what each step works on.

A step is planned while the one before it still runs, so from bounds on the requests' lengths. A request that turns
out to have ended takes part in a few steps more, whose results are dropped. The device runs steps in order, so slots
and pages can be handed on at once.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from dsv4_jax.cache.kv_cache import PAGE
from dsv4_jax.inference.pages import Pages, page_keys, pages_for
from dsv4_jax.inference.plan import Plan, Row, Sizes
from dsv4_jax.inference.request import Request


@dataclasses.dataclass(eq=False)
class Job:
    """A request from its admission until it ends or is evicted."""

    request: Request
    row: Row
    pages: list[int]
    known: Int32[np.ndarray, " n"]
    """The prompt, and what came of it before an eviction."""
    fed: int
    in_flight: int = 0
    """Steps that will give it tokens."""

    @property
    def prefilling(self) -> bool:
        return self.fed < len(self.known)

    @property
    def length(self) -> int:
        """What the cache holds of it, as far as the host has heard."""
        return len(self.request.prompt) + len(self.request.tokens) - 1

    def end_after(self, steps: int, width: int) -> int:
        return min(self.length + (self.in_flight + steps) * width, self.request._end)


class Step(NamedTuple):
    plan: Plan
    decoding: list[Job]
    prefilling: list[Job]
    restores: list[tuple[int, int]]
    """From which slot to which to copy rings before the step, as `saves` is for after it."""
    saves: list[tuple[int, int]]

    @property
    def jobs(self) -> list[Job]:
        return self.decoding + self.prefilling


class Scheduler:
    def __init__(self, sizes: Sizes, pages: int, burst: int) -> None:
        self.sizes, self.pages = sizes, Pages(pages, range(sizes.requests, sizes.requests + sizes.prefixes))
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: dict[Request, Job] = {}  # The oldest first.
        self.counts: collections.Counter[str] = collections.Counter()
        self._keys: dict[Request, list[bytes]] = {}
        self.burst, self._calm = burst, 0  # The steps since the last prompt.
        self._free_slots = list(range(sizes.requests))[::-1]
        self._table = np.full((sizes.requests, pages_for(sizes.max_len)), -1, np.int32)

    def __contains__(self, request: Request) -> bool:
        return request in self._keys

    def add(self, request: Request) -> None:
        self._keys[request] = page_keys(request) if self.sizes.prefixes else []
        self.pages.announce(self._keys[request])
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._release(request)
        else:
            self.waiting.remove(request)
        self.pages.retire(self._keys.pop(request))

    def evict_youngest(self) -> None:
        """It waits at the front, and is then computed again from its tokens."""
        request = next(reversed(self.running))
        self._release(request)
        self.waiting.appendleft(request)
        self.counts["evictions"] += 1

    def next_step(self) -> Step | None:
        steps = self._steps()
        decoding, (chunks, restores) = self._decodes(steps), self._chunks()
        if not decoding and not chunks:
            return None
        plan = Plan.empty(self.sizes, len(decoding), sum(chunks.values()))._replace(steps=np.int32(steps))
        self._calm = 0 if chunks else self._calm + steps
        for place, (job, end) in enumerate(decoding.items()):
            plan.decode.rows[place] = job.row._replace(end=end)
            job.in_flight += steps
        plan.decode.table[: len(decoding)] = self._table[[job.row.slot for job in decoding]]
        saves = self._feed(plan, chunks) if chunks else []
        return Step(plan, list(decoding), list(chunks), restores, saves)

    def _steps(self) -> int:
        """Several only while no prompt waits and no page can run out. They grow from one after each prompt."""
        jobs, most = self.running.values(), min(self.burst, self._calm)
        if most < 2 or self.waiting or any(job.prefilling for job in jobs):
            return 1
        left = [job.request._end - job.length - job.in_flight for job in jobs]
        ends = ((job, job.end_after(most, self.sizes.width)) for job in jobs)
        needed = sum(max(pages_for(end) - len(job.pages), 0) for job, end in ends)
        return 1 if needed and needed > self.pages.count - self.pages.in_use() else min(most, max([1, *left]))

    def _decodes(self, steps: int) -> dict[Job, int]:
        """Each with its greatest length after the steps. The oldest never lacks a page, so all end in time."""
        ends = {}
        for request, job in list(self.running.items()):
            if job.prefilling or job.length + job.in_flight >= request._end:
                continue
            end = job.end_after(steps, self.sizes.width)
            while request in self.running and not self._grow(job, end):
                self.evict_youngest()
            if request in self.running:
                ends[job] = end
        return ends

    def _grow(self, job: Job, length: int, spare: int = 0) -> bool:
        if length <= PAGE * len(job.pages):
            return True
        if (new := self.pages.take(pages_for(length) - len(job.pages), spare)) is None:
            return False
        job.pages += new
        self._table[job.row.slot, : len(job.pages)] = job.pages
        return True

    def _release(self, request: Request) -> None:
        job = self.running.pop(request)
        self.pages.release(job.pages)
        self._free_slots.append(job.row.slot)

    def _chunks(self) -> tuple[dict[Job, int], list[tuple[int, int]]]:
        """The tokens to feed of each prompt, admitting more while there is room; and the rings that those need."""
        chunks: dict[Job, int] = {}
        begun, restores = [job for job in self.running.values() if job.prefilling], []
        tokens, pages = self.sizes.prefill_tokens[-1], self.sizes.prompt_pages
        for job in itertools.chain(begun, self._admissions(begun, restores)):
            end = min(len(job.known), job.fed + tokens, pages * PAGE)
            keys = self._keys[job.request]
            whole = range(job.fed // PAGE + 1, min(end // PAGE, len(keys)) + 1)
            end = next((n * PAGE for n in whole if self.pages.wants_prefix(keys, n)), end)
            if end <= job.fed:
                break
            chunks[job], tokens, pages = end - job.fed, tokens - (end - job.fed), pages - pages_for(end)
            if not tokens or len(chunks) == self.sizes.prompts:
                break
        return chunks, restores

    def _admissions(self, begun: list[Job], restores: list[tuple[int, int]]) -> Iterator[Job]:
        """In order, but one whose prefix another is computing waits for that."""
        coming = {key for job in begun for key in self._keys[job.request][job.fed // PAGE :]}
        for request in list(itertools.islice(self.waiting, len(self._free_slots))):
            keys = self._keys[request]
            prefix = self.pages.longest_prefix(keys)
            shared = prefix.pages if prefix else []
            if not coming.isdisjoint(keys[len(shared) :]):
                continue
            # A hit starts one token early: that gives logits, and the drafter's last row depends on the next token.
            row, fed = Row.of(request, self._free_slots[-1], PAGE * len(shared)), max(PAGE * len(shared) - 1, 0)
            known = np.concatenate([request.prompt, np.array(request.tokens, np.int32)])
            job = Job(request, row, self.pages.share(list(shared)), known, fed)
            self._table[row.slot, : len(shared)] = shared
            growing = sum(PAGE * len(other.pages) < other.request._end for other in self.running.values())
            if not self._grow(job, len(known), spare=growing):
                self.pages.release(shared)
                return
            self.waiting.remove(request)
            self.running[request] = job
            self._free_slots.pop()
            self.counts["reused_tokens"] += fed
            restores += [(prefix.slot, row.slot)] if prefix else []
            coming.update(keys[len(shared) :])
            yield job

    def _feed(self, plan: Plan, chunks: dict[Job, int]) -> list[tuple[int, int]]:
        """Fills in the plan's second part. Returns the rings to save after it."""
        assert plan.prefill is not None and plan.tokens is not None
        first, table, saves = 0, [], {}
        for place, (job, count) in enumerate(chunks.items()):
            past, end, keys = job.fed, job.fed + count, self._keys[job.request]
            job.fed, job.in_flight = end, int(end == len(job.known))
            plan.prefill.rows[place] = job.row._replace(past=past, end=end, samples=job.in_flight)
            following = np.append(job.known[past + 1 : end + 1], -1)[:count]
            plan.tokens[:, first : first + count] = job.known[past:end], following
            first, table = first + count, table + job.pages[: pages_for(end)]
            whole = end // PAGE
            if end % PAGE == 0 and whole <= len(keys) and self.pages.wants_prefix(keys, whole):
                saves[self.pages.keep_prefix(keys[whole - 1], job.pages[:whole])] = job.row.slot
        plan.prefill.table[: len(table)] = table
        self.counts["prefilled_tokens"] += first
        return [(source, target) for target, source in saves.items()]
