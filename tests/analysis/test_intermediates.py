import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.analysis.intermediates import NAMES
from tests.helpers import arrays, assert_same_logits, error

TOKENS = arrays("tiny/expected")["tokens"][0, :302]


@pytest.fixture(scope="module")
def inside(exact):
    return dsv4.inspect(exact, TOKENS)


def test_logits_are_the_oracles_and_each_layer_has_what_its_kind_has(inside):
    (logits, seen), want = inside, arrays("tiny/expected")
    prompt = want["positions"] < 302
    assert_same_logits(logits[want["positions"][prompt]], want["exact/logits"][0, prompt])
    indexed = {"index_scores", "index_target", "picks"}
    missing = [set(NAMES) - set(seen[i]) for i in range(4)]
    assert missing == [indexed | {"gates"}, set(), indexed, set()]


def test_what_is_seen_is_what_the_modules_give(exact, inside):
    layer, (before, seen) = exact.layers[1], (inside[1][0]["streams"], inside[1][1])
    x, mix = layer.hc_attn(before)
    x = layer.attn_norm(x)
    assert error(seen["hyper"]["attn"].comb, mix.comb) < 1e-5
    routed = layer.ffn_norm(layer.hc_ffn(layer.hc_attn.expand(layer.attn(x), before, mix))[0])
    np.testing.assert_array_equal(seen["routing"].experts, layer.ffn.gate(routed, TOKENS).experts)
    best = np.argsort(-np.asarray(seen["index_scores"][-1]), kind="stable")[:32]
    np.testing.assert_array_equal(seen["picks"][-1], np.sort(best))

    gates = np.asarray(layer.attn.compressor.wgate(x)[4:12]) + np.tile(layer.attn.compressor.ape[...], (2, 1))
    gates = np.concatenate([np.split(gates, 2, axis=1)[0][:4], np.split(gates, 2, axis=1)[1][4:]])
    assert error(seen["gates"][2], jax.nn.softmax(gates, axis=0).mean(axis=1)) < 1e-5
    assert not seen["gates"][0, :4].any()
    # Rounding to m bits of mantissa leaves an error near 2^-m / 5, and FP4 has few values below its largest.
    errors = seen["quantization_error"]
    assert 0.02 < errors["attention input"] < 0.03 and 0.09 < errors["index keys"] < 0.14


def test_with_no_queries_attention_goes_by_counts(exact):
    model = jax.tree.map(lambda x: x, exact)
    attn = model.layers[1].attn
    attn.wq_b.weight.set_value(jnp.zeros_like(attn.wq_b.weight[...]))
    seen = jax.jit(lambda m, t: dsv4.inspect(m, t, ["attention_mass", "index_target"], [1])[1])(model, TOKENS)
    count, sink = np.arange(1, 303)[:, None], np.exp(attn.attn_sink[...])
    want = np.stack(np.broadcast_arrays(sink, np.minimum(count, 64), np.minimum(count // 4, 32)), axis=-1)
    assert jax.tree.structure(seen) == jax.tree.structure({1: {"attention_mass": 0, "index_target": 0}})
    even = (np.arange(75) < count // 4) / np.maximum(count // 4, 1)
    np.testing.assert_allclose(seen[1]["index_target"], even, atol=1e-6)
    np.testing.assert_allclose(seen[1]["attention_mass"], want / want.sum(axis=-1, keepdims=True), atol=1e-5)


def test_given_picks_are_used_but_for_those_that_a_token_cannot_see(exact, inside):
    logits, seen = inside
    assert_same_logits(dsv4.inspect(exact, TOKENS, [], picks={1: seen[1]["picks"][:, ::-1]})[0], logits)
    other, seen = dsv4.inspect(exact, TOKENS, "picks", [1], picks={1: np.tile(np.arange(32), (302, 1))})
    assert_same_logits(other[:131], logits[:131])
    assert error(other[200:], logits[200:]) > 1e-2
    assert seen[1]["picks"][7].tolist() == [0, 1] + [-1] * 30


@pytest.mark.parametrize("name", NAMES)
def test_plots(inside, name):
    ax = dsv4.plot(inside[1], name, 1, matplotlib.figure.Figure().subplots())
    ax.figure.draw_without_rendering()
    assert ax.has_data() and ax.get_title().startswith("Layer 1: ")


def test_mistakes_are_named(exact, inside):
    for call, message in [
        (lambda: dsv4.inspect(exact, TOKENS[None]), r"shape \[length\]"),
        (lambda: dsv4.inspect(exact, [10**6]), "vocabulary"),
        (lambda: dsv4.inspect(exact, TOKENS, "scores"), "index_scores"),
        (lambda: dsv4.inspect(exact, TOKENS, layers=[4]), "from 0 to 3"),
        (lambda: dsv4.inspect(exact, TOKENS, picks={2: np.zeros((302, 1), int)}), "1 or 3"),
        (lambda: dsv4.inspect(exact, TOKENS, picks={1: np.zeros((3, 1), int)}), "302"),
        (lambda: dsv4.plot(inside[1], "picks", 0), "for layer 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
