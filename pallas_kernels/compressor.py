"""From projected tokens to finished rows in one pass: pooling, norm, RoPE, Hadamard, rounding and the cache write.

A warpgroup makes one row. A row of 512 is attention's, and one of 128 the indexer's. A window row needs no pooling.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.common import Ref, iota, launch, load
from pallas_kernels.quant import rounding
from pallas_kernels.quant.rounding import to_bfloat16

ROTARY = 64
_AT_ONCE = 8


class PoolingInputs(NamedTuple):
    values: Float32[Array, "t width"]
    gates: Float32[Array, "t width"]
    ring: Float32[Array, "n 2*width"] | None
    members: Int32[Array, "groups span"]
    ape: Float32[Array, "ratio width"]


def compress(
    source: PoolingInputs | BFloat16[Array, "groups d"],
    weight: BFloat16[Array, " d"],
    rotation: tuple[Float32[Array, "groups 32"], Float32[Array, "groups 32"]],
    eps: float,
    quantize: bool = True,
) -> BFloat16[Array, "groups d"]:
    return _compress(source, weight, rotation, eps, rounds=quantize)


def compress_into_pages(
    source: PoolingInputs | BFloat16[Array, "groups d"],
    weight: BFloat16[Array, " d"],
    rotation: tuple[Float32[Array, "groups 32"], Float32[Array, "groups 32"]],
    eps: float,
    pages: list[Array],
    slots: Int32[Array, " groups"],
) -> list[Array]:
    return _compress(source, weight, rotation, eps, pages, slots)


def _compress(
    source: PoolingInputs | BFloat16[Array, "groups d"],
    weight: BFloat16[Array, " d"],
    rotation: tuple[Float32[Array, "groups 32"], Float32[Array, "groups 32"]],
    eps: float,
    pages: list[Array] | None = None,
    slots: Int32[Array, " groups"] | None = None,
    rounds: bool = True,
) -> Any:
    """The rows; or `pages` (codes, exponents and any rotary dims) with the rounded rows packed into `slots`."""
    groups, d = len(rotation[0]), len(weight)
    written = [jax.new_ref(part) for part in pages or ()]

    def body(source: Any, weight: Ref, rotation: Any, slots: Ref, *refs: Ref) -> None:
        group = lax.axis_index("block")

        def row() -> Array:
            if isinstance(source, PoolingInputs):
                x = to_bfloat16(_pool(source, group, d))
            else:
                x = load(source.at[group], vectors.layout(d)).astype(jnp.float32)
            x = x * lax.rsqrt((x * x).sum() / d + eps) * load(weight, vectors.layout(d)).astype(jnp.float32)
            x = to_bfloat16(_rotate(to_bfloat16(x), *(part.at[group] for part in rotation)))
            return to_bfloat16(_hadamard(x, refs[-1])) if d == 128 else x

        if written:
            pl.when(slots[group] >= 0)(lambda: _pack(*_round(row()), [part.at[slots[group]] for part in written]))
        else:
            refs[0][group] = (_round(row())[0] if rounds else row()).astype(jnp.bfloat16)

    result = () if written else jax.ShapeDtypeStruct((groups, d), jnp.bfloat16)
    kernel = launch(body, result, [plgpu.SMEM((128,), jnp.float32)], groups, 1, "compress")
    rows = kernel(source, weight, tuple(rotation), slots)
    return [jax.freeze(part) for part in written] if written else rows


def _pool(source: Any, group: Array, d: int) -> Array:
    (values, gates, ring, _, ape), members = source, source.members.at[group]
    (tokens, width), ratio, layout = values.shape, ape.shape[0], vectors.layout(d)

    def member(first: Array, j: int) -> tuple[Array, Array]:
        number, column = members[first + j], j // ratio * d  # Only groups of 4 overlap, and they pool at once.
        row = jnp.minimum(jnp.maximum(number, 0), tokens - 1)
        new = [ref.at[row, pl.ds(column, d)] for ref in (values, gates)]
        if ring is None:
            pair = [load(ref, layout) for ref in new]
        else:
            old = [ring.at[jnp.maximum(number - tokens, 0), pl.ds(half + column, d)] for half in (0, width)]
            pair = [vectors.either(*refs, number - tokens) for refs in zip(new, old, strict=True)]
        bias = load(ape.at[first + j % ratio, pl.ds(column, d)], layout)
        return jnp.where(number >= 0, pair[0], 0), jnp.where(number >= 0, pair[1] + bias, -1e30)

    def add(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (old_peak, total, pooled), pairs = carry, [member(i * _AT_ONCE, j) for j in range(_AT_ONCE)]
        peak = functools.reduce(jnp.maximum, (gate for _, gate in pairs), old_peak)
        total, pooled = (x * jnp.exp(old_peak - peak) for x in (total, pooled))
        for value, gate in pairs:
            share = jnp.exp(gate - peak)
            total, pooled = total + share, pooled + share * value
        return peak, total, pooled

    start = tuple(plgpu.layout_cast(jnp.full(d, x, jnp.float32), layout) for x in (-1e30, 0, 0))
    _, total, pooled = lax.fori_loop(0, members.shape[0] // _AT_ONCE, add, start)
    return pooled / total


def _channel(x: Array) -> Array:
    return iota(len(x), vectors.layout(len(x)))


def _rotate(x: Array, cos: Ref, sin: Ref) -> Array:
    place = _channel(x) - (len(x) - ROTARY)
    cosine, sine = (vectors.lookup(table, jnp.maximum(place, 0) >> 1) for table in (cos, sin))
    return jnp.where(place < 0, x, x * cosine + vectors.exchange(x, 1) * jnp.where(place & 1 == 0, -sine, sine))


def _hadamard(x: Array, through: Ref) -> Array:
    for bit in (1 << n for n in range(7)):
        x = vectors.exchange(x, bit, through if bit >= 32 else None) + jnp.where(_channel(x) & bit == 0, x, -x)
    return x * len(x) ** -0.5


def _round(x: Array) -> tuple[Array, Array, Array]:
    """The rounded row, its codes, and the exponent of each value's block."""
    block, largest, floor = (32, 6.0, 0.0) if len(x) == 128 else (64, rounding.FP8_LARGEST, rounding.FP8_FLOOR)
    amax = jnp.abs(x)
    for n in range(block.bit_length() - 1):
        amax = jnp.maximum(amax, vectors.exchange(amax, 1 << n))
    exponent = rounding.exponent(amax, largest, floor)
    scaled = x * rounding.power(254 - exponent)
    if len(x) == 128:
        rounded, codes = rounding.to_fp4(scaled)
        return rounded * rounding.power(exponent), codes, exponent
    codes = scaled.astype(jnp.float8_e4m3fn)
    rounded = jnp.where(_channel(x) < len(x) - ROTARY, codes.astype(jnp.float32) * rounding.power(exponent), x)
    return rounded, lax.bitcast_convert_type(codes, jnp.int8).astype(jnp.int32), exponent


def _pack(rounded: Array, codes: Array, exponent: Array, out: list[Ref]) -> None:
    if len(rounded) == 128:
        vectors.put(out[0], codes | vectors.exchange(codes, 1) << 4, step=2)
        vectors.put(out[1], exponent, step=32)
    else:
        vectors.put(out[0], codes)
        vectors.put(out[1], exponent, step=64, count=7)
        vectors.put(out[2], lax.bitcast_convert_type(rounded, jnp.int32) >> 16, first=len(rounded) - ROTARY)
