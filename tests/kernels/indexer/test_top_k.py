import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.indexer import top_k
from pallas_kernels.mosaic.launch import KernelName
from tests.kernels.harness import interpreted


def check_top_k(tokens, width, k):
    rng = np.random.default_rng(width)
    scores = rng.standard_normal((tokens, width)).astype(jnp.bfloat16)
    scores[0], scores[1] = rng.choice([0.0, -0.0], width), -abs(scores[1])
    count = np.minimum(rng.integers(0, 2 * width, tokens), width).astype(np.int32)
    count[:3] = width, width - 1, k - 1
    visible = np.arange(width) < count[:, None]
    got = jax.jit(top_k.top_k, static_argnums=2)(np.where(visible, scores, np.nan).astype(jnp.bfloat16), count, k)
    for row, length, picks in zip(scores.astype(np.float32), count, np.asarray(got), strict=True):
        want = np.sort(np.argsort(-row[:length], kind="stable")[:k])
        np.testing.assert_array_equal(picks, np.pad(want, (0, k - len(want)), constant_values=-1))


@pytest.mark.kernel
def test_top_k_interpreted():
    with interpreted():
        check_top_k(3, 17000, 100)


@pytest.mark.kernel
@pytest.mark.parametrize("k", [1, 129, 257, 385, 600, 800])
def test_top_k_lowers_for_any_number_of_picks(k):
    """A short context has fewer keys than `index_topk`, and picks them all."""
    traced = jax.jit(top_k.top_k, static_argnums=2).trace(jnp.zeros((2, k), jnp.bfloat16), jnp.zeros(2, jnp.int32), k)
    assert KernelName.TOP_K in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(7, 300, 300), (7, 600, 512), (50, 16384, 1024), (5, 300001, 1024)])
def test_top_k_on_gpu(sizes):
    check_top_k(*sizes)
