"""The cache of hot experts changes where an expert is read from, and no bit."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax import _device
from dsv4_jax.bench import hot_experts
from dsv4_jax.bench.serving import compilations
from dsv4_jax.context.experts import MoEContext
from dsv4_jax.inference import step
from dsv4_jax.inference.plan import Plan
from dsv4_jax.inference.runner import choose_num_pages
from dsv4_jax.inference.state import empty_state
from dsv4_jax.ops.expert_slots import ExpertSlots, SlotTable, assign_slots
from dsv4_jax.ops.routing import Routing
from dsv4_jax.planning.job import Job
from dsv4_jax.runtime.offload import placement, slots
from pallas_kernels import target
from tests.kernels.harness import on_absent_h100
from tests.runtime.test_offload import CONFIG, in_float32, tokens
from tests.training import small


def test_the_policy_keeps_what_a_step_needs_and_gives_up_the_coldest():
    rng, table, assign = np.random.default_rng(0), SlotTable.empty(7, 12), jax.jit(assign_slots)
    held, heat, hits, misses = set(), np.zeros(12), 0, 0
    for _ in range(200):
        chosen = np.argsort(rng.normal(size=(3, 12)) + np.arange(12) / 4)[:, :2].astype(np.int32)
        chosen[rng.random(3) < 0.3] = -1
        before = np.asarray(table.experts)
        table, missed, targets, slot_of_pair = jax.device_get(assign(table, chosen))

        needed = set(chosen[chosen >= 0].tolist())
        heat = heat * 2 ** (-1 / 256) + np.bincount(chosen[chosen >= 0], minlength=12)
        hits, misses = hits + len(needed & held), misses + len(needed - held)
        assert set(missed[missed >= 0]) == needed - held
        others, held = held - needed, set(table.experts[table.experts >= 0].tolist())
        assert needed <= held and len(held) == min(7, len(needed | others))
        assert all(heat[gone] <= heat[kept] + 1e-4 for gone in others - held for kept in others & held)

        copied = before.copy()
        copied[targets[missed >= 0]] = missed[missed >= 0]
        np.testing.assert_array_equal(copied, table.experts)
        np.testing.assert_array_equal(np.where(slot_of_pair < 0, -1, copied[slot_of_pair]), chosen)
    assert (table.hits, table.misses) == (hits, misses) and misses > 30


def decoded(engine, prompt_length=70):
    request = engine.submit(tokens(prompt_length)[0], 24, 1.0, seed=0, stop_tokens=())
    engine.run()
    return request.tokens, request.logprobs


def with_other_experts(model):
    """Each expert takes its neighbour's weights."""
    model = jax.tree.map(lambda x: x, model)
    for layer in model.layers:
        for linear in (layer.ffn.experts.w1, layer.ffn.experts.w2):
            codes = linear.weight.get_value()
            linear.weight.set_value(jax.device_put(np.roll(np.asarray(codes), 1, axis=0), codes.sharding))
    return model


def test_an_engine_gives_the_same_bits_in_bursts_and_after_new_weights():
    """Five slots serve eight experts, which without the cache are fetched three at a time."""
    model = in_float32(2)
    new_model = with_other_experts(model)
    sizes = {"max_requests": 1, "max_len": 128, "chunk_tokens": 63, "prefixes": 0}
    plain, cached = dsv4.Engine(model, **sizes), dsv4.Engine(model, cached_experts=5, **sizes)
    first = decoded(plain)
    assert decoded(cached) == first
    assert [layer is not None for layer in cached.runner.expert_slots] == [True, False, True]
    table = cached.runner.expert_slots[0].table
    assert table.hits + table.misses == 23 * CONFIG.num_experts_per_tok and table.hits > 0 and table.misses > 5

    plain.set_weights(new_model)
    with compilations() as compiled:
        cached.set_weights(new_model)
        assert decoded(cached) == decoded(plain) != first
    assert not compiled


@pytest.mark.slow
def test_drafts_and_a_batch_that_outgrows_the_slots():
    """Two tokens of one request fit the slots, and those of three requests do not."""
    results = []
    for cached_experts in (0, 7):
        sizes = {"max_requests": 3, "max_len": 128, "prefixes": 0, "draft_tokens": 1, "chunk_tokens": 58}
        engine = dsv4.Engine(in_float32(2, small.CONFIG), cached_experts=cached_experts, **sizes)
        requests = [engine.submit([5, 9], length, 1.0, seed=length, stop_tokens=()) for length in (6, 8, 40)]
        engine.run()
        results.append([request.tokens for request in requests])
    assert results[0] == results[1]
    assert 0 < engine.runner.expert_slots[0].table.hits < 2 * 40 * small.CONFIG.num_experts_per_tok


def test_slots_that_cannot_serve_are_refused(monkeypatch):
    offloaded = in_float32(2)
    for model, count, message in [
        (in_float32(0), 4, "load the model with offload"),
        (offloaded, 1, "a request's token and its drafts, must be an integer from 3 to 8"),
        (offloaded, 9, "from 3 to 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            dsv4.Engine(model, cached_experts=count)
    monkeypatch.setattr(_device, "free_memory", lambda: 1000)
    with pytest.raises(ValueError, match="lower cached_experts"):
        dsv4.Engine(offloaded, cached_experts=4)


def test_the_default_kv_cache_leaves_room_for_the_experts_that_a_prompt_brings(monkeypatch):
    sizes = dsv4.Engine(in_float32(0, small.CONFIG), max_requests=64).runner.sizes
    layer_bytes = 10**9
    monkeypatch.setattr(placement, "layer_bytes", lambda _: layer_bytes)

    def pages(offloaded, free):
        monkeypatch.setattr(_device, "free_memory", lambda: free)
        return choose_num_pages(in_float32(offloaded, small.CONFIG), sizes, cache_tokens=None, cached_experts=0)

    spare = _device.bytes_of(empty_state.eval_shape(in_float32(0, small.CONFIG).spec, sizes, 32))
    assert pages(2, 2 * layer_bytes + 2 * spare) == pages(0, 2 * spare) < pages(0, 2 * layer_bytes + 2 * spare)


@pytest.mark.usefixtures("optimized")
def test_flash_on_an_h100_hits_nearly_as_often_as_its_hottest_experts_would():
    results = hot_experts.hit_rate(dsv4.Config.preset("flash"))
    rng = np.random.default_rng(1)
    logits = rng.normal(size=(400, 35, 256)) + 0.6 * np.sort(rng.normal(size=(35, 256)))
    most = (np.argpartition(-logits, 6)[..., :6] >= 256 - results["cached_experts"]).mean()
    assert most - 0.05 < results["slot_hit_rate"] < most + 0.01
    assert results["host_bytes"] <= 108 * 2**30


@pytest.mark.slow
def test_the_benchmarks_model_draws_each_tokens_routing_anew(monkeypatch):
    for name, value in {"_PROMPT_TOKENS": 60, "_WARM_UP_TOKENS": 128, "most_cached_experts": lambda *_: 12}.items():
        monkeypatch.setattr(hot_experts, name, value)
    config = dataclasses.replace(CONFIG, n_routed_experts=64)
    measured, replayed = hot_experts.decode(config), hot_experts.hit_rate(config)
    assert measured["slot_hit_rate"] == pytest.approx(replayed["slot_hit_rate"], abs=0.06)
    assert 12 / 64 + 0.1 < measured["slot_hit_rate"] < 0.8


@pytest.mark.kernel
def test_a_loop_on_an_h100_updates_the_slots_in_place():
    layer = Job(dsv4.Config.preset("flash").first_layers(1), {}, "generate", 1, 128).model().layers[0]
    cache = jax.eval_shape(functools.partial(ExpertSlots.empty, num_slots=50), slots.stack_shapes(layer))

    def burst(cache, experts, x, routing, steps):
        def one_step(index, carry):
            ctx = MoEContext(expert_slots=carry[0])
            y = experts.forward(carry[1], Routing((routing.experts + index) % 256, routing.weights), ctx)
            return ctx.expert_slots, y.astype(x.dtype)

        return jax.lax.fori_loop(0, steps, one_step, (cache, x))

    routing = Routing(np.zeros((1, 6), np.int32), np.zeros((1, 6), np.float32))
    arguments = cache, layer.ffn.experts, np.zeros((1, 4096), jax.numpy.bfloat16), routing, np.int32(8)
    with target.assumed(True):
        compiled = jax.jit(burst, donate_argnums=0).lower(*on_absent_h100(arguments)).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= _device.bytes_of(cache)
    assert memory.temp_size_in_bytes < min(map(_device.bytes_of, cache.exponents))
    assert not re.search(r"\[50,\d+,\d+\]\S* copy\(", compiled.as_text())


@pytest.mark.kernel
@pytest.mark.slow
def test_an_engines_burst_on_an_h100_updates_the_slots_in_place():
    job = Job(dsv4.Config.preset("flash").first_layers(2), {}, "generate", 1, 8192)
    with target.assumed(True):
        model = job.model()
        cache = slots.empty_slots.eval_shape(tuple(map(slots.stack_shapes, model.layers)), 50)
        weights, structure = jax.tree.flatten(model)
        state = job.cache(model)._replace(expert_slots=cache)
        arguments = on_absent_h100((weights, state, Plan.empty(job.engine, rows=1, tokens=0)))
        compiled = step.burst_program.lower(structure, job.engine, *arguments).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= _device.bytes_of(state)
    assert memory.temp_size_in_bytes < min(map(_device.bytes_of, cache[0].exponents))
    assert not re.search(r"\[50,\d+,\d+\]\S* copy\(", compiled.as_text())


@pytest.mark.gpu
def test_an_engine_gives_the_same_bits_with_the_kernels():
    config = dataclasses.replace(dsv4.Config.preset("flash").first_layers(2), n_routed_experts=32, vocab_size=512)
    model = dsv4.Model(config, rngs=nnx.Rngs(0), backend="pallas", offload=len(config.compress_ratios))
    engines = [dsv4.Engine(model, max_requests=1, max_len=256, cached_experts=count) for count in (0, 12)]
    addresses = [codes.unsafe_buffer_pointer() for codes in engines[1].runner.expert_slots[0].codes]
    assert decoded(engines[0]) == decoded(engines[1])
    cache = engines[1].runner.expert_slots[0]
    assert cache.table.hits > 0 and cache.table.misses > 12
    assert [codes.unsafe_buffer_pointer() for codes in cache.codes] == addresses
