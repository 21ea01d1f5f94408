"""A checkpoint in numbers, with no weight read."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax

from dsv4_jax import _device
from dsv4_jax.cache import kv_cache
from dsv4_jax.checkpoint import names, shards
from dsv4_jax.checkpoint.load import saved_numerics, was_saved_with_frozen_experts
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.checkpoint.survey import Survey
from dsv4_jax.config.config import Config
from dsv4_jax.model import Model, abstract, explain
from dsv4_jax.ops.dispatch import Choice
from dsv4_jax.runtime.model_spec import make_spec

_DECODE_REQUESTS = 16
_PREFILL_TOKENS = 4096


@dataclasses.dataclass
class Size:
    parameters: int = 0
    bytes: int = 0

    def add(self, other: "Size") -> None:
        self.parameters += other.parameters
        self.bytes += other.bytes


@dataclasses.dataclass(frozen=True)
class LayerSummary:
    name: str
    ratio: int
    routing: str
    """Either "hash" or "score"."""
    parameters: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class CacheCost:
    """The KV cache grows with each token, and has a fixed part for each request."""

    bytes_a_token: float
    bytes_a_request: int


@dataclasses.dataclass(frozen=True)
class Summary:
    """The fields, here and in what they hold, are the keys of `dsv4 inspect --json`."""

    parameters: int
    bytes: int
    active_parameters: int
    """Those that one token uses, without the embedding and the MTP layer."""
    numerics: str
    """What `load` takes by default."""
    layers: list[LayerSummary]
    formats: dict[str, Size]
    cache: CacheCost
    kernels: dict[str, list[Choice]]
    """What each op takes on this machine, in "decode" and in "prefill"."""


class _Stored(NamedTuple):
    """How a checkpoint holds one variable."""

    dtype: str
    bytes: int


def summarize_checkpoint(source: Source) -> Summary:
    """Describes a checkpoint from its headers, as `load` would give it by default."""
    frozen_experts = was_saved_with_frozen_experts(source)
    survey = Survey(source, make_spec(source.config(), saved_numerics(source), "auto", None, frozen_experts, None))
    stored = {
        path: _Stored(stack[0].dtype, sum(entry.size for entry in stack)) for path, stack in survey.entries.items()
    }
    return _summarize(survey.model, stored)


def summarize_config(config: Config) -> Summary:
    """Describes the release that a config would have."""
    stored = {}
    for path, tensor in names.release_layout(config).tensors.items():
        if path not in names.UNUSED:
            size = len(tensor.names) * math.prod(tensor.shape) * tensor.dtype.itemsize
            stored[path] = _Stored(shards.DTYPE_NAMES[tensor.dtype], size)
    return _summarize(abstract(make_spec(config, "release", "auto", None, False, None)), stored)


def _summarize(model: Model, stored: Mapping[names.Path, _Stored]) -> Summary:
    released = names.release_layout(model.config).tensors
    total = Size()
    active = 0
    by_format: dict[str, Size] = {}
    by_layer: dict[names.Path, Size] = {}
    for path, (dtype, stored_bytes) in stored.items():
        tensor = released[path]
        size = Size(_parameters(path, tensor), stored_bytes)
        is_packed = tensor.format is not None and names.scale_path(path) in stored
        total.add(size)
        active += round(size.parameters * _active_share(path, model.config))
        by_format.setdefault(str(tensor.format) if is_packed else dtype, Size()).add(size)
        by_layer.setdefault(path[:2], Size()).add(size)

    layers = []
    for kind, blocks in (("layers", model.layers), ("mtp", model.mtp)):
        for i, block in enumerate(blocks):
            size = by_layer[kind, i]
            routing = "hash" if (kind, i, "ffn", "gate", "tid2eid") in stored else "score"
            layers.append(LayerSummary(f"{kind}.{i}", block.attn.ratio, routing, size.parameters, size.bytes))
    return Summary(
        parameters=total.parameters,
        bytes=total.bytes,
        active_parameters=active,
        numerics=model.spec.numerics.name,
        layers=layers,
        formats=by_format,
        cache=_cache_cost(model),
        kernels=_kernel_choices(model),
    )


def _parameters(path: names.Path, tensor: names.ReleasedTensor) -> int:
    """The number of weights in a variable. Scales, hash tables and unused copies count for none."""
    is_scale = tensor.format is not None and path[-1] == "scale"
    if is_scale or path[-1] == "tid2eid" or path in names.UNUSED:
        return 0
    return len(tensor.names) * math.prod(tensor.unpacked_shape)


def _active_share(path: names.Path, config: Config) -> float:
    """The share of a variable that one token's forward pass multiplies by."""
    if path[0] in ("embed", "mtp"):
        return 0
    return config.num_experts_per_tok / config.n_routed_experts if names.is_stack(path) else 1


def _cache_cost(model: Model) -> CacheCost:
    def cache_bytes(pages: int) -> int:
        empty = jax.eval_shape(lambda: kv_cache.empty(model.config, model.spec.numerics, 1, pages * kv_cache.PAGE))
        return _device.bytes_of(empty._layers)

    one_page = cache_bytes(1)
    each_page = cache_bytes(2) - one_page
    return CacheCost(bytes_a_token=each_page / kv_cache.PAGE, bytes_a_request=one_page - each_page)


def _kernel_choices(model: Model) -> dict[str, list[Choice]]:
    length = min(_PREFILL_TOKENS, model.config.max_position_embeddings)
    return {
        "decode": explain(model, batch=_DECODE_REQUESTS, length=1, max_len=length),
        "prefill": explain(model, batch=1, length=length, max_len=length),
    }
