"""Rings of slots in shared memory, which a producer warpgroup fills and consumer warpgroups empty.

Each slot has two barriers. The producer's copies complete `full`, and the consumers arrive at `free`. Step s of a ring
uses slot s % slots. A ring that `gather` fills has a third barrier, `landed`, for the rows that cp.async brings.

    producer:  acquire(free) ── copy ──> full
    consumer:  wait(full) ── read ── release(free)

TMA and wgmma reach shared memory through the "async proxy". Ordinary loads and stores, ldmatrix and cp.async use the
"generic proxy". A barrier does not order a generic access before an async one: that also takes a proxy fence, such as
`plgpu.commit_smem`. So a consumer that has loaded from a slot leaves it with `release`. One whose only reads were
wgmma's waits for those, and then just arrives.
"""

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float

from pallas_kernels import target
from pallas_kernels.mosaic import ptx
from pallas_kernels.mosaic.types import Ref, Scalar


def acquire(free: Ref, slots: int, step: Scalar) -> Scalar:
    """Waits until the consumers have left the slot that a step is to fill.

    Args:
        free: The ring's `free` barriers, one for each slot.
        slots: How many slots the ring has.
        step: How many steps the producer has made before this one.

    Returns:
        The slot.
    """
    slot = lax.rem(step, slots)
    pl.when(step >= slots)(lambda: plgpu.barrier_wait(free.at[slot]))
    return slot


def drain(free: Ref, slots: int, steps: Scalar) -> None:
    """Waits for a ring's last consumers after `steps` steps: a kernel may leave no phase of a barrier unobserved."""
    for extra in range(slots):
        acquire(free, slots, steps + extra)


def release(barrier: Ref) -> None:
    """Arrives at `barrier` after loads from shared memory that a copy may then overwrite."""
    if target.interpreting():
        plgpu.commit_smem()
    else:
        # `commit_smem` is this fence and then a barrier of the warpgroup. That barrier would hold up the main loop,
        # and is not needed, since each thread arrives by itself after its own fence.
        ptx.asm("fence.proxy.async.shared::cta;")
    plgpu.barrier_arrive(barrier)


def arrive_if(condition: Bool[Array, ""], barrier: Ref) -> None:
    """Arrives at `barrier` if `condition` holds, without a branch, which between two wgmmas would serialise them."""
    if target.interpreting():
        pl.when(condition)(lambda: plgpu.barrier_arrive(barrier))
    else:
        plgpu.barrier_arrive(barrier, predicate=condition)


def store_staged(destination: Ref, y: Float[Array, "64 n"], staging: Ref) -> None:
    """Rounds `y` into `staging`, once the last copy has left that, and starts its copy to `destination` by TMA."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    staging[...] = y.astype(staging.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, destination)
