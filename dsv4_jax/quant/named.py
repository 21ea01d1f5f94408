"""The formats by name."""

from typing import Any

import jax.numpy as jnp

from dsv4_jax import _checks
from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, FP8_ROWS, FP8_WEIGHTS, MXFP4, Packed

_FORMATS = {
    "fp8": FP8_ACTIVATIONS,
    "fp8_rows": FP8_ROWS,
    "fp8_weights": FP8_WEIGHTS,
    "fnuz": formats.FNUZ,
    "mxfp8": formats.MXFP8,
    "mxfp4": MXFP4,
}


def quantize(x: Any, format: str) -> Packed:
    """`x` in "fp8", "fp8_rows", "fp8_weights", "fnuz", "mxfp8" or "mxfp4", with blocks along its last axes."""
    _checks.one_of("format", format, _FORMATS)
    x, own = jnp.asarray(x), _FORMATS[format]
    if x.ndim < len(own.block) or not x.size or x.shape[-1] * own.bits % 8:
        raise ValueError(f"an array of shape {list(x.shape)} cannot be packed in {own}")
    return formats.quantize(x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32), own)
