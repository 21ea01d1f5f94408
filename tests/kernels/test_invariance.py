"""The kernels under batch invariance. Each gives what its golden does, and on a GPU the same bits at any size."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.ops import attention, common, indexer, invariant_linear, invariant_norm, mhc, moe
from dsv4_jax.ops.invariant_linear import Weights
from dsv4_jax.ops.lora import LowRank
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, MXFP4, dequantize
from dsv4_jax.quant.rows import whole
from pallas_kernels.gemm import dense_gemm
from tests.helpers import error
from tests.kernels.attention import test_attention
from tests.kernels.gemm import test_linear
from tests.kernels.harness import assert_compiles_cleanly, interpret, twice
from tests.kernels.indexer import test_indexer
from tests.kernels.mhc import test_mhc
from tests.kernels.moe import test_experts

SIZES = (1, 7, 16, 17, 40, 200, 1100)


def normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def assert_same_bits(function, tokens, *shared):
    """Of the last tokens, which thus also change their places."""
    want = twice(function, tokens, *shared)
    for size in SIZES:
        last = functools.partial(jax.tree.map, lambda x, size=size: x[-size:])
        jax.tree.map(np.testing.assert_array_equal, jax.jit(function)(last(tokens), *shared), last(want))
    return want


def dense_case(tokens, groups, width, out):
    return normal(0, tokens, groups, width), normal(1, groups * out, width)


dense = functools.partial(dense_gemm.matmul, dtype=jnp.float32)


def check_dense(got, x, weight):
    runs = np.asarray(weight, np.float64).reshape(x.shape[1], -1, x.shape[2])
    want = np.einsum("tgi,goi->tgo", np.asarray(x, np.float64), runs, optimize=True).reshape(len(x), -1)
    assert error(got, want, axis=1).max() <= 1e-5


@pytest.mark.kernel
@pytest.mark.parametrize("sizes", [(3, 2, 16, 20), (1, 1, 1280, 48), (130, 1, 192, 512)])
def test_dense_interpreted(sizes):
    args = dense_case(*sizes)
    check_dense(interpret(dense, *args), *args)


@pytest.mark.kernel
@pytest.mark.parametrize("sizes", [(1, 1, 4096, 1024), (16, 1, 4096, 129280), (8192, 1, 4096, 1024)])
def test_dense_compiles(capfd, sizes):
    assert_compiles_cleanly(capfd, dense, *jax.eval_shape(lambda: dense_case(*sizes)))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1, 4096, 1024), (1, 4096, 32768), (1, 7168, 64), (8, 16, 1024), (1, 256, 4)])
def test_dense_on_gpu(sizes):
    args = dense_case(3001, *sizes)
    check_dense(assert_same_bits(dense, *args), *args)


norm = functools.partial(invariant_norm.norm, eps=1e-6, backend="pallas")


def check_norm(got, *args):
    assert error(got, common.norm(*args, 1e-6), axis=1).max() <= 1e-3  # A few round to the neighbouring bfloat16.


@pytest.mark.kernel
def test_norm_interpreted_and_compiled(capfd):
    args = normal(0, 3, 1536), normal(1, 1536)
    check_norm(interpret(norm, *args), *args)
    assert_compiles_cleanly(capfd, norm, *args)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 1024, 1536, 7168])
def test_norm_on_gpu(width):
    args = normal(0, 3001, width), normal(1, width)
    check_norm(assert_same_bits(norm, *args), *args)


def linear_case(rank, *sizes):
    x, weight = test_linear.case(*sizes)
    adapter = LowRank(normal(2, rank, sizes[-1]), normal(3, sizes[0], rank), 1000 * rank**-0.5) if rank else None
    return x, Weights(weight, adapter)


def linear(x, weights):
    """Without the ops' rule of differentiation, inside which `twice` cannot poison a kernel's results."""
    if x.ndim == 3:
        return invariant_linear._forward(x, weights, None, "pallas")
    return invariant_linear._forward(x[:, None], weights, FP8_ACTIVATIONS, "pallas")


def check_linear(got, x, weights):
    want = test_linear.on_kernel(x, weights.matrix, "xla")
    if weights.adapter is not None:
        want = (want + weights.adapter.term(x.reshape(len(x), -1, x.shape[-1]))).astype(x.dtype)
    assert error(got, want, axis=1).max() <= 4e-3  # As for the other linears.


@pytest.mark.kernel
@pytest.mark.parametrize("sizes", [(5, 128, 2, 256), (5, 256, 2, 2, 256), (0, 128, 9, 640)])
def test_linear_interpreted(sizes):
    args = linear_case(*sizes)
    check_linear(interpret(linear, *args), *args)


@pytest.mark.kernel
@pytest.mark.parametrize("sizes", [(32768, 1, 1024), (4096, 16, 8192), (8192, 1, 8, 4096)])
def test_linear_of_a_few_tokens_compiles(capfd, sizes):
    assert_compiles_cleanly(capfd, linear, *jax.eval_shape(lambda: linear_case(0, *sizes)))


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [0, 16, 128])
@pytest.mark.parametrize("sizes", [(1024, 3001, 8192), (32768, 3001, 1024), (8192, 3001, 8, 4096)])
def test_linear_on_gpu(rank, sizes):
    x, weights = linear_case(rank, *sizes)
    got = assert_same_bits(linear, x, weights)
    check_linear(got, x, weights)
    as_in_qat = Weights(dequantize(weights.matrix, x.dtype), weights.adapter, packed=weights.matrix)
    np.testing.assert_array_equal(jax.jit(linear)(x, as_in_qat), got)


hyper = functools.partial(mhc.step, constants=test_mhc.CONSTANTS, backend="pallas", invariant=True)


@pytest.mark.kernel
def test_hyper_interpreted():
    args = test_mhc.case(2, 256, True)
    test_mhc.check(interpret(hyper, *args), args)


@pytest.mark.kernel
def test_hyper_of_one_token_compiles(capfd):
    assert_compiles_cleanly(capfd, hyper, *jax.eval_shape(lambda: test_mhc.case(1, 4096, True)))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(4096, True), (7168, False), (256, True)])
def test_hyper_on_gpu(sizes):
    args = test_mhc.case(3001, *sizes)
    test_mhc.check(assert_same_bits(hyper, *args), args)


def experts(tokens, stacks):
    return moe.routed_experts(*tokens, stacks, 10.0, FP8_ACTIVATIONS, "pallas", invariant=True)


@pytest.mark.kernel
@pytest.mark.parametrize("tokens", [1, 2])
def test_experts_interpreted(tokens):
    """Fewer pairs than experts, of which one has scales too far apart for FP8, and one has no expert."""
    x, routing, stacks = test_experts.case(tokens, 8, 3, 256, 256, MXFP4, 0)
    lowered = stacks.w2.scales.at[routing.experts[0, 0], :, 1:].subtract(30)
    stacks = stacks._replace(
        w2=dataclasses.replace(stacks.w2, codes=stacks.w2.codes.at[:, :, :16].set(0), scales=lowered)
    )
    routing = routing._replace(experts=routing.experts.at[0, 2].set(-1), weights=routing.weights.at[0, 1].set(0))
    test_experts.check(interpret(experts, (x, routing), stacks), (x, routing, stacks))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 60, 4096, 2048, MXFP4, 3), (8, 8, 1024, 512, MXFP4, 12)])
def test_experts_on_gpu(sizes):
    x, routing, stacks = args = test_experts.case(3001, *sizes)
    test_experts.check(assert_same_bits(experts, (x, routing), stacks), args, on_fp8_cores=True)
    assert_same_bits(experts, (x.at[::5, 0].multiply(2**14), routing), stacks)  # Their blocks keep their own scales.


def attend(tokens, sources, sink):
    q, ranges = tokens
    sources = tuple(dataclasses.replace(source, **own) for source, own in zip(sources, ranges, strict=True))
    return attention.attention(q, sources, sink, "pallas", invariant=True)


def by_token_and_shared(q, sources, sink):
    return (q, [dict(start=view.start, count=view.count, picks=view.picks) for view in sources]), sources, sink


@pytest.mark.kernel
def test_attention_interpreted():
    args = test_attention.case(1, 4, 100, True, True, window=40)
    test_attention.check(interpret(attend, *by_token_and_shared(*args)), args)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 512, True, True), (128, 2000, False, True), (4, 100, True, False)])
def test_attention_on_gpu(sizes):
    args = test_attention.case(1500, *sizes)
    test_attention.check(assert_same_bits(attend, *by_token_and_shared(*args)), args)


def pick(tokens, keys):
    q, weights, start, count = tokens
    view = dataclasses.replace(keys, start=start, count=count)
    return indexer.select(q, weights, view, test_indexer.K, MXFP4, "pallas", invariant=True)


@pytest.mark.kernel
def test_indexer_interpreted():
    q, weights, keys = test_indexer.case(5, 16, 160, 2)
    got = interpret(pick, (q, weights, keys.start, keys.count), keys)
    np.testing.assert_array_equal(got, indexer.golden(q, weights, keys, test_indexer.K))


@pytest.mark.gpu
def test_indexer_on_gpu():
    """Pages and plain keys give the same picks. The weights are no integers, so that the sums round."""
    q, weights, keys = test_indexer.case(1500, 64, 4096, 8)
    tokens = (q, normal(0, *weights.shape), keys.start, keys.count)
    plain = dataclasses.replace(keys, rows=whole(keys.rows))
    np.testing.assert_array_equal(assert_same_bits(pick, tokens, keys), jax.jit(pick)(tokens, plain))
