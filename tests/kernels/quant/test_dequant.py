import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.quant.formats import MXFP4, Packed, dequantize
from pallas_kernels.gemm import dequant_gemm
from pallas_kernels.gemm.operands import QuantizedWeights, Tiles, Tokens
from pallas_kernels.quant import dequant, interleave
from tests.kernels.harness import interpret, twice

matmul = functools.partial(dequant_gemm.matmul, sizes=(64,))


@pytest.mark.gpu
@pytest.mark.parametrize(("fp8", "span"), [(True, dequant.FP8_SPAN), (False, 60)])
def test_dequantizing_is_exact(fp8, span):
    """Times the identity, every code under every scale comes back as its value."""
    rng = np.random.default_rng(0)
    codes = jnp.asarray(rng.integers(-128, 128, (1, 256, 128), np.int8))
    scales = jnp.asarray(rng.integers(140 - span, 141, (1, 256, 8), np.uint8))
    if fp8:
        x = Tokens(interleave.for_fp8(jnp.eye(256, dtype=jnp.float8_e4m3fn)), jnp.ones((256, 1)))
    else:
        x = Tokens(interleave.for_bfloat16(jnp.eye(256, dtype=jnp.bfloat16), 4))
    (got,) = jax.jit(matmul)(x, [QuantizedWeights(codes, scales)], Tiles(jnp.arange(256).reshape(4, 64))).products
    np.testing.assert_array_equal(got.reshape(256, 256).T, dequantize(Packed(codes, scales, MXFP4)[0], jnp.bfloat16))


@pytest.mark.parametrize(
    ("run", "experts", "width", "stacks"),
    [
        pytest.param(interpret, 2, 256, 1, marks=pytest.mark.kernel),
        pytest.param(twice, 400, 768, 1, marks=pytest.mark.gpu),
        pytest.param(twice, 400, 7168, 2, marks=pytest.mark.gpu),
    ],
)
def test_one_row_whose_scales_are_an_octave_too_far_apart_is_reported(run, experts, width, stacks):
    """One row of each expert has its two extremes at random places. Every second expert is past the limit."""
    rng = np.random.default_rng(0)
    fits = np.arange(experts) % 2 == 0
    scales = rng.integers(122, 128, (stacks, experts, 256, width // 32), np.uint8)
    for expert in range(experts):
        row = scales[rng.integers(stacks), expert, rng.integers(256)]
        row[rng.choice(len(row), 2, replace=False)] = 131, 131 - dequant.FP8_SPAN - ~fits[expert]
    codes = jnp.zeros((experts, 256, width // 2), jnp.int8)
    weights = [QuantizedWeights(codes, jnp.asarray(of_stack)) for of_stack in scales]
    x = Tokens(jnp.zeros((1, width), jnp.float8_e4m3fn), jnp.ones((1, 1)))
    tiles = Tiles(jnp.zeros((experts, 64), jnp.int32), jnp.arange(experts))
    np.testing.assert_array_equal(run(matmul, x, weights, tiles).fits_fp8, fits)
