"""Every layer of a model on one GPU, with the experts that do not fit in host memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from dsv4_jax import _device
from dsv4_jax.bench import roofline
from dsv4_jax.bench.latency import Profile, burst_of, engine_for, prompts
from dsv4_jax.bench.measure import wall_time
from dsv4_jax.bench.serving import decode_step_us
from dsv4_jax.config.config import Config
from dsv4_jax.inference.engine import BURST
from dsv4_jax.model import Model
from dsv4_jax.planning.estimate import least_offload
from dsv4_jax.planning.job import Job
from dsv4_jax.runtime.offload import placement as offload
from dsv4_jax.runtime.offload import prefetch as streaming
from dsv4_jax.training.lora import add_lora
from dsv4_jax.training.recipe import Recipe
from dsv4_jax.training.step import TrainState, train_step


def _seconds(call: Callable[[], Any]) -> float:
    """The median of three calls, after one that compiles."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _link(model: Model) -> dict[str, Any]:
    stacks = [offload.values(layer) for layer in (*model.layers, *model.mtp) if offload.is_offloaded(layer)]
    us = wall_time(streaming.to_device, stacks[0]) if stacks else np.inf
    sizes = {"offloaded_layers": len(stacks), "host_bytes": offload.host_bytes(model)}
    return sizes | {"link_bytes_a_second": round(1e6 * _device.bytes_of(stacks[:1]) / us)}


def _peak() -> dict[str, int]:
    """Of the whole process."""
    memory = _device.default_device().memory_stats()
    return {"peak_bytes": memory["peak_bytes_in_use"]} if memory else {}


def _rates(tokens: int, seconds: float, compute: float, moved: float, link: dict[str, Any]) -> dict[str, Any]:
    floors = {"link_seconds": moved and moved / link["link_bytes_a_second"], "compute_floor_seconds": compute}
    rates = {"tokens_a_second": tokens / seconds, "floor_tokens_a_second": tokens / max(floors.values())}
    return {name: float(f"{value:.4g}") for name, value in (rates | {"seconds": seconds} | floors).items()}


def generation(config: Config, tokens: int = 8192, profile: Profile | None = None) -> dict[str, Any]:
    """One request: its prompt up to the first new token, and a step after that."""
    model = Model(config, rngs=nnx.Rngs(0))
    engine, link, prompt = engine_for(model, 1, tokens), _link(model), prompts(model, tokens)

    def prefill() -> None:
        engine.submit(prompt, 1)
        engine.run()

    moved, k = offload.host_bytes(model.layers), config.num_experts_per_tok
    first = _rates(tokens, _seconds(prefill), roofline.prefill_seconds(model, tokens), moved, link)
    first |= {"profile": profile(prefill, part="prefill")} if profile else {}
    us = decode_step_us(engine, [engine.submit(prompt, 16 * BURST, 1.0, stop_tokens=())], 8 * BURST)
    compute = roofline.decode_seconds(model, [k] * len(model.layers))
    second = _rates(1, us / 1e6, compute, moved * k / config.n_routed_experts, link)
    second |= {"profile": profile(burst_of(engine), part="decode")} if profile else {}
    return link | _peak() | {"prefill": first, "decode": second}


def lora(config: Config, tokens: int = 8192, profile: Profile | None = None) -> dict[str, Any]:
    """Steps on one row, as `dsv4 train --mode lora` takes them."""
    count = least_offload(Job(config, {}, "lora", 1, tokens), _device.free_memory())
    model = Model(config, rngs=nnx.Rngs(0), offload=count)
    link, row, losses = _link(model), prompts(model, 1, tokens), []
    state = TrainState.create(add_lora(model, rngs=nnx.Rngs(0)), Recipe(learning_rate=1e-3, warmup=0))

    def step() -> None:
        nonlocal state
        state, metrics = train_step(state, row)
        if metrics["skipped"]:  # This waits for the update, which is the last work on the device.
            raise ValueError("the loss or its gradient is not finite")
        losses.append(round(float(metrics["cross_entropy"]), 4))

    # Forward, and backward to each product's input. The experts come once for each, but the last layer's stay.
    moved = max(2 * count - 1, 0) * offload.layer_bytes(config)
    result = _rates(tokens, _seconds(step), 2 * roofline.prefill_seconds(model, tokens), moved, link)
    result |= {"profile": profile(step)} if profile else {}
    return link | _peak() | result | {"cross_entropy": losses}
