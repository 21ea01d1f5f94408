"""The benchmarks of whole models, on a small one. Their times mean nothing here."""

import dataclasses
import json

import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.bench import drafting, latency, loading, post_training, roofline, sampling, startup, whole
from dsv4_jax.cache.kv_cache import PAGE
from dsv4_jax.runtime.offload import placement
from tests.training import small

CONFIG = dataclasses.replace(small.CONFIG, num_nextn_predict_layers=0)


def test_the_least_cache_grows_by_a_row_and_a_key_for_each_group():
    flash = dsv4.Config.preset("flash").first_layers(4)  # One layer of each ratio, 4 and 128.
    assert roofline.cache_bytes(flash, 2 * PAGE) - roofline.cache_bytes(flash, PAGE) == 32 * (583 + 68) + 583


@pytest.mark.slow
def test_prefill_decode_and_loading(monkeypatch):
    monkeypatch.setattr(latency, "_CHUNK_TOKENS", 63)
    model, k = dsv4.Model(CONFIG, rngs=nnx.Rngs(0)), CONFIG.num_experts_per_tok
    assert latency.prefill(model, 128)["experts_hit"] == [CONFIG.n_routed_experts]
    assert latency.decode(model, 1, 100)["experts_hit"] == [k]
    sizes = latency.long_prompts(model, (100,))["100 tokens"]
    assert sizes["least_cache_bytes"] <= sizes["cache_bytes"]
    assert loading.loading(model)["bytes"] > placement.layer_bytes(CONFIG)


@pytest.mark.slow
def test_a_whole_model_with_experts_on_the_host(monkeypatch):
    monkeypatch.setattr(latency, "_CHUNK_TOKENS", 63)
    for module, name in (placement, "_default_count"), (whole, "least_offload"):
        monkeypatch.setattr(module, name, lambda *_: 1)
    generated, trained = whole.generation(CONFIG, 60), whole.lora(CONFIG, 60)
    assert generated["host_bytes"] == trained["host_bytes"] == placement.layer_bytes(CONFIG)
    share = generated["decode"]["link_seconds"] / generated["prefill"]["link_seconds"]
    assert share == pytest.approx(CONFIG.num_experts_per_tok / CONFIG.n_routed_experts, rel=1e-2)
    assert trained["cross_entropy"][-1] < trained["cross_entropy"][0]


@pytest.mark.long
def test_an_iteration_of_rl_compiles_only_once_and_samples_from_what_it_trained():
    results = post_training.rl_iteration(small.model(mtp=False), groups=1, group_size=2, length=48, iterations=3)
    assert results["compilations"] == 0
    assert results["kl"][0] < 1e-10 < results["kl"][-1]
    assert max(results["logprob_distance"]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_steps_on_losses_of_ones_own(compiled):
    assert post_training.own_losses(small.model(mtp=False), rows=2, length=48, compiled=compiled)["dpo_us"] > 0


@pytest.mark.slow
def test_the_cost_of_sampling_options():
    results = sampling.options(small.model(mtp=False), count=2, prompt_tokens=62)
    assert results["decode_us"]["all"] > 0 < results["prefill_us"]["prompt_logprobs"]


@pytest.mark.slow
def test_a_step_that_drafts_is_timed_beside_a_plain_one():
    results = drafting.block_step(CONFIG, layers=16, context=30)
    assert results["ratio"] == pytest.approx(results["us"] / results["plain_us"], abs=1e-3)


def test_the_drafter_of_the_benchmark_reads_flashs_layers_13_to_15():
    config = drafting.with_drafter(dsv4.Config.preset("flash"), 16)
    assert (config.dspark_target_layer_ids, config.compress_ratios[16:]) == ((13, 14, 15), (0, 0, 0))


def test_a_command_is_timed_on_any_device(run):
    results = json.loads(run("bench", "start_help", "--json")[1])["results"]["start_help"]
    assert results["first"]["process_seconds"] > 0 < results["second"]["process_seconds"]
    with pytest.raises(ValueError, match="failed with status 2"):
        startup.command("--no-such-flag")


@pytest.mark.slow
def test_the_second_process_finds_the_firsts_programs():
    decode, lora = (
        startup.compiling(CONFIG),
        startup.first_lora_step(dataclasses.replace(CONFIG, max_position_embeddings=64)),
    )
    assert decode["second"]["lower_seconds"] < decode["first"]["lower_seconds"]
    assert decode["second"]["compile_seconds"] < decode["first"]["compile_seconds"] / 2
    assert lora["second"]["step_seconds"] < lora["first"]["step_seconds"]  # Both trace it.
