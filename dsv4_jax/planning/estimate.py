"""The bytes that a job needs on each device.

What stays there, the weights and the cache or the optimizer, is counted from its shapes. What a step needs besides is a
formula whose factors were fitted to the compiler's figures. tests/cli/test_plan.py holds the two together.
"""

import math

from dsv4_jax import _device
from dsv4_jax.cache.kv_cache import PAGE
from dsv4_jax.config.layer_spec import layer_specs
from dsv4_jax.context.expert_exchange import slots_per_peer
from dsv4_jax.context.experts import MOST_GATHERED_TOKENS
from dsv4_jax.ops.indexer import SCORE_BYTES
from dsv4_jax.ops.moe import Experts
from dsv4_jax.parallel.mesh import CONTEXT, DATA, EXPERT, ROWS, TENSOR, size_of
from dsv4_jax.planning.job import Job
from dsv4_jax.planning.shapes import Shapes
from dsv4_jax.runtime.offload import placement

_BFLOAT16_BYTES = 2
_FLOAT32_BYTES = 4
_INT32_BYTES = 4

# The fitted factors: how many arrays of a kind are alive at the peak of a step.
_QUERY_COPIES_TO_GENERATE = 5
_QUERY_COPIES_TO_TRAIN = 7
_EXPERT_ROW_COPIES = 3
_LAYER_INPUTS_PER_LOSS = 3
_COMPRESSED_ROW_COPIES = 6


def estimate(job: Job, shapes: Shapes | None = None) -> dict[str, int]:
    """Returns the bytes on each device: `weights`, then `cache` or `optimizer`, and `step`.

    Args:
        job: What is asked about.
        shapes: The job's, if they are at hand.
    """
    shapes = shapes or Shapes.of(job)
    parts = {"weights": shapes.weights.bytes_per_device(job.axes)}
    if job.mode == "generate":
        parts["cache"] = _device.bytes_of(job.cache(shapes.model))  # One home's.
        parts["step"] = _generation_step_bytes(job)
    else:
        parts["optimizer"] = shapes.masters.bytes_per_device(job.axes) + shapes.optimizer.bytes_per_device(job.axes)
        parts["step"] = _activation_bytes(job) + _gradient_bytes(job, shapes)
    parts["weights"] -= host_bytes(job)
    parts["step"] += placement.in_flight_bytes(job.config, job.offload)
    if job.axes[DATA] > 1:  # That axis splits the weights, so a device gathers one layer at a time.
        parts["step"] += max(layer.bytes_per_device(job.axes | {DATA: 1}) for layer in shapes.layers)
    return parts


def host_bytes(job: Job) -> int:
    """Returns the bytes of the experts that the job keeps in host memory."""
    return job.offload * placement.layer_bytes(job.config)


def offloaded_input_bytes(job: Job) -> int:
    """Returns the bytes of the layers' inputs that each device keeps in host memory."""
    return _training_tokens(job) * _trained_layers(job) * _layer_input_bytes(job) if job.offload_inputs else 0


def least_offload(job: Job, memory: float) -> int:
    """Finds how many layers' experts must go to the host.

    Args:
        job: A job that offloads none.
        memory: The bytes that it may take on the device.

    Returns:
        The least number with which it fits. That is 0 if it fits as it is, and also if no number would help.
    """
    if job.devices > 1 or not placement.can_offload(job.spec()):
        return 0
    excess = sum(estimate(job).values()) - memory
    if excess <= 0:
        return 0
    layers = math.ceil(excess / placement.layer_bytes(job.config)) + placement.LAYERS_IN_FLIGHT
    return layers if layers <= len(job.config.compress_ratios) else 0


def _generation_step_bytes(job: Job) -> int:
    """In the largest step, each home has a full chunk beside all its decodes. It peaks in attention or the MoE."""
    config = job.config
    sizes = job.engine
    tokens = (sizes.chunk + sizes.requests) / job.axes[CONTEXT]

    dequantized_pages = 0.0
    index_scores = 0.0
    for layer in layer_specs(config):
        ratio = layer.attention.ratio
        if ratio:
            rows = sizes.prompt_pages * PAGE // ratio
            dequantized_pages = max(dequantized_pages, _BFLOAT16_BYTES * rows * config.head_dim)
        if layer.attention.has_indexer:
            index_scores = min(_BFLOAT16_BYTES * tokens * job.length / ratio, SCORE_BYTES)
    attention = _QUERY_COPIES_TO_GENERATE * tokens * _query_bytes_per_token(job) + dequantized_pages + index_scores
    moe = _moe_bytes(job, math.ceil(tokens))
    logits = _FLOAT32_BYTES * (sizes.requests + sizes.prompts) * config.vocab_size
    return round(max(attention, moe) + logits)


def _activation_bytes(job: Job) -> int:
    """With remat, each layer's input and picks are kept, and one layer's intermediates are alive at a time."""
    config = job.config
    tokens = _training_tokens(job)
    losses = 1 + _trained_layers(job) - config.num_hidden_layers
    inputs = _LAYER_INPUTS_PER_LOSS * losses
    inputs += -1 if job.offload_inputs else _trained_layers(job)  # Fitted, as the factor is.
    indexed = [layer.attention for layer in layer_specs(config) if layer.attention.has_indexer]
    kept = inputs * _layer_input_bytes(job) + len(indexed) * _INT32_BYTES * config.index_topk
    attention = _QUERY_COPIES_TO_TRAIN * _query_bytes_per_token(job)

    # A device has all compressed rows of the sequences that it shares with others, and their gradients.
    others_rows = max((tokens * (job.axes[CONTEXT] - 1) // each.ratio for each in indexed), default=0)
    compressed = _COMPRESSED_ROW_COPIES * others_rows * _BFLOAT16_BYTES * config.head_dim
    if _takes_rounds(job, tokens):  # They keep nothing, so their buffers are free again by attention's turn.
        return tokens * kept + max(tokens * attention + compressed, _moe_bytes(job, tokens))
    return tokens * (kept + attention) + compressed + _moe_bytes(job, tokens)


def _gradient_bytes(job: Job, shapes: Shapes) -> int:
    """The gradients, and in `qat` the packed experts."""
    master_bytes = shapes.masters.bytes_per_device(job.axes)
    total = master_bytes // 2  # In bfloat16.
    if job.accumulation > 1:
        total += master_bytes  # Their sum, in float32.
    if not shapes.trains_experts:
        return total

    config = job.config
    devices = _expert_devices(job)
    if job.mode == "qat":
        total += _trained_layers(job) * placement.layer_bytes(config) // (devices * job.axes[DATA])
    if _takes_rounds(job, _training_tokens(job)):  # One layer's are summed over the rounds.
        weights = len(Experts._fields) * config.n_routed_experts * config.hidden_size * config.moe_intermediate_size
        total += _FLOAT32_BYTES * weights // devices
    return total


def _training_tokens(job: Job) -> int:
    """Those that a device has at a time."""
    rows = math.ceil(job.batch / job.accumulation / size_of(job.axes, ROWS))
    return rows * math.ceil(job.length / job.axes[CONTEXT])


def _trained_layers(job: Job) -> int:
    config = job.config
    return config.num_hidden_layers + (config.num_nextn_predict_layers if config._has_mtp else 0)


def _layer_input_bytes(job: Job) -> int:
    """A token's streams, and a pending output."""
    return _BFLOAT16_BYTES * (job.config.hc_mult + 1) * job.config.hidden_size


def _query_bytes_per_token(job: Job) -> int:
    return _BFLOAT16_BYTES * job.config.num_attention_heads * job.config.head_dim // job.axes[TENSOR]


def _expert_devices(job: Job) -> int:
    """How many devices share out a layer's routed experts."""
    with_context = size_of(job.axes, (EXPERT, CONTEXT, TENSOR))
    return size_of(job.axes, (EXPERT, TENSOR)) if job.config.n_routed_experts % with_context else with_context


def _takes_rounds(job: Job, tokens: int) -> bool:
    """Whether so many tokens of each device go to their experts by all-to-all."""
    devices = _expert_devices(job)
    return devices > 1 and tokens * devices // job.axes[TENSOR] > MOST_GATHERED_TOKENS


def _moe_bytes(job: Job, tokens: int) -> int:
    """The experts have rows for the pairs of all gathered tokens, or of a round. The latter's results wait at home."""
    devices = _expert_devices(job)
    pairs = tokens * job.config.num_experts_per_tok // job.axes[TENSOR]
    if _takes_rounds(job, tokens):
        rows = _EXPERT_ROW_COPIES * devices * slots_per_peer(pairs, devices) + pairs
    else:
        rows = _EXPERT_ROW_COPIES * devices * pairs
    return rows * _BFLOAT16_BYTES * job.config.hidden_size
