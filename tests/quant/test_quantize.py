"""The public `quantize`, and the packed arrays that it returns."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import dsv4_jax as dsv4
from tests.helpers import arrays


@pytest.mark.parametrize(("name", "key"), [("fp8", "fp8_128"), ("fp8_rows", "fp8_64"), ("mxfp4", "fp4_32")])
def test_the_values_are_the_oracles(name, key):
    data = arrays("quant")
    rows = data["kind"] != "subnormal_inputs"
    packed = dsv4.quantize(data["x"][rows], name)
    np.testing.assert_array_equal(packed.dequantize(), data[f"{key}/roundtrip"][rows])
    assert f"{list(packed.shape)} in {key[:3].upper()}" in repr(packed) and f"each {key[4:]}," in repr(packed)


@pytest.mark.parametrize(
    ("value", "dtype", "format"),
    [(256, ml_dtypes.float8_e4m3fn, "fnuz"), (448, ml_dtypes.float8_e4m3fn, "fp8"), (2**-15, np.float16, "mxfp8")],
)
def test_the_ends_of_a_narrow_types_range_are_kept(value, dtype, format):
    np.testing.assert_array_equal(dsv4.quantize(np.full(32, value, dtype), format).dequantize(), np.full(32, value))


def test_a_nan_stays_nan():
    x = np.ones(64, np.float32)
    x[3] = np.nan
    fp4 = dsv4.quantize(x, "mxfp4")
    np.testing.assert_array_equal(fp4.dequantize(), [np.nan] * 32 + [1] * 32)
    assert np.isnan(np.asarray(fp4.scales).view(ml_dtypes.float8_e8m0fnu)[0])
    assert np.isnan(dsv4.quantize(x, "mxfp8").dequantize()[3])


def test_an_index_takes_whole_blocks_or_is_refused():
    x = np.repeat(np.float32([1, 32]), 128)[:, None] * np.ones(128, np.float32)
    matrix, rows = dsv4.quantize(x, "fp8_weights"), dsv4.quantize(x, "fp8")
    for packed, index in [
        (matrix, np.s_[1:3]),
        (matrix, 1),
        (rows, np.s_[:, 1:3]),
        (rows, np.s_[..., 0]),
        (rows, x > 1),
    ]:
        with pytest.raises(ValueError, match="cut the blocks"):
            packed[index]
    np.testing.assert_array_equal(rows[127:129, :].dequantize(), x[127:129])
    stack = dsv4.quantize(np.stack([x, 2 * x]), "fp8_weights")
    np.testing.assert_array_equal([one.dequantize() for one in stack], [x, 2 * x])


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_a_gradient_is_refused_with_a_recipe_that_gives_one(format):
    def straight_through(x):
        fixed = jax.lax.stop_gradient(x)
        return (dsv4.quantize(fixed, format).dequantize() + (x - fixed)).sum()

    x = jnp.full((3, 32), jnp.array([[1e-3], [1], [1e6]]))
    with pytest.raises(ValueError, match="no gradient"):
        jax.grad(lambda x: dsv4.quantize(x, format).dequantize().sum())(x)
    np.testing.assert_array_equal(jax.grad(straight_through)(x), np.ones((3, 32)))
