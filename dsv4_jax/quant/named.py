"""The public `quantize` and `from_codes`, which take a format by its name and any array that a user may have."""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from dsv4_jax import _checks
from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import Format, Packed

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


def from_codes(codes: ArrayLike, scales: ArrayLike, format: str) -> Packed:
    """Builds a packed array from its two parts, which may come from JAX, NumPy or torch. Nothing is rounded.

    Args:
        codes: In the format's FP8 type, or as bytes. In "mxfp4" a byte holds two, the earlier in its low nibble.
        scales: One for each block: E8M0 in its own type or as bytes, or powers of two in another float type.
        format: One of those of `quantize`.

    Returns:
        A packed array, as `quantize` gives.

    Raises:
        ValueError: If a type or a shape does not fit the format, or a scale is no power of two.

    Example:
        >>> from_codes(np.uint8([0x21, 0xF7]), [0.5], "mxfp4").dequantize()
        Array([ 0.25,  0.5 ,  3.  , -3.  ], dtype=float32)
    """
    _checks.one_of("format", format, _FORMATS)
    chosen = _FORMATS[format]
    code_array = _checks.real_array("codes", codes)
    if code_array.dtype not in (chosen.code_type, np.uint8, np.int8):
        raise ValueError(f"codes in {format} must be bytes or {jnp.dtype(chosen.code_type)}, got {code_array.dtype}")
    if code_array.ndim < len(chosen.block) or code_array.size == 0:
        raise ValueError(f"codes of shape {list(code_array.shape)} cannot be in {chosen}")
    packed = Packed(jnp.asarray(code_array.view(chosen.code_type)), _e8m0_bytes(scales), chosen)
    expected = chosen.shape_of_scales(packed.shape)
    if packed.scales.shape != expected:
        raise ValueError(
            f"scales must have shape {list(expected)} for {list(packed.shape)} values in {chosen}, "
            f"got {list(packed.scales.shape)}"
        )
    return packed


def _e8m0_bytes(scales: ArrayLike) -> Array:
    array = _checks.real_array("scales", scales)
    if array.dtype in (np.uint8, np.int8, jnp.float8_e8m0fnu):
        return jnp.asarray(array.view(np.uint8))
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"scales must be bytes of E8M0, or floats, got {array.dtype}")
    exponents = formats.exponents(jnp.asarray(array, jnp.float32))
    if on_host := _checks.on_host(array, exponents):
        given, biased = on_host
        is_wrong = given.astype(np.float64) != 2.0 ** (biased.astype(int) - formats.E8M0_BIAS)
        if is_wrong.any():
            raise ValueError(f"each of scales must be a power of two that E8M0 holds, got {given[is_wrong][0]}")
    return exponents


def name_of(format: Format) -> str:
    """Returns the name that `quantize` knows a format by."""
    return next(name for name, known in _FORMATS.items() if known == format)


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
