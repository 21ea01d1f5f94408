"""The public `quantize`, which takes a format by its name and any array that a user may have."""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from dsv4_jax import _checks
from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import Packed

_FORMATS = {
    "fp8": formats.FP8_ACTIVATIONS,
    "fp8_rows": formats.FP8_ROWS,
    "fp8_weights": formats.FP8_WEIGHTS,
    "fnuz": formats.FNUZ,
    "mxfp8": formats.MXFP8,
    "mxfp4": formats.MXFP4,
}


def quantize(x: ArrayLike, format: str) -> Packed:
    """Rounds an array to FP8 or FP4, with a power-of-two scale for each block along its last axes.

    Args:
        x: Real numbers, from JAX, NumPy or torch. A NaN stays one; in "mxfp4" its whole block becomes NaN.
        format: "fp8" (E4M3 in blocks of 128), "fp8_rows" (64), "fp8_weights" (128 × 128), "fnuz" (AMD's E4M3, 128),
            "mxfp8" (E4M3, 32) or "mxfp4" (E2M1, 32).

    Returns:
        A packed array, with `codes`, `scales`, `shape` and `dequantize()`.

    Raises:
        ValueError: If `x` is empty, has too few axes or an odd width for FP4, or is being differentiated.

    Example:
        >>> quantize([0.3, 2.4, 5.1, 6.0], "mxfp4").dequantize()
        Array([0.5, 2. , 6. , 6. ], dtype=float32)
    """
    _checks.one_of("format", format, _FORMATS)
    chosen = _FORMATS[format]
    array = _checks.real_array("x", x)
    if array.ndim < len(chosen.block) or array.size == 0 or array.shape[-1] * chosen.bits % 8:
        raise ValueError(f"an array of shape {list(array.shape)} cannot be packed in {chosen}")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        array = array.astype(jnp.float32)
    return formats.quantize(_without_gradient(jnp.asarray(array)), chosen)


@jax.custom_jvp
def _without_gradient(x: Array) -> Array:
    """The identity, which refuses to be differentiated: through the codes, JAX would give 0 or NaN without a word."""
    return x


@_without_gradient.defjvp
def _refuse_gradient(primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise ValueError(
        "quantize has no gradient. To pass one straight through, take fixed = jax.lax.stop_gradient(x), "
        "and then quantize(fixed, format).dequantize() + (x - fixed)"
    )
