"""What a caller asks of one request, and the checks of it."""

import dataclasses
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from dsv4_jax import _checks
from dsv4_jax.config.config import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestParams:
    """How a prompt is to be continued. `Engine.submit` describes the fields.

    Making one checks all that does not depend on the model.
    """

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_after: int | None = None
    """Stop strings apply only to what follows this token, such as the one that ends the reasoning."""
    stop_tokens: frozenset[int] | None = None
    """None stands for the model's EOS tokens."""
    rope_offset: int = 0
    rope_offset_start: int = 0

    def __post_init__(self) -> None:
        _checks.integer("max_new_tokens", self.max_new_tokens, 0)
        _checks.number("temperature", self.temperature)
        if not 0 < _checks.number("top_p", self.top_p) <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if self.seed is not None:
            _checks.integer("seed", self.seed, 0, 2**32 - 1)

    def checked_for(self, config: Config) -> "RequestParams":
        """Checks what depends on the model.

        Args:
            config: The model's.

        Returns:
            The same parameters as Python's numbers, since sums with NumPy's narrow ones could overflow.
        """
        max_position = config.max_position_embeddings
        for token in self.stop_tokens or ():
            _checks.integer("each of stop_tokens", token, 0, config.vocab_size - 1)
        return dataclasses.replace(
            self,
            max_new_tokens=int(self.max_new_tokens),
            temperature=float(self.temperature),
            top_p=float(self.top_p),
            seed=None if self.seed is None else int(self.seed),
            rope_offset=_checks.integer("rope_offset", self.rope_offset, -max_position, max_position),
            rope_offset_start=_checks.integer("rope_offset_start", self.rope_offset_start, 0, max_position),
        )


def parse_stop(stop: Any) -> tuple[str, ...]:
    """The stop strings that a caller gave as None, as one string or as several."""
    if stop is None:
        return ()
    strings = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"stop must be strings that are not empty, got {reprlib.repr(stop)}")
    return strings


def parse_stop_tokens(stop_tokens: Any) -> frozenset[int] | None:
    """The stop tokens that a caller gave as one id or as several. None stays None."""
    if stop_tokens is None:
        return None
    if isinstance(stop_tokens, str):
        raise ValueError(f"stop_tokens must be token ids, got {reprlib.repr(stop_tokens)}: text goes in stop")
    if hasattr(stop_tokens, "shape"):
        stop_tokens = np.asarray(stop_tokens).tolist()
    tokens = stop_tokens if isinstance(stop_tokens, Iterable) else [stop_tokens]
    return frozenset(_checks.integer("each of stop_tokens", token, 0) for token in tokens)
