"""Shared memory that a warpgroup has loaded from needs a proxy fence before a TMA copy may overwrite it.

A missing fence corrupts a result so rarely that no run shows it, so these tests read the code that the GPU gets.
"""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from pallas_kernels.attention.forward import sparse_attention
from pallas_kernels.attention.rope import Angles
from pallas_kernels.attention.sources import KVSource
from pallas_kernels.gemm import block_scaled, block_scaled_few, dense_gemm, dequant_gemm
from pallas_kernels.gemm.operands import QuantizedWeights, Scales, Tiles, Tokens
from pallas_kernels.indexer.paged import paged_scores
from pallas_kernels.indexer.shared import shared_scores
from pallas_kernels.mhc.collapse_backward import CollapseGradient, collapse_gradient
from pallas_kernels.mhc.expand import PendingWrite, expand_and_project
from pallas_kernels.mhc.expand_backward import Uses, expand_gradient
from pallas_kernels.moe import grouped_gemm
from pallas_kernels.moe.schedule import schedule
from pallas_kernels.mosaic import pipeline

pytestmark = pytest.mark.kernel

FP8 = jnp.float8_e4m3fn
GENERIC_ACCESSES = {"get", "swap", "load", "store", "inline_mgpu"}


def operations(jaxpr, outer=None):
    """Yields each primitive's name and the references that it takes, in program order. A loop's body comes twice."""
    outer = outer or {}
    for equation in jaxpr.eqns:
        name = equation.primitive.name.removesuffix("_p")
        references = [outer.get(x, x) for x in equation.invars if is_reference(x)]
        if name == "inline_mgpu" and ptx_of(equation).endswith("fence.proxy.async.shared::cta;"):
            name = "commit_smem"
        bodies = list(core.jaxprs_in_params(equation.params))
        if not bodies:
            yield name, references
        if name == "while":
            bodies = [equation.params["body_jaxpr"].jaxpr] * 2
        elif name == "scan":
            bodies *= 2
        for body in bodies:
            inner = [x for x in (*body.constvars, *body.invars) if is_reference(x)]
            yield from operations(body, dict(zip(inner, references, strict=False)))


def ptx_of(equation):
    """It is empty for the op that names a kernel's module."""
    return inspect.getclosurevars(equation.params["mgpu_fn"]).nonlocals.get("text", "")


def is_reference(variable):
    return isinstance(variable.aval, jax.ref.AbstractRef)


def unfenced(function):
    """The types of the buffers that `function` hands to a TMA copy with no fence after their last load or store.

    A copy that follows a wait on a barrier at which warpgroups arrive counts from those arrivals.
    """
    program = list(operations(jax.make_jaxpr(function)().jaxpr))
    arrived_at = {references[0] for name, references in program if name == "barrier_arrive"}
    assert any(name == "copy_gmem_to_smem" for name, _ in program)

    guarded = {barrier: set() for barrier in arrived_at}
    last_wait = None
    for name, references in program:
        if name == "barrier_wait":
            last_wait = references[0]
        elif name == "copy_gmem_to_smem" and last_wait in guarded:
            guarded[last_wait].add(references[1])

    touched = set()
    faults = set()
    for name, references in program:
        if name in GENERIC_ACCESSES:
            touched.update(references)
        elif name == "commit_smem":
            touched.clear()
        elif name == "barrier_arrive":
            faults |= touched & guarded[references[0]]
        elif name == "copy_gmem_to_smem" and not any(references[1] in buffers for buffers in guarded.values()):
            faults |= touched & {references[1]}
    return sorted(buffer.aval.dtype.name for buffer in faults)


def ones(*shape, dtype=jnp.bfloat16):
    return jnp.ones(shape, dtype)


def ints(*shape):
    return jnp.ones(shape, jnp.int32)


def floats(*shape):
    return jnp.ones(shape, jnp.float32)


def fp4_weights():
    return QuantizedWeights(ones(1, 256, 128, dtype=jnp.int8), ones(1, 256, 8, dtype=jnp.uint8))


def fp8_weights():
    return QuantizedWeights(ones(1, 256, 256, dtype=FP8), ones(1, 2, 2, dtype=jnp.uint8))


def dequantizing(weights, size=16):
    return dequant_gemm.matmul(Tokens(ones(size, 256)), [weights], Tiles(ints(1, size)), (size,))


def on_fp8_cores(*sizes):
    x = Tokens(ones(128, 256, dtype=FP8), Scales(floats(128), floats(128, 2)))
    return dequant_gemm.matmul(x, [fp4_weights()], Tiles(ints(1, sizes[-1])), sizes)


def attention():
    source = KVSource(ones(64, 512), None, ints(200), 64, None)
    return sparse_attention(ones(200, 64, 512), [source], floats(64), Angles(floats(200, 32), floats(200, 32)))


def indexer_paged():
    pages = ones(64, 64, dtype=jnp.int8), ones(64, 4, dtype=jnp.uint8), ints(2)
    return paged_scores(ones(1, 64, 128), floats(1, 64), *pages, ints(1), ints(1), 64)


def indexer_shared():
    return shared_scores(ones(4, 64, 128), floats(4, 64), ones(128, 128), floats(128), ints(4), ints(4), 128)


def mhc_expand():
    return expand_and_project(ones(64, 4, 256), PendingWrite(ones(64, 256), floats(64, 24)), floats(24, 1024))


def mhc_expand_backward():
    streams, x, pre, factor = ones(64, 4, 256), ones(64, 256), floats(64, 4), floats(64, 1)
    collapse = CollapseGradient(pre, factor, factor)
    uses = Uses(streams, x, ones(256), pre, collapse, floats(64, 24), floats(24, 1024), factor)
    return expand_gradient(streams, PendingWrite(x, floats(64, 24)), uses)


def grouped():
    return grouped_gemm.matmul(ones(2, 128, 128), ones(1, 128, 128), schedule(ints(128, 1), 1, 128), False)


KERNELS_WITH_TMA_LOADS = {
    "attention": attention,
    "block_scaled": lambda: block_scaled.matmul(ones(256, 256, dtype=FP8), ones(2, 256), fp8_weights()),
    "block_scaled_few": lambda: block_scaled_few.matmul(ones(2, 256), fp8_weights()),
    "dense": lambda: dense_gemm.matmul(ones(8, 1, 256), ones(16, 256), jnp.float32),
    "dequant_fp4": lambda: dequantizing(fp4_weights()),
    "dequant_fp8": lambda: dequantizing(fp8_weights()),
    "dequant_transposed": lambda: dequant_gemm.transposed_matmul(
        ones(16, 256), fp4_weights(), Tiles(ints(1, 16)), (16,)
    ),
    "dequant_to_fp8": lambda: on_fp8_cores(64, 112),
    "dequant_to_fp8_long": lambda: on_fp8_cores(112, 224),
    "grouped": grouped,
    "indexer_paged": indexer_paged,
    "indexer_shared": indexer_shared,
    "mhc_collapse_backward": lambda: collapse_gradient(ones(64, 4, 256), floats(64, 4), ones(256), ones(64, 256), 1e-6),
    "mhc_expand": mhc_expand,
    "mhc_expand_backward": mhc_expand_backward,
}


@pytest.mark.parametrize("name", KERNELS_WITH_TMA_LOADS)
def test_a_fence_precedes_every_overwriting_copy(name):
    assert unfenced(KERNELS_WITH_TMA_LOADS[name]) == []


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [("dequant_fp4", ["int8", "uint8"]), ("mhc_expand", ["bfloat16"])],
)
def test_a_missing_fence_is_found(monkeypatch, request, name, dtypes):
    # Some kernels are jitted. The whole one must not stand in for the broken one here, nor the reverse later.
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    monkeypatch.setattr(pipeline, "release", plgpu.barrier_arrive)
    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    assert unfenced(KERNELS_WITH_TMA_LOADS[name]) == dtypes
