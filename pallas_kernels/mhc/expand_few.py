"""The first pass of a hyper-connection for a few tokens, which need no tensor cores. See `expand`.

Tiling: a block takes 128 columns of one token's streams, which are one part of its sums.
Warps: one warpgroup, of which each thread has one column of each stream. It makes its term of all 25 sums, and a
    butterfly over the threads adds those up, until thread i has sum i.
Budget: 1 KiB of shared memory, for the butterfly's two steps between warps. A thread holds 96 registers of weights.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.mhc.mix import COMB, MIX, POST, STREAMS, SUMS, PartialSums, PendingWrite, Streams, dot
from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.launch import KernelName, block_index, launch
from pallas_kernels.mosaic.layouts import store
from pallas_kernels.mosaic.types import PerThread, Ref
from pallas_kernels.quant.rounding import round_to_bfloat16


def expand_and_project(
    streams: Streams, pending: PendingWrite | None, fn: Float32[Array, "24 4*d"]
) -> tuple[Streams, PartialSums]:
    """Does what `expand.expand_and_project` does, with the same arguments and results."""
    tokens, _, width = streams.shape
    parts = width // 128

    def body(old_streams: Ref, pending: Ref, fn: Ref, sums: Ref, *refs: Ref) -> None:
        smem = refs[-1]
        token = lax.div(block_index(), parts)
        part = lax.rem(block_index(), parts)
        columns = pl.ds(part * 128, 128)
        thread = vectors.iota(128)
        weights = [[vectors.load(fn.at[number, i, columns]) for i in range(STREAMS)] for number in range(MIX)]
        values = [vectors.load(old_streams.at[token, i, columns]).astype(jnp.float32) for i in range(STREAMS)]
        if pending:
            new_streams = refs[0]
            output = vectors.load(pending.output.at[token, columns]).astype(jnp.float32)
            values = [_new_stream(values, output, pending.mix.at[token], j) for j in range(STREAMS)]
            for j, stream in enumerate(values):
                store(new_streams, (token, j, columns), stream.astype(jnp.bfloat16))
            values = [round_to_bfloat16(stream) for stream in values]
        terms = [dot(values, row) for row in weights]
        squares = dot(values, values)
        terms += [squares] * (SUMS - MIX)  # The spare places get copies.
        block_sums = _sum_over_threads(terms, thread, smem)
        vectors.store_low_bits(sums.at[token, part], lax.bitcast_convert_type(block_sums, jnp.int32))

    outputs = [jax.ShapeDtypeStruct((tokens, parts, SUMS), jnp.float32)]
    if pending:
        outputs.append(jax.ShapeDtypeStruct(streams.shape, streams.dtype))
    scratch = [plgpu.SMEM((128,), jnp.float32)]
    kernel = launch(body, KernelName.MHC_EXPAND, outputs=outputs, blocks=tokens * parts, scratch=scratch)
    results = kernel(streams, pending, fn.reshape(MIX, STREAMS, width))
    if pending:
        streams = results[1]
    return streams, results[0][:, None]


def _new_stream(streams: list[Array], output: Array, mix: Ref, j: int) -> Array:
    post = mix[POST + j]
    comb = [mix[COMB + STREAMS * i + j] for i in range(STREAMS)]
    return dot([output, *streams], [post, *comb])


def _sum_over_threads(terms: list[Array], thread: PerThread, smem: Ref) -> Array:
    """Sums each of 32 vectors, and returns a vector in which lane i of every warp has the sum of `terms[i]`."""
    # At each step a lane hands half of its sums over to its partner, and takes the partner's share of the other half.
    for bit in (16, 8, 4, 2, 1):
        keeps_low = [thread & bit == 0 for _ in range(bit)]
        terms = [
            jnp.where(keep, low, high) + vectors.shuffle_xor(jnp.where(keep, high, low), bit)
            for keep, low, high in zip(keeps_low, terms[:bit], terms[bit:], strict=True)
        ]
    (lane_sum,) = terms
    for bit in (32, 64):
        lane_sum += vectors.shuffle_xor(lane_sum, bit, smem)
    return lane_sum
