"""The second pass of a hyper-connection."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import target
from pallas_kernels.mhc import sinkhorn
from pallas_kernels.mhc.expand import MIX, STREAMS, SUMS, Streams
from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.common import (
    Ref,
    iota,
    launch,
    load,
)
from pallas_kernels.quant.rounding import to_bfloat16


def mix_and_collapse(
    streams: Streams,
    sums: Float32[Array, "padded parts 32"],
    base: Float32[Array, " 24"],
    scale: Float32[Array, " 3"],
    weight: BFloat16[Array, " d"],
    rounds: int,
    eps: float,
    norm_eps: float,
) -> tuple[BFloat16[Array, "t d"], Float32[Array, "t 24"]]:
    """A warpgroup takes a token. In each of its warps, lane i works out number i of the mix."""
    (tokens, _, d), parts = streams.shape, sums.shape[1]
    wide = plgpu.Layout.WG_STRIDED((d,), vec_size=8 if d % 1024 == 0 else 2)
    apart = tokens <= target.multiprocessors()  # Then idle blocks run Sinkhorn's rounds meanwhile.

    def body(streams: Ref, sums: Ref, base: Ref, scale: Ref, weight: Ref, x: Ref, mix: Ref, shared: Ref) -> None:
        def run(token: Array, collapses: bool, mixes: bool) -> None:
            held = [load(streams.at[token, i], wide) for i in range(STREAMS * collapses)]
            gain, lane = [load(weight, wide)] * collapses, iota(128, vectors.layout(128)) & 31
            number = jnp.minimum(lane, MIX - 1)
            factor, bias = vectors.lookup(scale, jnp.minimum(number >> 2, 2)), vectors.lookup(base, number)
            totals = vectors.lookup(sums.at[token], jnp.minimum(lane, MIX), SUMS, parts)
            shared[0] = totals
            plgpu.commit_smem()
            logits = totals * lax.rsqrt(shared[0, MIX] / (STREAMS * d) + norm_eps) * factor + bias
            gate = 1 / (1 + jnp.exp(-logits))
            if collapses:
                shared[1] = gate + eps
                plgpu.commit_smem()
                terms = (stream.astype(jnp.float32) * shared[1, i] for i, stream in enumerate(held))
                collapsed = to_bfloat16(functools.reduce(jnp.add, terms))
                normed = collapsed * lax.rsqrt((collapsed * collapsed).sum() / d + norm_eps)
                x[token] = (normed * gain[0].astype(jnp.float32)).astype(x.dtype)
            if mixes:
                comb = sinkhorn.forward(logits, rounds, eps)
                numbers = jnp.where(lane < 4, gate + eps, jnp.where(lane < 8, 2 * gate, comb))
                vectors.put(mix.at[token], lax.bitcast_convert_type(numbers, jnp.int32))

        block = lax.axis_index("block")
        if apart:
            lax.cond(block < tokens, lambda: run(block, False, True), lambda: run(block - tokens, True, False))
        else:
            run(block, True, True)

    results = jax.ShapeDtypeStruct((tokens, d), streams.dtype), jax.ShapeDtypeStruct((tokens, MIX), jnp.float32)
    kernel = launch(body, results, [plgpu.SMEM((2, 128), jnp.float32)], tokens * (1 + apart), 1, "hyper_collapse")
    return kernel(streams, lax.collapse(sums, 1), base, scale, weight)
