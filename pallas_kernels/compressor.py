"""From projected tokens to KV rows in one pass: pooling, norm, RoPE, Hadamard, quantization and the cache write.

A row of 512 is attention's: it is quantized to FP8 in blocks of 64, but for its rotary dims. A row of 128 is the
indexer's: it gets a Hadamard transform, and is quantized to MXFP4. A row of the sliding window needs no pooling.

Tiling: a block makes one row. It pools the group's members 8 at a time, with an online softmax for each channel.
Warps: one warpgroup, of which each thread has 4 neighbouring channels of 512, or 1 of 128.
Budget: 3 KiB of shared memory: 1 for the Hadamard transform's two steps between warps, and 2 for Mosaic's reductions.
    With 4 channels, a thread holds 64 registers of members' values and gates, and 12 of the softmax's state.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.launch import KernelName, block_index, launch
from pallas_kernels.mosaic.types import Ref, Scalar
from pallas_kernels.quant import rounding
from pallas_kernels.quant.rounding import round_to_bfloat16

_ROTARY_DIMS = 64
_INDEXER_DIM = 128
_FP4_BLOCK = 32
_FP8_BLOCK = 64
_MEMBERS_AT_ONCE = 8
_NO_GATE = -1e30
"""The gate of an absent member. It is finite, so that a group without members pools to zero."""

Row = Float32[Array, " d"]
CosAndSin = tuple[Float32[Array, "groups 32"], Float32[Array, "groups 32"]]


class PoolingInputs(NamedTuple):
    """The tokens that are pooled into rows. Where groups overlap, `width` is 2 · d, and else d."""

    values: Float32[Array, "t width"]
    gates: Float32[Array, "t width"]
    ring: Float32[Array, "n 2*width"] | None
    """The values and then the gates of earlier calls' tokens, from the cache."""
    members: Int32[Array, "groups span"]
    """Each group's tokens. Those from t on are rows of `ring`, and -1 is none. Where groups overlap, the first half are
    the previous group's, which give their first d columns, and the second half give their last."""
    ape: Float32[Array, "ratio width"]
    """What is added to the gates at each position of a group."""


class _Member(NamedTuple):
    value: Row
    gate: Row


class _Pooling(NamedTuple):
    """The state of the online softmax over a group's members."""

    max_gate: Row
    weight_sum: Row
    weighted_values: Row


class _QuantizedRow(NamedTuple):
    """Each field has an element for each channel."""

    values: Row
    codes: Int32[Array, " d"]
    exponents: Int32[Array, " d"]


def compress(
    source: PoolingInputs | BFloat16[Array, "groups d"],
    weight: BFloat16[Array, " d"],
    rotation: CosAndSin,
    eps: float,
    quantize: bool = True,
) -> BFloat16[Array, "groups d"]:
    """Makes KV rows.

    Args:
        source: The tokens to pool, or rows that need no pooling.
        weight: The weight of the RMS norm, of 512 or 128 channels.
        rotation: Each row's RoPE for its last 64 channels.
        eps: The norm's epsilon.
        quantize: Whether to round the rows as the cache would.

    Returns:
        The rows.
    """

    def body(source: Ref, weight: Ref, rotation: Ref, rows: Ref, smem: Ref) -> None:
        group = block_index()
        row = _make_row(source, weight, rotation, eps, group, smem)
        rows[group] = (_quantize(row).values if quantize else row).astype(jnp.bfloat16)

    groups = len(rotation[0])
    outputs = jax.ShapeDtypeStruct((groups, len(weight)), jnp.bfloat16)
    kernel = launch(
        body, KernelName.COMPRESSOR, outputs=outputs, blocks=groups, scratch=[plgpu.SMEM((128,), jnp.float32)]
    )
    return kernel(source, weight, rotation)


def compress_into_pages(
    source: PoolingInputs | BFloat16[Array, "groups d"],
    weight: BFloat16[Array, " d"],
    rotation: CosAndSin,
    eps: float,
    pages: list[Array],
    slots: Int32[Array, " groups"],
) -> list[Array]:
    """Makes KV rows, and writes them quantized into the cache, in place if that is donated.

    Args:
        source: As for `compress`, and so are `weight`, `rotation` and `eps`.
        pages: The cache's codes and exponents, and for rows of 512 its rotary dims.
        slots: Each group's row of the cache. A group with a negative one is skipped.

    Returns:
        `pages` with the rows written.
    """
    page_refs = [jax.new_ref(array) for array in pages]

    def body(source: Ref, weight: Ref, rotation: Ref, slots: Ref, smem: Ref) -> None:
        group = block_index()

        @pl.when(slots[group] >= 0)
        def _() -> None:
            row = _quantize(_make_row(source, weight, rotation, eps, group, smem))
            _store_quantized(row, *(ref.at[slots[group]] for ref in page_refs))

    scratch = [plgpu.SMEM((128,), jnp.float32)]
    launch(body, KernelName.COMPRESSOR, outputs=(), blocks=len(slots), scratch=scratch)(source, weight, rotation, slots)
    return [jax.freeze(ref) for ref in page_refs]


def _make_row(source: Ref, weight: Ref, rotation: Ref, eps: float, group: Scalar, smem: Ref) -> Row:
    """Each step's result is rounded to bfloat16, as in the golden."""
    dim = weight.shape[0]
    if isinstance(source, PoolingInputs):
        x = round_to_bfloat16(_pool(source, group, dim))
    else:
        x = vectors.load(source.at[group]).astype(jnp.float32)
    x = round_to_bfloat16(x * lax.rsqrt((x * x).sum() / dim + eps) * vectors.load(weight).astype(jnp.float32))
    cos, sin = rotation
    x = round_to_bfloat16(_rotate(x, cos.at[group], sin.at[group]))
    return round_to_bfloat16(_hadamard(x, smem)) if dim == _INDEXER_DIM else x


def _pool(source: Ref, group: Scalar, dim: int) -> Row:
    """Returns Σ softmax(gate + ape) · value over the group's members, channel by channel."""
    members = source.members.at[group]
    tokens, width = source.values.shape
    ratio = source.ape.shape[0]

    def load_member(first: Scalar, j: int) -> _Member:
        token = members[first + j]
        column = j // ratio * dim  # Only groups of 4 overlap, and all their 8 members are loaded at once.
        row = jnp.minimum(jnp.maximum(token, 0), tokens - 1)
        new = [ref.at[row, pl.ds(column, dim)] for ref in (source.values, source.gates)]
        if source.ring is None:
            value, gate = (vectors.load(ref) for ref in new)
        else:
            old = [source.ring.at[jnp.maximum(token - tokens, 0), pl.ds(start + column, dim)] for start in (0, width)]
            value, gate = (vectors.load_either(*refs, token - tokens) for refs in zip(new, old, strict=True))
        bias = vectors.load(source.ape.at[first + j % ratio, pl.ds(column, dim)])
        return _Member(jnp.where(token >= 0, value, 0), jnp.where(token >= 0, gate + bias, _NO_GATE))

    def add_members(i: Scalar, state: _Pooling) -> _Pooling:
        loaded = [load_member(i * _MEMBERS_AT_ONCE, j) for j in range(_MEMBERS_AT_ONCE)]
        max_gate = functools.reduce(jnp.maximum, (member.gate for member in loaded), state.max_gate)
        weight_sum = state.weight_sum * jnp.exp(state.max_gate - max_gate)
        weighted_values = state.weighted_values * jnp.exp(state.max_gate - max_gate)
        for member in loaded:
            weight = jnp.exp(member.gate - max_gate)
            weight_sum += weight
            weighted_values += weight * member.value
        return _Pooling(max_gate, weight_sum, weighted_values)

    def full(value: float) -> Row:
        return plgpu.layout_cast(jnp.full(dim, value, jnp.float32), vectors.layout(dim))

    state = _Pooling(max_gate=full(_NO_GATE), weight_sum=full(0), weighted_values=full(0))
    state = lax.fori_loop(0, members.shape[0] // _MEMBERS_AT_ONCE, add_members, state)
    return state.weighted_values / state.weight_sum


def _rotate(x: Row, cos_table: Ref, sin_table: Ref) -> Row:
    """Rotates adjacent pairs of the last 64 channels."""
    rotary_dim = vectors.iota(len(x)) - (len(x) - _ROTARY_DIMS)
    cos, sin = (vectors.load_at(table, jnp.maximum(rotary_dim, 0) >> 1) for table in (cos_table, sin_table))
    is_plain = rotary_dim < 0
    rotated = x * cos + vectors.shuffle_xor(x, 1) * jnp.where(rotary_dim & 1 == 0, -sin, sin)
    return jnp.where(is_plain, x, rotated)


def _hadamard(x: Row, smem: Ref) -> Row:
    """The orthonormal Walsh-Hadamard transform of 128 channels, as 7 butterflies."""
    for bit in (1, 2, 4, 8, 16, 32, 64):
        partner = vectors.shuffle_xor(x, bit, smem if bit >= 32 else None)
        x = partner + jnp.where(vectors.iota(len(x)) & bit == 0, x, -x)
    return x * len(x) ** -0.5


def _quantize(x: Row) -> _QuantizedRow:
    if len(x) == _INDEXER_DIM:
        exponents = rounding.scale_exponent(_block_amax(x, _FP4_BLOCK), rounding.FP4_MAX, amax_floor=0.0)
        fp4 = rounding.round_to_fp4(x * rounding.inverse_scale_of(exponents))
        return _QuantizedRow(fp4.values * rounding.scale_of(exponents), fp4.codes, exponents)
    exponents = rounding.scale_exponent(_block_amax(x, _FP8_BLOCK), rounding.FP8_MAX, rounding.FP8_AMAX_FLOOR)
    fp8 = (x * rounding.inverse_scale_of(exponents)).astype(jnp.float8_e4m3fn)
    is_quantized = vectors.iota(len(x)) < len(x) - _ROTARY_DIMS
    values = jnp.where(is_quantized, fp8.astype(jnp.float32) * rounding.scale_of(exponents), x)
    return _QuantizedRow(values, lax.bitcast_convert_type(fp8, jnp.int8).astype(jnp.int32), exponents)


def _block_amax(x: Row, block: int) -> Row:
    """Gives each channel the largest magnitude of its block."""
    amax = jnp.abs(x)
    for step in range(block.bit_length() - 1):
        amax = jnp.maximum(amax, vectors.shuffle_xor(amax, 1 << step))
    return amax


def _store_quantized(row: _QuantizedRow, codes: Ref, exponents: Ref, rotary: Ref | None = None) -> None:
    """Writes one row of the cache. Only attention's rows have `rotary` dims of their own."""
    if rotary is None:
        two_codes = row.codes | (vectors.shuffle_xor(row.codes, 1) << 4)
        vectors.store_low_bits(codes, two_codes, step=2)
        vectors.store_low_bits(exponents, row.exponents, step=_FP4_BLOCK)
        return
    quantized_dims = len(row.values) - _ROTARY_DIMS
    vectors.store_low_bits(codes, row.codes)
    vectors.store_low_bits(exponents, row.exponents, step=_FP8_BLOCK, count=quantized_dims // _FP8_BLOCK)
    bfloat16_bits = lax.bitcast_convert_type(row.values, jnp.int32) >> 16
    vectors.store_low_bits(rotary, bfloat16_bits, first=quantized_dims)
