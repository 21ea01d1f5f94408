"""Block-scaled FP8 and FP4: small floats that share one power-of-two scale a block.

    scale = 2^ceil(log2(max(amax, floor) / largest)),  code = round(x / scale), ties to even

A scale is kept as its biased exponent (E8M0). Scales are built from bits, since `log2` and `exp2` are inexact.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Shaped, UInt8
from rich.filesize import decimal

from dsv4_jax import _device


@dataclasses.dataclass(frozen=True)
class Format:
    bits: int
    """8 for E4M3. 4 for E2M1, two a byte with the low nibble first."""
    block: tuple[int, ...]
    """The extent of a block along the last axes."""
    floor: float = 0.0
    """The least amax. Whatever it is, no scale is below 2^-126."""
    fnuz: bool = False
    """AMD's E4M3, which has half the range and no negative zero."""

    @property
    def largest(self) -> float:
        return 6.0 if self.bits == 4 else 240.0 if self.fnuz else 448.0

    def __str__(self) -> str:
        codes = "FP4 E2M1" if self.bits == 4 else "FP8 E4M3" + " FNUZ" * self.fnuz
        return f"{codes} with a scale for each {' × '.join(map(str, self.block))}"


FP8_WEIGHTS = Format(8, (128, 128))
FP8_ACTIVATIONS = Format(8, (128,), floor=1e-4)
FP8_ROWS = Format(8, (64,), floor=1e-4)
FNUZ = Format(8, (128,), floor=1e-4, fnuz=True)
MXFP8 = Format(8, (32,))
MXFP4 = Format(4, (32,))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """An array in a `Format`, laid out as in a checkpoint."""

    codes: Shaped[Array, "..."]
    """float8_e4m3fn or its FNUZ twin, or int8 for pairs of FP4."""
    scales: Shaped[Array, "..."]
    """E8M0 as uint8 or float8_e8m0fnu, or float32 powers of two."""
    format: Format = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.format.bits)

    def __getitem__(self, index: int | Array) -> "Packed":
        return Packed(self.codes[index], self.scales[index], self.format)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "..."]:
        return dequantize(self, dtype)

    def __repr__(self) -> str:
        if not hasattr(self.codes, "shape"):  # A tree of something other than arrays.
            return f"Packed({self.codes}, {self.scales})"
        return f"Packed({list(self.shape)} in {self.format}, {decimal(_device.bytes_of(self))})"


def exponents(scales: Shaped[Array, "..."]) -> UInt8[Array, "..."]:
    """The E8M0 bytes of scales in any of their types."""
    if scales.dtype == jnp.float32:
        return (lax.bitcast_convert_type(scales, jnp.uint32) >> 23).astype(jnp.uint8)
    return lax.bitcast_convert_type(scales, jnp.uint8)


def powers(scales: Shaped[Array, "..."]) -> Float32[Array, "..."]:
    """The values of scales in any of their types."""
    return lax.bitcast_convert_type(exponents(scales).astype(jnp.uint32) << 23, jnp.float32)


@functools.partial(jax.jit, static_argnames="format")
def quantize(x: Float[Array, "..."], format: Format) -> Packed:
    values, scales = _round(x, format)
    fp8 = jnp.float8_e4m3fnuz if format.fnuz else jnp.float8_e4m3fn
    return Packed(values.astype(fp8) if format.bits == 8 else _encode_fp4(values), scales, format)


@functools.partial(jax.jit, static_argnames="dtype")
def dequantize(x: Packed | Float[Array, "..."], dtype: DTypeLike) -> Float[Array, "..."]:
    """Exact in bfloat16 too. An array that is not packed is only cast."""
    if not isinstance(x, Packed):
        return x.astype(dtype)
    values = x.codes.astype(jnp.float32) if x.format.bits == 8 else _decode_fp4(x.codes)
    return _scaled(values, x.scales, x.format).astype(dtype)


def fake_quantize(x: Float[Array, "..."], format: Format | None) -> Float[Array, "..."]:
    """`x` rounded to `format`, if there is one. The gradient passes straight through."""
    return x if format is None else _straight_through(x, format)


def as_stored(x: Float[Array, "..."]) -> Float32[Array, "..."]:
    """`x` in float32, with the rounding to its own type that XLA is otherwise free to skip."""
    if x.dtype == jnp.float32:
        return x
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(x.astype(jnp.float32), info.nexp, info.nmant)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _straight_through(x: Float[Array, "..."], format: Format) -> Float[Array, "..."]:
    return _scaled(*_round(x, format), format).astype(x.dtype)


_straight_through.defjvp(lambda format, x, tangent: (_straight_through(x[0], format), tangent[0]))


def _round(x: Float[Array, "..."], format: Format) -> tuple[Float32[Array, "..."], UInt8[Array, "..."]]:
    """The codes' values and the scales. Rounds by arithmetic, as XLA may drop a cast there and back."""
    x = as_stored(x)
    amax = jnp.abs(_split(x, format)).max(axis=_inner_axes(format))
    ratio = lax.bitcast_convert_type(jnp.maximum(amax, format.floor) * (1 / format.largest), jnp.uint32)
    scales = jnp.clip((ratio + 0x7FFFFF) >> 23, 1, 253).astype(jnp.uint8)
    x = jnp.clip(_scaled(x, 254 - scales, format), -format.largest, format.largest)
    mantissa, least_normal = (3, 2.0 ** -(6 + format.fnuz)) if format.bits == 8 else (1, 1.0)
    step = least_normal / 2**mantissa
    subnormal = jnp.round(x / step) * step
    return jnp.where(jnp.abs(x) < least_normal, subnormal, lax.reduce_precision(x, 8, mantissa)), scales


def _inner_axes(format: Format) -> tuple[int, ...]:
    return tuple(range(-1, -2 * len(format.block), -2))


def _split(x: Float32[Array, "..."], format: Format) -> Float32[Array, "..."]:
    """Each blocked axis as (blocks, extent), with a short last block filled up with zeros."""
    lead = x.ndim - len(format.block)
    sizes = list(zip(x.shape[lead:], format.block, strict=True))
    x = jnp.pad(x, [(0, 0)] * lead + [(0, -size % extent) for size, extent in sizes])
    return x.reshape(*x.shape[:lead], *(n for size, extent in sizes for n in (-(-size // extent), extent)))


def _scaled(x: Float32[Array, "..."], scales: Shaped[Array, "..."], format: Format) -> Float32[Array, "..."]:
    blocks = _split(x, format) * jnp.expand_dims(powers(scales), _inner_axes(format))
    extents = (1,) * (x.ndim - len(format.block)) + format.block
    whole = blocks.reshape([count * extent for count, extent in zip(scales.shape, extents, strict=True)])
    return lax.slice(whole, (0,) * x.ndim, x.shape)


# From 1 up, an E2M1 magnitude is the top of the float32's bits less this. Below 1 it is twice the value.
_FP4_BIAS = 252


def _encode_fp4(values: Float32[Array, "... n"]) -> Shaped[Array, "... n/2"]:
    size = jnp.abs(values)
    normal = (lax.bitcast_convert_type(size, jnp.int32) >> 22) - _FP4_BIAS
    codes = jnp.where(size < 1, (2 * size).astype(jnp.int32), normal) | jnp.signbit(values) * 8
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype(jnp.int8)


def _decode_fp4(pairs: Shaped[Array, "... n/2"]) -> Float32[Array, "... n"]:
    codes = lax.collapse(pairs.astype(jnp.int32)[..., None] >> jnp.array([0, 4], jnp.int32), -2)
    normal = lax.bitcast_convert_type((codes & 7) + _FP4_BIAS << 22, jnp.float32)
    size = jnp.where(codes & 6, normal, (codes & 1).astype(jnp.float32) / 2)
    return jnp.where(codes & 8, -size, size)
