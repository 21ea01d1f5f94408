import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.layers.linear import packed_normal
from dsv4_jax.ops import moe, moe_qat
from dsv4_jax.ops.routing import Routing
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, FP8_WEIGHTS, MXFP4, Packed, dequantize
from pallas_kernels import target
from pallas_kernels.mosaic.launch import KernelName
from tests.helpers import error
from tests.kernels.harness import assert_compiles_cleanly, interpret, pulled_back, twice

experts_on = functools.partial(moe.routed_experts, limit=10.0, inputs=FP8_ACTIVATIONS)
on_kernel = functools.partial(experts_on, backend="pallas")


def slow(*cases):
    return [pytest.param(*values, marks=pytest.mark.slow) for values in cases]


def case(tokens, count, hit, hidden, inner, format, apart=12):
    """Only the last `hit` experts get tokens, some pairs have no expert, and neighbouring scales lie apart."""
    rng = np.random.default_rng(tokens)

    def weight(seed, *shape):
        packed = packed_normal(jax.random.key(seed), 4 * shape[1] ** -0.5, (count, *shape), format)
        lower = jax.random.bernoulli(jax.random.key(seed), 0.3, packed.scales.shape)
        return Packed(packed.codes, packed.scales - apart * lower.astype(jnp.uint8), format)

    chosen = rng.integers(count - hit, count, (tokens, 3), np.int32)
    chosen[1::5, 1] = -1
    routing = Routing(jnp.asarray(chosen), jnp.asarray(rng.random((tokens, 3), np.float32)))
    experts = moe.Experts(weight(0, inner, hidden), weight(1, inner, hidden), weight(2, hidden, inner))
    block_sizes = np.repeat(2.0 ** rng.integers(-2, 1, (tokens, hidden // 128)), 128, axis=1)
    return jnp.asarray(block_sizes * rng.standard_normal((tokens, hidden)), jnp.bfloat16), routing, experts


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
        (65, 2, 1, 768, 256, MXFP4, 8),
        (77, 2, 2, 256, 256, MXFP4, 8),
        *slow(((65, 40, 2, 768, 256, MXFP4),)),
    ],
)
@pytest.mark.kernel
def test_interpreted(sizes):
    args = case(*sizes)
    check(interpret(on_kernel, *args), args)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("tokens", "format"),
    [(8, MXFP4), (100, MXFP4), (8192, MXFP4), *slow((1024, MXFP4), (4096, MXFP4), (8192, FP8_WEIGHTS))],
)
def test_compiles(capfd, tokens, format):
    assert_compiles_cleanly(capfd, on_kernel, *jax.eval_shape(lambda: case(tokens, 256, 256, 4096, 2048, format)))


@pytest.mark.parametrize(
    ("card", "for_an_absent_h100", "takes_gemv"),
    [("NVIDIA H100 80GB HBM3", False, True), ("NVIDIA H200", False, False), ("NVIDIA H200", True, True)],
)
def test_the_card_chooses_the_kernel_for_96_pairs(monkeypatch, card, for_an_absent_h100, takes_gemv):
    x, routing, experts = jax.eval_shape(lambda: case(32, 4, 4, 256, 256, MXFP4))
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(device_kind=card, platform="cpu")])
    with target.assumed(for_an_absent_h100):
        program = jax.make_jaxpr(lambda *args: moe.kernel(*args, 10.0, FP8_ACTIVATIONS))(x, routing, experts)
    assert (KernelName.GEMV_EXPERTS in str(program)) == takes_gemv


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 16, 16, 256, 256, MXFP4),
        (16, 64, 1, 4096, 2048, MXFP4),
        (16, 40, 30, 7168, 3072, MXFP4),
        (30, 64, 3, 4096, 2048, MXFP4),  # The kernel depends on the card.
        (70, 64, 3, 4096, 2048, MXFP4),
        (301, 32, 20, 7168, 3072, MXFP4),
        (1777, 40, 37, 1024, 512, MXFP4),
        (2049, 16, 1, 512, 256, MXFP4),
        (1777, 40, 37, 1024, 512, MXFP4, 8),
        (2049, 16, 1, 7168, 768, MXFP4, 0),
        (1300, 20, 20, 4096, 2048, MXFP4, 3),
        (7, 16, 16, 384, 128, FP8_WEIGHTS),
        (1001, 24, 17, 1024, 512, FP8_WEIGHTS),
        (5, 384, 3, 4096, 3072, MXFP4),  # Weights past 2^31 bytes.
        (70, 384, 3, 4096, 3072, MXFP4),
    ],
)
def test_on_gpu(sizes):
    args = case(*sizes)
    check(twice(on_kernel, *args), args, on_fp8_cores=len(sizes) == 7)


def small_blocks_case(*sizes):
    """Blocks that the row's largest scale would round to 0 decide the results of some tokens, and of one expert."""
    x, routing, experts = case(*sizes, MXFP4, 0)
    x = x.at[:, 0].set(0).at[::7, 0].set(2.0**24)
    w1, w3, w2 = (Packed(w.codes.at[:, :, 0].set(0), w.scales, MXFP4) for w in experts)
    # The last expert's first hidden values are large, and w2 takes none of them.
    w3 = Packed(w3.codes, w3.scales.at[-1, 128:].subtract(22), MXFP4)
    w2 = Packed(w2.codes.at[-1, :, :64].set(0), w2.scales.at[-1].add(22), MXFP4)
    return x, routing._replace(weights=2.0**10 * routing.weights), moe.Experts(w1, w3, w2)


@pytest.mark.kernel
def test_small_blocks_interpreted():
    args = small_blocks_case(65, 2, 2, 256, 256)
    check(interpret(on_kernel, *args), args)


@pytest.mark.gpu
def test_small_blocks_on_gpu():
    x, routing, experts = args = small_blocks_case(700, 8, 8, 1024, 512)
    got = twice(on_kernel, *args)
    check(got, args, on_fp8_cores=True)
    is_ordinary = np.arange(len(x)) % 7 > 0
    np.testing.assert_array_equal(
        jax.jit(on_kernel)(x.at[:, 0].set(0), routing, experts)[is_ordinary], got[is_ordinary]
    )


def training_case(*sizes):
    """A format of None gives weights in bfloat16."""
    x, routing, experts = case(*sizes[:5], sizes[5] or MXFP4, 2)
    return x, routing, experts if sizes[5] else moe.Experts(*(dequantize(w, x.dtype) for w in experts))


def gradients(x, routing, experts, backend="pallas"):
    """Packed weights are taken as in `qat`, so that they get a gradient too."""

    def run(x, weights, trained):
        routed = routing._replace(weights=weights)
        if isinstance(experts.w1, Packed):
            return moe_qat.routed_experts(x, routed, experts, trained, 10.0, FP8_ACTIVATIONS, backend)
        return experts_on(x, routed, trained, backend=backend)

    return pulled_back(run, x, routing.weights, moe.Experts(*(dequantize(w, x.dtype) for w in experts)))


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
