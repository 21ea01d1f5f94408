"""Steps on a loss of one's own. Where the loss does not matter it runs no layer, and so compiles at once."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.bench.serving import compilations
from dsv4_jax.training.losses import given
from tests.helpers import worst_error
from tests.training import small
from tests.training.small import MASK, SEGMENTS, TOKENS
from tests.training.test_step import RECIPE, changed, start, step

X = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
Y = np.array([1, -2, 3, 0.5], np.float32)
SGD = optax.sgd(0.1)
STEPS = pytest.mark.parametrize("take", [dsv4.optimize, dsv4.TrainState.advance_with])


def with_value_head(optimizer=SGD, **recipe):
    """Only the head, the last norm and one weight of the indexer train."""
    trainable = ["norm.weight", "*.indexer.weights_proj.weight"]
    model = dsv4.add_lora(small.model("release", mtp=False), rngs=nnx.Rngs(0), targets=[], trainable=trainable)
    model.value = nnx.Linear(64, 1, use_bias=False, rngs=nnx.Rngs(0))
    model.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    return dsv4.TrainState.create(model, dsv4.Recipe(**recipe), optimizer)


def squared_error(model, x, y):
    errors = model.value(x)[:, 0] - y
    return (errors**2).mean(), {"bias": errors.mean()}


def kernel(state):
    return np.asarray(state.model.value.kernel[...])[:, 0]


@pytest.mark.long
def test_the_language_loss_from_token_stats_takes_the_step_that_train_step_does():
    def loss_fn(model, tokens, segment_ids, mask):
        stats = dsv4.token_stats(model, tokens, segment_ids, indexer_loss=True, remat=False)
        nats = -stats.logprobs.sum(where=mask) / (mask & (stats.logprobs != 0)).sum()
        return nats + RECIPE.indexer_weight * stats.indexer_loss, {"cross_entropy": nats, "indexer": stats.indexer_loss}

    got, metrics = start().advance_with(loss_fn, TOKENS, SEGMENTS, MASK)
    want, wanted_metrics = step(start(), TOKENS, SEGMENTS, MASK)
    for name in ("cross_entropy", "indexer", "gradient_norm", "learning_rate"):
        assert float(metrics[name]) == pytest.approx(float(wanted_metrics[name]), rel=1e-5)
    assert worst_error(got._optimizers, want._optimizers) < 1e-3  # The balance loss, at 1e-4, is in one alone.
    assert changed(start(), want) - changed(start(), got) == {"layers.0.ffn.gate.bias"}


@STEPS
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_given_optimizer_owns_the_rate_and_the_recipe_clips_and_accumulates(take, accumulation):
    before = with_value_head(clip=0.5, accumulation=accumulation)
    errors = X @ kernel(before) - Y
    gradient = 2 * errors @ X / 4
    after, metrics = take(before, squared_error, X, Y.tolist())

    norm = np.linalg.norm(gradient)
    np.testing.assert_allclose(kernel(after), kernel(before) - 0.1 * 0.5 * gradient / norm, atol=1e-6)
    want = {"loss": (errors**2).mean(), "bias": errors.mean(), "gradient_norm": norm, "skipped": False}
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(want, rel=1e-5)
    assert after.step == 1


@STEPS
def test_a_second_step_compiles_nothing(take):
    state, _ = take(with_value_head(clip=0.5), squared_error, X, Y)
    with compilations() as compiled:
        take(state, squared_error, X + 1, Y)
    assert not compiled


@pytest.mark.parametrize("optimizer", [None, optax.adamw(0.1, weight_decay=0.5)])
def test_a_weight_that_the_loss_does_not_reach_does_not_decay(optimizer):
    before = with_value_head(optimizer, learning_rate=0.1, warmup=0)
    after, _ = dsv4.optimize(before, squared_error, X, Y)
    assert [name for name, old in before._masters.items() if (old != after._masters[name]).any()] == ["value.kernel"]

    skipped, metrics = dsv4.optimize(after, squared_error, X, Y * np.inf)
    assert metrics["skipped"] and skipped.step == 2
    jax.tree.map(np.testing.assert_array_equal, *((each._masters, each._optimizers) for each in (skipped, after)))


def test_masters_keep_what_bfloat16_would_lose():
    state = with_value_head(optax.sgd(1e-3), clip=0)
    for _ in range(4):
        state, _ = dsv4.optimize(state, lambda model: (model.norm.weight[...].sum(), {}))
    assert state.model.norm.weight.dtype == jnp.bfloat16
    np.testing.assert_array_equal(state.model.norm.weight[...], 1 - 2**-8)


@STEPS
def test_each_micro_batch_gets_a_new_key_and_all_of_a_teacher(take):
    def loss_fn(model, teacher, batch, scale):
        kept = model.dropout(batch["x"])
        return scale * (model.value(kept) - teacher(kept)).sum(), {"kept": kept != 0}

    teacher = nnx.Linear(64, 1, rngs=nnx.Rngs(1))
    state, metrics = take(with_value_head(accumulation=2), loss_fn, teacher, {"x": X}, 0.5)
    assert state.model.dropout.rngs.count[...] == 2
    assert set(np.unique(metrics["kept"])) == {0, 0.5, 1}


def test_a_large_model_in_a_closure_is_not_compiled_into_the_step(monkeypatch):
    def loss_fn(model, x):
        return (model.value(x) - base.head(x)).sum(), {}

    base = small.model("release", mtp=False)
    monkeypatch.setattr(given, "_MAX_CONSTANT_BYTES", 1000)
    state = with_value_head(accumulation=2)
    with pytest.raises(ValueError, match="pass them, or the model that holds them, in the batch"):
        state.advance_with(loss_fn, X)
    assert not dsv4.optimize(state, loss_fn, X)[1]["skipped"]


def test_a_given_optimizer_serves_the_indexers_warmup():
    before = dsv4.TrainState.create(small.model(mtp=False), RECIPE, optax.adamw(0.1))
    after, _ = step(before, TOKENS, SEGMENTS, MASK, stage="warmup")
    assert changed(before, after) == {name for name in dsv4.named_tensors(after.model) if ".indexer." in name}


def adds_a_module(model, x):
    model.other = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    return 0.0, {}


@pytest.mark.parametrize(
    ("loss_fn", "batch", "message"),
    [
        (X, (), "loss_fn must be a function"),
        (lambda model, x: model.value(x).sum(), (X,), "must return the loss and a dictionary"),
        (lambda model, x: (model.value(x), {}), (X,), r"one number, got shape \[2, 1\]"),
        (squared_error, (X, Y[:2]), r"must have one length, got \[2, 4\]"),
        (squared_error, (X[:3], Y[:3]), "must divide the batch of 3 rows"),
        (squared_error, ([[1, 2], [3]], Y), "differ in length"),
        (adds_a_module, (X,), "before TrainState.create"),
    ],
)
def test_a_bad_loss_or_batch_is_named(loss_fn, batch, message):
    state = dataclasses.replace(with_value_head(), recipe=dsv4.Recipe(accumulation=2))
    with pytest.raises(ValueError, match=message):
        dsv4.optimize(state, loss_fn, *batch)


def test_an_optimizer_must_be_made_first():
    with pytest.raises(ValueError, match=r"such as optax.adam\(1e-4\)"):
        with_value_head(optax.adam)
