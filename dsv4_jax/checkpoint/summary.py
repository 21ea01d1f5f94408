"""A checkpoint in numbers, with no weight read."""

import collections
import dataclasses
import math
from typing import Any

import jax

from dsv4_jax import _device
from dsv4_jax.cache import kv_cache
from dsv4_jax.checkpoint import names, shards
from dsv4_jax.checkpoint.source import Source
from dsv4_jax.checkpoint.survey import Survey
from dsv4_jax.config.config import Config
from dsv4_jax.model import Model, abstract, explain, make_spec

_STEPS = {"decode": (16, 1), "prefill": (1, 4096)}


def summary(source: Source | Config) -> dict[str, Any]:
    """Of a config, it describes the checkpoint that `save` would write."""
    whole = source if isinstance(source, Config) else source.config()
    spec = make_spec(whole, "release", "auto", None, False, None)
    if isinstance(source, Config):
        model, layout = abstract(spec), names.layout(whole)
        sizes = {
            p: len(x.names) * math.prod(x.shape) * x.dtype.itemsize for p, x in layout.items() if p not in names.UNUSED
        }
    else:
        survey = Survey.of(source, whole, spec)
        model, layout = survey.model, survey.layout
        sizes = {path: sum(entry.size for entry in stack) for path, stack in survey.entries(source).items()}

    total, c = collections.Counter[str](), model.config
    formats, parts = (collections.defaultdict(collections.Counter[str]) for _ in range(2))
    for path, size in sizes.items():
        stored, linear = layout[path], names.linear_of(model, path)
        values = len(stored.names) * math.prod(stored.shape) * (8 // linear.format.bits if linear else 1)
        counts = not (path[-1] == "tid2eid" or path in names.UNUSED or (linear and path[-1] == "scale"))
        own = {"parameters": values * counts, "bytes": size}
        formats[str(linear.format) if linear else shards.SPELLED[stored.dtype]].update(own)
        parts[path[:2] if path[0] in ("layers", "mtp") else None].update(own)
        share = c.num_experts_per_tok / c.n_routed_experts if names.is_stack(path) else path[0] != "embed"
        total.update(own, active_parameters=round(own["parameters"] * share * (path[0] != "mtp")))

    blocks = {("layers", i): layer for i, layer in enumerate(model.layers)}
    blocks |= {("mtp", i): layer for i, layer in enumerate(model.mtp)}
    layers = [
        {"name": f"{kind}.{i}", "ratio": layer.attn.ratio, "routing": "hash" if layer.ffn.gate.hashed else "score"}
        | parts[kind, i]
        for (kind, i), layer in blocks.items()
    ]
    return {**total, "layers": layers, "formats": dict(formats), "cache": _cache(model), "kernels": _kernels(model)}


def _cache(model: Model) -> dict[str, float]:
    def size(pages: int) -> int:
        empty = jax.eval_shape(lambda: kv_cache.empty(model.config, model.spec.numerics, 1, pages * kv_cache.PAGE))
        return _device.bytes_of(empty._layers)

    return {"bytes_a_token": (size(2) - size(1)) / kv_cache.PAGE, "bytes_a_request": 2 * size(1) - size(2)}


def _kernels(model: Model) -> dict[str, list[dict[str, str]]]:
    """For 16 requests that decode, and for a chunk of 4096 tokens."""
    most = model.config.max_position_embeddings
    return {
        step: [dataclasses.asdict(choice) for choice in explain(model, batch, min(length, most), min(4096, most))]
        for step, (batch, length) in _STEPS.items()
    }
