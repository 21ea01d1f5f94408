"""The few sizes that generation and scoring round up to, so that they compile a bounded number of shapes."""

from dsv4_jax.model import Model

_MIN_MAX_LEN = 256


def next_power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def padded_max_len(model: Model, length: int) -> int:
    """The `max_len` of a KV cache for sequences of up to `length` tokens."""
    return min(next_power_of_two(max(length, _MIN_MAX_LEN)), model.config.max_position_embeddings)
