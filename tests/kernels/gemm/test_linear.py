import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.layers.linear import packed_normal
from dsv4_jax.ops import linear, lora, moe
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, FP8_WEIGHTS, Packed, dequantize
from tests.helpers import error
from tests.kernels.harness import assert_compiles_cleanly, interpret, pulled_back, twice


def on_kernel(x, weight, backend="pallas"):
    if x.ndim == 3:
        return linear.grouped_linear(x, weight, backend)
    return linear.linear(x, weight, FP8_ACTIVATIONS, backend)


def case(out, *shape):
    """Every block of the weights and of the input has a scale of its own."""
    keys = jax.random.split(jax.random.key(out), 4)
    weight = packed_normal(keys[0], 1.0, (out, shape[-1]), FP8_WEIGHTS)
    scales = weight.scales + jax.random.randint(keys[1], weight.scales.shape, 0, 13, jnp.uint8)
    sizes = jnp.repeat(jnp.exp(jax.random.normal(keys[2], (*shape[:-1], shape[-1] // 128))), 128, axis=-1)
    return (sizes * jax.random.normal(keys[3], shape)).astype(jnp.bfloat16), Packed(weight.codes, scales, FP8_WEIGHTS)


def check(got, args):
    # Some results round to the neighbouring bfloat16, which is up to 2^-7 away.
    assert error(got, on_kernel(*args, "xla"), axis=1).max() <= 4e-3


@pytest.mark.parametrize(
    "sizes",
    [
        (128, 1, 640),
        (128, 9, 128),
        (128, 17, 1024),
        (256, 17, 2, 128),
        (384, 65, 256),
        (256, 260, 384),
        (256, 257, 2, 128),
    ],
)
@pytest.mark.kernel
def test_interpreted(sizes):
    args = case(*sizes)
    check(interpret(on_kernel, *args), args)


@pytest.mark.kernel
@pytest.mark.parametrize(
    "sizes", [(32768, 4096, 1024), (32768, 16, 1024), (384, 70, 512), (1024, 40, 4096), (8192, 200, 8, 4096)]
)
def test_compiles(capfd, sizes):
    assert_compiles_cleanly(capfd, on_kernel, *jax.eval_shape(lambda: case(*sizes)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (32768, 1, 1024),
        (32768, 13, 1024),
        (8192, 16, 1024),
        (1536, 9, 7168),
        (384, 16, 640),
        (1536, 17, 7168),
        (128, 64, 256),
        (384, 65, 128),
        (4096, 3001, 8192),
        (8192, 3, 8, 4096),
        (2048, 11, 2, 4096),
        (1024, 301, 8, 512),
    ],
)
def test_on_gpu(sizes):
    args = case(*sizes)
    check(twice(on_kernel, *args), args)


@pytest.mark.gpu
def test_an_output_past_two_gigabytes():
    x, weight = case(32768, 70000, 128)
    check(jax.jit(on_kernel)(x, weight)[-300:], (x[-300:], weight))


@pytest.mark.gpu
def test_the_tile_changes_no_bit():
    x, weight = case(8192, 1024, 2048)
    whole = jax.jit(on_kernel)(x, weight)
    for tokens in 17, 128, 256:
        np.testing.assert_array_equal(jax.jit(on_kernel)(x[:tokens], weight), whole[:tokens])


def adapted_case(rank, *sizes):
    """The adapter's term is about as large as the linear's result."""
    x, weight = case(*sizes)
    a = jax.random.normal(jax.random.key(1), (rank, x.shape[1]), x.dtype)
    b = jax.random.normal(jax.random.key(2), (sizes[0], rank), x.dtype)
    return x[:, None], weight, lora.LowRank(a, b, gain=1000 * rank**-0.5)


def adapted(*args):
    return lora.kernel(*args, FP8_ACTIVATIONS)


def check_adapted(got, args):
    # The linear's result may round to the neighbouring bfloat16, and then the sum too.
    assert error(got, lora.golden(*args, FP8_ACTIVATIONS), axis=1).max() <= 4e-3
    assert error(got, on_kernel(args[0][:, 0], args[1], "xla")) > 0.3


@pytest.mark.kernel
def test_an_adapter_interpreted():
    args = adapted_case(5, 384, 260, 256)
    check_adapted(interpret(adapted, *args), args)


@pytest.mark.kernel
def test_an_adapter_compiles(capfd):
    assert_compiles_cleanly(capfd, adapted, *jax.eval_shape(lambda: adapted_case(16, 32768, 4096, 1024)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(16, 8192, 3001, 1024), (5, 512, 300, 4096), (64, 4096, 2048, 256), (32, 4096, 300, 128)]
)
def test_an_adapter_on_gpu(sizes):
    x, weight, adapter = args = adapted_case(*sizes)
    check_adapted(twice(adapted, *args), args)
    zeros = lora.LowRank(adapter.a, jnp.zeros_like(adapter.b), adapter.gain)
    np.testing.assert_array_equal(jax.jit(adapted)(x, weight, zeros), jax.jit(on_kernel)(x[:, 0], weight))


def gradient(x, weight, backend="pallas"):
    return pulled_back(lambda x: on_kernel(x, weight, backend), x)[0][0]


def check_gradient(got, args):
    assert error(got, gradient(*args, "xla"), axis=-1).max() <= 4e-3


@pytest.mark.kernel
@pytest.mark.parametrize("sizes", [(512, 17, 2, 384), pytest.param((512, 5, 2, 384), marks=pytest.mark.slow)])
def test_gradient_interpreted(sizes):
    args = case(*sizes)
    check_gradient(interpret(gradient, *args), args)


@pytest.mark.kernel
def test_gradient_compiles(capfd):
    assert_compiles_cleanly(capfd, gradient, *jax.eval_shape(lambda: case(32768, 4096, 1024)))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1536, 17, 7168), (4096, 301, 384), (8192, 40, 8, 4096)])
def test_gradient_on_gpu(sizes):
    args = case(*sizes)
    check_gradient(jax.jit(gradient)(*args), args)


def of_few(x, w1, w3, backend="pallas"):
    """The two other products that a few tokens have a kernel for."""
    return moe.gated(x, w1, w3, 7.0, FP8_ACTIVATIONS, backend), linear.dense(x, dequantize(w1, x.dtype), backend)


def few_case(*sizes):
    """Outputs on both sides of the limit."""
    x, weight = case(*sizes)
    x = x * (4 / jnp.abs(on_kernel(x, weight, "xla")).mean()).astype(x.dtype)
    return x, weight, jax.tree.map(lambda part: part[::-1], weight)


def check_few(got, args):
    gated, dense = of_few(*args, "xla")
    # The gate and its factor each may round to the neighbouring bfloat16. The dense product stays in float32.
    assert error(got[0], gated, axis=1).max() <= 8e-3 and error(got[1], dense, axis=1).max() <= 1e-5


@pytest.mark.kernel
def test_gated_and_dense_interpreted():
    args = few_case(128, 3, 256)
    check_few(interpret(of_few, *args), args)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(2048, 1, 4096), (256, 16, 4096), (3072, 9, 7168), (8192, 9, 512)])
def test_gated_and_dense_on_gpu(sizes):
    args = few_case(*sizes)
    check_few(twice(of_few, *args), args)
