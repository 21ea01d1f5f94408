"""Prefill and decode of a whole model, by the clock."""

import functools
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int

from dsv4_jax import _device
from dsv4_jax.bench import roofline
from dsv4_jax.bench.measure import Profiler, Results, wall_time
from dsv4_jax.bench.serving import decode_step_us
from dsv4_jax.cache.kv_cache import PAGE, Cache, LayerState
from dsv4_jax.context.metadata import AttentionMetadata
from dsv4_jax.context.packed import sequence_metadata
from dsv4_jax.context.taps import Taps
from dsv4_jax.inference.engine import BURST, Engine
from dsv4_jax.inference.pages import pages_for
from dsv4_jax.inference.state import empty_state
from dsv4_jax.inference.step import jitted_prepare_batch
from dsv4_jax.inference.weights import ModelStructure
from dsv4_jax.model import Model, backbone_stack, init_cache
from dsv4_jax.runtime.forward import forward
from dsv4_jax.runtime.hooks import ReadTaps

_NEW_TOKENS = 576
"""Enough for all the decode steps that are timed."""
_CHUNK_TOKENS = 8192


def prompts(model: Model, *shape: int) -> Int[np.ndarray, "..."]:
    """Random tokens, the same at every call."""
    return np.random.default_rng(0).integers(2, model.config.vocab_size, shape, np.int32)


def prefill(model: Model, tokens: int, profile: Profiler | None = None) -> Results:
    """Times a prompt into an empty KV cache, with its last position's logits."""
    weights, structure = jax.tree.flatten(model)
    prompt = jnp.asarray(prompts(model, 1, tokens))
    cache = init_cache(model, 1, tokens)

    def call() -> Array:
        nonlocal cache
        logits, cache = _prefill(structure, weights, cache, prompt)
        return logits

    if not np.isfinite(call()).all():
        raise ValueError("the logits are not finite")
    results: Results = {"us": round(wall_time(call)), "floor_us": round(1e6 * roofline.prefill_seconds(model, tokens))}
    if profile:
        results["profile"] = profile(call)
    results["experts_hit"] = _experts_hit(model, prompt[0], [sequence_metadata(model.config, tokens)], None)
    return results


def decode(model: Model, requests: int, context: int, profile: Profiler | None = None) -> Results:
    """Times a step of an engine whose requests have different prompts of `context` tokens, at temperature 1."""
    engine = engine_for(model, requests, context)
    running = [
        engine.submit(prompt, _NEW_TOKENS, temperature=1.0, seed=seed, stop_tokens=())
        for seed, prompt in enumerate(prompts(model, requests, context))
    ]
    results: Results = {"us": round(decode_step_us(engine, running, 16 * BURST))}
    if profile:
        results["profile"] = profile(burst_of(engine))
    engine.scheduler.burst = 1
    results["us_without_bursts"] = round(decode_step_us(engine, running, 4 * BURST))

    # The floor counts the experts that one more step would read.
    scheduled = engine.scheduler.schedule()
    assert scheduled is not None
    state = engine.runner.state
    batch = jitted_prepare_batch(model.config, engine.runner.sizes, state.decode_state, scheduled.plan)
    experts_hit = _experts_hit(model, batch.tokens, batch.sub_batches, state.kv_cache)
    return results | {"floor_us": round(1e6 * roofline.decode_seconds(model, experts_hit)), "experts_hit": experts_hit}


def long_prompts(model: Model, lengths: tuple[int, ...] = (10_000, 100_000, 1_048_000)) -> Results:
    """Times each prompt from its first chunk to its first new token, on one engine.

    Returns:
        The time and the KV cache of each length, and a step's memory. `first_prompt_seconds` is for the first length
        too, but includes the first run of each compiled program, which is slower than the later ones.
    """
    engine = engine_for(model, 1, max(lengths))
    engine.warm_up(plain_only=True)

    def prompt_seconds(length: int) -> float:
        prompt = prompts(model, length)
        start = time.perf_counter()
        request = engine.submit(prompt, 1)
        engine.run()
        seconds = time.perf_counter() - start
        if not request.tokens:
            raise ValueError("the logits are not finite")
        return round(seconds, 3)

    results: Results = {"first_prompt_seconds": prompt_seconds(lengths[0])}
    for length in lengths:
        kv_cache = empty_state.eval_shape(model.spec, engine.runner.sizes, pages_for(length)).kv_cache
        results[f"{length} tokens"] = {
            "seconds": prompt_seconds(length),
            "floor_seconds": round(roofline.prefill_seconds(model, length), 3),
            "cache_bytes": _device.bytes_of(kv_cache),
            "least_cache_bytes": roofline.cache_bytes(model.config, length),
        }
    largest_plan = engine.runner.empty_plans()[-1]
    memory = engine.runner.lower(largest_plan).compile().memory_analysis()
    return results | {"step_bytes": memory and memory.temp_size_in_bytes}


def engine_for(model: Model, requests: int, context: int) -> Engine:
    """An engine with room for so many requests of `context` tokens, and for what they generate."""
    max_len = context + _NEW_TOKENS
    cache_tokens = requests * pages_for(max_len) * PAGE
    return Engine(
        model, max_requests=requests, max_len=max_len, cache_tokens=cache_tokens, chunk_tokens=_CHUNK_TOKENS, prefixes=0
    )


def burst_of(engine: Engine) -> Callable[[], None]:
    """A call that runs one burst, with nothing else on the device. A profile sees one of its steps."""

    def burst() -> None:
        engine.step()
        engine.drain()

    engine.drain()
    return burst


@functools.partial(jax.jit, static_argnames="structure", donate_argnames="cache")
def _prefill(
    structure: ModelStructure, weights: list[Array], cache: Cache, prompt: Int[Array, "1 t"]
) -> tuple[Float32[Array, "1 vocab"], Cache]:
    model: Model = jax.tree.unflatten(structure, weights)
    return model.extend(prompt, cache.truncate(jnp.zeros(1, int)), last_only=True)


def _experts_hit(
    model: Model,
    tokens: Int[Array, " t"],
    sub_batches: Sequence[AttentionMetadata],
    kv_states: Sequence[LayerState] | None,
) -> list[int]:
    """How many different experts each layer routes the tokens to."""
    hooks = [ReadTaps(Taps(reads=frozenset({"routing"})))] * len(model.layers)
    output = forward(backbone_stack(model), tokens, sub_batches, kv_states=kv_states, per_layer=hooks)
    return [len(np.unique(tapped["routing"].experts)) for tapped in output.summaries]
