"""The bytes that a job needs on each device.

What stays there is counted from its shapes. What a step needs besides is a formula, which tests/cli/test_plan.py
holds against the compiler's figures.
"""

import math

from dsv4_jax import _device
from dsv4_jax.cache.kv_cache import PAGE
from dsv4_jax.model import Model
from dsv4_jax.ops.indexer import SCORE_BYTES
from dsv4_jax.parallel.mesh import CONTEXT, DATA, EXPERT, ROWS, TENSOR, TOKENS, bytes_each, size_of
from dsv4_jax.planning.job import Job
from dsv4_jax.runtime.offload import placement as offload


def estimate(job: Job) -> dict[str, int]:
    model = job.model()
    parts = {"weights": bytes_each(model, job.axes)}
    if job.mode == "generate":
        parts |= {"cache": _device.bytes_of(job.cache(model)), "step": _generating(job, model)}
    else:
        state = job.state(model)
        parts["optimizer"] = bytes_each((state._masters, state._optimizers), job.axes)
        parts["step"] = _training(job, model, bytes_each(state._masters, job.axes))
    if job.offload:
        parts["weights"] -= host_bytes(job)
        parts["step"] += host_bytes(job) // job.offload * min(job.offload, offload.ON_THEIR_WAY)
    return parts


def host_bytes(job: Job) -> int:
    return job.offload * offload.layer_bytes(job.config)


def least_offload(job: Job, memory: float) -> int:
    """With which a job that has none fits in `memory`. 0 if it fits as it is, or if none would help."""
    if job.devices > 1 or not offload.possible(job.spec()) or (excess := sum(estimate(job).values()) - memory) <= 0:
        return 0
    count = math.ceil(excess / offload.layer_bytes(job.config)) + offload.ON_THEIR_WAY
    return count * (count <= len(job.config.compress_ratios))


def _gathered(job: Job, model: Model) -> int:
    """The largest layer, if the data axis splits it."""
    return max(bytes_each(layer, job.axes | {DATA: 1}) for layer in model.layers) * (job.axes[DATA] > 1)


def _queries(job: Job) -> int:
    """Bytes a token."""
    return 2 * job.config.num_attention_heads * job.config.head_dim // job.axes[TENSOR]


def _pairs(job: Job) -> int:
    """Bytes of one row for each expert of each token that visits a device, for each token of its own."""
    return 2 * job.config.hidden_size * job.config.num_experts_per_tok * job.axes[EXPERT]


def _generating(job: Job, model: Model) -> int:
    tokens = (job.engine.chunk + job.batch) / size_of(job.axes, TOKENS)
    logits = 4 * (job.batch + job.engine.prompts) * job.config.vocab_size
    widened = 2 * job.engine.prompt_pages * PAGE // 4 * job.config.head_dim
    attending = 5 * tokens * _queries(job) + widened + min(tokens * job.length / 2, SCORE_BYTES)
    return round(max(attending, 3 * tokens * _pairs(job)) + logits + _gathered(job, model))


def _training(job: Job, model: Model, masters: int) -> int:
    c, rows = job.config, -(-job.batch // job.accumulation // size_of(job.axes, ROWS))
    tokens = rows * -(-job.length // job.axes[CONTEXT])
    ends = 3 * (1 + c.num_nextn_predict_layers)  # Each loss keeps about as much as three layers.
    kept = 2 * (c.hc_mult + 1) * c.hidden_size * (len(c.compress_ratios) + ends)  # Each layer's input.
    gradients = masters // 2 + masters * (job.accumulation > 1)  # In bfloat16, and their sum in float32.
    return round(tokens * (kept + 10 * _queries(job) + 3 * _pairs(job)) + gradients + _gathered(job, model))
