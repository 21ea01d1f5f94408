"""Which ops give a token other bits when its batch changes."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsv4_jax.model import Model
from dsv4_jax.ops import attention, indexer
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.ops.mhc import Residual
from dsv4_jax.quant.formats import fake_quantize
from dsv4_jax.quant.rows import Paged, Store

_SIZES, _WATCHED, _ROWS = (8, 256, 4096), 4, 4096


def neighbours(model: Model) -> dict[str, str]:
    """A few tokens keep their inputs, while the others change: first in content, and then in number."""
    c, spec, layer, keys = model.config, model.spec, model.layers[-1], map(jax.random.key, itertools.count())

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), (_SIZES[-1], *shape), spec.numerics.dtype)

    def paged(width: int, *format: Any) -> Paged:
        return Paged(Store.of(normal(width)[:_ROWS], *format), jnp.arange(_ROWS // 32), 32)

    def seeing(rows: Paged, count: Array, width: int) -> KVView:
        return KVView(rows, jnp.zeros_like(count), count % width, width)

    def attend(rows: Paged, q: Array, count: Array) -> Array:
        return attention.attention(q, (seeing(rows, count, 640),), jnp.zeros(q.shape[1]), spec.backend)[0]

    def index(rows: Paged, q: Array, weights: Array, count: Array) -> Array:
        format = spec.numerics.index
        return indexer.select(fake_quantize(q, format), weights, seeing(rows, count, _ROWS), 512, format, spec.backend)

    x, count = normal(c.hidden_size), jax.random.randint(next(keys), _SIZES[-1:], 0, _ROWS)
    routing, heads = layer.ffn.gate(x, count % c.vocab_size), (c.num_attention_heads, c.head_dim)
    index_inputs = normal(c.index_n_heads, c.index_head_dim), normal(c.index_n_heads), count
    ops = {
        "attention": (attend, paged(c.head_dim, spec.numerics.rows, c.qk_rope_head_dim), normal(*heads), count),
        "indexer": (index, paged(c.index_head_dim, spec.numerics.index), *index_inputs),
        "moe": (type(layer.ffn.experts).__call__, layer.ffn.experts, x, routing),
        "linear": (lambda m, x: m(x), layer.attn.wq_a, x),
        "grouped_linear": (lambda m, o: m.grouped(o.reshape(len(o), c.o_groups, -1)), layer.attn.wo_a, normal(*heads)),
        "hyper": (lambda m, s: m.hc_ffn.step(Residual(s), m.ffn_norm)[1:], layer, normal(c.hc_mult, c.hidden_size)),
        "XLA's matmuls": (lambda m, x: m._logits(x), layer.ffn.gate, x),
    }
    return {name: _depends_on(*op) for name, op in ops.items()}


def _depends_on(op: Callable[..., Any], shared: Any, *args: Any) -> str:
    op = jax.jit(op)

    def bits(size: int, others: int = _WATCHED) -> list[bytes]:
        tokens = np.r_[:_WATCHED, others : others + size - _WATCHED] % _SIZES[-1]
        result = op(shared, *jax.tree.map(lambda x: x[tokens], args))
        return [np.asarray(x[:_WATCHED]).tobytes() for x in jax.tree.leaves(result)]

    first = [bits(size) for size in _SIZES]
    if first != [bits(size, 1001) for size in _SIZES]:
        return "the other tokens"
    return "nothing" if all(own == first[0] for own in first) else "the number of tokens"
