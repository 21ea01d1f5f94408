"""Who holds which page of the cache: requests, and the prefixes that later requests can start from.

A prefix is whole pages, and a copy of the rings at their end. A copy is too large to keep for every page, so there is
one where prompts are known to part, and one at each prompt's last whole page.
"""

import collections
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsv4_jax.cache.kv_cache import PAGE
from dsv4_jax.inference.request import Request

_REMEMBERED = 256
"""Finished prompts that still show where prompts part."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def page_keys(request: Request) -> list[bytes]:
    """For each whole page of the prompt, a hash of all that the cache's content up to there depends on."""
    keys, key, settings = [], b"", request._settings
    for end in range(PAGE, len(request.prompt) + 1, PAGE):
        shifted = settings.rope_offset and settings.rope_offset_start < end
        offset = np.array([settings.rope_offset, settings.rope_offset_start] if shifted else [0, 0])
        keys.append(key := hashlib.sha256(key + request.prompt[end - PAGE : end].tobytes() + offset.tobytes()).digest())
    return keys


class Prefix(NamedTuple):
    pages: list[int]
    slot: int


class Pages:
    def __init__(self, count: int, prefix_slots: Sequence[int]) -> None:
        self.count, self.free, self._free_slots = count, list(range(count))[::-1], list(prefix_slots)
        self._by_requests, self._by_prefixes = np.zeros((2, count), np.int32)
        self._prefixes: collections.OrderedDict[bytes, Prefix] = collections.OrderedDict()  # The stalest first.
        self._prompts: collections.Counter[bytes] = collections.Counter()
        self._finished: collections.deque[list[bytes]] = collections.deque()

    def in_use(self) -> int:
        """By requests. Pages that only prefixes hold are given up on demand."""
        return int(np.count_nonzero(self._by_requests))

    def take(self, count: int, spare: int = 0) -> list[int] | None:
        """None unless `spare` more could be had after these."""
        if count + spare > len(self.free) and count + spare > self.count - self.in_use():
            return None
        while count > len(self.free):
            self._drop_stalest()
        return self.share([self.free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        self._by_requests[pages] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        self._let_go(self._by_requests, pages)

    def longest_prefix(self, keys: list[bytes]) -> Prefix | None:
        key = next((key for key in reversed(keys) if key in self._prefixes), None)
        if key is None:
            return None
        self._prefixes.move_to_end(key)
        return self._prefixes[key]

    def wants_prefix(self, keys: list[bytes], pages: int) -> bool:
        """Whether to keep one after so many pages of a prompt."""
        key = keys[pages - 1]
        return key not in self._prefixes and (pages == len(keys) or self._prompts[key] > self._prompts[keys[pages]])

    def keep_prefix(self, key: bytes, pages: list[int]) -> int:
        """The slot to copy the rings to."""
        if not self._free_slots:
            self._drop_stalest()
        self._by_prefixes[pages] += 1
        self._prefixes[key] = Prefix(pages, self._free_slots.pop())
        return self._prefixes[key].slot

    def clear_prefixes(self) -> None:
        while self._prefixes:
            self._drop_stalest()

    def announce(self, keys: list[bytes]) -> None:
        self._prompts.update(keys)

    def retire(self, keys: list[bytes]) -> None:
        self._finished.append(keys)
        for key in self._finished.popleft() if len(self._finished) > _REMEMBERED else ():
            if left := self._prompts.pop(key) - 1:
                self._prompts[key] = left

    def _drop_stalest(self) -> None:
        _, prefix = self._prefixes.popitem(last=False)
        self._free_slots.append(prefix.slot)
        self._let_go(self._by_prefixes, prefix.pages)

    def _let_go(self, holders: np.ndarray, pages: list[int]) -> None:
        holders[pages] -= 1
        self.free += np.array(pages, int)[self._by_requests[pages] + self._by_prefixes[pages] == 0].tolist()
