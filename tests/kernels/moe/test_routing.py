import functools

import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.ops.routing import route
from tests.helpers import error
from tests.kernels.harness import assert_compiles_cleanly, interpret, pulled_back, twice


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
def test_routing_compiles(capfd):
    assert_compiles_cleanly(capfd, routed, *routing_case(100, 384))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 16), (1001, 256), (70, 384)])
def test_routing_on_gpu(shape):
    args = routing_case(*shape)
    check_routing(twice(routed, *args), *args)
