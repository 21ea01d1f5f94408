"""What the scheduler tells the device about one step, in arrays of a few fixed shapes.

A step runs the model over one flat run of tokens, which has two parts:

    | decode: `width` places for each decoding request | prefill: chunks of prompts, end to end |

A decoding request's places hold its latest token and its drafts, which are on the device already. A step may lack the
prefill part.

Each shape of step has two programs. The plain one samples with a temperature and `top_p`. The one *with options* can do
all else that a request may ask for, and runs only while one of the step's requests needs it.

On a mesh, each home has a plan of its own, and all have the same shape.
"""

import dataclasses
import struct
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int32

from dsv4_jax.inference.pages import pages_for
from dsv4_jax.inference.params import RequestParams
from dsv4_jax.inference.request import Request

MAX_BURST = 32
"""The most steps of one plan, and so the longest burst."""
_MAX_CHUNKS = 16
"""The most prompts that one step prefills."""
_MAX_PREFILL_PAGES = 1024
"""The most pages that the chunks of one step read, unless one request alone has more."""
_TILE = 64
"""The kernels work on tiles of so many tokens."""
_MIN_DECODE_ROWS = 8
_MAX_TEMPERATURE = 1e38
"""A float32 holds it."""


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The limits of each of an engine's homes, which fix the shapes of its steps. They are static arguments."""

    requests: int
    """The most requests that run at a time."""
    max_len: int
    """The most tokens of a request, prompt included."""
    drafts: int
    """The draft tokens of each decoding request."""
    chunk: int
    """About the most tokens of prompts in a step."""
    prefixes: int
    """The slots of the prefix cache, which follow those of the requests."""
    homes: int = 1
    """How many such homes there are."""
    verify_cost: float = 0.0
    """What a token adds to the time of a step, as a share of that of a step with none. 0 verifies every draft."""
    cached_rows: int = 0
    """The most rows of a step without prompts whose experts all find room in the cache of hot experts."""
    only_greedy: bool = False
    """Whether a step may take every temperature for 0, and so compiles sooner."""

    @property
    def all_requests(self) -> int:
        """The most requests that run at a time on all homes together."""
        return self.homes * self.requests

    @property
    def width(self) -> int:
        """The places of a decoding request in a step: its latest token and its drafts."""
        return 1 + self.drafts

    @property
    def slots(self) -> int:
        """The sets of rings that the KV cache has."""
        return self.requests + self.prefixes

    @property
    def prompts(self) -> int:
        """The most chunks in a step, each of another prompt."""
        return min(self.requests, _MAX_CHUNKS)

    @property
    def prompt_pages(self) -> int:
        """The most pages that a step's chunks may read. It is bounded because a long chunk dequantizes them all."""
        pages_per_request = pages_for(self.max_len)
        return min(self.prompts * pages_per_request, max(pages_per_request, _MAX_PREFILL_PAGES))

    @property
    def decode_rows(self) -> list[int]:
        """The batch sizes that a step without prompts is padded to, from the least."""
        smaller = [self.requests // 64, self.requests // 8]
        buckets = [rows for rows in smaller if rows >= _MIN_DECODE_ROWS] + [self.requests]
        return [self.cached_rows, *buckets] if 0 < self.cached_rows < buckets[0] else buckets

    @property
    def prefill_tokens(self) -> list[int]:
        """The lengths that the prefill part is padded to, from the least. With the decode part, each is whole tiles."""
        decode_tokens = self.requests * self.width
        smaller = [self.chunk // 64, self.chunk // 16, self.chunk // 4]
        lengths = [tokens for tokens in smaller if tokens >= max(decode_tokens, _TILE)] + [self.chunk]
        return [length + -(length + decode_tokens) % _TILE for length in lengths]


class Row[T: (int, Array)](NamedTuple):
    """One request's share of a step. The host fills in integers, and the device sees a vector of each field.

    A row of zeros is padding.
    """

    slot: T
    """Which set of rings, and which entry of the decode state, is the request's."""
    prompt_length: T
    seed: T
    stream: T
    """With `seed`, the request's `RandomStream`."""
    temperature: T
    """The bits of a float32, so that one array carries all fields."""
    top_p: T
    """The bits of a float32."""
    rope_offset: T
    rope_offset_start: T
    shared: T
    """How many tokens lie in the pages of a cached prefix, which the request must not write."""
    end: T
    """The most tokens that the KV cache holds of the request after the plan's steps."""
    context_len: T
    """For a chunk, the tokens before it. How far a decoding request has come, only the device knows in time."""
    samples: T
    """For a chunk, 1 if it is its prompt's last, and so gives the first new token."""


def row_of(request: Request, slot: int, shared: int) -> Row[int]:
    """The fields of a request's row that stay the same while it runs. The others are 0."""
    params = request.params
    packed = struct.pack("IIff", *request.random_stream, min(params.temperature, _MAX_TEMPERATURE), params.top_p)
    seed, stream, temperature, top_p = struct.unpack("4i", packed)
    return Row(
        slot=slot,
        prompt_length=len(request.prompt),
        seed=seed,
        stream=stream,
        temperature=temperature,
        top_p=top_p,
        rope_offset=params.rope_offset,
        rope_offset_start=params.rope_offset_start,
        shared=shared,
        end=0,
        context_len=0,
        samples=0,
    )


class OptionsRow[T: (int, Array)](NamedTuple):
    """What a step with options knows of a request beyond its `Row`. A row of zeros asks for nothing."""

    top_k: T
    min_p: T
    """The bits of a float32."""
    adjusts_logits: T
    """1 if it has a bias or a penalty, and so an entry in `Penalties`."""
    repetition_penalty: T
    """The bits of a float32."""
    top_logprobs: T
    prompt_logprobs: T
    """1 if it is a chunk whose tokens are to be scored."""


def options_row_of(params: RequestParams) -> OptionsRow[int]:
    """A request's options, with 0 for `prompt_logprobs`."""
    min_p, penalty = struct.unpack("2i", struct.pack("2f", params.min_p, params.repetition_penalty))
    return OptionsRow(params.top_k, min_p, int(params.adjusts_logits), penalty, params.top_logprobs, prompt_logprobs=0)


class Part(NamedTuple):
    """The requests of a step's decode part, or of its prefill part."""

    rows: Int32[np.ndarray, "rows fields"]
    """The fields of a `Row` for each."""
    table: Int32[np.ndarray, "..."]
    """The page table, with -1 for no page. Decode has a row for each request, and prefill their pages end to end."""

    @staticmethod
    def empty(rows: int, table_shape: tuple[int, ...]) -> "Part":
        """A part that is all padding."""
        return Part(np.zeros((rows, len(Row._fields)), np.int32), np.full(table_shape, -1, np.int32))


class Plan(NamedTuple):
    """All that a home is sent for one step, or for a burst of decode steps."""

    decode: Part
    prefill: Part | None = None
    tokens: Int32[np.ndarray, "2 t"] | None = None
    """The chunks' tokens, and for the drafter the token after each, which is -1 where it has yet to be sampled."""
    steps: np.int32 = np.int32(1)
    """More than one only without a prefill part."""
    options: Int32[np.ndarray, "n fields"] | None = None
    """An `OptionsRow` for each row of the decode part and then of the prefill part, if the step has options."""

    def with_options(self) -> "Plan":
        """The same plan for the program with options, with none filled in."""
        num_rows = len(self.decode.rows) + (0 if self.prefill is None else len(self.prefill.rows))
        return self._replace(options=np.zeros((num_rows, len(OptionsRow._fields)), np.int32))

    @staticmethod
    def joined(plans: Sequence["Plan"]) -> "Plan":
        """The plans of all homes as one, in whose arrays one home's rows follow another's."""
        if len(plans) == 1:
            return plans[0]
        return jax.tree.map(lambda *parts: np.concatenate(parts) if parts[0].ndim else parts[0], *plans)

    @staticmethod
    def empty(sizes: Sizes, rows: int, tokens: int) -> "Plan":
        """A plan that is all padding, in the least shape with room for its work.

        Args:
            sizes: The engine's.
            rows: The number of decoding requests.
            tokens: The number of tokens of prompts.

        Returns:
            The plan, for the caller to fill in.
        """
        pages_per_request = pages_for(sizes.max_len)
        if not tokens:
            padded_rows = _round_up(rows, sizes.decode_rows)
            return Plan(Part.empty(padded_rows, (padded_rows, pages_per_request)))
        return Plan(
            decode=Part.empty(sizes.requests, (sizes.requests, pages_per_request)),
            prefill=Part.empty(sizes.prompts, (sizes.prompt_pages,)),
            tokens=np.zeros((2, _round_up(tokens, sizes.prefill_tokens)), np.int32),
        )


def _round_up(needed: int, buckets: Sequence[int]) -> int:
    return min(bucket for bucket in buckets if bucket >= needed)
