"""Names for the things that Pallas has no public type for, and for the integers of a kernel."""

from typing import Any

from jaxtyping import Array, Int32

type Ref = Any
"""A buffer in global or shared memory, a barrier, a wgmma accumulator, or a view of one of them."""
type Allocation = Any
"""A request for a buffer in shared memory, a barrier or an accumulator. The kernel receives it as a `Ref`."""
type Layout = Any
"""A `plgpu.Layout`, which says which thread of a warpgroup holds which elements of an array."""
type RegisterType = Any
"""A `plgpu.ShapeDtypeStruct`: the shape, dtype and layout of an array in registers."""

Scalar = Int32[Array, ""]
"""An integer that is known only when the kernel runs, and is the same in all threads of a warpgroup."""
Index = int | Scalar
PerThread = Int32[Array, " 128"]
"""An integer for each thread of a warpgroup."""
