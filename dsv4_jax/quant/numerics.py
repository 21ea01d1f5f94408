"""The numerics modes: which type and which format each kind of value has."""

import dataclasses

import jax.numpy as jnp
from jax.typing import DTypeLike

from dsv4_jax import _checks
from dsv4_jax.quant.formats import FNUZ, FP8_ACTIVATIONS, FP8_ROWS, MXFP4, MXFP8, Format


@dataclasses.dataclass(frozen=True)
class Numerics:
    """One mode. Where a format is None, that kind of value is not rounded beyond `dtype`."""

    name: str
    dtype: DTypeLike
    """The type of activations, and of the weights that the release holds in bfloat16."""
    packed: bool = False
    """Whether FP8 and FP4 weights stay so. If not, they are parameters of type `dtype`."""
    inputs: Format | None = None
    """The format of a quantized linear's input."""
    rows: Format | None = None
    """The format of the KV cache's rows, in the window and compressed, but for their rotary dims."""
    index: Format | None = None
    """The format of the indexer's queries and keys."""
    rounds_weights: bool = False
    """Whether weights that are parameters are rounded to their formats where they are used."""


RELEASE = Numerics("release", jnp.bfloat16, packed=True, inputs=FP8_ACTIVATIONS, rows=FP8_ROWS, index=MXFP4)
EXACT = Numerics("exact", jnp.float32)
# Dense weights keep the checkpoint's blocks: under MXFP8's finer ones they would have the very same values.
HYBRID = dataclasses.replace(RELEASE, name="mxfp8", inputs=MXFP8)
BFLOAT16 = Numerics("bfloat16", jnp.bfloat16)
QAT = dataclasses.replace(RELEASE, name="qat", packed=False, rounds_weights=True)

MODES = {mode.name: mode for mode in (RELEASE, EXACT, HYBRID, BFLOAT16, QAT)}
INDEX_FORMATS: dict[str, Format | None] = {"mxfp4": MXFP4, "fp8": FP8_ACTIVATIONS, "fnuz": FNUZ}


def named(name: str, index_format: str | None = None) -> Numerics:
    """Looks a mode up by the words that users give.

    Args:
        name: A key of `MODES`.
        index_format: A key of `INDEX_FORMATS`, or None for the mode's own format of the indexer's queries and keys.

    Returns:
        The mode.
    """
    _checks.one_of("numerics", name, MODES)
    if index_format is None:
        return MODES[name]
    _checks.one_of("index_format", index_format, INDEX_FORMATS)
    return dataclasses.replace(MODES[name], index=INDEX_FORMATS[index_format])
