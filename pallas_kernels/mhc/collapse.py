"""The second pass of a hyper-connection: makes the mix, and collapses the streams to a sublayer's normalised input.

Tiling: a block takes a token. If there are no more tokens than multiprocessors, each gets two blocks, so that
    Sinkhorn's rounds run beside the collapse.
Warps: one warpgroup. In each warp, lane i works out number i of the mix, and `pre` reaches all threads through shared
    memory. For the collapse, each thread has 1/128 of the columns.
Budget: 3 KiB of shared memory: 1 for the sums and `pre`, and 2 for Mosaic's reductions. A thread holds its columns of
    the four streams and of the norm's weight in 5 · d / 256 registers, which is 80 for a width of 4,096.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.mhc import sinkhorn
from pallas_kernels.mhc.mix import COMB, MIX, POST, STREAMS, PartialSums, Streams
from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.launch import KernelName, block_index, launch
from pallas_kernels.mosaic.layouts import load
from pallas_kernels.mosaic.types import PerThread, Ref, Scalar
from pallas_kernels.quant.rounding import round_to_bfloat16

_SUMMED, _PRE = range(2)
"""The rows of shared memory."""


def mix_and_collapse(
    streams: Streams,
    sums: PartialSums,
    base: Float32[Array, " 24"],
    scale: Float32[Array, " 3"],
    weight: BFloat16[Array, " d"],
    rounds: int,
    eps: float,
    norm_eps: float,
) -> tuple[BFloat16[Array, "t d"], Float32[Array, "t 24"]]:
    """Makes the second pass.

    Args:
        streams: The new streams of the first pass.
        sums: Its partial sums.
        base: The bias of each logit of the mix.
        scale: The factors of the logits of `pre`, of `post` and of `comb`.
        weight: The weight of the sublayer's RMS norm.
        rounds: How many of Sinkhorn's rounds `comb` gets.
        eps: What is added to `pre`, and in those rounds.
        norm_eps: The epsilon of both RMS norms, that of the streams and that of the result.

    Returns:
        The sublayer's input, norm(Σ pre[i] · streams[i]), and the mix.
    """
    tokens, _, width = streams.shape
    row_layout = plgpu.Layout.WG_STRIDED((width,), vec_size=8 if width % 1024 == 0 else 2)
    two_blocks_a_token = tokens <= target.multiprocessors()

    def body(streams: Ref, sums: Ref, base: Ref, scale: Ref, weight: Ref, x: Ref, mix: Ref, smem: Ref) -> None:
        def mix_logits(token: Scalar, lane: PerThread) -> Array:
            number = jnp.minimum(lane, MIX - 1)
            factor = vectors.load_at(scale, jnp.minimum(number >> 2, 2))
            bias = vectors.load_at(base, number)
            summed = vectors.load_sum(sums.at[token], jnp.minimum(lane, MIX))
            smem[_SUMMED] = summed
            plgpu.commit_smem()  # For its barrier: all threads read the sum of squares.
            return summed * lax.rsqrt(smem[_SUMMED, MIX] / (STREAMS * width) + norm_eps) * factor + bias

        def collapse(rows: list[Array], pre: Array, norm_weight: Array) -> Array:
            smem[_PRE] = pre
            plgpu.commit_smem()
            terms = (row.astype(jnp.float32) * smem[_PRE, i] for i, row in enumerate(rows))
            collapsed = round_to_bfloat16(functools.reduce(jnp.add, terms))
            normalised = collapsed * lax.rsqrt((collapsed * collapsed).sum() / width + norm_eps)
            return (normalised * norm_weight.astype(jnp.float32)).astype(x.dtype)

        def run(token: Scalar, *, writes_x: bool, writes_mix: bool) -> None:
            # These loads come first, to be on their way while the logits are worked out.
            rows = [load(streams.at[token, i], row_layout) for i in range(STREAMS)] if writes_x else []
            norm_weight = load(weight, row_layout)
            lane = vectors.iota(128) & 31
            logits = mix_logits(token, lane)
            sigmoid = 1 / (1 + jnp.exp(-logits))
            if writes_x:
                x[token] = collapse(rows, sigmoid + eps, norm_weight)
            if writes_mix:
                comb = sinkhorn.normalise(logits, rounds, eps)
                numbers = jnp.where(lane < POST, sigmoid + eps, jnp.where(lane < COMB, 2 * sigmoid, comb))
                vectors.store_low_bits(mix.at[token], lax.bitcast_convert_type(numbers, jnp.int32))

        block = block_index()
        if two_blocks_a_token:
            lax.cond(
                block < tokens,
                lambda: run(block, writes_x=False, writes_mix=True),
                lambda: run(block - tokens, writes_x=True, writes_mix=False),
            )
        else:  # The last tokens go first, since the first pass has left them in the L2 cache.
            run(tokens - 1 - block, writes_x=True, writes_mix=True)

    kernel = launch(
        body,
        KernelName.MHC_COLLAPSE,
        outputs=(
            jax.ShapeDtypeStruct((tokens, width), streams.dtype),
            jax.ShapeDtypeStruct((tokens, MIX), jnp.float32),
        ),
        blocks=2 * tokens if two_blocks_a_token else tokens,
        scratch=[plgpu.SMEM((2, 128), jnp.float32)],
    )
    return kernel(streams, sums, base, scale, weight)
