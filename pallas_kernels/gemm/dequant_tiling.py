"""How `dequant_gemm` cuts its work into items and stages, and the rings that hold those in shared memory."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Int32

from pallas_kernels import target
from pallas_kernels.gemm.operands import BLOCK
from pallas_kernels.mosaic import vectors
from pallas_kernels.mosaic.launch import block_index
from pallas_kernels.mosaic.layouts import PER_ROW, iota, swizzled_smem
from pallas_kernels.mosaic.sizes import ceil_div, div_rem, round_up
from pallas_kernels.mosaic.types import Index, Ref, Scalar

MOST_COLUMNS = 112
"""The most tokens in one product with FP4 weights. A tile in FP8 may have twice as many, and is then "long"."""


class Inputs(NamedTuple):
    """The kernel's inputs, in global memory."""

    x: Ref
    """A `Tokens`."""
    weights: Sequence[Ref]
    """One `QuantizedWeights`, or two that take the same tokens."""
    tiles: Ref
    """A `Tiles`."""


class Item(NamedTuple):
    """One tile of tokens against one or two parts of weights."""

    earlier_stages: Scalar
    """How many stages this block's earlier items had, which is how far the rings have advanced."""
    tile: Scalar
    column: Scalar
    """Which of the tile's items, counted along the outputs."""
    expert: Scalar
    size: Scalar
    """How many tokens the tile has."""


class Part(NamedTuple):
    """Rows of an item's weights: 64 for each consumer."""

    matrix: Ref
    number: Scalar
    """Which of that matrix's parts."""


class Box(NamedTuple):
    """As many rows as a part has, by 128 bytes of a matrix as it is stored. It is named by its place in such units."""

    matrix: Ref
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
    transposed: bool
    """Whether the products sum over the weights' rows. An item then has 256 of their columns."""
    depth: int
    """How many inputs there are."""
    out: int
    """How many outputs each matrix has."""
    matrices: int
    """How many there are in a stack."""
    abreast: int
    """So many tiles have their results side by side."""
    parts_per_item: int = 2
    consumers: int = 2

    @property
    def capacity(self) -> int:
        """The most tokens that a tile can have."""
        return self.sizes[-1]

    @property
    def is_long(self) -> bool:
        """Whether a tile's tokens come in two halves, for which one part of weights is converted once."""
        return self.in_fp8 and self.capacity > MOST_COLUMNS

    @property
    def part_rows(self) -> int:
        return 64 * self.consumers

    @property
    def columns(self) -> int:
        """How many items it takes to cover the outputs."""
        return (2 if self.paired else 1) * self.out // (self.parts_per_item * self.part_rows)

    @property
    def boxes_per_stage(self) -> int:
        return 1 if self.is_long else 2

    @property
    def stage_depth(self) -> int:
        """The inputs that one stage of weights covers."""
        return BLOCK * 8 // self.bits * self.boxes_per_stage // self.parts_per_item

    @property
    def stages(self) -> int:
        """Those of one item."""
        return self.depth // self.stage_depth

    @property
    def x_rows(self) -> int:
        """The tokens that one step of tokens covers."""
        return MOST_COLUMNS if self.is_long else self.capacity

    @property
    def x_depth(self) -> int:
        """The inputs that it covers."""
        return self.stage_depth if self.in_fp8 or self.capacity <= 32 else 128

    @property
    def x_steps(self) -> int:
        """The steps of tokens in a stage."""
        return 2 if self.is_long else self.stage_depth // self.x_depth

    @property
    def weight_slots(self) -> int:
        """The length of the weights' ring, which takes the shared memory that the tokens leave."""
        return 4 if self.capacity <= 64 or self.is_long else 3

    @property
    def prefetches_pairs_of_boxes(self) -> bool:
        """Whether the L2 cache is asked for a box and the next one together.

        Memory gives 256 bytes of a row some 3% faster than twice 128. That is felt where it bounds the kernel.
        """
        return self.bits == 4 and not self.transposed and not self.is_long and self.stages % 2 == 0

    @property
    def x_slots(self) -> int:
        """The length of the tokens' ring."""
        return 4 if self.capacity <= 32 or self.is_long else 3

    def item_count(self, tiles: Ref) -> Scalar:
        """Returns how many items fall to this block."""
        blocks = self._working_blocks(tiles)
        return jnp.int32(block_index() < blocks) * ceil_div(self._all_items(tiles) - block_index(), blocks)

    def for_each_item(self, tiles: Ref, run: Callable[[Item], None]) -> None:
        """Calls `run` for each of this block's items. The blocks take the items in turn."""
        blocks = self._working_blocks(tiles)

        @pl.loop(0, self.item_count(tiles))
        def _(i: Scalar) -> None:
            tile, column = div_rem(block_index() + i * blocks, self.columns)
            size = jnp.int32(self.capacity) if tiles.size is None else tiles.size[tile]
            expert = lax.rem(tile, self.matrices) if tiles.expert is None else jnp.maximum(tiles.expert[tile], 0)
            run(Item(i * self.stages, tile, column, expert, size))

    def blocks(self, tile_count: int) -> int:
        """Returns the size of the grid."""
        return min(tile_count * self.columns, target.multiprocessors())

    def rows_of_tokens(self, tiles: Ref, item: Item, first: Index) -> Int32[Array, " 64"]:
        """Loads the rows of 64 of an item's tokens in the `PER_ROW` layout. Past its capacity the last is repeated."""
        places = jnp.minimum(first + iota(64, PER_ROW), self.capacity - 1)
        return vectors.load_at(tiles.rows.at[item.tile], places, PER_ROW)

    def parts(self, weights: Sequence[Ref], item: Item) -> list[Part]:
        """Returns an item's parts: the same outputs of w1 and w3, or neighbouring outputs of the one matrix."""
        if self.paired:
            return [Part(matrix, item.column) for matrix in weights]
        return [Part(weights[0], self.parts_per_item * item.column + i) for i in range(self.parts_per_item)]

    def boxes(self, weights: Sequence[Ref], item: Item, stage: Scalar) -> list[Box]:
        """Returns the boxes that make up a stage: one of each part, or those of one part that follow each other."""
        parts = self.parts(weights, item)
        if len(parts) == 1:
            return [Box(*parts[0], self.boxes_per_stage * stage + i) for i in range(self.boxes_per_stage)]
        if not self.transposed:
            return [Box(*part, stage) for part in parts]
        if self.bits == 8:
            return [Box(part.matrix, stage, part.number) for part in parts]
        return [Box(weights[0], 2 * stage + i, item.column) for i in range(2)]  # 128 bytes hold both parts' columns.

    def x_step(self, item: Item, stage: Index, j: Index) -> Scalar:
        """Returns how far the tokens' ring has advanced at step j of an item's stage."""
        return (item.earlier_stages + stage) * self.x_steps + j

    def _all_items(self, tiles: Ref) -> Index:
        used = tiles.rows.shape[0] if tiles.used is None else tiles.used[0]
        return used * self.columns

    def _working_blocks(self, tiles: Ref) -> Index:
        """Short tiles are bound by memory, which a last round of a few blocks would leave idle. So some blocks rest."""
        blocks = self.blocks(tiles.rows.shape[0])
        if self.capacity > 64:
            return blocks
        items = jnp.maximum(self._all_items(tiles), 1)
        rounds = ceil_div(items, blocks)
        return ceil_div(items, rounds)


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
    token_scales: Ref
    """In FP8, where each consumer turns its tokens' scales from rows into columns."""


def allocate_rings(tiling: Tiling, codes_dtype: DTypeLike, x_dtype: DTypeLike) -> Rings:
    """Asks for the rings' shared memory and barriers."""
    is_fp4 = tiling.bits == 4
    boxes = (tiling.weight_slots, tiling.boxes_per_stage, tiling.part_rows)
    copies_per_stage = tiling.boxes_per_stage * (2 if is_fp4 else 1)
    return Rings(
        codes=swizzled_smem((*boxes, BLOCK), codes_dtype),
        exponents=plgpu.SMEM((*boxes, 16), jnp.uint8) if is_fp4 else (),
        x=swizzled_smem((tiling.x_slots, 1, tiling.x_rows, tiling.x_depth), x_dtype),
        x_landed=plgpu.SMEM((2 * tiling.x_slots,), jnp.int32),
        weights_full=plgpu.Barrier(num_arrivals=copies_per_stage, num_barriers=tiling.weight_slots),
        weights_free=plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=tiling.weight_slots),
        x_full=plgpu.Barrier(num_barriers=tiling.x_slots),
        x_free=plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=tiling.x_slots),
        token_scales=plgpu.SMEM((2, round_up(tiling.capacity, 64)), jnp.float32) if tiling.in_fp8 else (),
    )
