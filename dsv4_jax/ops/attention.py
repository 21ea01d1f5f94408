"""Sparse attention: one softmax over the rows that a token sees, each both key and value, and a sink."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from dsv4_jax.ops import dispatch
from dsv4_jax.ops.common import einsum, map_tokens, rms
from dsv4_jax.ops.kv_view import KVView, row_numbers
from dsv4_jax.ops.rope import Rotation, rotate
from dsv4_jax.quant.formats import FP8_ROWS
from dsv4_jax.quant.rows import Paged, slots, take, whole

Heads = Float[Array, "t heads d"]
Sink = Float32[Array, " heads"]
Result = tuple[Heads, Float32[Array, "t heads"]]


@jax.jit
def golden(q: Heads, sources: tuple[KVView, ...], sink: Sink) -> Result:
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


def reads_pages(keys: KVView) -> bool:
    """Whether the kernel reads packed rows. If each is read many times over, it is cheaper to widen all first."""
    if not isinstance(keys.rows, Paged) or keys.rows.store.format != FP8_ROWS:
        return False
    plain = keys.rows.store.plain
    return plain is not None and plain.shape[1] == 64 and len(keys.start) * keys.width <= 8 * len(keys.rows)


def unsupported_reason(q: Heads, sources: tuple[KVView, ...]) -> str | None:
    _, heads, width = q.shape
    if q.dtype != jnp.bfloat16:
        return f"the kernel takes bfloat16, not {q.dtype}"
    if width != 512 or heads > 128:
        return f"the kernel takes up to 128 heads of width 512, not {heads} of width {width}"
    rows = max(len(keys.rows.store if isinstance(keys.rows, Paged) else keys.rows) for keys in sources)
    if heads <= 32 and rows >= 2**23:  # Tokens that share a tile keep a mask in the rows' numbers.
        return f"with {heads} heads the kernel takes fewer than 2^23 rows, not {rows}"
    return None


def kernel(
    q: Heads, sources: tuple[KVView, ...], sink: Sink, rotation: Rotation | None = None, eps: float = 0
) -> Result:
    from pallas_kernels.attention.forward import sparse_attention
    from pallas_kernels.attention.rope import Angles
    from pallas_kernels.attention.sources import FP8Rows, KVSource

    def source(keys: KVView) -> KVSource:
        if not isinstance(rows := keys.rows, Paged) or not reads_pages(keys):
            return KVSource(whole(rows), keys.start, keys.count, keys.width, keys.picks)
        stored = slots(rows.table, rows.page, row_numbers(keys.start, keys.count, keys.picks, keys.width))
        return KVSource(FP8Rows(*jax.tree.leaves(rows.store)), None, keys.count, keys.width, stored)

    return sparse_attention(q, [source(keys) for keys in sources], sink, rotation and Angles(*rotation), eps)


_deterministic = jax.make_user_context(False)


def deterministic() -> contextlib.AbstractContextManager[Any]:
    """Gradients that are traced inside this have the same bits in every run, as far as the kernels go.

    Only attention's backward kernel needs it, which then sums in fixed point and is slower. XLA's own scatters need
    `XLA_FLAGS=--xla_gpu_deterministic_ops=true`.
    """
    return _deterministic(True)


def _forward(q: Heads, sources: tuple[KVView, ...], sink: Sink) -> tuple[Result, Result]:
    result = kernel(q, sources, sink)
    return result, result


def _backward(args: tuple[Heads, tuple[KVView, ...], Sink], result: Result, cotangent: Result) -> tuple[Any, ...]:
    from pallas_kernels.attention.backward import gradients
    from pallas_kernels.attention.sources import KVSource

    q, sources, sink = args
    tables, to_sources = jax.vjp(lambda sources: [whole(keys.rows) for keys in sources], sources)
    plain = [KVSource(table, k.start, k.count, k.width, k.picks) for table, k in zip(tables, sources, strict=True)]
    d_q, d_tables, d_sink = gradients(q, plain, sink, result, cotangent, _deterministic.value)
    return d_q, *to_sources(d_tables), d_sink


def attention(q: Heads, sources: tuple[KVView, ...], sink: Sink, backend: str) -> Result:
    why, gradient = unsupported_reason(q, sources), dispatch.Gradient(_forward, _backward)
    return dispatch.run("attention", backend, why, kernel, golden, q, sources, sink, gradient=gradient)


def norm_and_rope(q: Heads, rotation: Rotation, eps: float) -> Heads:
    return rotate(rms(q, eps).astype(q.dtype), rotation)


def _in_turn(q: Heads, sources: tuple[KVView, ...], sink: Sink, rotation: Rotation, eps: float, backend: str) -> Result:
    o, total = attention(norm_and_rope(q, rotation, eps), sources, sink, backend)
    # The rows served as values too, so the output carries their rotation. Make it relative again.
    return rotate(o, rotation.inverse()), total


_RELATIVE_GOLDEN = functools.partial(_in_turn, backend="xla")
_RELATIVE_GRADIENT = dispatch.Gradient(
    lambda *args, eps: jax.vjp(functools.partial(_in_turn, eps=eps, backend="pallas"), *args),
    lambda args, pull, cotangent, eps: pull(cotangent),
)


def rope_attention(
    q: Heads, sources: tuple[KVView, ...], sink: Sink, rotation: Rotation, eps: float, backend: str
) -> Result:
    """Attention of the `positioned` queries, with its output turned back. Without a gradient, that is one kernel."""
    args, why = (q, sources, sink, rotation), unsupported_reason(q, sources)
    if rotation.cos.shape[1] != 32:
        return _in_turn(*args, eps, backend)
    return dispatch.run(
        "attention", backend, why, kernel, _RELATIVE_GOLDEN, *args, gradient=_RELATIVE_GRADIENT, eps=eps
    )
