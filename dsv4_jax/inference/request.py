"""One prompt, how it is to be continued, and what has come of it so far."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int32

from dsv4_jax import _checks
from dsv4_jax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Settings:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int
    stream: int = 0
    """Tells apart the random numbers of requests with one seed."""
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    rope_offset: int = 0
    rope_offset_start: int = 0


def checked_sampling(temperature: float, top_p: float, seed: int) -> tuple[float, float, int]:
    temperature, top_p = _checks.number("temperature", temperature), _checks.number("top_p", top_p)
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
    return temperature, top_p, _checks.integer("seed", seed, 0, 2**32 - 1)


def check_length(what: str, length: int, max_new_tokens: int, **limits: int) -> None:
    for name, limit in limits.items():
        if length + max_new_tokens > limit:
            raise ValueError(
                f"{what} has {length} tokens: with max_new_tokens = {max_new_tokens} that passes {name} = {limit}"
            )


def before(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.find(s) for s in stop if s in text), default=None)]


class Request:
    """What `Engine.submit` returns. It fills up as the engine runs.

    Attributes:
        tokens: the new tokens, with any that stopped it.
        logprobs: of each, by the model's own distribution: at temperature 1 and without `top_p`.
        finish_reason: None, and then "stop", "length", "cancelled", or "nan" if its logits were not finite.
    """

    def __init__(self, prompt: Int32[np.ndarray, " n"], settings: Settings, tokenizer: Callable[[], Tokenizer]) -> None:
        self.prompt, self._settings, self._tokenizer = prompt, settings, tokenizer
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason: str | None = None if settings.max_new_tokens else "length"
        self._text, self._decoded, self._decoder = "", 0, None

    def __repr__(self) -> str:
        return f"<Request: {len(self.prompt)} + {len(self.tokens)} tokens, {self.finish_reason or 'unfinished'}>"

    @property
    def text(self) -> str:
        """The new text before any stop string. It only grows: what may yet become a stop string is held back."""
        stop = self._settings.stop
        if self.finish_reason:
            return before(self._tokenizer().decode(self.tokens), stop)
        self._decode()
        held = max((n for s in stop for n in range(len(s)) if self._text.endswith(s[:n])), default=0)
        return self._text[: len(self._text) - held]

    @property
    def _end(self) -> int:
        """The most tokens that the cache will hold of it. The last new one is never fed."""
        return len(self.prompt) + self._settings.max_new_tokens - 1

    def _add(self, token: int, logprob: float) -> None:
        if math.isnan(logprob):
            self.finish_reason = "nan"
            return
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self._settings.stop_tokens or (self._settings.stop and self._meets_stop_string()):
            self.finish_reason = "stop"
        elif len(self.tokens) == self._settings.max_new_tokens:
            self.finish_reason = "length"

    def _meets_stop_string(self) -> bool:
        known = len(self._text)
        self._decode()
        return any(s in self._text[max(known - len(s), 0) :] for s in self._settings.stop)

    def _decode(self) -> None:
        self._decoder = self._decoder or self._tokenizer()._incremental()
        self._text += "".join(map(self._decoder, self.tokens[self._decoded :]))
        self._decoded = len(self.tokens)
