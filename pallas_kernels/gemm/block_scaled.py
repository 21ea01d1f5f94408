"""x Wᵀ on the FP8 tensor cores, for FP8 activations and weights with block scales, and with any LoRA adapter's term.

Tiling: a persistent block takes tiles of 256 tokens by 128 outputs, or smaller ones down to 64 by 64 if those would be
    too few to occupy the chip. It sums over the inputs in steps of 128, or with small tiles of up to 512. Each 128 have
    one scale for each token and one for the weights, so their product is scaled and then added in float32. They are
    added in order, so the tile changes no bit. When large tiles outnumber the multiprocessors, blocks work in pairs on
    the same tokens, and each loads half of those for both. An adapter's term is one more product, in bfloat16, which is
    added to the rounded result.
Warps: the last warpgroup is the producer, which fills a ring of steps by TMA. The one or two others are consumers. Each
    takes 64 tokens of the tile, or of both its halves in turn, so that one consumer scales and adds while the tensor
    cores work for the other. Results leave by TMA, through a staging buffer for each consumer.
Budget: with the largest tile, 226 KiB of shared memory: 128 for the tokens, 2 for their scales and 64 for the weights
    of 4 steps, and 32 for staging. An adapter takes the place of one step. A consumer has 240 registers a thread, of
    which 128 hold its two sums and 64 a step's product. The producer has 24. Smaller tiles fill the shared memory with
    their ring too.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Shaped

from pallas_kernels import target
from pallas_kernels.gemm.operands import BLOCK, QuantizedWeights
from pallas_kernels.gemm.raster import Raster
from pallas_kernels.mosaic import pipeline, ptx, wgmma
from pallas_kernels.mosaic.launch import PAIR_AXIS, KernelName, block_index, launch, warpgroup_index
from pallas_kernels.mosaic.layouts import PER_ROW, WGMMA, by_row, load, swizzled_smem, zeros
from pallas_kernels.mosaic.sizes import ceil_div, div_rem, pad_to
from pallas_kernels.mosaic.types import Index, Ref, Scalar
from pallas_kernels.quant.rounding import scale_of

MOST_RANK = 64
"""Of an adapter. Its buffers then take as much shared memory as a step."""
_SHARED_BYTES = 226 * 1024


class LowRank(NamedTuple):
    """An adapter's term, as the product of these two."""

    x: BFloat16[Array, "t rank"]
    """The input times the adapter's a and gain."""
    b: BFloat16[Array, "out rank"]


class _Shape(NamedTuple):
    """The shape of a tile, and how the consumers share it."""

    halves: int
    consumers: int
    outputs: int
    depth: int
    """The blocks of 128 inputs in a step. A small tile multiplies several at once, to hide their latency."""

    @property
    def half(self) -> int:
        """The tokens of one half, or all if the tile is not halved."""
        return 64 * self.consumers

    @property
    def tokens(self) -> int:
        return self.halves * self.half

    def slots(self, rank: int) -> int:
        """The length of the ring, which takes the shared memory that staging and an adapter leave."""
        rows = self.tokens + self.outputs
        spare_bytes = _SHARED_BYTES - 2 * self.half * self.outputs - 2 * rows * rank
        return spare_bytes // (self.depth * (rows * BLOCK + 2 * self.tokens))


_SHAPES = (
    _Shape(halves=2, consumers=2, outputs=128, depth=1),
    _Shape(halves=1, consumers=2, outputs=128, depth=1),
    _Shape(halves=1, consumers=1, outputs=128, depth=2),
    _Shape(halves=1, consumers=1, outputs=64, depth=4),
)


class _Inputs(NamedTuple):
    """In global memory."""

    codes: Ref
    scales: Ref
    weight: Ref
    adapter: Ref | None


class _AdapterScratch(NamedTuple):
    """One tile's part of a `LowRank`, as a ring of one slot."""

    x: Ref
    b: Ref
    full: Ref
    free: Ref


class _Scratch(NamedTuple):
    x: Ref
    scales: Ref
    weights: Ref
    staging: Ref
    full: list[Ref]
    """For each half of the tokens. The first also counts the weights, and the scales of both."""
    free: Ref
    adapter: _AdapterScratch | tuple[()]


class _Tile(NamedTuple):
    first_token: Scalar
    first_output: Scalar


class _Carry(NamedTuple):
    sums: list[Float32[Array, "64 outputs"]]
    """For each half."""
    exponents: list[Scalar]
    """Those of the step's blocks of weights."""


@dataclasses.dataclass(frozen=True)
class _Work:
    """The tiles that fall to one block, or to one pair of blocks."""

    shape: _Shape
    slots: int
    block: Scalar
    blocks: int
    tiles: Scalar
    """How many this block has."""
    raster: Raster
    steps: int
    """Of each tile."""
    in_pairs: bool

    def tile(self, i: Scalar) -> _Tile:
        """Returns this block's i-th tile."""
        down, across = self.raster.place(self.block + i * self.blocks)
        if self.in_pairs:
            across = 2 * across + lax.axis_index(PAIR_AXIS)
        return _Tile(down * self.shape.tokens, across * self.shape.outputs)


def matmul(
    codes: Shaped[Array, "t in"],
    scales: BFloat16[Array, "in/128 t"],
    weight: QuantizedWeights,
    adapter: LowRank | None = None,
) -> BFloat16[Array, "t out"]:
    """Multiplies quantized activations by FP8 weights.

    Args:
        codes: The activations in FP8, as `activations.to_fp8` gives them.
        scales: Their scales, transposed. They are powers of two, which bfloat16 holds exactly.
        weight: A stack of one FP8 matrix, whose sides are multiples of 128.
        adapter: A term to add, whose rank is at most `MOST_RANK`.

    Returns:
        x Wᵀ, and the adapter's term.
    """
    tokens = len(codes)
    _, out, width = weight.codes.shape
    shape = _choose_shape(tokens, out)
    shape = shape._replace(depth=math.gcd(shape.depth, width // BLOCK))
    steps = width // (shape.depth * BLOCK)
    codes = pad_to(codes, 0, shape.tokens)
    scales = pad_to(scales, 1, shape.tokens)
    rank = 0
    if adapter is not None:
        rank = max(16, pl.next_power_of_2(adapter.b.shape[1]))
        adapter = LowRank(pad_to(pad_to(adapter.x, 0, shape.tokens), 1, rank), pad_to(adapter.b, 1, rank))
    slots = shape.slots(rank)
    tiles_down = len(codes) // shape.tokens
    tiles_across = out // shape.outputs
    in_pairs = shape.halves == 2 and tiles_across % 2 == 0 and tiles_down * tiles_across > target.multiprocessors()
    cluster_size = 2 if in_pairs else 1
    raster = Raster.of(tiles_down, tiles_across // cluster_size, bytes_of_tokens=shape.tokens * width)
    tiles = tiles_down * tiles_across // cluster_size
    blocks = min(tiles, target.multiprocessors() // cluster_size)

    def body(inputs: _Inputs, result: Ref, smem: _Scratch) -> None:
        block = block_index()
        warpgroup = warpgroup_index()
        work = _Work(shape, slots, block, blocks, ceil_div(tiles - block, blocks), raster, steps, in_pairs)
        pl.when(warpgroup == shape.consumers)(lambda: _produce(work, smem, inputs))
        pl.when(warpgroup < shape.consumers)(lambda: _consume(work, smem, warpgroup, inputs, result))

    kernel = launch(
        body,
        KernelName.BLOCK_SCALED_GEMM,
        outputs=jax.ShapeDtypeStruct((len(codes), out), jnp.bfloat16),
        blocks=blocks,
        warpgroups=shape.consumers + 1,
        scratch=[_allocate(shape, slots, rank, in_pairs)],
        in_pairs=in_pairs,
    )
    return kernel(_Inputs(codes, scales, weight, adapter))[:tokens]


def _choose_shape(tokens: int, out: int) -> _Shape:
    """Returns the largest tile that is not half empty, and of which there are enough for most multiprocessors."""
    for shape in _SHAPES:
        tiles = pl.cdiv(tokens, shape.tokens) * (out // shape.outputs)
        if 2 * tokens > shape.tokens and 3 * tiles > 2 * target.multiprocessors():
            return shape
    return _SHAPES[-1]


def _allocate(shape: _Shape, slots: int, rank: int, in_pairs: bool) -> _Scratch:
    if in_pairs:  # A copy lands in both blocks, so the consumers of both must have left the slot.
        free = plgpu.ClusterBarrier(collective_axes=(PAIR_AXIS,), num_arrivals=shape.consumers, num_barriers=slots)
    else:
        free = plgpu.Barrier(num_arrivals=shape.consumers, num_barriers=slots)
    adapter = ()
    if rank:
        adapter = _AdapterScratch(
            x=swizzled_smem((shape.tokens, rank), jnp.bfloat16, row_bytes=2 * rank),
            b=swizzled_smem((shape.outputs, rank), jnp.bfloat16, row_bytes=2 * rank),
            full=plgpu.Barrier(num_arrivals=2),
            free=plgpu.Barrier(num_arrivals=shape.consumers, num_barriers=1),
        )
    return _Scratch(
        x=swizzled_smem((slots, shape.halves, shape.half, shape.depth * BLOCK), jnp.float8_e4m3fn),
        scales=plgpu.SMEM((slots, shape.depth, shape.tokens), jnp.bfloat16),
        weights=swizzled_smem((slots, shape.outputs, shape.depth * BLOCK), jnp.float8_e4m3fn),
        staging=swizzled_smem((shape.consumers, 64, shape.outputs), jnp.bfloat16),
        full=[plgpu.Barrier(num_arrivals=1 if half else 3, num_barriers=slots) for half in range(shape.halves)],
        free=free,
        adapter=adapter,
    )


def _produce(work: _Work, smem: _Scratch, inputs: _Inputs) -> None:
    shape = work.shape
    if shape.halves == 2:
        plgpu.set_max_registers(24, action="decrease")

    def load_step(tile: _Tile, k: Scalar, slot: Scalar) -> None:
        columns = pl.ds(k * shape.depth * BLOCK, shape.depth * BLOCK)
        weights = inputs.weight.codes.at[0, pl.ds(tile.first_output, shape.outputs), columns]
        plgpu.copy_gmem_to_smem(weights, smem.weights.at[slot], smem.full[0].at[slot])
        scales = inputs.scales.at[pl.ds(k * shape.depth, shape.depth), pl.ds(tile.first_token, shape.tokens)]
        plgpu.copy_gmem_to_smem(scales, smem.scales.at[slot], smem.full[0].at[slot])
        for half in range(shape.halves):
            plgpu.copy_gmem_to_smem(
                inputs.codes.at[pl.ds(tile.first_token + half * shape.half, shape.half), columns],
                smem.x.at[slot, half],
                smem.full[half].at[slot],
                collective_axes=PAIR_AXIS if work.in_pairs else None,
            )

    def load_adapter(tile: _Tile, i: Scalar) -> None:
        assert inputs.adapter and smem.adapter
        pipeline.acquire(smem.adapter.free, 1, i)
        x = inputs.adapter.x.at[pl.ds(tile.first_token, shape.tokens)]
        b = inputs.adapter.b.at[pl.ds(tile.first_output, shape.outputs)]
        plgpu.copy_gmem_to_smem(x, smem.adapter.x, smem.adapter.full)
        plgpu.copy_gmem_to_smem(b, smem.adapter.b, smem.adapter.full)

    @pl.loop(0, work.tiles * work.steps + work.slots)  # The last steps copy nothing, and drain the ring.
    def _(step: Scalar) -> None:
        i, k = div_rem(step, work.steps)
        tile = work.tile(i)
        slot = pipeline.acquire(smem.free, work.slots, step)

        @pl.when(i < work.tiles)
        def _() -> None:
            load_step(tile, k, slot)
            if smem.adapter:  # By this step the consumers have left the tile before.
                pl.when(k == min(work.slots, work.steps - 1))(lambda: load_adapter(tile, i))

    if smem.adapter:
        pipeline.drain(smem.adapter.free, 1, work.tiles)


def _consume(work: _Work, smem: _Scratch, warpgroup: Scalar, inputs: _Inputs, result: Ref) -> None:
    shape = work.shape
    halves = range(shape.halves)
    blocks = [pl.ds(j * BLOCK, BLOCK) for j in range(shape.depth)]
    if shape.halves == 2:
        plgpu.set_max_registers(240, action="increase")

    def tokens_of(half: int, first_token: Index = 0) -> pl.Slice:
        return pl.Slice(first_token + half * shape.half + warpgroup * 64, 64)

    def load_exponents(i: Scalar, k: Scalar) -> list[Scalar]:
        """The weights' exponents go straight from global memory to registers, a step ahead of their use."""
        tile = work.tile(jnp.minimum(i, work.tiles - 1))
        exponents = inputs.weight.exponents.at[0, lax.div(tile.first_output, BLOCK)]
        return [exponents[k * shape.depth + j].astype(jnp.int32) for j in range(shape.depth)]

    def load_factors(slot: Scalar, half: int, exponents: list[Scalar]) -> list[Float32[Array, " 64"]]:
        """Returns what each of a step's products is multiplied by."""
        scales = [load(smem.scales.at[slot, j, tokens_of(half)], PER_ROW) for j in range(shape.depth)]
        return [scale.astype(jnp.float32) * scale_of(e) for scale, e in zip(scales, exponents, strict=True)]

    def add_adapter(adapter: _AdapterScratch, half: int, y: Float32[Array, "64 outputs"]) -> Array:
        rounded = lax.optimization_barrier(y.astype(jnp.bfloat16))
        ptx.end_basic_block()  # So that the step's product has left its registers to this one.
        if half == 0:
            plgpu.barrier_wait(adapter.full)
        y = rounded.astype(jnp.float32) + wgmma.product(adapter.x.at[tokens_of(half)], adapter.b)
        if half == halves[-1]:
            plgpu.barrier_arrive(adapter.free.at[0])
        return y

    def write(i: Scalar, half: int, y: Float32[Array, "64 outputs"]) -> None:
        if smem.adapter:
            y = add_adapter(smem.adapter, half, y)
        tile = work.tile(i)
        destination = result.at[tokens_of(half, tile.first_token), pl.ds(tile.first_output, shape.outputs)]
        pipeline.store_staged(destination, y, smem.staging.at[warpgroup])

    def compute_tile(i: Scalar, first_exponents: list[Scalar]) -> list[Scalar]:
        def step(k: Scalar, carry: _Carry, is_last: bool = False) -> _Carry:
            slot = lax.rem(i * work.steps + k, work.slots)
            next_exponents = load_exponents(i + 1, jnp.int32(0)) if is_last else load_exponents(i, k + 1)
            sums = []
            for half in halves:
                # A wait of its own also keeps ptxas from starting both products at once, which would spill.
                plgpu.barrier_wait(smem.full[half].at[slot])
                x = smem.x.at[slot, half, pl.ds(warpgroup * 64, 64)]
                # Loading these once the product is issued would make the kernel up to 15% slower.
                factors = load_factors(slot, half, carry.exponents)
                products = wgmma.products([(x.at[:, block], smem.weights.at[slot, :, block]) for block in blocks])
                if half == halves[-1]:
                    pipeline.release(smem.free.at[slot])
                running_sum = carry.sums[half]
                for product, factor in zip(products, factors, strict=True):
                    running_sum += product * by_row(factor, shape.outputs)
                sums.append(lax.optimization_barrier(running_sum))
                if is_last:  # So that the first half leaves while the second is multiplied.
                    write(i, half, sums[half])
            return _Carry(sums, next_exponents)

        zero = zeros((64, shape.outputs), WGMMA)
        carry = lax.fori_loop(0, work.steps - 1, step, _Carry([zero] * shape.halves, first_exponents))
        return step(jnp.int32(work.steps - 1), carry, is_last=True).exponents

    lax.fori_loop(0, work.tiles, compute_tile, load_exponents(jnp.int32(0), jnp.int32(0)))
    plgpu.wait_smem_to_gmem(0)
