"""`from_codes` builds a packed array from its parts."""

import ml_dtypes
import numpy as np
import pytest

import dsv4_jax as dsv4


@pytest.mark.parametrize(
    "scales",
    [[0.5], np.uint8([126]), np.uint8([126]).view(ml_dtypes.float8_e8m0fnu), np.array([0.5], ml_dtypes.bfloat16)],
    ids=["list", "bytes", "e8m0", "bfloat16"],
)
def test_scales_may_be_bytes_or_powers_of_two(scales):
    assert dsv4.from_codes(np.uint8([0x21, 0xF7]), scales, "mxfp4").dequantize().tolist() == [0.25, 0.5, 3, -3]


@pytest.mark.parametrize(("format", "values"), [("fp8", [1, -448, 2**-9]), ("fnuz", [0.5, -224, 2**-10])])
def test_the_format_says_what_bytes_mean(format, values):
    assert dsv4.from_codes(np.uint8([0x38, 0xFE, 0x01]), [1.0], format).dequantize().tolist() == values


@pytest.mark.parametrize(
    ("codes", "scales", "format", "message"),
    [
        (np.zeros(32, np.float32), [1.0], "mxfp8", "codes in mxfp8 must be bytes or float8_e4m3fn, got float32"),
        (np.zeros(32, ml_dtypes.float8_e4m3fn), [1.0], "fnuz", "must be bytes or float8_e4m3fnuz"),
        (np.zeros(32, np.uint8), [1.0], "mxfp4", r"scales must have shape .2. for .64. values"),
        (np.zeros(32, np.uint8), [1.0], "fp8_weights", r"codes of shape .32. cannot be in"),
        (np.zeros(32, np.uint8), [0.75], "mxfp8", "power of two that E8M0 holds, got 0.75"),
        (np.zeros(32, np.uint8), [-1.0], "mxfp8", "power of two"),
        (np.zeros(32, np.uint8), [np.nan], "mxfp8", "power of two"),
        (np.zeros(32, np.uint8), [127], "mxfp8", "scales must be bytes of E8M0, or floats, got int64"),
        (np.zeros(32, np.uint8), [1.0], "fp4", "format must be"),
    ],
)
def test_parts_that_do_not_fit_are_refused(codes, scales, format, message):
    with pytest.raises(ValueError, match=message):
        dsv4.from_codes(codes, scales, format)
