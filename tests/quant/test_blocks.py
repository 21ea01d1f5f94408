import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from dsv4_jax.quant import formats, numerics
from dsv4_jax.quant.formats import Packed, dequantize, fake_quantize, quantize
from dsv4_jax.quant.rows import Store
from tests.helpers import arrays

FORMATS = {"fp8_128": formats.FP8_ACTIVATIONS, "fp8_64": formats.FP8_ROWS, "fp4_32": formats.MXFP4}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("name", FORMATS)
def test_bit_exact_against_the_reference(name, dtype):
    data = arrays("quant")
    rows = data["kind"] != "subnormal_inputs"  # The CPU flushes them.
    x = jnp.asarray(data["x"][rows], dtype)
    packed = quantize(x, FORMATS[name])
    np.testing.assert_array_equal(np.asarray(packed.codes).view(np.uint8), data[f"{name}/codes"][rows])
    np.testing.assert_array_equal(packed.scales, data[f"{name}/scales"][rows])
    for rounded in (dequantize(packed, dtype), jax.jit(fake_quantize, static_argnums=1)(x, FORMATS[name])):
        np.testing.assert_array_equal(np.asarray(rounded, np.float32), data[f"{name}/roundtrip"][rows])


@pytest.mark.parametrize("name", FORMATS)
def test_a_store_loses_nothing_of_rounded_rows(name):
    data = arrays("quant")
    rows = jnp.asarray(data[f"{name}/roundtrip"][data["kind"] != "subnormal_inputs"], jnp.bfloat16)
    np.testing.assert_array_equal(Store.of(rows, FORMATS[name]).take(jnp.arange(len(rows))), rows)


def test_row_minus_one_is_neither_written_nor_read():
    store = Store.of(jnp.ones((3, 128), jnp.bfloat16), formats.FP8_ROWS, plain=64)
    store = store.put(jnp.array([-1, 1]), jnp.full((2, 128), 2, jnp.bfloat16))
    np.testing.assert_array_equal(store.take(jnp.array([-1, 0, 1, 2]))[:, [0, -1]].T, [[0, 1, 2, 1]] * 2)


def test_float32_weights_round_once_also_in_short_blocks():
    x = np.random.default_rng(0).standard_normal((200, 160), np.float32)
    x[128:] *= 1e-6
    want = np.empty_like(x)
    for block in [np.s_[r : r + 128, c : c + 128] for r in (0, 128) for c in (0, 128)]:
        scale = 2 ** np.ceil(np.log2(np.abs(x[block]).max() / 448))
        want[block] = (x[block] / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale
    np.testing.assert_array_equal(dequantize(quantize(x, formats.FP8_WEIGHTS), jnp.float32), want)


@pytest.mark.parametrize("scale", [np.uint8(120).view(ml_dtypes.float8_e8m0fnu), np.float32(2**-7)])
def test_a_scale_byte_is_an_exponent(scale):
    ones = Packed(jnp.ones((128, 128), jnp.float8_e4m3fn), jnp.full((1, 1), scale), formats.FP8_WEIGHTS)
    assert (dequantize(ones, jnp.float32) == 2**-7).all()


def test_the_low_nibble_comes_first():
    pairs = Packed(jnp.full(16, 0x21, jnp.int8), jnp.full(1, 127, jnp.uint8), formats.MXFP4)
    np.testing.assert_array_equal(dequantize(pairs, jnp.float32), [0.5, 1.0] * 16)


def test_the_gradient_passes_straight_through():
    x, cotangent = np.random.default_rng(0).standard_normal((2, 64), np.float32)
    np.testing.assert_array_equal(jax.vjp(lambda x: fake_quantize(x, formats.MXFP4), x)[1](cotangent)[0], cotangent)


def test_the_mxfp8_mode_rounds_in_blocks_of_32(loaded):
    layer = loaded("tiny", "mxfp8").layers[0].attn.wq_a
    weight = dequantize(layer.matrix, jnp.float32)
    np.testing.assert_array_equal(dequantize(quantize(weight, formats.MXFP8), jnp.float32), weight)
    # One large value would flush its 127 neighbours to zero under one scale.
    x = np.random.default_rng(0).standard_normal((1, 256)).astype(ml_dtypes.bfloat16).astype(np.float32)
    x[0, 0] = 2**30
    runs = x.reshape(8, 32)
    scales = 2 ** np.ceil(np.log2(np.abs(runs).max(axis=1, keepdims=True) / 448))
    want = ((runs / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales).reshape(1, 256)
    np.testing.assert_array_equal(fake_quantize(x, layer.spec.numerics.inputs), want)


@pytest.mark.parametrize(("name", "dtype"), [("fp8", ml_dtypes.float8_e4m3fn), ("fnuz", ml_dtypes.float8_e4m3fnuz)])
def test_index_keys_in_fp8_are_those_of_ml_dtypes(name, dtype):
    """Every bfloat16 up to the format's largest number, and then rows of many sizes."""
    rng, largest = np.random.default_rng(0), float(ml_dtypes.finfo(dtype).max)
    every = np.arange(0x80, 0x4400, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    every = np.resize(np.outer(every[every <= largest], [1, -1]), (280, 127))
    random = rng.standard_normal((200, 128)) * 2.0 ** rng.integers(-30, 30, (200, 1))
    x = np.concatenate([np.pad(every, ((0, 0), (0, 1)), constant_values=largest), random]).astype(ml_dtypes.bfloat16)
    exponents = np.ceil(np.log2(np.maximum(abs(x.astype(float)).max(axis=1, keepdims=True), 1e-4) / largest))
    want = (x.astype(float) / 2**exponents).astype(dtype)

    format = numerics.named("release", name).index
    packed, rounded = quantize(x, format), (want.astype(float) * 2**exponents).astype(x.dtype)
    np.testing.assert_array_equal(np.asarray(packed.codes).view(np.uint8), want.view(np.uint8))
    np.testing.assert_array_equal(packed.scales, exponents + 127)
    np.testing.assert_array_equal(fake_quantize(jnp.asarray(x), format), rounded)
    np.testing.assert_array_equal(Store.of(jnp.asarray(rounded), format).take(jnp.arange(len(x))), rounded)


def test_fnuz_has_no_negative_zero_and_half_the_values():
    codes = np.asarray(quantize(jnp.array([-1e-6, 0.5, 240]), formats.FNUZ).codes)
    assert codes.view(np.uint8).tolist() == [0x00, 0x38, 0x7F]
