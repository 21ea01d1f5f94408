"""The numerics modes: which type and which format each kind of value has."""

import dataclasses

import jax.numpy as jnp
from jax.typing import DTypeLike

from dsv4_jax import _checks
from dsv4_jax.quant.formats import FNUZ, FP8_ACTIVATIONS, FP8_ROWS, MXFP4, MXFP8, Format


@dataclasses.dataclass(frozen=True)
class Numerics:
    name: str
    dtype: DTypeLike
    """Of activations, and of the weights that a checkpoint holds in bfloat16."""
    packed: bool = False
    """Whether FP8 and FP4 weights stay so. If not, they are parameters of type `dtype`."""
    inputs: Format | None = None
    """Of the input of a quantized linear."""
    rows: Format | None = None
    """Of window and compressed rows, but for their rotary dims."""
    index: Format | None = None
    """Of the indexer's queries and keys."""
    rounds_weights: bool = False
    """Whether such parameters are rounded to their formats where they are used."""


RELEASE = Numerics("release", jnp.bfloat16, packed=True, inputs=FP8_ACTIVATIONS, rows=FP8_ROWS, index=MXFP4)
EXACT = Numerics("exact", jnp.float32)
# Dense weights keep the checkpoint's blocks: under MXFP8's finer ones they would have the very same values.
HYBRID = dataclasses.replace(RELEASE, name="mxfp8", inputs=MXFP8)
BFLOAT16 = Numerics("bfloat16", jnp.bfloat16)
QAT = dataclasses.replace(RELEASE, name="qat", packed=False, rounds_weights=True)
MODES = {mode.name: mode for mode in (RELEASE, EXACT, HYBRID, BFLOAT16, QAT)}
INDEX_FORMATS: dict[str, Format | None] = {"mxfp4": MXFP4, "fp8": FP8_ACTIVATIONS, "fnuz": FNUZ}


def named(name: str, index_format: str | None = None) -> Numerics:
    _checks.one_of("numerics", name, MODES)
    if index_format is None:
        return MODES[name]
    _checks.one_of("index_format", index_format, INDEX_FORMATS)
    return dataclasses.replace(MODES[name], index=INDEX_FORMATS[index_format])
