import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.quant.formats import MXFP4, Packed, dequantize
from pallas_kernels.gemm import dequant_gemm, dequant_input
from pallas_kernels.gemm.dequant_input import Arithmetic
from pallas_kernels.gemm.operands import QuantizedWeights, Tiles
from pallas_kernels.quant import dequant
from tests.kernels.harness import interpret, twice


def product(x, weights, tiles, in_fp8=True):
    tokens = dequant_input.of_activations(x, Arithmetic(4, rounds_input=in_fp8))
    return dequant_gemm.matmul(tokens, weights, tiles, (tiles.rows.shape[1],))


def values_of(weights):
    return np.asarray(dequantize(Packed(*weights, MXFP4), jnp.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize(("in_fp8", "span"), [(True, dequant.FP8_SPAN), (True, 60), (False, 60)])
def test_dequantizing_is_exact(in_fp8, span):
    """Times the identity, every code under every scale comes back as its value."""
    rng = np.random.default_rng(0)
    weights = QuantizedWeights(
        rng.integers(-128, 128, (1, 256, 128), np.int8), rng.integers(140 - span, 141, (1, 256, 8), np.uint8)
    )
    run = jax.jit(functools.partial(product, in_fp8=in_fp8))
    (got,) = run(jnp.eye(256, dtype=jnp.bfloat16), [weights], Tiles(jnp.arange(256).reshape(4, 64)))
    np.testing.assert_array_equal(got.reshape(256, 256).T, values_of(weights)[0])


@pytest.mark.kernel
def test_a_tile_without_an_expert_reads_inside_the_stack():
    """The interpreter would take -1 for the last matrix, and a GPU would read before the first."""
    codes = np.random.default_rng(0).integers(-128, 128, (2, 256, 128), np.int8)
    weights = QuantizedWeights(codes, np.full((2, 256, 8), 127, np.uint8))
    tiles = Tiles(jnp.arange(16)[None], expert=jnp.array([-1]))
    (got,) = interpret(product, jnp.eye(16, 256, dtype=jnp.bfloat16), [weights], tiles)
    np.testing.assert_array_equal(got[0].T, values_of(weights)[0, :, :16])


@pytest.mark.parametrize(
    ("run", "experts", "width", "stacks", "capacity"),
    [
        pytest.param(interpret, 2, 256, 1, 16, marks=pytest.mark.kernel),
        pytest.param(twice, 200, 768, 1, 224, marks=pytest.mark.gpu),
        pytest.param(twice, 40, 7168, 2, 112, marks=pytest.mark.gpu),
    ],
)
def test_one_row_whose_scales_are_an_octave_too_far_apart_is_exact(run, experts, width, stacks, capacity):
    """One row of each expert has its two extremes at random places. Every second expert is past the limit.

    Each token reads one weight, and in turn those of the block that has the least scale.
    """
    rng = np.random.default_rng(0)
    scales = rng.integers(122, 128, (stacks, experts, 256, width // 32), np.uint8)
    columns = np.zeros((experts, capacity), np.int32)
    for expert in range(experts):
        row = scales[rng.integers(stacks), expert, rng.integers(256)]
        largest, least = rng.choice(len(row), 2, replace=False)
        row[[largest, least]] = 131, 131 - dequant.FP8_SPAN - expert % 2
        columns[expert] = 32 * least + np.arange(capacity) % 32
    codes = rng.integers(-128, 128, (experts, 256, width // 2), np.int8)
    weights = [QuantizedWeights(codes, of_stack) for of_stack in scales]
    read, rows = np.unique(columns, return_inverse=True)
    x = jax.nn.one_hot(read, width, dtype=jnp.bfloat16)
    tiles = Tiles(jnp.asarray(rows, jnp.int32), jnp.arange(experts))
    for got, of_stack in zip(run(product, x, weights, tiles), weights, strict=True):
        np.testing.assert_array_equal(got, np.take_along_axis(values_of(of_stack).mT, columns[:, :, None], axis=1))
