"""`goldens`: a right port agrees on an op's inputs, and each of the usual mistakes shows.

The ports here are written from the formulas, in NumPy's float64.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.config.config import bundled
from tests.helpers import error

CONFIG = dsv4.Config.read(bundled("demo/config.json"))
OPS = dsv4.goldens(CONFIG)
TOKENS = 16


@functools.cache
def case(name):
    """An op's inputs, and its golden's result."""
    given = OPS[name].inputs(128 if name == "routing" else TOKENS)  # Few tokens have close scores.
    return given, OPS[name].golden(**given)


def wide(x):
    return np.asarray(x.dequantize() if hasattr(x, "codes") else x).astype(np.float64)


def to_bfloat16(x):
    return wide(x).astype(ml_dtypes.bfloat16).astype(np.float64)


def to_fp8(x, block=128):
    blocks = wide(x).reshape(*x.shape[:-1], -1, block)
    scales = 2 ** np.ceil(np.log2(np.maximum(abs(blocks).max(axis=-1, keepdims=True), 1e-4) / 448))
    return ((blocks / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales).reshape(x.shape)


def with_scales(packed, choose):
    """The values of a packed array under the scales that a wrong port reads."""
    scales = np.asarray(packed.scales)
    return wide(dataclasses.replace(packed, scales=np.broadcast_to(choose(scales), scales.shape)))


def attention(q, rows, indices, sink, mistake=None):
    q, rows, sink, indices = wide(q), wide(rows), wide(sink), np.asarray(indices)
    p = np.exp(np.einsum("thd,tkd->thk", q, rows[indices]) / q.shape[2] ** 0.5)
    if mistake != "-1 is the last row":
        p *= (indices >= 0)[:, None]
    total = p.sum(axis=2) + (0 if mistake == "no sink" else np.exp(sink))
    return p @ rows[indices] / total[..., None]


def linear(x, weight, mistake=None):
    values = {
        "the first block's scale": lambda: with_scales(weight, lambda scales: scales[:1, :1]),
        "the first row of scales": lambda: with_scales(weight, lambda scales: scales[:1]),
    }.get(mistake, lambda: wide(weight))()
    if x.ndim == 3:
        return np.einsum("tgi,goi->tgo", wide(x), values.reshape(x.shape[1], -1, x.shape[2])).reshape(len(x), -1)
    x = wide(x) if mistake == "no rounding" else to_fp8(x, x.shape[1] if mistake == "one input scale a row" else 128)
    return x @ values.T


def moe(x, experts, weights, w1, w3, w2, mistake=None):
    if mistake == "the first block's scale":
        w1 = with_scales(w1, lambda scales: scales[..., :1])
    gate, up = (to_bfloat16(np.einsum("td,tkid->tki", to_fp8(x), wide(w)[np.asarray(experts)])) for w in (w1, w3))
    if mistake not in ("no clamp", "no clamp of the gate"):
        gate = np.minimum(gate, 10)
    if mistake not in ("no clamp", "no clamp of up"):
        up = np.clip(up, -10, 10)
    hidden = to_fp8(to_bfloat16(wide(weights)[..., None] * gate / (1 + np.exp(-gate)) * up))
    return to_bfloat16(np.einsum("tki,tkdi->tkd", hidden, wide(w2)[np.asarray(experts)])).sum(axis=1)


def routing(logits, bias, mistake=None):
    scores = np.sqrt(np.log1p(np.exp(wide(logits))))
    biased = scores + (0 if mistake == "no bias" else wide(bias))
    if mistake == "a sum in bfloat16":
        biased = to_bfloat16(biased)
    experts = np.argsort(biased)[:, -CONFIG.num_experts_per_tok :]
    weights = np.take_along_axis(biased if mistake == "biased weights" else scores, experts, axis=1)
    return experts, CONFIG.routed_scaling_factor * weights / weights.sum(axis=1, keepdims=True)


def index_scores(q, weights, keys, visible, mistake=None):
    scores = np.einsum("th,thn->tn", wide(weights), np.maximum(wide(q) @ wide(keys).T, 0))
    seen = np.asarray(visible)[:, None] + (mistake == "a future key")
    return np.where(np.arange(len(keys)) < seen, scores, -np.inf)


def indexer(mistake=None, **given):
    scores = to_bfloat16(index_scores(**given, mistake=mistake))
    picks = np.argsort(-scores, kind="stable")[:, : CONFIG.index_topk]
    return np.where(np.take_along_axis(scores, picks, axis=1) > -np.inf, picks, -1)


def norm(x, weight, mistake=None):
    eps = {"no eps": 0, "eps of 1e-5": 1e-5}.get(mistake, 1e-6)
    return wide(x) / np.sqrt(np.mean(wide(x) ** 2, axis=-1, keepdims=True) + eps) * wide(weight)


def hyper_mix(streams, y, mix, gain, fn, base, scale, mistake=None):
    post, comb = wide(mix)[:, 4:8], wide(mix)[:, 8:].reshape(-1, 4, 4)
    streams = to_bfloat16(post[:, :, None] * wide(y)[:, None] + np.einsum("tij,tid->tjd", comb, wide(streams)))
    logits = norm(streams.reshape(len(y), -1), 1.0) @ wide(fn).T * np.repeat(wide(scale), [4, 4, 16]) + wide(base)
    gates, comb = 1 / (1 + np.exp(-logits[:, :8])), np.exp(logits[:, 8:]).reshape(-1, 4, 4)
    eps = 0 if mistake == "no eps" else 1e-6
    comb = comb / comb.sum(axis=2, keepdims=True) + eps
    for axis in [1] + [2, 1] * (4 if mistake == "five rounds" else 19):
        comb /= comb.sum(axis=axis, keepdims=True) + eps
    return np.concatenate([gates[:, :4] + eps, 2 * gates[:, 4:], comb.reshape(-1, 16)], axis=1)


# For each op: a port, the part of the golden's result that it gives, the options of `compare`, and its mistakes.
PORTS = {
    "attention": (attention, 0, {"atol": 2**-9}, ["no sink", "-1 is the last row"]),
    "linear": (linear, None, {}, ["the first block's scale", "one input scale a row", "no rounding"]),
    "grouped_linear": (linear, None, {}, ["the first block's scale", "the first row of scales"]),
    "moe": (moe, None, {}, ["no clamp", "no clamp of the gate", "no clamp of up", "the first block's scale"]),
    "routing": (routing, None, {"as_sets": True}, ["no bias", "biased weights", "a sum in bfloat16"]),
    "index_scores": (index_scores, None, {"outside": 0}, ["a future key"]),
    "indexer": (indexer, None, {"as_sets": True}, ["a future key"]),
    "norm": (norm, None, {}, ["no eps", "eps of 1e-5"]),
    "hyper": (hyper_mix, 2, {}, ["no eps", "five rounds"]),
}


@pytest.mark.parametrize("name", PORTS)
def test_a_right_port_agrees_and_each_wrong_one_differs(name):
    port, part, options, mistakes = PORTS[name]
    given, want = case(name)
    if part is not None:
        want = want[part]
    assert dsv4.compare(port(**given), want, **options)
    assert [mistake for mistake in mistakes if dsv4.compare(port(**given, mistake=mistake), want, **options)] == []


def test_attention_gives_the_log_of_its_denominator():
    given, (_, lse) = case("attention")
    q, rows, indices = wide(given["q"]), wide(given["rows"]), np.asarray(given["indices"])
    p = np.exp(np.einsum("thd,tkd->thk", q, rows[indices]) / 512**0.5) * (indices >= 0)[:, None]
    assert error(lse, np.log(p.sum(axis=2) + np.exp(wide(given["sink"])))) < 1e-5


def test_inputs_in_another_float_type_give_the_same_result():
    given, want = case("moe")
    others = {"x": np.asarray(given["x"], np.float32), "weights": wide(given["weights"])}
    np.testing.assert_array_equal(OPS["moe"].golden(**given | others), want)


@pytest.mark.parametrize(
    ("name", "argument"),
    [("index_scores", "q"), ("attention", "q"), ("moe", "x"), ("linear", "x"), ("hyper", "y"), ("norm", "x")],
)
def test_a_token_of_nan_gives_nan_and_spoils_no_other(name, argument):
    given, want = case(name)
    got = OPS[name].golden(**given | {argument: given[argument].at[-1].set(jnp.nan)})
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.isnan(wide(one)[-1]).all()
        np.testing.assert_array_equal(wide(one)[:-1], wide(other)[:-1])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("indexer", {"keys": np.zeros((0, 128))}, "keys must have shape .keys, d. and not be empty"),
        ("compressor_4", {"values": np.zeros((0, 1024)), "gates": np.zeros((0, 1024))}, "values .* not be empty"),
        ("compressor_4", {"ape": np.zeros((8, 1024))}, r"ape must have shape .4, 1024."),
        ("indexer", {"visible": np.full(TOKENS, 129)}, "each of visible must be an integer from 0 to 128"),
        ("indexer", {"visible": np.ones(TOKENS)}, "visible must hold integers"),
        ("attention", {"sink": np.zeros(1)}, "sink must have shape .heads. with heads = "),
        ("moe", {"experts": np.full((TOKENS, CONFIG.num_experts_per_tok), 999)}, "each of experts"),
        ("norm", {"gain": 1}, "norm takes x, weight; got"),
    ],
)
def test_bad_inputs_are_named(name, changes, message):
    with pytest.raises(ValueError, match=message):
        OPS[name].golden(**case(name)[0] | changes)


def test_too_few_tokens_for_a_group_give_no_row():
    assert case("compressor_128")[1].shape == (0, 512)


@pytest.mark.parametrize("name", OPS)
def test_every_op_takes_its_inputs(name):
    op = OPS[name]
    given = jax.eval_shape(lambda: op.inputs(130))
    want = jax.eval_shape(op.golden, **given)
    if op.has_kernel:
        assert jax.eval_shape(op.kernel, **given) == want
    else:
        with pytest.raises(ValueError, match="no kernel"):
            op.kernel(**given)


@pytest.mark.parametrize(
    "version", [pytest.param("interpreted", marks=pytest.mark.kernel), pytest.param("kernel", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", ["routing", "hyper", "linear"])
def test_the_kernels_agree_on_the_released_weights_ranges(name, version):
    given, want = case(name)
    assert dsv4.compare(getattr(OPS[name], version)(**given), want, as_sets=True)
