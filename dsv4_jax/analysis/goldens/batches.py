"""Batches of requests on the paged KV cache: the hard ones, and the inputs that describe one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Integer

from dsv4_jax.analysis.conformance.definition import Case, Inputs
from dsv4_jax.analysis.conformance.random_inputs import RandomInputs
from dsv4_jax.cache.kv_cache import PAGE, SPARE, ring_size
from dsv4_jax.config.config import Config
from dsv4_jax.config.layer_spec import CSA_RATIO

_SPARE_SLOTS = 2
_PADDING = 3
_MOST_PAGES = 256
"""Where a batch needs more and may share them, the pages that it does not write recur in its table."""


class Sizes(NamedTuple):
    """What decides the shapes of a batch's inputs."""

    tokens: int
    table_width: int
    pages: int


class Batch(NamedTuple):
    """The requests of one call."""

    context_lens: Integer[np.ndarray, " requests"]
    query_lens: Integer[np.ndarray, " requests"]
    sizes: Sizes

    @property
    def slots(self) -> int:
        """How many rings the cache has."""
        return len(self.query_lens) + _SPARE_SLOTS

    @property
    def positions(self) -> Integer[np.ndarray, " tokens"]:
        """Of each token in its request, and -1 for padding."""
        runs = [start + np.arange(length) for start, length in zip(self.context_lens, self.query_lens, strict=True)]
        return np.concatenate([*runs, np.full(self.sizes.tokens - self.query_lens.sum(), -1)])

    def with_shared_pages(self) -> "Batch":
        """The batch with a small pool, for an op to which it makes no difference that old pages recur."""
        most_written = self.sizes.tokens // PAGE + 2 * len(self.query_lens)
        return self._replace(sizes=self.sizes._replace(pages=min(self.sizes.pages, _MOST_PAGES + most_written)))

    def lengths(self) -> Inputs:
        return dict(context_lens=self.context_lens, query_lens=self.query_lens)

    def draw_slots(self, random: RandomInputs) -> Integer[np.ndarray, " requests"]:
        """A ring for each request, in no order."""
        return random.numpy.permutation(self.slots)[: len(self.query_lens)]

    def draw_page_table(self, random: RandomInputs) -> Integer[np.ndarray, "requests width"]:
        """Pages in no order, and -1 past each request's last. Those that the call writes belong to one request each."""
        place = np.arange(self.sizes.table_width)
        is_used = place < _pages_for(self.context_lens + self.query_lens)[:, None]
        is_old = place < self.context_lens[:, None] // PAGE
        is_written = is_used & ~is_old
        written, others = np.split(random.numpy.permutation(self.sizes.pages), [is_written.sum()])
        table = np.full(is_used.shape, -1)
        table[is_written] = written
        table[is_old] = np.resize(others, is_old.sum())
        return table


def _pages_for(tokens: Integer[np.ndarray, " requests"]) -> Integer[np.ndarray, " requests"]:
    return -(-tokens // PAGE)


def _of_one_shape(config: Config, named: Mapping[str, Sequence[tuple[int, int]]], padding: int) -> dict[str, Batch]:
    """Makes batches from each request's (context_len, query_len). Idle requests and padding even their shapes out."""
    requests = max(map(len, named.values()))
    limit = config.max_position_embeddings
    lengths = {}
    for name, pairs in named.items():
        context_lens, query_lens = np.pad(np.array(pairs), ((0, requests - len(pairs)), (0, 0))).T
        query_lens = np.minimum(query_lens, limit)
        lengths[name] = (np.clip(context_lens, 0, limit - query_lens), query_lens)
    pages = [_pages_for(context_lens + query_lens) for context_lens, query_lens in lengths.values()]
    sizes = Sizes(
        tokens=max(int(query_lens.sum()) for _, query_lens in lengths.values()) + padding,
        table_width=int(np.max(pages)),
        pages=int(np.sum(pages, axis=1).max()) + 1,
    )
    return {name: Batch(context_lens, query_lens, sizes) for name, (context_lens, query_lens) in lengths.items()}


def _hard_batches(config: Config) -> dict[str, Batch]:
    window = config.sliding_window
    all_picked = CSA_RATIO * config.index_topk  # The longest request of which CSA takes every group.
    last = config.max_position_embeddings
    # A page ends where groups of every ratio do.
    around_groups = [0, 1, 2, 3, 4, 6, 7, 8, 11, 19, PAGE - 2, PAGE - 1, PAGE, 2 * PAGE - 1]
    around_window = [window - 2, window - 1, window, ring_size(window) - 1, ring_size(window)]
    around_top_k = [all_picked - 2, all_picked - 1, all_picked + 3, 3 * all_picked - 1]
    beyond_ring = ring_size(max(window, PAGE)) + 5
    few_tokens = {
        "decode": [(context_len, 1) for context_len in around_groups + around_window + around_top_k],
        "drafts": [(2, 2), (5, 0), (3, SPARE), (window - 2, 4), (0, 0), (PAGE - 3, 5), (2 * all_picked + 1, 3)],
    }
    many_tokens = {
        "prefill": [(0, 3), (0, 4), (0, 5), (0, PAGE - 1), (0, beyond_ring)],
        "chunks": [(1, 2), (6, 7), (PAGE, PAGE), (all_picked - 9, 20), (2 * PAGE - 6, beyond_ring)],
    }
    late = {"late_positions": [(last - 5, 5), (last // 16 + PAGE - 2, 3)]}
    return {
        **_of_one_shape(config, many_tokens, _PADDING),
        **_of_one_shape(config, few_tokens, _PADDING),
        **_of_one_shape(config, late, padding=0),
    }


def hard_cases(config: Config, draw: Callable[[Batch, RandomInputs], Inputs]) -> dict[str, Case]:
    """The cases that all ops on the KV cache share: lengths around each group, window, ring, page and the top k."""
    return {name: functools.partial(draw, batch) for name, batch in _hard_batches(config).items()}


def random_batch(config: Config, random: RandomInputs, tokens: int) -> Batch:
    """Up to four requests that share so many tokens, each with a context of up to twice what CSA picks."""
    requests = max(min(tokens, 4), -(-tokens // config.max_position_embeddings))
    query_lens = np.diff(np.arange(requests + 1) * tokens // requests)
    context_lens = random.numpy.integers(0, 2 * CSA_RATIO * config.index_topk, requests)
    return _of_one_shape(config, {"": list(zip(context_lens, query_lens, strict=True))}, padding=0)[""]
