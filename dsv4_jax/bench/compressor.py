"""Workloads of the compressor."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from dsv4_jax.bench.measure import BF16_FLOPS, Workload, relative_error
from dsv4_jax.cache import kv_cache
from dsv4_jax.config.config import Config
from dsv4_jax.config.layer_spec import CSA_RATIO, attention_spec
from dsv4_jax.context.attention import AttentionContext
from dsv4_jax.layers.compressor import Compressor
from dsv4_jax.layers.spec import Spec
from dsv4_jax.quant.numerics import RELEASE
from dsv4_jax.quant.rows import Store
from dsv4_jax.runtime.cached_metadata import Requests, padded_metadata

_TOLERANCE = 4e-3  # Sums in another order move a few values to the neighbouring bfloat16 or FP8.


def prefill(tokens: int = 8192) -> Workload:
    """From x to the packed pages, at ratio 4."""
    config = Config.preset("flash").first_layers(3)
    compression = attention_spec(CSA_RATIO).compression
    assert compression is not None
    modules = {b: Compressor(Spec(config, RELEASE, b), compression, nnx.Rngs(0)) for b in ("pallas", "xla")}
    cache = kv_cache.empty(config, RELEASE, 1, tokens)
    run = padded_metadata(config, Requests(cache.lengths, jnp.array([tokens])), tokens, cache._table)
    x = jax.random.normal(jax.random.key(0), (tokens, config.hidden_size), jnp.bfloat16)

    def compress(modules: dict[str, Compressor], x: Array, *rest: Any, backend: str) -> Store:
        ctx = AttentionContext(*rest)
        modules[backend].forward(x, ctx)
        assert ctx.kv_state is not None and ctx.kv_state.compressor is not None
        return ctx.kv_state.compressor.pages

    def error(got: Store, want: Store) -> float:
        return relative_error(*(pages.take(jnp.arange(len(pages))) for pages in (got, want)))

    flops = 2 * tokens * config.hidden_size * 4 * config.head_dim
    return Workload(compress, (modules, x, run, cache._layers[2]), flops / BF16_FLOPS, _TOLERANCE, error)
