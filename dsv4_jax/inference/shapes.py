"""The few sizes that generation and scoring round up to, so that they compile a bounded number of shapes."""

from dsv4_jax.model import Model


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def max_len(model: Model, length: int) -> int:
    return min(power_of_two(max(length, 256)), model.config.max_position_embeddings)
