import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.formats.blocks import FP8_ACTIVATIONS, FP8_WEIGHTS, MXFP4, Packed
from dsv4_jax.model.weights import packed_normal
from dsv4_jax.ops import moe
from tests.helpers import error
from tests.kernels.harness import assert_compiles_cleanly, interpreted

experts_on = functools.partial(moe.routed_experts, limit=10.0, inputs=FP8_ACTIVATIONS)
on_kernel = functools.partial(experts_on, backend="pallas")


def case(tokens, count, hit, hidden, inner, format, apart=12):
    """Only the last `hit` experts get tokens, some pairs have no expert, and neighbouring scales lie far apart."""
    rng = np.random.default_rng(tokens)

    def weight(seed, *shape):
        packed = packed_normal(jax.random.key(seed), 4 * shape[1] ** -0.5, (count, *shape), format)
        lower = jax.random.bernoulli(jax.random.key(seed), 0.3, packed.scales.shape)
        return Packed(packed.codes, packed.scales - apart * lower.astype(jnp.uint8), format)

    chosen = rng.integers(count - hit, count, (tokens, 3), np.int32)
    chosen[1::5, 1] = -1
    routing = moe.Routing(jnp.asarray(chosen), jnp.asarray(rng.random((tokens, 3), np.float32)))
    experts = moe.Experts(weight(0, inner, hidden), weight(1, inner, hidden), weight(2, hidden, inner))
    return jnp.asarray(rng.standard_normal((tokens, hidden)), jnp.bfloat16), routing, experts


def check(got, args):
    # A sum in another order can move a hidden value to the next FP8, which shows in that token alone.
    errors = error(got, experts_on(*args, backend="xla"), axis=1)
    assert np.median(errors) <= 2e-3, (np.median(errors), errors.max())
    assert errors.max() <= 5e-2


@pytest.mark.parametrize("sizes", [(9, 6, 2, 768, 256, MXFP4), (30, 3, 2, 128, 256, FP8_WEIGHTS), (35, 2, 1, 256, 256, MXFP4, 8)])
def test_interpreted(sizes):
    args = case(*sizes)
    with interpreted():
        got = jax.jit(on_kernel)(*args)
    check(got, args)


def best(scores, backend):
    return moe.best_experts(scores, jnp.zeros(scores.shape[1]), 6, backend)


def tied_scores(tokens, experts):
    return jnp.asarray(np.random.default_rng(0).integers(-9, 9, (tokens, experts)), jnp.float32)


def test_routing_interpreted():
    scores = tied_scores(70, 20)
    with interpreted():
        got = best(scores, "pallas")
    np.testing.assert_array_equal(got, np.argsort(-scores, axis=1, kind="stable")[:, :6])


@pytest.mark.ptxas
@pytest.mark.parametrize("tokens", [16, 1024, 8192])
@pytest.mark.parametrize("format", [MXFP4, FP8_WEIGHTS], ids=["fp4", "fp8"])
def test_compiles(capfd, tokens, format):
    assert_compiles_cleanly(capfd, on_kernel, *jax.eval_shape(lambda: case(tokens, 256, 256, 4096, 2048, format)))


@pytest.mark.ptxas
def test_routing_compiles(capfd):
    assert_compiles_cleanly(capfd, lambda scores: best(scores, "pallas"), tied_scores(100, 384))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 16, 16, 256, 256, MXFP4),
        (33, 64, 1, 4096, 2048, MXFP4),
        (301, 32, 20, 7168, 3072, MXFP4),
        (1777, 40, 37, 1024, 512, MXFP4),
        (2049, 16, 1, 512, 256, MXFP4),
        (1777, 40, 37, 1024, 512, MXFP4, 8),
        (2049, 16, 1, 7168, 768, MXFP4, 0),
        (7, 16, 16, 384, 128, FP8_WEIGHTS),
        (1001, 24, 17, 1024, 512, FP8_WEIGHTS),
        (5, 384, 3, 4096, 3072, MXFP4),  # Weights past 2^31 bytes.
    ],
)
def test_on_gpu(sizes):
    args = case(*sizes)
    got, again = (jax.jit(on_kernel)(*args) for _ in range(2))
    check(got, args)
    np.testing.assert_array_equal(got, again)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 16), (1001, 256), (70, 384)])
def test_routing_on_gpu(shape):
    scores = tied_scores(*shape)
    np.testing.assert_array_equal(best(scores, "pallas"), np.argsort(-scores, axis=1, kind="stable")[:, :6])
