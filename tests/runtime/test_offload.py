"""Experts in host memory change where bytes lie, and no result."""

import dataclasses
import functools
import gc
import weakref

import jax
import numpy as np
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax import _device
from dsv4_jax.bench.serving import compilations
from dsv4_jax.model import abstract, layers_to_offload
from dsv4_jax.ops.fetch import in_host_memory
from dsv4_jax.runtime.model_spec import make_spec
from dsv4_jax.runtime.offload import placement, prefetch
from tests.training import small

CONFIG = dataclasses.replace(small.CONFIG, compress_ratios=(0, 0, 0), num_hidden_layers=3, num_nextn_predict_layers=0)
LONG = 64  # Enough tokens for a layer's experts to arrive whole.


@pytest.fixture(scope="module")
def pair():
    return [dsv4.Model(CONFIG, rngs=nnx.Rngs(0), offload=count) for count in (0, 2)]


def offloaded(model):
    return [placement.is_offloaded(layer) for layer in model.layers]


def tokens(length):
    return np.random.default_rng(0).integers(2, CONFIG.vocab_size, (1, length))


def test_a_checkpoint_is_saved_from_host_memory_and_loads_into_it(pair, tmp_path):
    dsv4.save(pair[1], tmp_path)
    loaded = dsv4.load(tmp_path, offload=2)
    assert offloaded(loaded) == offloaded(pair[1]) == [True, False, True]
    for model in (loaded, pair[1]):
        for got, want in zip(jax.tree.leaves(model), jax.tree.leaves(pair[0]), strict=True):
            assert np.asarray(got).tobytes() == np.asarray(want).tobytes()


@pytest.mark.parametrize("length", [1, LONG])
def test_logits_are_the_same(pair, length):
    np.testing.assert_array_equal(*(model(tokens(length)) for model in pair))


def test_a_gpus_way_of_copying_brings_the_codes_to_the_device(monkeypatch):
    monkeypatch.setattr(placement, "has_device_memory", lambda: True)
    codes = np.arange(24, dtype=np.int8).reshape(2, 3, 4)
    on_host = jax.device_put(codes, jax.device_put(codes).sharding.with_memory_kind("pinned_host"))
    (copy,) = prefetch.to_device([on_host])
    assert in_host_memory(on_host) and not in_host_memory(copy)
    np.testing.assert_array_equal(copy, codes)


def in_float32(count, config=CONFIG):
    """XLA rounds to bfloat16 at other places when it sees a whole step."""
    return dsv4.Model(config, rngs=nnx.Rngs(0), numerics="exact", frozen_experts=True, offload=count)


OPTIONS = {"top_k": 9, "repetition_penalty": 2, "prompt_logprobs": True}


@pytest.mark.parametrize(
    ("config", "drafts", "options"), [(CONFIG, 0, {}), pytest.param(small.CONFIG, 2, OPTIONS, marks=pytest.mark.slow)]
)
def test_generation_is_the_same_and_compiles_each_step_once(config, drafts, options):
    results = []
    for model in (in_float32(count, config) for count in (0, 2)):
        engine = dsv4.Engine(model, max_requests=1, max_len=128, chunk_tokens=63, prefixes=0, draft_tokens=drafts)
        engine.warm_up(plain_only=not options)
        new_weights = jax.device_put(model, may_alias=False)
        with compilations() as compiled:
            engine.set_weights(new_weights)
            request = engine.submit(tokens(70)[0], 6, 1.0, seed=0, stop_tokens=(), **options)
            engine.run()
        assert not compiled
        results.append(request)
    assert results[0].tokens == results[1].tokens
    np.testing.assert_allclose(*(request.prompt_logprobs + request.logprobs for request in results), atol=1e-4)


def with_adapters(model):
    return dsv4.TrainState.create(dsv4.add_lora(model, 2, rngs=nnx.Rngs(0)), dsv4.Recipe(warmup=0))


@functools.cache
def trained(count, jitted, config):
    model = in_float32(count, config)
    state = with_adapters(model)
    step = jax.jit(dsv4.train_step) if jitted else dsv4.train_step
    state, _ = step(state, tokens(LONG))
    with compilations() as compiled:
        state, metrics = step(state, tokens(LONG))
    assert not compiled and offloaded(state.model) == offloaded(model)
    return metrics["loss"], metrics["gradient_norm"], *jax.tree.leaves(state._optimizers)


@pytest.mark.parametrize("jitted", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("config", [CONFIG, pytest.param(small.CONFIG, marks=pytest.mark.slow)])
@pytest.mark.long
def test_training_is_the_same_and_leaves_the_experts_where_they_are(jitted, config):
    for got, want in zip(trained(2, jitted, config), trained(0, True, config), strict=True):
        assert np.linalg.norm(got - want) <= 1e-4 * np.linalg.norm(want)


@pytest.mark.long
def test_a_loss_of_ones_own_is_the_same_with_an_offloaded_reference():
    def loss_fn(model, base, tokens):
        logprobs = dsv4.token_stats(model, tokens, indexer_loss=True).logprobs  # Its layers compile as `loss`'s do.
        drift = logprobs - dsv4.token_stats(base, tokens, indexer_loss=True).logprobs
        return -logprobs[:, 1:].mean(), {"drift": abs(drift).max()}

    base = in_float32(2)
    state, metrics = with_adapters(base).advance_with(loss_fn, base, tokens(LONG))
    _, want = dsv4.train_step(with_adapters(base), tokens(LONG))
    assert offloaded(state.model) == offloaded(base) and metrics["drift"] < 1e-5
    np.testing.assert_allclose(metrics["loss"], want["cross_entropy"], rtol=1e-5)
    np.testing.assert_allclose(metrics["gradient_norm"], want["gradient_norm"], rtol=1e-4)


def test_a_training_step_copies_each_layer_twice_but_the_last_and_keeps_none(monkeypatch):
    state, copies, to_device = with_adapters(in_float32(2)), [], prefetch.to_device

    def noted(codes):
        copies.append(weakref.ref((own := to_device(codes))[0]))
        return own

    dsv4.train_step(state, tokens(LONG))
    monkeypatch.setattr(prefetch, "to_device", noted)
    gc.disable()  # A cycle would keep gigabytes on a full GPU.
    try:
        dsv4.train_step(state, tokens(LONG))
        assert [copy() for copy in copies] == [None] * 3
    finally:
        gc.enable()


def test_by_default_only_the_overflow_is_offloaded(monkeypatch):
    model = abstract(make_spec(dsv4.Config.preset("flash"), "release", "auto", None, False, None))
    monkeypatch.setattr(placement, "has_device_memory", lambda: True)
    monkeypatch.setattr(placement.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 2**37}))
    monkeypatch.delenv(placement.HOST_LIMIT_VARIABLE, raising=False)
    size = _device.bytes_of(model)
    for free, count in [
        (size, 0),
        (size - 1, 5),
        (size - 9 * 2**30, 7),
    ]:  # Of 3 GiB each, and 4 to spare.
        monkeypatch.setattr(_device, "free_memory", lambda free=free: free)
        assert len(layers_to_offload(model, None)) == count
    for count, message in [
        (0, "offload more"),
        (30, f"{placement.HOST_LIMIT_VARIABLE}=91"),
        (44, "is free"),
        (45, "0 to 44"),
    ]:
        with pytest.raises(ValueError, match=message):
            layers_to_offload(model, count)


def test_an_allocator_without_a_limit_refuses_nothing(monkeypatch):
    device = type("Device", (), {"memory_stats": lambda _: {"bytes_limit": 0, "bytes_in_use": 5}})()
    monkeypatch.setattr(_device, "default_device", lambda: device)
    assert _device.free_memory() > 2**20


def test_experts_that_are_trained_are_refused():
    with pytest.raises(ValueError, match="packed experts"):
        dsv4.Model(CONFIG, rngs=nnx.Rngs(0), numerics="qat", offload=1)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 2048])
def test_logits_are_the_same_with_the_kernels(length):
    config = dataclasses.replace(dsv4.Config.preset("flash").first_layers(2), n_routed_experts=32, vocab_size=512)
    models = [dsv4.Model(config, rngs=nnx.Rngs(0), backend="pallas", offload=count) for count in (0, 2)]
    np.testing.assert_array_equal(*(model(tokens(length)) for model in models))
