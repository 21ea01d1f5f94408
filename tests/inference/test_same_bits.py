"""Batch invariance. The ops' kernels have their own tests, in tests/kernels/test_invariance.py."""

import dataclasses
import functools
import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.interpreters import partial_eval

import dsv4_jax as dsv4
from dsv4_jax.bench import batch_invariance, same_bits
from dsv4_jax.ops import invariance, logprobs
from pallas_kernels import target
from tests.helpers import arrays, error, random_tokens, worst_error
from tests.inference import engines
from tests.model import test_oracle_logits as oracle
from tests.training import small

EVERY_LAYER = dataclasses.replace(engines.CONFIG, num_hash_layers=1)


@functools.cache
def model_of(config=small.CONFIG, batch_invariant=True, **options):
    return dsv4.Model(config, rngs=nnx.Rngs(0), batch_invariant=batch_invariant, **options)


def scores(model):
    return np.asarray(dsv4.logprobs(model, small.TOKENS, small.SEGMENTS))


def sums_left_to_xla(jaxpr):
    """Its products and sums of floats outside the kernels, and any loop over tokens that a golden would bring."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        is_suspect = name in ("dot_general", "reduce_sum", "cumsum", "scatter-add", "scan", "while")
        if is_suspect and any(jnp.issubdtype(result.aval.dtype, jnp.floating) for result in equation.outvars):
            yield name
        if name != "mpmd_map":
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from sums_left_to_xla(inner)


def assert_same_bits_through_everything(results):
    assert results["same_bits"], results
    assert min(results[count] for count in ("reused_tokens", "evictions", "drafted")) > 0, results


@pytest.mark.parametrize("width", [1, 6, 2048, 129280])
def test_a_sum_in_fixed_point_is_close_and_the_same_in_any_order(width):
    rng = np.random.default_rng(width)
    x = np.exp(-rng.exponential([[0.01], [3], [30]], (3, width))).astype(np.float32)
    x[:, 0] = 1
    total = jax.jit(invariance.order_free_sum)
    np.testing.assert_allclose(total(x), list(map(math.fsum, x)), rtol=2**-21)
    np.testing.assert_array_equal(total(rng.permutation(x, axis=1)), total(x))
    x[1, -1] = np.nan
    assert np.isnan(total(x)).tolist() == [False, True, False]


def test_log_probabilities_are_right_and_the_same_for_any_rows():
    logits = 5 * np.random.default_rng(0).standard_normal((40, 3000), np.float32)
    logits[:, 7] = -np.inf
    tokens, temperature = random_tokens(40) + 8, np.linspace(0.5, 2, 40, dtype=np.float32)
    score = jax.jit(functools.partial(logprobs.of_tokens, invariant=True))
    got = score(logits, tokens, temperature)
    scaled = logits.astype(np.float64) / temperature[:, None]
    np.testing.assert_allclose(got, scaled[np.arange(40), tokens] - np.log(np.exp(scaled).sum(axis=1)), rtol=1e-6)
    np.testing.assert_array_equal(score(logits[-1:], tokens[-1:], temperature[-1:]), got[-1:])


def test_the_value_is_the_invariant_functions_and_the_gradient_the_ordinary_ones():
    def run(x, frozen):
        return invariance.with_gradient_of(lambda x, w: w * x**2, lambda x, w: jnp.float32(7), x, frozen)

    assert jax.value_and_grad(run)(3.0, 5.0) == (7, 30)


def test_the_tensor_axis_is_refused_by_name():
    with pytest.raises(ValueError, match="batch_invariant refuses the mesh axis tensor"):
        dsv4.load("demo", mesh=dsv4.make_mesh(tensor=2), batch_invariant=True)


@pytest.mark.manual
@pytest.mark.parametrize(
    "config", [small.CONFIG, pytest.param(EVERY_LAYER, marks=pytest.mark.slow)], ids=["csa", "all"]
)
@pytest.mark.usefixtures("optimized")
def test_the_engine_and_the_trainer_give_the_same_bits(config):
    assert_same_bits_through_everything(same_bits.check(model_of(config), tokens=1000, max_len=448))


@pytest.mark.kernel
@pytest.mark.parametrize("numerics", ["release", pytest.param("qat", marks=pytest.mark.slow)])
def test_on_a_gpu_xla_orders_no_sum(numerics):
    """At Flash's shapes, with each kind of layer and with adapters."""
    layers = dict(num_hidden_layers=2, num_hash_layers=1, compress_ratios=(4, 128))
    config = dataclasses.replace(dsv4.Config.preset("flash").first_layers(2), **layers)

    def adapted():
        model = dsv4.Model(config, rngs=nnx.Rngs(0), numerics=numerics, batch_invariant=True)
        return dsv4.add_lora(model, rngs=nnx.Rngs(0))

    with target.assumed(True):
        traced = jax.make_jaxpr(dsv4.logprobs)(jax.eval_shape(adapted), random_tokens(1, 256))
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True])
    assert list(sums_left_to_xla(needed)) == []
    assert list(sums_left_to_xla(jax.make_jaxpr(logprobs.normalizer)(np.ones((1, 8))).jaxpr)) == ["reduce_sum"] * 2


@pytest.mark.slow
def test_the_check_fails_without_the_switch():
    assert not same_bits.check(model_of(batch_invariant=False), tokens=1000, max_len=448)["same_bits"]


@pytest.mark.slow
def test_no_op_depends_on_the_batch(monkeypatch):
    monkeypatch.setattr(batch_invariance, "_BATCH_SIZES", (4, 37, 300))
    assert set(batch_invariance.neighbours(model_of()).values()) == {"nothing"}


@pytest.mark.slow
def test_a_qat_trainer_has_the_bits_of_its_pack():
    qat = model_of(numerics="qat")
    np.testing.assert_array_equal(scores(qat), scores(dsv4.pack(qat)))


@pytest.mark.slow
def test_offloading_changes_no_bit():
    offloaded = model_of(offload=1)
    np.testing.assert_array_equal(scores(offloaded), scores(model_of()))
    engine = dsv4.Engine(offloaded, max_requests=1, max_len=128)
    request = engine.submit(small.TOKENS[1, :30], 18, 1.0, seed=0, stop_tokens=())
    engine.run()
    want = dsv4.logprobs(model_of(), [[*request.prompt, *request.tokens]] * 2)[0, 30:]
    np.testing.assert_array_equal(np.float32(request.logprobs), want)


@pytest.mark.slow
def test_dspark_drafts_change_no_bit_with_all_experts_in_host_memory():
    config = dataclasses.replace(small.CONFIG, dspark=True, dspark_markov_rank=16)
    offloaded = model_of(config, offload=len(config.compress_ratios))
    engine = dsv4.Engine(offloaded, max_requests=1, max_len=128, draft_tokens=4, verify_cost=0)
    request = engine.submit(small.TOKENS[1, :30], 18, 1.0, seed=0, stop_tokens=())
    engine.run()
    assert engine.stats.accepted > 0
    want = dsv4.logprobs(model_of(config), [[*request.prompt, *request.tokens]] * 2)[0, 30:]
    np.testing.assert_array_equal(np.float32(request.logprobs), want)


@pytest.mark.slow
def test_the_step_with_options_has_the_same_bits():
    engine = dsv4.Engine(model_of(), max_requests=1, max_len=128)
    request = engine.submit(small.TOKENS[1, :30], 18, 0.7, seed=0, stop_tokens=(), prompt_logprobs=True, top_logprobs=2)
    engine.run()
    rows = [[*request.prompt, *request.tokens]] * 2
    stats = dsv4.token_stats(model_of(), rows, top_k=2)
    assert stats.logprobs[0, 1:].tolist() == [*request.prompt_logprobs[1:], *request.logprobs]
    assert stats.top_logprobs[0, 30:].tolist() == [list(top.values()) for top in request.top_logprobs]
    assert dsv4.logprobs(model_of(), rows, temperature=0.7)[0, 30:].tolist() == request.sampled_logprobs


@pytest.mark.mesh
def test_a_mesh_has_the_bits_of_one_device():
    """With three experts a token, the order of their sum shows."""
    config = dataclasses.replace(small.CONFIG, num_experts_per_tok=3, num_nextn_predict_layers=0)
    on_mesh = model_of(config, mesh=dsv4.make_mesh(data=2, expert=2, context=2))
    np.testing.assert_array_equal(scores(on_mesh), scores(model_of(config)))


@pytest.mark.slow
def test_an_engine_on_a_mesh_has_the_bits_of_one_device():
    config = dataclasses.replace(small.CONFIG, num_experts_per_tok=3, num_nextn_predict_layers=0)
    on_mesh = model_of(config, mesh=dsv4.make_mesh(data=2, expert=2, context=2))
    engine = dsv4.Engine(on_mesh, max_requests=4, max_len=128)
    requests = [engine.submit(row[:30], 18, 1.0, seed=0, stop_tokens=()) for row in small.TOKENS]
    engine.run()
    rows = np.array([[*request.prompt, *request.tokens] for request in requests])
    want = dsv4.logprobs(model_of(config), rows)[:, 30:]
    np.testing.assert_array_equal(np.float32([request.logprobs for request in requests]), want)
    np.testing.assert_array_equal(on_mesh(rows), model_of(config)(rows))


@pytest.mark.slow
def test_a_jit_that_holds_everything_as_constants_changes_no_bit():
    np.testing.assert_array_equal(
        jax.jit(lambda: dsv4.logprobs(model_of(), small.TOKENS, small.SEGMENTS))(), scores(model_of())
    )


@pytest.mark.slow
def test_the_gradients_are_the_ordinary_ones():
    gradient = jax.jit(nnx.grad(lambda model: dsv4.logprobs(model, small.TOKENS, small.SEGMENTS).sum()))
    got, want = (jax.tree.leaves(gradient(model_of(numerics="exact", batch_invariant=on))) for on in (True, False))
    assert worst_error(got, want) <= 1e-4


@pytest.mark.parametrize(
    ("case", "mode", "backend"),
    [
        pytest.param("tiny", "exact", "auto", marks=pytest.mark.manual),
        pytest.param("tiny", "release", "auto", marks=pytest.mark.slow),
        pytest.param("tiny_base", "exact", "auto", marks=pytest.mark.slow),
        pytest.param("tiny_base", "release", "auto", marks=pytest.mark.slow),
        pytest.param("wide", "release", "pallas", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.usefixtures("optimized")
def test_the_oracle(folder, case, mode, backend):
    model = dsv4.load(folder(case), mode, backend, batch_invariant=True)
    oracle.check(case, mode, model(arrays(f"{case}/expected")["tokens"]))


@pytest.mark.parametrize(
    ("case", "mode", "backend"),
    [
        pytest.param("tiny", "exact", "auto", marks=pytest.mark.slow),
        pytest.param("wide", "release", "pallas", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.usefixtures("optimized")
def test_the_oracles_decode(folder, case, mode, backend):
    oracle.check_prefill_and_decode(case, mode, dsv4.load(folder(case), mode, backend, batch_invariant=True))


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_the_oracles_gradients(folder):
    oracle.check_gradients(dsv4.load(folder("tiny"), "exact", batch_invariant=True), prefix="", ahead=1)


@pytest.mark.gpu
def test_the_demo_on_the_kernels():
    assert_same_bits_through_everything(same_bits.check(dsv4.load("demo", backend="pallas", batch_invariant=True)))


@pytest.mark.gpu
def test_a_qat_trainer_has_the_bits_of_its_pack_on_the_kernels():
    qat = dsv4.load("demo", "qat", "pallas", batch_invariant=True)
    np.testing.assert_array_equal(scores(qat), scores(dsv4.pack(qat)))
    assert error(scores(qat), scores(dsv4.load("demo", backend="xla"))) <= 0.05


@pytest.mark.gpu
def test_no_op_depends_on_the_batch_at_flashs_shapes():
    config = dataclasses.replace(dsv4.Config.preset("flash").first_layers(1), n_routed_experts=32, vocab_size=1024)
    assert set(batch_invariance.neighbours(model_of(config, backend="pallas")).values()) == {"nothing"}
