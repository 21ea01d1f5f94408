"""Measurements of the engine, by the clock."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsv4_jax.cache.kv_cache import Cache
from dsv4_jax.inference.engine import BURST, Engine
from dsv4_jax.inference.request import Request
from dsv4_jax.model import Model, init_cache
from dsv4_jax.text.tokenizer import Tokenizer

_STEPS = 32


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    events = []

    def note(event: str, *_: Any, **__: Any) -> None:
        events.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def decode_step_us(engine: Engine, requests: list[Request], steps: int = _STEPS) -> float:
    """Runs until all of `requests` decode, and then times some steps."""
    while not all(request.tokens for request in requests):
        engine.step()
    for _ in range(3 * BURST):  # Until the bursts have their full length.
        engine.step()
    start = time.perf_counter()
    for _ in range(steps):
        if len(engine.step()) != len(requests):
            raise ValueError("a request ended early: the logits are not finite, or the model's context is too short")
    return 1e6 * (time.perf_counter() - start) / steps


def many_requests(model: Model, count: int = 256) -> dict[str, Any]:
    """Ragged requests, sampled at temperature 1, beside a loop of bare decode steps on as many rows."""
    rng, max_len = np.random.default_rng(0), min(2048, model.config.max_position_embeddings)
    weights, structure = jax.tree.flatten(model)
    cache, tokens = init_cache(model, count, max_len), rng.integers(2, model.config.vocab_size, count, np.int32)

    @functools.partial(jax.jit, donate_argnums=1)
    def bare(weights: list[Array], cache: Cache, tokens: Array) -> tuple[Cache, Array]:
        logits, cache = jax.tree.unflatten(structure, weights).extend(tokens[:, None], cache, last_only=True)
        return cache, jax.random.categorical(jax.random.key(cache.lengths[0]), logits)

    @jax.jit
    def forward(model: Model, tokens: Array) -> Array:
        return jnp.take_along_axis(jax.nn.log_softmax(model(tokens[None])[0, :-1]), tokens[1:, None], 1)[:, 0]

    engine = Engine(model, max_requests=count, max_len=max_len)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = [pool.submit(forward.lower(model, np.zeros(max_len, np.int32)).compile)]
        jobs += [pool.submit(bare.lower(weights, cache, tokens).compile)]
        engine.warm_up()
        for job in jobs:
            job.result()

    lengths = rng.integers(1, max_len - 256, count)
    with compilations() as compiled:
        start = time.perf_counter()
        prompts = [rng.integers(2, model.config.vocab_size, length) for length in lengths]
        requests = [engine.submit(prompt, int(rng.integers(128, 256)), 1.0, stop_tokens=()) for prompt in prompts]
        us = decode_step_us(engine, requests)
        engine.run()
        seconds = time.perf_counter() - start

    cache = dataclasses.replace(cache, lengths=jnp.asarray(lengths, jnp.int32))
    for _ in range(2):
        start = time.perf_counter()
        for _ in range(_STEPS):
            cache, tokens = bare(weights, cache, tokens)
        jax.block_until_ready(tokens)
    bare_us = 1e6 * (time.perf_counter() - start) / _STEPS

    def distances(request: Request) -> np.ndarray:
        tokens = np.resize(np.array([*request.prompt, *request.tokens], np.int32), max_len)
        return abs(
            np.asarray(forward(model, tokens))[len(request.prompt) - 1 :][: len(request.tokens)] - request.logprobs
        )

    distance = np.concatenate([distances(request) for request in requests[:32]])
    return {
        "us": round(us),
        "bare_us": round(bare_us),
        "compilations": len(compiled),
        "seconds": round(seconds, 2),
        "prompt_tokens": int(lengths.sum()),
        "new_tokens": sum(len(request.tokens) for request in requests),
        "logprob_distance": {"mean": float(distance.mean())}
        | dict(zip(("median", "p99", "max"), np.quantile(distance, [0.5, 0.99, 1]).tolist(), strict=True)),
    }


def speculation(model: Model, drafts: tuple[int, ...] = (0, 1, 2, 4)) -> dict[str, Any]:
    """One request at a time continues source that the demo model was not trained on, for each number of drafts."""
    tokenizer, results = Tokenizer(model), {}
    files = (Path(sysconfig.get_path("stdlib"), name) for name in ("copy.py", "asyncio/locks.py", "_py_abc.py"))
    prompts = [tokenizer.encode(file.read_text("utf-8"))[:length] for file in files for length in (500, 900)]
    for count in drafts:
        engine = Engine(model, max_requests=1, max_len=1280, draft_tokens=count, chunk_tokens=127, prefixes=0)
        engine.warm_up()
        for temperature in (0.0, 1.0):
            before, seconds, tokens = engine.stats, 0.0, 0
            for seed, prompt in enumerate(prompts):
                request = engine.submit(prompt, 256, temperature, seed=seed, stop_tokens=())
                while not request.tokens:
                    engine.step()
                start = time.perf_counter()
                engine.run()
                seconds, tokens = seconds + time.perf_counter() - start, tokens + len(request.tokens) - 1
            accepted, drafted = engine.stats.accepted - before.accepted, engine.stats.drafted - before.drafted
            result = {"tokens_a_second": round(tokens / seconds), "acceptance": round(accepted / max(drafted, 1), 3)}
            results[f"{count} drafts, temperature {temperature:g}"] = result
    return results
