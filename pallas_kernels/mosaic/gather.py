"""Gathers rows from global memory into wgmma's layout, which Hopper's TMA cannot do.

The copies are asynchronous. A barrier of this module's own counts them as they land, so the warpgroup that
starts them never waits for them.
"""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.common import ROWS, Ref, swizzled


def init(landed: Ref) -> None:
    """Makes a barrier of each pair of words. The copying warpgroup does it before anyone can wait on them."""
    if not target.interpreting():
        inits = "".join(f"@first mbarrier.init.shared.b64 [$0+{8 * i}], 128;\n" for i in range(landed.size // 2))
        ptx.asm(
            ".reg .b32 t; .reg .pred first; mov.u32 t, %tid.x; and.b32 t, t, 127; setp.eq.u32 first, t, 0;\n" + inits,
            ptx.Shared(landed),
        )
    plgpu.commit_smem()


def start(tile: Ref, table: Ref, rows: Int[Array, " 64"], stride: int, passing: bool = False) -> None:
    """`tile[p, r] = table[rows[r], the p-th run of columns]`, and zeros where a row is negative.

    The tile may have 16, 32, 48 or 64 rows. Those of the table are `stride` values apart. `passing` rows are the
    first to leave the L2 cache.
    """
    parts, count, columns = tile.shape
    if target.interpreting():
        values = jnp.where(rows[:count, None] >= 0, table[...][rows[:count]], 0)
        tile[...] = values.reshape(count, parts, columns).swapaxes(0, 1)
        plgpu.commit_smem()
        return
    lines, row_bytes = columns * tile.dtype.itemsize // 128, stride * tile.dtype.itemsize
    # A warp copies the 16 rows whose numbers it holds: 128 bytes of 4 rows with each instruction.
    # Byte b of row r lies at r/8 · lines · 1024 + b/128 · 1024 + r%8 · 128 + (b%128 xor r%8 · 16).
    text = f"""
        .reg .b32 t, chunk, row, at, to, number, size; .reg .b64 from; .reg .pred real;
        mov.u32 t, %tid.x; and.b32 chunk, t, 7; bfe.u32 row, t, 3, 2; bfe.u32 t, t, 5, 2;
        {f"setp.ge.u32 real, t, {count // 16}; @real bra.uni END;" if count < 64 else ""}
        mad.lo.u32 to, t, {2048 * lines}, $0; mad.lo.u32 to, row, 128, to;
        xor.b32 at, row, chunk; mad.lo.u32 to, at, 16, to;"""
    hint, policy = (".L2::cache_hint", ", policy") if passing else ("", "")
    text += ptx.EVICT_FIRST * passing
    for eighth in range(2):
        for half in range(2):
            text += f"""
                mad.lo.u32 at, row, 4, {16 * half}; shfl.sync.idx.b32 number, ${2 + eighth}, at, 31, -1;
                setp.ge.s32 real, number, 0; selp.b32 size, 16, 0, real; max.s32 number, number, 0;
                mad.wide.u32 from, number, {row_bytes}, $1; mad.wide.u32 from, chunk, 16, from;
                xor.b32 at, to, {(512 + 64) * half};"""
            for line in range(parts * lines):
                offset = (line // lines * count // 8 + eighth) * lines * 1024 + line % lines * 1024
                text += f"\ncp.async.cg.shared.global{hint} [at+{offset}], [from+{128 * line}], 16, size{policy};"
    ptx.asm(text + "\nEND:", ptx.Shared(tile, swizzled(tile.dtype)), ptx.Global(table), ptx.Registers(rows, ROWS))


def arrive_when_landed(landed: Ref, barrier: Int[Array, ""]) -> None:
    """Completes a phase of `barrier` once all that this warpgroup has started has landed."""
    if not target.interpreting():
        ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", ptx.Shared(landed.at[pl.ds(2 * barrier, 2)]))


def wait(landed: Ref, barrier: Int[Array, ""], phase: Int[Array, ""], fence: bool = True) -> None:
    """After the fence, wgmma may read what landed in the barrier's `phase`-th use, and this thread's own stores."""
    if target.interpreting():
        plgpu.commit_smem()
    else:
        text = """
            .reg .pred done;
            AGAIN: mbarrier.try_wait.parity.shared.b64 done, [$0], $1; @!done bra AGAIN;"""
        text += "fence.proxy.async.shared::cta;" * fence
        ptx.asm(text, ptx.Shared(landed.at[pl.ds(2 * barrier, 2)]), phase & 1)
