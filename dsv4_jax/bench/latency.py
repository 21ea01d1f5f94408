"""Prefill and decode of a whole model, by the clock."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from dsv4_jax import _device
from dsv4_jax.bench import roofline
from dsv4_jax.bench.measure import wall_time
from dsv4_jax.bench.serving import decode_step_us
from dsv4_jax.cache.kv_cache import Cache, LayerState
from dsv4_jax.context.metadata import AttentionMetadata
from dsv4_jax.context.packed import sequence_metadata
from dsv4_jax.context.taps import Taps
from dsv4_jax.inference import step
from dsv4_jax.inference.engine import BURST, Engine
from dsv4_jax.inference.pages import pages_for
from dsv4_jax.model import Model, backbone_stack, init_cache
from dsv4_jax.runtime.forward import forward
from dsv4_jax.runtime.hooks import ReadTaps

Profile = Callable[..., dict[str, float]]
_NEW_TOKENS, _CHUNK = 576, 8192


def prompts(model: Model, *shape: int) -> Int[np.ndarray, "..."]:
    return np.random.default_rng(0).integers(2, model.config.vocab_size, shape, np.int32)


def _experts_hit(
    model: Model, tokens: Any, parts: Sequence[AttentionMetadata], states: Sequence[LayerState] | None
) -> list[int]:
    hooks = [ReadTaps(Taps(frozenset({"routing"})))] * len(model.layers)
    output = forward(backbone_stack(model), tokens, parts, kv_states=states, per_layer=hooks)
    return [len(np.unique(tapped["routing"].experts)) for tapped in output.summaries]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _prefilled(structure: Any, weights: list[Array], cache: Cache, prompt: Array) -> tuple[Array, Cache]:
    return jax.tree.unflatten(structure, weights).extend(prompt, cache.truncate(jnp.zeros(1, int)), last_only=True)


def prefill(model: Model, tokens: int, profile: Profile | None = None) -> dict[str, Any]:
    """A prompt into an empty cache, and its last position's logits."""
    (weights, structure), prompt = jax.tree.flatten(model), jnp.asarray(prompts(model, 1, tokens))
    cache = init_cache(model, 1, tokens)

    def call() -> Array:
        nonlocal cache
        logits, cache = _prefilled(structure, weights, cache, prompt)
        return logits

    if not np.isfinite(call()).all():
        raise ValueError("the logits are not finite")
    result = {"us": round(wall_time(call)), "floor_us": round(1e6 * roofline.prefill_seconds(model, tokens))}
    result |= {"profile": profile(call)} if profile else {}
    hit = _experts_hit(model, prompt[0], [sequence_metadata(model.config, tokens)], None)
    return result | {"experts_hit": hit}


def engine_for(model: Model, requests: int, context: int) -> Engine:
    max_len = context + _NEW_TOKENS
    room = requests * pages_for(max_len) * 128
    return Engine(model, max_requests=requests, max_len=max_len, cache_tokens=room, chunk_tokens=_CHUNK, prefixes=0)


def burst_of(engine: Engine) -> Callable[[], None]:
    """A call that runs one burst, with nothing else on the device. A profile sees one of its steps."""

    def burst() -> None:
        engine.step()
        engine.drain()

    engine.drain()
    return burst


def decode(model: Model, requests: int, context: int, profile: Profile | None = None) -> dict[str, Any]:
    """A step of an engine whose requests have different prompts of `context` tokens, and sample at temperature 1."""
    engine = engine_for(model, requests, context)
    running = [
        engine.submit(prompt, _NEW_TOKENS, 1.0, seed=seed, stop_tokens=())
        for seed, prompt in enumerate(prompts(model, requests, context))
    ]
    result: dict[str, Any] = {"us": round(decode_step_us(engine, running, 16 * BURST))}
    result |= {"profile": profile(burst_of(engine))} if profile else {}
    engine.scheduler.burst = 1
    result["us_without_bursts"] = round(decode_step_us(engine, running, 4 * BURST))

    following = engine.scheduler.schedule()
    assert following is not None
    run = step.run_alone(model.config, engine.runner.sizes, engine.runner.decode_state, following.plan)
    hit = _experts_hit(model, run.tokens, run.parts, engine.runner.kv_cache)
    return result | {"floor_us": round(1e6 * roofline.decode_seconds(model, hit)), "experts_hit": hit}


def long_prompts(model: Model, lengths: tuple[int, ...] = (10_000, 100_000, 1_048_000)) -> dict[str, Any]:
    """Each from its first chunk to its first new token, on one engine."""
    engine, results = engine_for(model, 1, max(lengths)), {}
    engine.warm_up()
    for length in lengths:
        prompt, start = prompts(model, length), time.perf_counter()
        request = engine.submit(prompt, 1)
        engine.run()
        if not request.tokens:
            raise ValueError("the logits are not finite")
        results[f"{length} tokens"] = {
            "seconds": round(time.perf_counter() - start, 3),
            "floor_seconds": round(roofline.prefill_seconds(model, length), 3),
            "cache_bytes": _device.bytes_of(
                step.empty.eval_shape(model.spec, engine.runner.sizes, pages_for(length))[0]
            ),
            "least_cache_bytes": roofline.cache_bytes(model.config, length),
        }
    memory = engine.runner.lower(engine.runner.empty_plans()[-1]).compile().memory_analysis()
    return results | {"step_bytes": memory and memory.temp_size_in_bytes}
