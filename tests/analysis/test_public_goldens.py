"""`goldens`: what the ops take and refuse, and that `compare` finds the usual mistakes on their random inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.analysis.conformance.libraries import copy_into
from tests.analysis import ports
from tests.analysis.kit import CONFIG
from tests.analysis.ports.machine import Machine

OPS = dsv4.goldens(CONFIG)
TOKENS = 27
# The sizes of the hard cases, which are compiled anyway.
TOKENS_BY_OP = {"routing": 515, "moe": 9, "linear": 9, "hyper": 9, "norm": 48}


@functools.cache
def case(name):
    """An op's inputs, and its golden's result."""
    given = OPS[name].inputs(TOKENS_BY_OP.get(name, TOKENS))
    return given, OPS[name].golden(**given)


def wide(x):
    return np.asarray(x).astype(np.float64)


@pytest.mark.parametrize(
    ("name", "options", "mistakes"),
    [
        ("attention", {"atol": 2**-9}, ["no sink", "-1 is the last row"]),
        (
            "linear",
            {},
            ["the first block's scale for a whole row", "one scale for a whole row", "the input is not rounded"],
        ),
        ("moe", {}, ["no clamp of the gate", "no clamp of up", "the first block's scale for a whole row"]),
        ("routing", {"as_sets": True}, ["no bias", "the weights have the bias", "the biased scores in bfloat16"]),
        ("index_scores", {"outside": 0}, ["one key of the future"]),
        ("norm", {}, ["an eps of 1e-5"]),
        ("hyper", {}, ["no hc_eps", "five rounds of Sinkhorn"]),
    ],
)
def test_compare_tells_right_ports_from_wrong_ones_on_the_random_inputs(name, options, mistakes):
    given, want = case(name)

    def agrees(mistake):
        port = ports.port(name, Machine(CONFIG, float=np.float32, mistake=mistake))
        return dsv4.compare(port(**{key: copy_into("numpy", x) for key, x in given.items()}), want, **options)

    assert agrees(None)
    assert list(filter(agrees, mistakes)) == []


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
        ("moe", {"experts": np.full((9, CONFIG.num_experts_per_tok), 999)}, "each of experts"),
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
