import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4_jax.ops import fetch
from dsv4_jax.runtime.offload.placement import to_host
from tests.kernels.harness import assert_compiles_cleanly, interpret

CHOSEN = np.array([2, 0, -1, 2], np.int32)


def stacks(*shapes):
    return [np.random.default_rng(0).integers(-128, 128, (3, *shape), np.int8) for shape in shapes]


def check(got, on_host):
    for matrices, stack in zip(got, on_host, strict=True):
        np.testing.assert_array_equal(np.asarray(matrices)[CHOSEN >= 0], stack[CHOSEN[CHOSEN >= 0]])


@pytest.mark.kernel
def test_interpreted():
    on_host = stacks((384, 256), (128, 128))
    check(interpret(fetch.kernel, on_host, CHOSEN), on_host)


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(256, 2048, 2048), (384, 3072, 3584)])
def test_compiles(capfd, shape):
    assert_compiles_cleanly(capfd, fetch.kernel, [jax.ShapeDtypeStruct(shape, jnp.int8)], CHOSEN)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [fetch.kernel, fetch.golden])
def test_from_host_memory(function):
    on_host = stacks((2048, 2048), (4096, 1024), (3072, 3584), (128, 128))
    check(jax.jit(function)([to_host(x) for x in on_host], CHOSEN), on_host)
