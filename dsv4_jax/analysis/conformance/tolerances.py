"""How far a right port may be from a golden, for each kind of result.

    error = |got - want| / (|want| + the root mean square of `want` around the element)

The second term keeps the error finite where a sum cancels. A tolerance bounds the largest error, which finds a mistake
in one place, and the mean error, which finds a small mistake everywhere.

Each limit lies between the worst of the right ports and the nearest of the wrong ones in tests/analysis/ports.
`python -m tests.analysis.margins` measures both sides, and docs/numerics.md has its table.
"""

from typing import Literal, NamedTuple

import jax.numpy as jnp

from dsv4_jax.quant.formats import Format
from dsv4_jax.quant.numerics import Numerics


class Tolerance(NamedTuple):
    """The limits on the errors of one array."""

    name: str
    largest: float
    mean: float
    around: Literal["element", "block", "row", "array"] = "row"
    """What the root mean square is taken over. A row is the last axis, and a block is 32 of its channels."""


COPY = Tolerance("copy", 0, 0)
"""State that is only moved."""
FLOAT32 = Tolerance("float32", 1e-3, 1e-5)
"""The last bit of a frequency moves an angle of 1,000 radians by 1e-4."""
BFLOAT16 = Tolerance("bfloat16", 0.02, 2e-4)
"""One step that ends in a rounding to bfloat16."""
PRODUCT = Tolerance("FP8 product", 0.02, 6e-4)
"""FP8 tensor cores keep fewer bits of a partial sum than float32 has."""
FUSED = Tolerance("several steps", 0.04, 2e-3)
"""Steps between which a program may round to bfloat16, or not."""
ATTENTION = Tolerance("attention", 0.06, 4e-3)
"""Each program rounds the probabilities to bfloat16 in its own way, or not at all."""
LOG_SUM_EXP = Tolerance("log-sum-exp", 6e-3, 1e-3)
"""Of queries that the op itself rounds to bfloat16."""
FP8_ROWS = Tolerance("FP8 rows", 0.25, 2e-4, around="block")
"""Now and then a value falls on the other side of a rounding, and is then a whole step of FP8 off."""
FP4_ROWS = Tolerance("FP4 rows", 0.75, 8e-4, around="block")
TWO_LINEARS = Tolerance("rounded twice", 0.15, 4e-3)
"""The input of the last linear is rounded to FP8, and one value that falls the other way moves a whole row."""
MIX = Tolerance("mHC's mix", 5e-3, 3e-4, around="element")
"""Its smallest coefficients are `hc_eps`, and count as much as its largest."""
FLOAT32_MIX = Tolerance("mHC's mix in float32", 1e-3, 1e-5, around="element")
FLOAT32_CHOICE = Tolerance("choice in float32", 2e-6, 2e-6)
"""For a choice, the error is how far from the k-th best score a member lies that was swapped."""
BFLOAT16_CHOICE = Tolerance("choice in bfloat16", 0.015, 0.015)
FLOAT32_GRADIENT = Tolerance("float32 gradient", 2e-3, 5e-5, around="array")
BFLOAT16_GRADIENT = Tolerance("bfloat16 gradient", 0.3, 0.015, around="array")
CLAMPED_GRADIENT = Tolerance("gradient through a clamp", 1.5, 0.03, around="array")
"""In bfloat16 some values lie exactly on the clamp, where JAX passes half of the gradient and torch all of it."""


def by_type(numerics: Numerics, in_bfloat16: Tolerance = BFLOAT16, in_float32: Tolerance = FLOAT32) -> Tolerance:
    """Chooses by the type of the mode's activations."""
    return in_bfloat16 if numerics.dtype == jnp.bfloat16 else in_float32


def of_rows(numerics: Numerics, format: Format | None) -> Tolerance:
    """For rows after RoPE that are rounded to `format`, if there is one."""
    if format is None:
        return by_type(numerics, FUSED)
    return FP4_ROWS if format.bits == 4 else FP8_ROWS
