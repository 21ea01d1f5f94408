"""Values that other implementations got wrong, and that follow from the maths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.ops import attention, common, indexer, mhc, moe, rope
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.ops.routing import Routing, route
from dsv4_jax.quant.formats import FP8_ACTIVATIONS, MXFP4, Packed
from tests.helpers import error


def test_only_layers_with_a_compressor_have_yarn():
    flash = dsv4.Config.preset("flash")
    np.testing.assert_allclose(rope.frequencies(flash, False)[[1, 31]], [0.749894, 1.33352e-4], rtol=1e-5)
    np.testing.assert_allclose(rope.frequencies(flash, True)[[1, 31]], [0.687656, 5.68053e-7], rtol=1e-5)


def test_comb_goes_from_row_to_column():
    mix = mhc.Mix(jnp.concatenate([jnp.ones(8), jnp.roll(jnp.eye(4), 1, axis=1).ravel()])[None])
    streams = jnp.arange(1.0, 5).reshape(1, 4, 1)
    np.testing.assert_array_equal(mhc.expand(jnp.zeros((1, 1)), streams, mix).ravel(), [4, 1, 2, 3])


def test_the_swiglu_gate_has_no_lower_clamp():
    got = moe.swiglu(jnp.array([20.0, -20]), jnp.array([-30.0, 5]), 10)
    np.testing.assert_allclose(got, [-99.9955, -2.0612e-7], rtol=1e-4)


@pytest.mark.parametrize("logit", [-200.0, -90.0, -20.0, 100.0])
def test_routing_is_finite_at_any_logit(logit):
    def weights(logits):
        return route(logits, jnp.zeros(8), 6, 1.5, "xla").weights

    logits = jnp.full((1, 8), logit).at[0, 7].set(-300)
    np.testing.assert_allclose(weights(logits), np.full((1, 6), 1.5 / 6), rtol=1e-6)
    assert np.isfinite(jax.jacrev(weights)(logits)).all()


@pytest.mark.parametrize("spread", [1, 2, 9])
def test_experts_drop_no_token_under_any_skew(spread):
    rng = np.random.default_rng(spread)
    x, weights = rng.standard_normal((70, 32), np.float32), rng.random((70, 2), np.float32)
    w1, w3, w2 = rng.standard_normal((3, 9, 32, 32), np.float32)
    chosen = rng.integers(-1, spread, (70, 2), np.int32)
    gate, up = (np.einsum("td,tkid->tki", x, w[chosen]) for w in (w1, w3))
    gate = np.minimum(gate, 10)
    hidden = (weights * (chosen >= 0))[..., None] * gate / (1 + np.exp(-gate)) * np.clip(up, -10, 10)
    got = moe.golden(x, Routing(chosen, weights), moe.Experts(w1, w3, w2), 10, None)
    assert error(got, np.einsum("tki,tkdi->td", hidden, w2[chosen])) < 1e-5


def test_few_experts_are_dequantized_at_a_time():
    def packed(out, width):
        codes, scales = ((256, out, width // n) for n in (2, 32))
        return Packed(jax.ShapeDtypeStruct(codes, jnp.int8), jax.ShapeDtypeStruct(scales, jnp.uint8), MXFP4)

    experts = moe.Experts(packed(2048, 4096), packed(2048, 4096), packed(4096, 2048))
    routing = Routing(jnp.zeros((16, 6), jnp.int32), jnp.ones((16, 6)))
    compiled = moe.golden.lower(jnp.ones((16, 4096), jnp.bfloat16), routing, experts, 10, FP8_ACTIVATIONS).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * (3 * 2048 * 4096 * 4)


def test_top_k_is_exact_and_breaks_ties_by_place():
    order = np.random.default_rng(0).permutation(8192)
    picks = indexer.top_k(jnp.asarray(1 + order * 2.0**-20, jnp.float32), 512)
    np.testing.assert_array_equal(np.sort(order[picks]), np.arange(7680, 8192))
    np.testing.assert_array_equal(indexer.top_k(jnp.zeros(8192).at[::2].set(-0.0), 512), np.arange(512))
    np.testing.assert_array_equal(indexer.top_k(jnp.array([1, 2, -np.inf, -np.inf]), 3), [0, 1, -1])


def test_minus_one_picks_nothing():
    """With zero logits the sink and each picked row weigh the same."""

    def attend(rows):
        keys = KVView(rows, jnp.zeros(2, int), jnp.full(2, 3), 3).pick(jnp.array([[0, -1, -1], [-1, -1, -1]]))
        return attention.golden(jnp.zeros((2, 1, 1)), (keys,), jnp.zeros(1))[0].ravel()

    rows = jnp.array([[8.0], [np.nan], [np.nan]])
    np.testing.assert_allclose(attend(rows), [4, 0], rtol=1e-6)
    np.testing.assert_allclose(jax.jacrev(attend)(rows)[..., 0], [[0.5, 0, 0], [0, 0, 0]], rtol=1e-6)


def test_chunks_change_nothing():
    x = jnp.arange(22.0).reshape(11, 2)
    np.testing.assert_array_equal(common.map_tokens(jnp.sum, common.CHUNK_VALUES // 4, x), x.sum(1))
