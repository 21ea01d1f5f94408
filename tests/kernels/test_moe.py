import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.layers.linear import packed_normal
from dsv4_jax.ops import moe
from dsv4_jax.ops.routing import Routing, route
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, FP8_WEIGHTS, MXFP4, Packed, dequantize
from pallas_kernels.gemm import dequant_gemm
from pallas_kernels.gemm.operands import QuantizedWeights, Tiles, Tokens
from pallas_kernels.quant import dequant, interleave
from tests.helpers import error
from tests.kernels.harness import assert_compiles_cleanly, interpret, pulled_back, twice

experts_on = functools.partial(moe.routed_experts, limit=10.0, inputs=FP8_ACTIVATIONS)
on_kernel = functools.partial(experts_on, backend="pallas")


def slow(*cases):
    return [pytest.param(*own, marks=pytest.mark.slow) for own in cases]


def case(tokens, count, hit, hidden, inner, format, apart=12):
    """Only the last `hit` experts get tokens, some pairs have no expert, and neighbouring scales lie far apart."""
    rng = np.random.default_rng(tokens)

    def weight(seed, *shape):
        packed = packed_normal(jax.random.key(seed), 4 * shape[1] ** -0.5, (count, *shape), format)
        lower = jax.random.bernoulli(jax.random.key(seed), 0.3, packed.scales.shape)
        return Packed(packed.codes, packed.scales - apart * lower.astype(jnp.uint8), format)

    chosen = rng.integers(count - hit, count, (tokens, 3), np.int32)
    chosen[1::5, 1] = -1
    routing = Routing(jnp.asarray(chosen), jnp.asarray(rng.random((tokens, 3), np.float32)))
    experts = moe.Experts(weight(0, inner, hidden), weight(1, inner, hidden), weight(2, hidden, inner))
    return jnp.asarray(rng.standard_normal((tokens, hidden)), jnp.bfloat16), routing, experts


def check(got, args, on_fp8_cores=False):
    # A sum in another order can move a hidden value to the next FP8, which shows in that token alone. The FP8 tensor
    # cores keep only about 14 bits of a sum, which moves one value in 200 by 9%, or 6e-3 in all. That the operands
    # reach them exactly has a test of its own.
    errors = error(got, experts_on(*args, backend="xla"), axis=1)
    assert np.median(errors) <= (6e-3 if on_fp8_cores else 2e-3)
    assert errors.max() <= 5e-2


@pytest.mark.parametrize(
    "sizes",
    [
        (2, 4, 2, 256, 256, MXFP4),
        (65, 12, 2, 512, 256, MXFP4),
        (65, 6, 2, 128, 256, FP8_WEIGHTS),
        (65, 2, 1, 256, 256, MXFP4, 8),
        *slow(((65, 40, 2, 768, 256, MXFP4),)),
    ],
)
@pytest.mark.kernel
def test_interpreted(sizes):
    args = case(*sizes)
    check(interpret(on_kernel, *args), args)


def routed(logits, bias, backend="pallas"):
    return route(logits, bias, 6, 1.5, backend)


def routing_case(tokens, experts):
    """Many ties, and rows so low that softplus underflows."""
    rng = np.random.default_rng(0)
    logits = rng.integers(-25, 9, (tokens, experts)) - 300 * (np.arange(tokens)[:, None] % 3 == 2)
    return jnp.asarray(logits, jnp.float32), jnp.asarray(rng.integers(1, 4, experts) / 7, jnp.float32)


def check_routing(got, logits, bias):
    scores = np.sqrt(np.logaddexp(0, np.asarray(logits, np.float64)))
    experts = np.argsort(-(scores.astype(np.float32) + np.asarray(bias)), axis=1, kind="stable")[:, :6]
    np.testing.assert_array_equal(got.experts, experts)
    chosen = np.take_along_axis(scores, experts, axis=1)
    np.testing.assert_allclose(got.weights, 1.5 * chosen / chosen.sum(axis=1, keepdims=True), rtol=1e-5)


@pytest.mark.kernel
def test_routing_interpreted():
    args = routing_case(3, 40)
    check_routing(interpret(routed, *args), *args)


@pytest.mark.kernel
def test_the_routing_kernel_has_its_goldens_gradient():
    logits, bias = routing_case(3, 40)

    def gradient(logits, backend):
        return pulled_back(lambda logits: routed(logits, bias, backend).weights, logits)[0][0]

    got = interpret(functools.partial(gradient, backend="pallas"), logits)
    assert error(got, gradient(logits, "xla")) <= 1e-5


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("tokens", "format"), [(16, MXFP4), (100, MXFP4), (8192, MXFP4), *slow((1024, MXFP4), (8192, FP8_WEIGHTS))]
)
def test_compiles(capfd, tokens, format):
    assert_compiles_cleanly(capfd, on_kernel, *jax.eval_shape(lambda: case(tokens, 256, 256, 4096, 2048, format)))


@pytest.mark.kernel
def test_routing_compiles(capfd):
    assert_compiles_cleanly(capfd, routed, *routing_case(100, 384))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 16, 16, 256, 256, MXFP4),
        (33, 64, 1, 4096, 2048, MXFP4),
        (16, 40, 30, 7168, 3072, MXFP4),
        (70, 64, 3, 4096, 2048, MXFP4),
        (301, 32, 20, 7168, 3072, MXFP4),
        (1777, 40, 37, 1024, 512, MXFP4),
        (2049, 16, 1, 512, 256, MXFP4),
        (1777, 40, 37, 1024, 512, MXFP4, 8),
        (2049, 16, 1, 7168, 768, MXFP4, 0),
        (7, 16, 16, 384, 128, FP8_WEIGHTS),
        (1001, 24, 17, 1024, 512, FP8_WEIGHTS),
        (5, 384, 3, 4096, 3072, MXFP4),  # Weights past 2^31 bytes.
        (70, 384, 3, 4096, 3072, MXFP4),
    ],
)
def test_on_gpu(sizes):
    args = case(*sizes)
    check(twice(on_kernel, *args), args, on_fp8_cores=len(sizes) == 7)


@pytest.mark.gpu
@pytest.mark.parametrize(("fp8", "span"), [(True, dequant.FP8_SPAN), (False, 60)])
def test_widening_is_exact(fp8, span):
    """Times the identity, every code under every scale comes back as its value."""
    rng = np.random.default_rng(0)
    codes = jnp.asarray(rng.integers(-128, 128, (1, 256, 128), np.int8))
    scales = jnp.asarray(rng.integers(140 - span, 141, (1, 256, 8), np.uint8))
    if fp8:
        x = Tokens(interleave.for_fp8(jnp.eye(256, dtype=jnp.float8_e4m3fn)), jnp.ones((2, 2, 128)))
    else:
        x = Tokens(interleave.for_bfloat16(jnp.eye(256, dtype=jnp.bfloat16), 4))
    weight = QuantizedWeights(codes, scales, scales.max(axis=2).astype(jnp.int32))
    got = jax.jit(lambda *args: dequant_gemm.matmul(*args, (128,)))(x, weight, Tiles(jnp.arange(256).reshape(2, 128)))
    np.testing.assert_array_equal(got.reshape(256, 256).T, dequantize(Packed(codes, scales, MXFP4)[0], jnp.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 16), (1001, 256), (70, 384)])
def test_routing_on_gpu(shape):
    args = routing_case(*shape)
    check_routing(twice(routed, *args), *args)


def training_case(*sizes):
    """A format of None gives weights in bfloat16."""
    x, routing, experts = case(*sizes[:5], sizes[5] or MXFP4, 2)
    return x, routing, experts if sizes[5] else moe.Experts(*(dequantize(w, x.dtype) for w in experts))


def gradients(x, routing, experts, backend="pallas"):
    packed = isinstance(experts.w1, Packed)

    def run(x, weights, own):
        return experts_on(x, routing._replace(weights=weights), experts if packed else own, backend=backend)

    return pulled_back(run, x, routing.weights, None if packed else experts)


def check_gradients(got, args):
    # Both sides round five intermediates and the result to bfloat16, and the golden also sums its tiles in it.
    want = jax.jit(functools.partial(gradients, backend="xla"))(*args)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert error(one, other) <= 1e-2


@pytest.mark.kernel
@pytest.mark.parametrize(
    "sizes", [(5, 3, 2, 512, 256, MXFP4), (9, 2, 1, 128, 256, FP8_WEIGHTS), (50, 2, 1, 256, 128, None)]
)
def test_gradients_interpreted(sizes):
    args = training_case(*sizes)
    check_gradients(interpret(gradients, *args), args)


@pytest.mark.kernel
@pytest.mark.parametrize(("tokens", "format"), [(8192, MXFP4), *slow((2048, MXFP4), (8192, None))])
def test_gradients_compile(capfd, tokens, format):
    args = jax.eval_shape(lambda: training_case(tokens, 256, 256, 2048, 2048, format))
    assert_compiles_cleanly(capfd, gradients, *args)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (7, 16, 16, 256, 256, MXFP4),
        (301, 32, 20, 7168, 3072, MXFP4),
        (1777, 40, 37, 1024, 512, MXFP4),
        (301, 24, 17, 384, 512, FP8_WEIGHTS),
        (1001, 24, 17, 1024, 384, None),
        (300, 16, 1, 256, 128, None),
    ],
)
def test_gradients_on_gpu(sizes):
    args = training_case(*sizes)
    check_gradients(twice(gradients, *args), args)


@pytest.mark.gpu
def test_activations_past_two_gigabytes():
    x, routing, experts = case(100_000, 8, 8, 4096, 256, MXFP4, 8)
    last = jax.tree.map(lambda part: part[-300:], (x, routing))
    check(jax.jit(on_kernel)(x, routing, experts)[-300:], (*last, experts), on_fp8_cores=True)
