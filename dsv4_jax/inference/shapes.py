"""The few sizes that generation and scoring round up to, so that they compile a bounded number of shapes."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from dsv4_jax.cache.state import Cache
from dsv4_jax.model.model import Model, init_cache

MOST_ROWS = 64
_MOST_TOKENS = 4096
_CHUNKS = (32, 256, 1024, 4096)


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def cache_for(model: Model, rows: int, length: int) -> Cache:
    return init_cache(model, rows, min(power_of_two(max(length, 256)), model.config.max_position_embeddings))


def chunks(
    rows: Sequence[Sequence[int] | np.ndarray], most_tokens: int = _MOST_TOKENS
) -> Iterator[tuple[Int[np.ndarray, "b s"], Int[np.ndarray, " b"]]]:
    """Ragged rows as padded chunks of one size, each with the number of its real tokens in each row."""
    lengths = np.array([len(row) for row in rows], np.int32)
    sizes = [size for size in _CHUNKS if size * len(rows) <= most_tokens]
    size = next((size for size in sizes if size >= lengths.max()), sizes[-1])
    for start in range(0, lengths.max(), size):
        real, tokens = np.clip(lengths - start, 0, size), np.zeros((len(rows), size), np.int32)
        for row, count, target in zip(rows, real, tokens, strict=True):
            target[:count] = row[start : start + count]
        yield tokens, real
