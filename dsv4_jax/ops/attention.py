"""Sparse attention: one softmax over the rows that a token sees, each both key and value, and a sink."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from dsv4_jax.formats.rows import Paged, take
from dsv4_jax.ops import dispatch
from dsv4_jax.ops.common import einsum, map_tokens
from dsv4_jax.ops.keys import Keys, row_numbers

Heads = Float[Array, "t heads d"]
Sink = Float32[Array, " heads"]
Result = tuple[Heads, Float32[Array, "t heads"]]


@jax.jit
def golden(q: Heads, sources: tuple[Keys, ...], sink: Sink) -> Result:
    """The output, and the log of the softmax's denominator. The sink is a logit with no value."""

    def attend(q: Array, token: list[tuple[Array, Array, Array | None]]) -> Result:
        numbers = [row_numbers(*own, keys.width) for keys, own in zip(sources, token, strict=True)]
        rows = jnp.concatenate([take(keys.rows, own) for keys, own in zip(sources, numbers, strict=True)])
        logits = einsum("hd,kd->hk", q, rows) * q.shape[1] ** -0.5
        logits = jnp.where(jnp.concatenate(numbers) >= 0, logits, -jnp.inf)
        total = jax.nn.logsumexp(jnp.concatenate([logits, sink[:, None]], axis=1), axis=1)
        weights = jnp.exp(logits - total[:, None])
        return einsum("hk,kd->hd", weights.astype(q.dtype), rows).astype(q.dtype), total

    values = sum(keys.width for keys in sources) * q.shape[2]
    return map_tokens(attend, values, q, [(keys.start, keys.count, keys.picks) for keys in sources])


def obstacle(q: Heads) -> str | None:
    _, heads, width = q.shape
    if q.dtype != jnp.bfloat16:
        return f"the kernel takes bfloat16, not {q.dtype}"
    if width != 512 or heads > 128:
        return f"the kernel takes up to 128 heads of width 512, not {heads} of width {width}"
    return None


def _plain(keys: Keys) -> Keys:
    """The same keys in a bfloat16 table: all the pages, or the rows of each token if those are fewer."""
    tokens = len(keys.start)
    if not isinstance(keys.rows, Paged):
        return keys
    if len(keys.rows) <= tokens * keys.width:
        rows = take(keys.rows, jnp.arange(len(keys.rows)))
        return Keys(rows, keys.start, keys.count, keys.width, keys.picks)
    numbers = row_numbers(keys.start, keys.count, keys.picks, keys.width)
    picks = None if keys.picks is None else jnp.where(numbers >= 0, jnp.arange(keys.width), -1)
    return Keys(take(keys.rows, numbers.ravel()), jnp.arange(tokens) * keys.width, keys.count, keys.width, picks)


def kernel(q: Heads, sources: tuple[Keys, ...], sink: Sink) -> Result:
    from pallas_kernels import attention

    tables = [attention.Source(k.rows, k.start, k.count, k.width, k.picks) for k in map(_plain, sources)]
    return attention.sparse_attention(q, tables, sink)


def attention(q: Heads, sources: tuple[Keys, ...], sink: Sink, backend: str) -> Result:
    return dispatch.run("attention", backend, obstacle(q), kernel, golden, q, sources, sink)
