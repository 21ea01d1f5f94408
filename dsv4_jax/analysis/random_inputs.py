"""Random arrays for an op's inputs, in the types and formats that the model uses."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, BFloat16, Float32, Int, PRNGKeyArray

from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import Format, Packed

_BLOCK_EXPONENTS = (-1, 0, 1)
_BLOCK_RMS = float(np.sqrt(np.mean(4.0 ** np.array(_BLOCK_EXPONENTS))))


class RandomInputs:
    """Draws one array after another from a seed. Call it under `jax.jit`.

    Attributes:
        numpy: A generator for the few values that are drawn on the host.
    """

    def __init__(self, seed: int) -> None:
        self.numpy = np.random.default_rng(seed)
        self._seed = seed
        self._draws = itertools.count()

    def _key(self) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self._seed), next(self._draws))

    def bfloat16(self, *shape: int) -> BFloat16[Array, "..."]:
        """Returns values from N(0, 1)."""
        return jax.random.normal(self._key(), shape, jnp.bfloat16)

    def float32(self, *shape: int) -> Float32[Array, "..."]:
        """Returns values from N(0, 1)."""
        return jax.random.normal(self._key(), shape, jnp.float32)

    def distinct(self, tokens: int, k: int, among: int) -> Int[Array, "tokens k"]:
        """Returns k different numbers below `among` for each token, in no order."""
        _, places = jax.lax.top_k(self.float32(tokens, among), k)
        return places

    def packed(self, *shape: int, format: Format, std: float, column_gains: np.ndarray | None = None) -> Packed:
        """Draws a packed array in which neighbouring blocks have different scales.

        Args:
            *shape: That of a matrix, or of a stack of matrices.
            format: The format.
            std: The standard deviation over all blocks.
            column_gains: A further factor for each column.

        Returns:
            The array. A stack is drawn one matrix at a time, so that it never exists unpacked.
        """
        *stack, rows, columns = shape
        block_rows, block_columns = (1, *format.block)[-2:]
        # The exponents cycle down the rows and up the columns, so neighbours differ and so does the transpose.
        place_in_cycle = jnp.arange(rows)[:, None] // block_rows - jnp.arange(columns) // block_columns
        cycle = jnp.array([std / _BLOCK_RMS * 2.0**exponent for exponent in _BLOCK_EXPONENTS], jnp.float32)

        def matrix(key: PRNGKeyArray) -> Packed:
            values_key, start_key = jax.random.split(key)
            start = jax.random.randint(start_key, (), 0, len(cycle))
            values = jax.random.normal(values_key, (rows, columns)) * cycle[(place_in_cycle + start) % len(cycle)]
            return formats.quantize(values if column_gains is None else values * column_gains, format)

        if not stack:
            return matrix(self._key())
        return jax.lax.map(matrix, jax.random.split(self._key(), stack[0]))
