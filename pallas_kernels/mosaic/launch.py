"""How a kernel is launched, and under which name."""

import enum
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxtyping import PyTree

from pallas_kernels import target
from pallas_kernels.mosaic import lowering
from pallas_kernels.mosaic.types import Allocation, Ref, Scalar

PAIR_AXIS = "pair"
"""The axis along the two blocks of a cluster."""


class KernelName(enum.StrEnum):
    """The name that each kernel has in a profile.

    The benchmarks group kernels into ops by how these start, and stored profiles hold them. So they stay as they are
    when a file is renamed.
    """

    ATTENTION = "sparse_attention"
    ATTENTION_BACKWARD = "sparse_attention_backward"
    ATTENTION_MERGE = "attention_merge"
    BLOCK_SCALED_GEMM = "block_scaled"
    BLOCK_SCALED_GEMM_FEW = "block_scaled_few"
    COMPRESSOR = "compress"
    DENSE_GEMM = "dense_matmul"
    DEQUANT_GEMM = "streamed_matmul"
    DEQUANT_GEMM_INPUT = "streamed_input"
    DEQUANT_GEMM_SWIGLU = "streamed_swiglu"
    FETCH_EXPERTS = "fetch_experts"
    GEMV = "direct_matmul"
    GEMV_SWIGLU = "direct_matmul_swiglu"
    GEMV_EXPERTS = "direct_experts"
    GEMV_EXPERTS_SWIGLU = "direct_experts_swiglu"
    GROUPED_GEMM = "grouped_matmul"
    INDEXER_LOSS_BACKWARD = "indexer_loss_backward"
    INDEXER_LOSS_SCORES = "indexer_loss_scores"
    INDEXER_LOSS_TARGET = "indexer_loss_target"
    INDEXER_PAGED = "indexer_paged"
    INDEXER_QUERIES = "indexer_queries"
    INDEXER_QUERIES_BACKWARD = "indexer_queries_backward"
    INDEXER_SHARED = "indexer_shared"
    MHC_COLLAPSE = "hyper_collapse"
    MHC_COLLAPSE_BACKWARD = "hyper_collapse_backward"
    MHC_EXPAND = "hyper_expand"
    MHC_EXPAND_BACKWARD = "hyper_expand_backward"
    NORM = "rms_norm"
    QUANTIZE_ACTIVATIONS = "to_fp8"
    ROUTE = "route"
    SINKHORN_BACKWARD = "sinkhorn_backward"
    TOP_K = "top_k"


def launch(
    body: Callable[..., None],
    name: KernelName,
    *,
    outputs: jax.ShapeDtypeStruct | Sequence[PyTree[jax.ShapeDtypeStruct]],
    blocks: int,
    warpgroups: int = 1,
    scratch: Sequence[Allocation] = (),
    in_pairs: bool = False,
) -> Callable[..., PyTree]:
    """Makes a kernel that does all its own synchronisation: Mosaic adds no barrier between its statements.

    Args:
        body: Runs once in each warpgroup. It receives a reference for each input, then for each output, and then for
            each member of `scratch`. A pytree of arrays arrives as the same pytree of references.
        name: What a profile calls the kernel.
        outputs: The shape and type of each output.
        blocks: The size of the grid.
        warpgroups: How many warpgroups of 128 threads a block has. A block of one that uses Mosaic's reductions gets
            2 KiB of shared memory for them.
        scratch: Each block's buffers in shared memory, and its barriers. Mosaic rounds each buffer up to a whole KiB.
        in_pairs: Whether each of the `blocks` is a cluster of two, along `PAIR_AXIS`.

    Returns:
        A function from the inputs to the outputs.
    """

    def named_body(*refs: Ref) -> None:
        _name_module(name)
        body(*refs)

    lowering.reuse_across_programs()
    params = plgpu.CompilerParams(
        approx_math=True,
        unsafe_no_auto_barriers=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        reduction_scratch_bytes=2048 if warpgroups == 1 else 0,
    )
    return plgpu.kernel(
        named_body,
        out_type=outputs,
        scratch_types=scratch,
        compiler_params=params,
        grid=(blocks,),
        grid_names=("block",),
        cluster=(2,) if in_pairs else (),
        cluster_names=(PAIR_AXIS,) if in_pairs else (),
        num_threads=warpgroups if warpgroups > 1 else None,
        thread_name="warpgroup" if warpgroups > 1 else None,
        kernel_name=name.value,
    )


def _name_module(name: KernelName) -> None:
    """Makes a kernel's serialized module the same whenever it is lowered. It emits no instruction.

    Mosaic would else write a running number into the module, to name its dumps. That number counts the kernels which
    the process has lowered, so equal kernels would compile again and again, and programs would miss their caches.
    """
    if target.interpreting() or "MOSAIC_GPU_DUMP_TO" in os.environ:
        return

    @plgpu.inline_mgpu()
    def set_name(_: Any) -> None:
        operation = ir.InsertionPoint.current.block.owner.operation
        while operation.parent is not None:
            operation = operation.parent
        operation.attributes["mosaic_gpu.dump_basename"] = ir.StringAttr.get(name.value)

    set_name()  # pyright: ignore[reportCallIssue]


def block_index() -> Scalar:
    """Returns this block's place in the grid."""
    return lax.axis_index("block")


def warpgroup_index() -> Scalar:
    """Returns this warpgroup's place in a block of several."""
    return lax.axis_index("warpgroup")
