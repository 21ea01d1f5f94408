"""Copies chosen matrices out of stacks in pinned host memory, which a kernel reads like any other."""

from collections.abc import Sequence

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32, Shaped

from pallas_kernels import target
from pallas_kernels.mosaic.common import Ref, largest_divisor, launch, load, store

_BLOCKS, _PIECE = 8, 1 << 15
"""So many bytes in flight fill the link, and more slow it down."""


def matrices(
    stacks: Sequence[Shaped[Array, "experts out in"]], chosen: Int32[Array, " n"]
) -> list[Shaped[Array, "n out in"]]:
    """Of bytes, with `out` and `in` in multiples of 128. Where `chosen` is negative the result holds anything."""
    blocks = min(_BLOCKS, target.multiprocessors())

    def body(stacks: Sequence[Ref], chosen: Ref, *results: Ref) -> None:
        def copy(stack: Ref, result: Ref) -> None:
            out, width = stack.shape
            height = 16 * largest_divisor(out // 16, _PIECE // (16 * width))
            layout = plgpu.Layout.WG_STRIDED((height, width), vec_size=16)

            @pl.loop(lax.axis_index("block"), out // height, step=blocks)
            def _(piece: Array) -> None:
                rows = pl.ds(piece * height, height)
                store(result, rows, load(stack.at[rows], layout))

        @pl.loop(0, chosen.shape[0])
        def _(i: Array) -> None:
            @pl.when((expert := chosen[i]) >= 0)
            def _() -> None:
                for stack, result in zip(stacks, results, strict=True):
                    copy(stack.at[expert], result.at[i])

    results = [jax.ShapeDtypeStruct((len(chosen), *x.shape[1:]), x.dtype) for x in stacks]
    return launch(body, results, [], blocks, 1, "fetch_experts")(list(stacks), chosen)
