"""The first pass of a hyper-connection: writes the pending output into the streams, and projects the new streams.

Up to 16 tokens go to `expand_few`. This is the kernel for more, and under batch invariance for any number.

Tiling: a block takes 64 tokens and one part of the columns, which it goes through in chunks of 64 columns of each
    stream. The parts are as many as give each multiprocessor up to 8 blocks, and the second pass adds up their sums.
    Under batch invariance there are 16 parts. A short batch then has a block for each chunk, whose sums the second pass
    adds as a block would have.
Warps: one warpgroup, with no pipeline: other blocks on the multiprocessor hide its waits. While TMA loads a chunk, it
    splits the projection's float32 weights into two terms of bfloat16. It then computes the new streams in registers,
    and puts them back in shared memory, from where TMA stores them and wgmma multiplies them by both terms.
Budget: 66 KiB of shared memory: 8 for each of the four streams and the output, 24 for the weights, and 2 for Mosaic's
    reductions. A thread holds 80 registers of a chunk, 40 of its two tokens' mixes, and 36 of the projections.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.mhc import expand_few
from pallas_kernels.mhc.mix import COMB, MIX, POST, STREAMS, SUMS, PartialSums, PendingWrite, Streams
from pallas_kernels.mosaic import ptx, wgmma
from pallas_kernels.mosaic.launch import KernelName, block_index, launch
from pallas_kernels.mosaic.layouts import PER_ROW, WGMMA, by_row, store, swizzled_smem, zeros
from pallas_kernels.mosaic.sizes import div_rem, largest_divisor, pad_rows_for_tma, round_up
from pallas_kernels.mosaic.types import Ref, Scalar

_FEW_TOKENS = 16
_CHUNK = 64
_INVARIANT_PARTS = 16
PerToken = Float32[Array, " 64"]


class _Sums(NamedTuple):
    """Over some of the columns."""

    projections: Float32[Array, "64 24"]
    squares: PerToken


class _Scratch(NamedTuple):
    chunk: Ref
    """64 tokens by 64 columns of each stream, and then of the pending output."""
    weights: Ref
    """For each stream, the 24 rows of the weights' high terms, and then those of their low ones."""
    full: Ref


def expand_and_project(
    streams: Streams, pending: PendingWrite | None, fn: Float32[Array, "24 4*d"], invariant: bool = False
) -> tuple[Streams, PartialSums]:
    """Makes the first pass.

    Args:
        streams: The residual streams, whose width is a multiple of 256.
        pending: What to write into them first, if anything.
        fn: The weights that project all four streams to the logits of a mix.
        invariant: Whether the sums have one order for any number of tokens.

    Returns:
        The new streams, and partial sums of their projections and their squares.
    """
    tokens, _, width = streams.shape
    if tokens <= _FEW_TOKENS and not invariant:
        return expand_few.expand_and_project(streams, pending, fn)
    height = min(64, round_up(tokens, 8))
    tiles = pl.cdiv(tokens, height)
    chunks = width // _CHUNK
    blocks_per_tile = parts = largest_divisor(chunks, 8 * target.multiprocessors() // tiles)
    if invariant:
        parts = largest_divisor(chunks, _INVARIANT_PARTS)
        blocks_per_tile = chunks if tiles * chunks <= 3 * target.multiprocessors() else parts
    flat_streams = pad_rows_for_tma(lax.collapse(streams, 1), height)
    padded_pending = pending and PendingWrite(pad_rows_for_tma(pending.output, height), pending.mix)

    def body(old_streams: Ref, pending: Ref, fn: Ref, sums: Ref, *refs: Ref) -> None:
        new_streams = refs[0] if pending else None
        smem: _Scratch = refs[-1]
        tile, first_chunk = div_rem(block_index(), blocks_per_tile)
        first_token = tile * 64
        rows = pl.ds(first_token, height)
        mix = _load_post_and_comb(pending.mix, first_token) if pending else {}

        def sum_chunk(chunk: Scalar) -> _Sums:
            first_column = chunk * _CHUNK
            columns = [pl.ds(i * width + first_column, _CHUNK) for i in range(STREAMS)]
            for i in range(STREAMS):
                plgpu.copy_gmem_to_smem(old_streams.at[rows, columns[i]], smem.chunk.at[i, :height], smem.full)
            if pending:
                plgpu.copy_gmem_to_smem(pending.output.at[rows, columns[0]], smem.chunk.at[STREAMS, :height], smem.full)
            _split_weights(fn, first_column, smem.weights)
            plgpu.barrier_wait(smem.full)

            values = [plgpu.load(smem.chunk.at[i], layout=WGMMA) for i in range(STREAMS)]
            if pending:
                values = _write_output(values, plgpu.load(smem.chunk.at[STREAMS], layout=WGMMA), mix)
                for i, stream in enumerate(values):
                    smem.chunk[i] = stream
            squares = zeros(64, PER_ROW)
            for stream in values:
                squares += jnp.square(stream.astype(jnp.float32)).sum(axis=1)
            plgpu.commit_smem()  # Also the fence between the loads above and the next chunk's copies.

            def store_and_project(acc: Ref) -> Array:
                for i in range(STREAMS):
                    if new_streams is not None:
                        plgpu.copy_smem_to_gmem(smem.chunk.at[i, :height], new_streams.at[rows, columns[i]])
                    plgpu.wgmma(acc, smem.chunk.at[i], smem.weights.at[i].transpose((1, 0)))
                return acc[...]

            of_both_terms = pl.run_scoped(store_and_project, wgmma.accumulator(2 * MIX))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            return _Sums(of_both_terms[:, :MIX] + of_both_terms[:, MIX:], squares)

        def add_chunk(k: Scalar, so_far: _Sums) -> _Sums:
            chunk = first_chunk + k * blocks_per_tile  # Neighbouring blocks read neighbouring bytes.
            return jax.tree.map(jnp.add, so_far, sum_chunk(chunk))

        nothing = _Sums(zeros((64, MIX), WGMMA), zeros(64, PER_ROW))
        total = lax.fori_loop(0, chunks // blocks_per_tile, add_chunk, nothing)
        destination = sums.at[pl.ds(first_token, 64), first_chunk]
        store(destination, jnp.s_[:, :MIX], total.projections)
        store(destination, jnp.s_[:, MIX], total.squares)
        if target.interpreting():  # On a GPU, the kernel's end waits for the writes.
            plgpu.wait_smem_to_gmem(0)

    token_tiles = STREAMS + 1 if pending else STREAMS
    scratch = _Scratch(
        chunk=swizzled_smem((token_tiles, 64, _CHUNK), jnp.bfloat16),
        weights=swizzled_smem((STREAMS, 2 * MIX, _CHUNK), jnp.bfloat16),
        full=plgpu.Barrier(num_arrivals=token_tiles),
    )
    outputs = [jax.ShapeDtypeStruct((tiles * 64, blocks_per_tile, SUMS), jnp.float32)]
    if pending:
        outputs.append(jax.ShapeDtypeStruct(flat_streams.shape, flat_streams.dtype))
    kernel = launch(body, KernelName.MHC_EXPAND, outputs=outputs, blocks=tiles * blocks_per_tile, scratch=[scratch])
    results = kernel(flat_streams, padded_pending, fn)
    if pending:
        streams = results[1][:tokens].reshape(streams.shape)
    return streams, results[0].reshape(tiles * 64, -1, parts, SUMS)


def total_sums(sums: PartialSums, tokens: int) -> tuple[Float32[Array, "t 24"], Float32[Array, "t 1"]]:
    """Adds up the parts in plain JAX, for the backward pass.

    Args:
        sums: What `expand_and_project` returned.
        tokens: How many tokens there are.

    Returns:
        Each token's projections, and its sum of squares.
    """
    summed = sums[:tokens, ..., : MIX + 1].sum(axis=(1, 2))
    return summed[:, :MIX], summed[:, MIX:]


def _split_weights(fn: Ref, first_column: Scalar, terms: Ref) -> None:
    """Stores each stream's chunk of `fn` as two terms of bfloat16, which together hold 16 bits of each weight."""
    width = fn.shape[1] // STREAMS
    if target.interpreting():
        for i in range(STREAMS):
            weights = fn[:, pl.ds(i * width + first_column, _CHUNK)]
            high = lax.reduce_precision(weights, 8, 7)
            terms[i] = jnp.concatenate([high, weights - high]).astype(terms.dtype)
        return
    # A thread takes four neighbouring columns, in one row of each group of 8.
    groups = list(np.ndindex(STREAMS, MIX // 8))
    text = f"""
        .reg .b32 thread, row, quad, place, chunk, half, to, rounded, high<2>, low<2>, weight<{4 * len(groups)}>;
        .reg .b64 from;
        mov.u32 thread, %tid.x;
        shr.u32 row, thread, 4;
        and.b32 quad, thread, 15;
        mad.lo.u32 place, row, {fn.shape[1]}, $first_column;
        mad.lo.u32 place, quad, 4, place;
        mad.wide.u32 from, place, 4, $fn;
        shr.u32 chunk, quad, 1;
        xor.b32 chunk, chunk, row;
        and.b32 half, quad, 1;
        mad.lo.u32 to, row, 128, $terms;
        mad.lo.u32 to, chunk, 16, to;
        mad.lo.u32 to, half, 8, to;"""
    for n, (stream, group) in enumerate(groups):
        four_weights = ", ".join(f"weight{4 * n + j}" for j in range(4))
        offset = 4 * (8 * group * fn.shape[1] + stream * width)
        text += f"\nld.global.nc.v4.b32 {{{four_weights}}}, [from+{offset}];"
    for n, (stream, group) in enumerate(groups):
        for pair in range(2):
            even, odd = (f"weight{4 * n + 2 * pair + j}" for j in range(2))
            text += f"""
                cvt.rn.bf16x2.f32 high{pair}, {odd}, {even};
                shl.b32 rounded, high{pair}, 16;
                sub.f32 {even}, {even}, rounded;
                and.b32 rounded, high{pair}, 0xFFFF0000;
                sub.f32 {odd}, {odd}, rounded;
                cvt.rn.bf16x2.f32 low{pair}, {odd}, {even};"""
        row = stream * 2 * MIX + 8 * group
        text += f"""
            st.shared.v2.b32 [to+{128 * row}], {{high0, high1}};
            st.shared.v2.b32 [to+{128 * (row + MIX)}], {{low0, low1}};"""
    ptx.asm(text, fn=ptx.Global(fn), first_column=first_column, terms=ptx.Shared(terms, swizzled=True))


def _write_output(streams: list[Array], output: Array, mix: dict[int, PerToken]) -> list[BFloat16[Array, "64 64"]]:
    """Returns a chunk of the new streams. It works on 8 columns at a time, which keeps few of them in float32."""
    runs = []
    for first in range(0, _CHUNK, 8):
        old = [stream[:, first : first + 8].astype(jnp.float32) for stream in streams]
        y = output[:, first : first + 8].astype(jnp.float32)
        new = [y * by_row(mix[POST + j], 8) for j in range(STREAMS)]
        for i, j in np.ndindex(STREAMS, STREAMS):
            new[j] += old[i] * by_row(mix[COMB + STREAMS * i + j], 8)
        runs.append([stream.astype(jnp.bfloat16) for stream in new])
    return [jnp.concatenate(runs_of_stream, axis=1) for runs_of_stream in zip(*runs, strict=True)]


def _load_post_and_comb(mix: Ref, first_token: Scalar) -> dict[int, PerToken]:
    """Loads those numbers of 64 tokens' mixes, by their place in a mix. Tokens past the end get the last one's."""
    places = range(POST, MIX)
    last_token = mix.shape[0] - 1
    if target.interpreting():
        mixes = mix[...][jnp.minimum(first_token + jnp.arange(64), last_token)]
        return {place: mixes[:, place] for place in places}
    text = """
        .reg .b32 thread, warp, upper_token, token;
        .reg .b64 address;
        mov.u32 thread, %tid.x;
        bfe.u32 upper_token, thread, 2, 3;
        shr.u32 warp, thread, 5;
        mad.lo.u32 upper_token, warp, 16, upper_token;
        add.u32 upper_token, upper_token, $first_token;"""
    for row in range(2):
        for first in places[::4]:
            four_numbers = ", ".join(f"$number{first + j}[{row}]" for j in range(4))
            text += f"""
                add.u32 token, upper_token, {8 * row};
                min.u32 token, token, {last_token};
                mad.wide.u32 address, token, {4 * MIX}, $mix;
                ld.global.nc.v4.b32 {{{four_numbers}}}, [address+{4 * first}];"""
    returns = {f"number{place}": plgpu.ShapeDtypeStruct((64,), jnp.dtype(jnp.float32), PER_ROW) for place in places}
    numbers = ptx.asm(text, mix=ptx.Global(mix), first_token=first_token, returns=returns)
    return dict(zip(places, numbers, strict=True))
