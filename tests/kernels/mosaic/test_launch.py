import re
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu import lowering

from dsv4_jax.bench import profile
from pallas_kernels.moe import fetch
from pallas_kernels.moe.routing import route
from pallas_kernels.mosaic.launch import KernelName

OPS = {
    "ATTENTION": "attention",
    "BLOCK_SCALED": "linears",
    "COMPRESSOR": "compressors and window rows",
    "DENSE_GEMM": "linears",
    "DEQUANT_GEMM": "experts",
    "FETCH": "copies from the host",
    "GEMV_EXPERTS": "experts",
    "GEMV": "linears",
    "GROUPED": "experts",
    "INDEXER": "indexer",
    "MHC": "hyper-connections",
    "NORM": "norms",
    "QUANTIZE": "linears",
    "ROUTE": "routing",
    "SINKHORN": "hyper-connections",
    "TOP_K": "indexer",
}


def test_a_profile_counts_every_kernel_under_its_op():
    """`launch` takes no other names than these. One that the profile does not know would pass for XLA's."""
    for kernel in KernelName:
        want = next(op for start, op in OPS.items() if kernel.name.startswith(start))
        assert [op for op, starts in profile._OPS.items() if kernel.value.startswith(starts)] == [want]


def test_a_kernel_lowers_to_the_same_bytes_whatever_came_before():
    """Compiled kernels and programs are found by those bytes."""

    def kernel_hash():
        traced = jax.jit(lambda logits, bias: route(logits, bias, 2, 1.5)).trace(np.zeros((8, 16)), np.zeros(16))
        return re.search(r'kernel_hash = "(.+?)", ', traced.lower(lowering_platforms=("cuda",)).as_text())[1]

    assert kernel_hash() == kernel_hash()


def test_a_second_program_gets_the_same_call_of_a_kernel_without_lowering_it():
    """The kernel writes in place, so its call has aliases too."""
    kernel = jax.jit(fetch.into_slots)
    stack, chosen = np.zeros((2, 128, 128), np.int8), np.zeros(1, np.int32)

    def text():
        traced = jax.jit(lambda *args: kernel(*args)).trace([stack], chosen, [stack], chosen)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    with mock.patch.object(lowering, "lower_jaxpr_to_module", wraps=lowering.lower_jaxpr_to_module) as lower:
        assert text() == text()
    assert lower.call_count == 1
