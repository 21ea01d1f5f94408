"""Pools each group of tokens into one row, and finishes rows for attention or for the indexer."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from dsv4_jax.ops import dispatch
from dsv4_jax.ops.common import norm
from dsv4_jax.ops.rope import Rotation, hadamard, rotate
from dsv4_jax.quant.formats import FP8_ROWS, MXFP4, Format, fake_quantize
from dsv4_jax.quant.rows import Store, take_either


def attention_row(x: Float[Array, "t d"], rotation: Rotation, format: Format | None) -> Float[Array, "t d"]:
    """RoPE, and rounding for the dims that it leaves alone."""
    x, split = rotate(x, rotation), x.shape[-1] - 2 * rotation.cos.shape[1]
    return jnp.concatenate([fake_quantize(x[:, :split], format), x[:, split:]], axis=1)


def index_row(x: Float[Array, "t ... d"], rotation: Rotation, format: Format | None) -> Float[Array, "t ... d"]:
    """RoPE, the Hadamard transform, and rounding."""
    return fake_quantize(hadamard(rotate(x, rotation)), format)


class Inputs(NamedTuple):
    values: Float32[Array, "t width"]
    gates: Float32[Array, "t width"]
    members: Int[Array, "groups span"]
    """Tokens, and after them rows of the ring; -1 for none."""
    ape: Float32[Array, "ratio width"]
    weight: Float[Array, " d"]
    """Of the norm. The rows have its type."""
    rotation: Rotation


class Cached(NamedTuple):
    ring: Store
    """Values and then gates of earlier tokens."""
    pages: Store
    slots: Int[Array, " groups"]


class RawKV(NamedTuple):
    rows: Any
    weight: Float[Array, " d"]
    rotation: Rotation


class CacheWrite(NamedTuple):
    store: Store
    slots: Int[Array, " t"]


class RowOptions(NamedTuple):
    for_indexer: bool
    format: Format | None
    eps: float


def members(x: Inputs, ring: Store | None) -> tuple[Float32[Array, "groups span d"], Float32[Array, "groups span d"]]:
    """Their values, and their shares of each channel of the row: softmax(gate + ape) over the group.

    Where a group spans twice its ratio, the earlier tokens give their first d channels and the later their last d.
    """
    ratio, overlap, d = len(x.ape), x.members.shape[1] // len(x.ape), len(x.weight)
    values, gates = jnp.split(take_either(jnp.concatenate([x.values, x.gates], 1), ring, x.members), 2, axis=-1)
    gates += jnp.tile(x.ape, (overlap, 1))
    if overlap == 2:
        values, gates = (jnp.concatenate([v[:, :ratio, :d], v[:, ratio:, d:]], 1) for v in (values, gates))
    gates = jnp.where(x.members[..., None] >= 0, gates, -1e30)  # Finite, as a spare group has no member.
    return values, jax.nn.softmax(gates, axis=1)


@functools.partial(jax.jit, static_argnames="style")
def golden(x: Inputs, cached: Cached | None, style: RowOptions) -> Float[Array, "groups d"] | Store:
    """The rows; or, with a cache, its pages with the rows written."""
    values, shares = members(x, cached.ring if cached else None)
    pooled = (shares * values).sum(axis=1).astype(x.weight.dtype)
    return _finished_golden(RawKV(pooled, x.weight, x.rotation), cached and CacheWrite(*cached[1:]), style)


def _finished_golden(x: RawKV, into: CacheWrite | None, style: RowOptions) -> Float[Array, "t d"] | Store:
    rows = norm(x.rows, x.weight, style.eps)
    rows = (index_row if style.for_indexer else attention_row)(rows, x.rotation, style.format)
    return into.store.put(into.slots, rows) if into else rows


def unsupported_reason(x: Inputs | RawKV, style: RowOptions) -> str | None:
    width = 128 if style.for_indexer else 512
    if x.weight.dtype != jnp.bfloat16:
        return f"the kernel makes rows of bfloat16, not {x.weight.dtype}"
    rotary = 2 * x.rotation.cos.shape[1]
    if (len(x.weight), rotary) != (width, 64):
        return f"the kernel makes rows of {width} with 64 rotary dims, not {len(x.weight)} with {rotary}"
    return None


def kernel(x: Inputs, cached: Cached | None, style: RowOptions) -> Float[Array, "groups d"] | Store:
    from pallas_kernels.compressor import PoolingInputs

    groups = PoolingInputs(x.values, x.gates, cached.ring.plain if cached else None, x.members, x.ape)
    return _finished_kernel(RawKV(groups, x.weight, x.rotation), cached and CacheWrite(*cached[1:]), style)


def _finished_kernel(x: RawKV, into: CacheWrite | None, style: RowOptions) -> Float[Array, "t d"] | Store:
    from pallas_kernels.compressor import compress, compress_into_pages

    if style.format not in (MXFP4, FP8_ROWS):  # The kernel rounds only as released.
        rows = compress(*x, style.eps, quantize=False)
        return into.store.put(into.slots, rows) if into else fake_quantize(rows, style.format)
    if into is None:
        return compress(*x, style.eps)
    parts, structure = jax.tree.flatten(into.store)
    return jax.tree.unflatten(structure, compress_into_pages(*x, style.eps, parts, into.slots))


def norm_rope_quantize(x: RawKV, into: CacheWrite | None, style: RowOptions, backend: str) -> Any:
    """What `compress` does after pooling, which is all that a window row needs."""
    return dispatch.run(
        "compressor", backend, unsupported_reason(x, style), _finished_kernel, _finished_golden, x, into, style=style
    )


def compress(x: Inputs, cached: Cached | None, style: RowOptions, backend: str) -> Any:
    return dispatch.run("compressor", backend, unsupported_reason(x, style), kernel, golden, x, cached, style=style)
