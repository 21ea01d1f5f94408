"""A hyper-connection in two passes over four streams, which is as few as there can be.

The first adds the previous sublayer's output and projects the result. The second turns the projections into a mix,
and collapses the streams to the next sublayer's normed input. A mix is 24 numbers a token: pre, post and comb.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.mosaic import ptx, vectors
from pallas_kernels.mosaic.common import (
    MATRIX,
    ROWS,
    Ref,
    accumulator,
    by_row,
    iota,
    largest_divisor,
    launch,
    load,
    operand,
    pad_to,
    store,
)
from pallas_kernels.quant.rounding import to_bfloat16

STREAMS, MIX = 4, 24
_FEW = 16
SUMS = 32
"""A token's partial sums: the projections, the squares, and spare places."""
Streams = BFloat16[Array, "t 4 d"]


class PendingWrite(NamedTuple):
    output: BFloat16[Array, "t d"]
    mix: Float32[Array, "t 24"]


def expand_and_project(
    streams: Streams,
    pending: PendingWrite | None,
    fn: Float32[Array, "24 4*d"],
) -> tuple[Streams, Float32[Array, "padded parts 32"]]:
    """The streams after the pending output and mix, and sums over parts of their columns."""
    tokens, _, d = streams.shape
    if tokens <= _FEW:
        return _of_few(streams, pending, fn)
    height = min(64, tokens + -tokens % 8)
    tiles, chunks = pl.cdiv(tokens, height), d // 64
    parts = largest_divisor(chunks, 8 * target.multiprocessors() // tiles)
    flat, (y, mix) = pad_to(lax.collapse(streams, 1), 0, height), pending or (None, None)
    high = lax.reduce_precision(fn, 8, 7)
    fn = jnp.concatenate([high, fn - high]).astype(jnp.bfloat16)  # Two terms hold 16 bits of each weight.

    def body(flat: Ref, y: Ref, mix: Ref, fn: Ref, *refs: Ref) -> None:
        *outputs, tile, terms, full = refs
        first, part = lax.div(lax.axis_index("block"), parts) * 64, lax.rem(lax.axis_index("block"), parts)
        rows, coefficients = pl.ds(first, height), _coefficients(mix, first) if pending else []

        def accumulate(acc: Ref) -> tuple[Array, Array]:
            def chunk(k: Array, squares: Array) -> Array:
                start = (k * parts + part) * 64  # Neighbouring blocks read neighbouring bytes.
                columns = [pl.ds(i * d + start, 64) for i in range(STREAMS)]
                for i in range(STREAMS):
                    plgpu.copy_gmem_to_smem(flat.at[rows, columns[i]], tile.at[i, :height], full)
                    plgpu.copy_gmem_to_smem(fn.at[:, columns[i]], terms.at[i], full)
                if pending:
                    plgpu.copy_gmem_to_smem(y.at[rows, columns[0]], tile.at[STREAMS, :height], full)
                plgpu.barrier_wait(full)
                values = [plgpu.load(tile.at[i], layout=MATRIX) for i in range(tile.shape[0])]
                if pending:
                    values = _expand(values, coefficients)
                    for j, stream in enumerate(values):
                        tile[j] = stream
                for stream in values:
                    squares += jnp.square(stream.astype(jnp.float32)).sum(axis=1)
                plgpu.commit_smem()
                for i in range(STREAMS):
                    if pending:
                        plgpu.copy_smem_to_gmem(tile.at[i, :height], outputs[1].at[rows, columns[i]])
                    plgpu.wgmma(acc, tile.at[i], terms.at[i].transpose((1, 0)))
                plgpu.wgmma_wait(0)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                return squares

            squares = lax.fori_loop(0, chunks // parts, chunk, plgpu.layout_cast(jnp.zeros(64, jnp.float32), ROWS))
            return acc[...], squares

        products, squares = pl.run_scoped(accumulate, accumulator(2 * MIX))
        own = outputs[0].at[pl.ds(first, 64), part]
        store(own, jnp.s_[:, :MIX], products[:, :MIX] + products[:, MIX:])
        store(own, jnp.s_[:, MIX], squares)
        if target.interpreting():  # On a GPU, the kernel's end waits for the writes.
            plgpu.wait_smem_to_gmem(0)

    scratch = [
        operand((STREAMS + bool(pending), 64, 64), jnp.bfloat16),
        operand((STREAMS, 2 * MIX, 64), jnp.bfloat16),
        plgpu.Barrier(num_arrivals=2 * STREAMS + bool(pending)),
    ]
    results = [jax.ShapeDtypeStruct((tiles * 64, parts, SUMS), jnp.float32)]
    results += [jax.ShapeDtypeStruct(flat.shape, flat.dtype)] * bool(pending)
    kernel = launch(body, results, scratch, tiles * parts, 1, "hyper_expand")
    sums, *new = kernel(flat, None if y is None else pad_to(y, 0, height), mix, fn)
    return new[0][:tokens].reshape(streams.shape) if new else streams, sums


def _of_few(streams: Streams, pending: Any, fn: Array) -> tuple[Streams, Float32[Array, "t parts 32"]]:
    """A block takes 128 columns of one token's streams, and needs no tensor cores."""
    (tokens, _, d), layout = streams.shape, vectors.layout(128)

    def body(streams: Ref, pending: Any, fn: Ref, sums: Ref, *refs: Ref) -> None:
        token, part = lax.div(lax.axis_index("block"), d // 128), lax.rem(lax.axis_index("block"), d // 128)
        columns, thread = pl.ds(part * 128, 128), iota(128, layout)
        weights = [[load(fn.at[m, i, columns], layout) for i in range(STREAMS)] for m in range(MIX)]
        values = [load(streams.at[token, i, columns], layout).astype(jnp.float32) for i in range(STREAMS)]
        if pending:
            y, mix = load(pending[0].at[token, columns], layout).astype(jnp.float32), pending[1].at[token]
            values = [_dot([y, *values], [mix[STREAMS * i + j] for i in range(1, 6)]) for j in range(STREAMS)]
            for j, stream in enumerate(values):
                store(refs[0], (token, j, columns), stream.astype(jnp.bfloat16))
            values = [to_bfloat16(stream) for stream in values]
        own = [_dot(values, row) for row in (*weights, values)]
        own += own[-1:] * (SUMS - len(own))
        # At each exchange a thread hands over half of its sums, and takes its neighbour's share of the others.
        for bit in (16, 8, 4, 2, 1):
            halves = [(thread & bit == 0, *pair) for pair in zip(own[:bit], own[bit:], strict=True)]
            own = [jnp.where(low, a, b) + vectors.exchange(jnp.where(low, b, a), bit) for low, a, b in halves]
        for bit in (32, 64):
            own[0] += vectors.exchange(own[0], bit, refs[-1])
        vectors.put(sums.at[token, part], lax.bitcast_convert_type(own[0], jnp.int32))

    results = [jax.ShapeDtypeStruct((tokens, d // 128, SUMS), jnp.float32)]
    results += [jax.ShapeDtypeStruct(streams.shape, streams.dtype)] * bool(pending)
    kernel = launch(body, results, [plgpu.SMEM((128,), jnp.float32)], tokens * d // 128, 1, "hyper_expand")
    sums, *new = kernel(streams, pending, fn.reshape(MIX, STREAMS, d))
    return new[0] if new else streams, sums


def _dot(a: list[Array], b: list[Array]) -> Array:
    return functools.reduce(jnp.add, map(jnp.multiply, a, b))


def total_sums(sums: Float32[Array, "padded parts 32"], tokens: int) -> tuple[Float32[Array, "t 24"], Array]:
    """Each token's projections, and its sum of squares."""
    whole = sums[:tokens, :, : MIX + 1].sum(axis=1)
    return whole[:, :MIX], whole[:, MIX:]


def _expand(old: list[Array], coefficients: Any) -> list[Array]:
    """The new streams from the old ones and the output, 8 columns at a time, which keeps few of them in float32."""
    runs = []
    for start in range(0, 64, 8):
        *streams, y = (x[:, start : start + 8].astype(jnp.float32) for x in old)
        new = [y * by_row(coefficients[j], 8) for j in range(STREAMS)]
        for i, j in np.ndindex(STREAMS, STREAMS):
            new[j] += streams[i] * by_row(coefficients[STREAMS * (i + 1) + j], 8)
        runs.append([x.astype(jnp.bfloat16) for x in new])
    return [jnp.concatenate(stream, axis=1) for stream in zip(*runs, strict=True)]


def _coefficients(mix: Ref, first: Array) -> Any:
    """Post and comb, for 64 tokens. Those past the end get the last token's."""
    if target.interpreting():
        return list(mix[...][jnp.minimum(first + jnp.arange(64), mix.shape[0] - 1)].T[STREAMS:])
    text = ".reg .b32 t, row; .reg .b64 at; mov.u32 t, %tid.x; bfe.u32 row, t, 2, 3; shr.u32 t, t, 5;"
    text += "mad.lo.u32 row, t, 16, row; add.u32 row, row, $41;"
    for half, i in np.ndindex(2, 5):
        four = ", ".join(f"${8 * i + 2 * j + half}" for j in range(4))
        text += f"""
            add.u32 t, row, {8 * half}; min.u32 t, t, {mix.shape[0] - 1}; mad.wide.u32 at, t, {4 * MIX}, $40;
            ld.global.nc.v4.b32 {{{four}}}, [at+{16 * (i + 1)}];"""
    return ptx.asm(text, ptx.Global(mix), first, returns=(plgpu.ShapeDtypeStruct((64,), jnp.float32, ROWS),) * 20)
