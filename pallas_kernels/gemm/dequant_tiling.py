"""How `dequant_gemm` cuts its work into items and stages, and the rings that hold those in shared memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.gemm.operands import BLOCK
from pallas_kernels.mosaic.launch import block_index
from pallas_kernels.mosaic.layouts import swizzled_smem
from pallas_kernels.mosaic.sizes import ceil_div, div_rem
from pallas_kernels.mosaic.types import Index, Ref, Scalar


class Inputs(NamedTuple):
    """The kernel's inputs, in global memory."""

    x: Ref
    """A `Tokens`. In place of its scales it has [tiles, spans, 128]: each span's scale over that of the next."""
    weights: Sequence[Ref]
    """One `QuantizedWeights`, or two that take the same tokens."""
    tiles: Ref
    """A `Tiles`."""


class Item(NamedTuple):
    """One tile of tokens against one or two parts of weights, over all the inputs or over one split of them."""

    earlier_stages: Scalar
    """How many stages this block's earlier items had, which is how far the rings have advanced."""
    tile: Scalar
    column: Scalar
    """Which of the tile's items, counted along the outputs."""
    split: Scalar
    expert: Index
    size: Scalar
    """How many tokens the tile has."""


class Part(NamedTuple):
    """128 rows of an item's weights."""

    matrix: Ref
    output_block: Scalar
    """Which 128 outputs of that matrix."""


class Box(NamedTuple):
    """128 rows by 128 bytes of a matrix as it is stored, by its place in such units."""

    down: Scalar
    across: Scalar


@dataclasses.dataclass(frozen=True)
class Tiling:
    """All that is fixed when the kernel is compiled."""

    sizes: tuple[int, ...]
    """The numbers of tokens for which the main loop is compiled, ascending."""
    bits: int
    """The width of the weights' codes."""
    in_fp8: bool
    """Whether the products run on the FP8 tensor cores."""
    paired: bool
    """Whether there are two matrices."""
    parts_per_item: int
    """2, or 1 if items of that size would leave half of the chip idle."""
    transposed: bool
    """Whether the products sum over the weights' rows. An item then has 256 of their columns."""
    stages: int
    """Of one item."""
    splits: int
    columns: int
    """How many items it takes to cover the outputs."""
    blocks: int

    @property
    def capacity(self) -> int:
        """The most tokens that a tile can have."""
        return self.sizes[-1]

    @property
    def stage_depth(self) -> int:
        """The inputs that one stage of weights covers."""
        return BLOCK * 8 // self.bits

    @property
    def x_depth(self) -> int:
        """The inputs that one step of tokens covers."""
        return self.stage_depth if self.in_fp8 or self.capacity <= 32 else 128

    @property
    def x_steps(self) -> int:
        """The steps of tokens in a stage."""
        return self.stage_depth // self.x_depth

    @property
    def weight_slots(self) -> int:
        """The length of the weights' ring, which takes the shared memory that the tokens leave."""
        if self.capacity > 64:
            return 3
        return 4 if self.parts_per_item == 2 else 6

    @property
    def x_slots(self) -> int:
        """The length of the tokens' ring."""
        if self.parts_per_item == 1:
            return self.weight_slots
        return 4 if self.capacity <= 32 else 3

    def item_count(self, tiles: Ref) -> Scalar:
        """Returns how many items fall to this block."""
        used = tiles.rows.shape[0] if tiles.used is None else tiles.used[0]
        return ceil_div(used * self.columns * self.splits - block_index(), self.blocks)

    def for_each_item(self, tiles: Ref, run: Callable[[Item], None]) -> None:
        """Calls `run` for each of this block's items. The blocks take the items in turn."""

        @pl.loop(0, self.item_count(tiles))
        def _(i: Scalar) -> None:
            tile_and_split, column = div_rem(block_index() + i * self.blocks, self.columns)
            tile, split = div_rem(tile_and_split, self.splits)
            size = jnp.int32(self.capacity) if tiles.size is None else tiles.size[tile]
            earlier_stages = i * self.stages
            expert = 0 if tiles.expert is None else tiles.expert[tile]
            run(Item(earlier_stages, tile, column, split, expert, size))

    def parts(self, weights: Sequence[Ref], item: Item) -> list[Part]:
        """Returns an item's parts: the same outputs of w1 and w3, or neighbouring outputs of the one matrix."""
        if self.paired:
            return [Part(matrix, item.column) for matrix in weights]
        return [Part(weights[0], self.parts_per_item * item.column + i) for i in range(self.parts_per_item)]

    def box(self, item: Item, index: int, part: Part, stage: Scalar) -> Box:
        """Returns the `index`-th of the boxes of weights that make up a stage, which is that of `part`."""
        if not self.transposed:
            return Box(part.output_block, stage)
        if self.bits == 8:
            return Box(stage, part.output_block)
        return Box(2 * stage + index, item.column)  # 128 bytes hold the columns of both parts, so the boxes go down.


class Rings(NamedTuple):
    """The ring of weights and the ring of tokens."""

    codes: Ref
    exponents: Ref
    """Of FP4 weights. Those of FP8 are so few that they go straight to registers."""
    x: Ref
    x_landed: Ref
    """The barriers of the tokens' `gather`."""
    weights_full: Ref
    weights_free: Ref
    x_full: Ref
    """Stands in for `x_landed` in the interpreter."""
    x_free: Ref


def allocate_rings(tiling: Tiling, codes_dtype: DTypeLike, x_dtype: DTypeLike) -> Rings:
    """Asks for the rings' shared memory and barriers."""
    is_fp4 = tiling.bits == 4
    parts = tiling.parts_per_item
    return Rings(
        codes=swizzled_smem((tiling.weight_slots, parts, BLOCK, BLOCK), codes_dtype),
        exponents=plgpu.SMEM((tiling.weight_slots, parts, BLOCK, 16), jnp.uint8) if is_fp4 else (),
        x=swizzled_smem((tiling.x_slots, 1, tiling.capacity, tiling.x_depth), x_dtype),
        x_landed=plgpu.SMEM((2 * tiling.x_slots,), jnp.int32),
        weights_full=plgpu.Barrier(num_arrivals=2 * parts if is_fp4 else parts, num_barriers=tiling.weight_slots),
        weights_free=plgpu.Barrier(num_arrivals=2, num_barriers=tiling.weight_slots),
        x_full=plgpu.Barrier(num_barriers=tiling.x_slots),
        x_free=plgpu.Barrier(num_arrivals=2, num_barriers=tiling.x_slots),
    )
