"""Sparse attention with a sink: the core of both CSA and HCA.

    logit[h, s] = q[h] · kv[s] / √d
    lse[h] = log(exp(sink[h]) + Σₛ exp(logit[h, s]))
    out[h] = Σₛ exp(logit[h, s] - lse[h]) · kv[s]

All heads share one row kv[s], which is both key and value. s runs over the rows that a token sees in each source: its
sliding window, and the compressed rows, of which CSA takes the indexer's picks and HCA takes all. The sink is a logit
with no value, so a head can attend to nothing.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int, PyTree

from dsv4_jax.ops import dispatch
from dsv4_jax.ops.common import einsum, map_tokens, rms
from dsv4_jax.ops.invariance import by_token, isolated, with_gradient_of
from dsv4_jax.ops.kv_view import KVView, fold_blocks, row_numbers
from dsv4_jax.ops.rope import Rotation, rotate
from dsv4_jax.quant.formats import FP8_ROWS
from dsv4_jax.quant.rows import Paged, slots, take, whole

Heads = Float[Array, "t heads d"]
Sink = Float32[Array, " heads"]
Result = tuple[Heads, Float32[Array, "t heads"]]
"""`out` and `lse`."""

_KERNEL_HEAD_DIM = 512
_KERNEL_ROTARY_DIMS = 64
_KERNEL_MOST_HEADS = 128


# The golden.


class _Visible(NamedTuple):
    """A `KVView`'s `start`, `count` and `picks`, which have a value for each token."""

    start: Int[Array, "..."]
    length: Int[Array, "..."]
    picks: Int[Array, "... width"] | None


@functools.partial(jax.jit, static_argnames="invariant")
def golden(q: Heads, sources: tuple[KVView, ...], sink: Sink, invariant: bool = False) -> Result:
    """Returns `out` and `lse`, by the equations at the top of this file."""
    if invariant:
        return with_gradient_of(golden, _block_by_block, q, sources, sink)
    head_dim = q.shape[2]

    def attend(q: Float[Array, "heads d"], visible: list[_Visible]) -> tuple[Array, Array]:
        numbers = [row_numbers(*seen, source.width) for source, seen in zip(sources, visible, strict=True)]
        kv = jnp.concatenate([take(source.rows, index) for source, index in zip(sources, numbers, strict=True)])
        logits = einsum("hd,kd->hk", q, kv) * head_dim**-0.5
        logits = jnp.where(jnp.concatenate(numbers) >= 0, logits, -jnp.inf)
        lse = jax.nn.logsumexp(jnp.concatenate([logits, sink[:, None]], axis=1), axis=1)
        probabilities = jnp.exp(logits - lse[:, None])
        return einsum("hk,kd->hd", probabilities.astype(q.dtype), kv).astype(q.dtype), lse

    values_per_token = sum(source.width for source in sources) * head_dim
    visible = [_Visible(source.start, source.count, source.picks) for source in sources]
    return map_tokens(attend, values_per_token, q, visible)


class _OnlineSoftmax(NamedTuple):
    row_max: Float32[Array, " heads"]
    row_sum: Float32[Array, " heads"]
    out: Float32[Array, "heads d"]
    """It is not yet divided by `row_sum`."""

    def add(self, q: Float[Array, "heads d"], kv: Float[Array, "n d"], is_seen: Bool[Array, " n"]) -> "_OnlineSoftmax":
        logits = jnp.where(is_seen, einsum("hd,kd->hk", q, kv) * q.shape[1] ** -0.5, -jnp.inf)
        row_max = jnp.maximum(self.row_max, logits.max(axis=1))
        rescale = jnp.exp(self.row_max - row_max)
        weights = jnp.exp(logits - row_max[:, None])
        out = self.out * rescale[:, None] + einsum("hk,kd->hd", weights.astype(q.dtype), kv)
        return _OnlineSoftmax(row_max, self.row_sum * rescale + weights.sum(axis=1), out)

    def result(self) -> tuple[Float32[Array, "heads d"], Float32[Array, " heads"]]:
        return self.out / self.row_sum[:, None], self.row_max + jnp.log(self.row_sum)


def _block_by_block(q: Heads, sources: tuple[KVView, ...], sink: Sink) -> Result:
    """The batch-invariant golden. As in the kernel, a token takes its rows in blocks, whatever a source's `width`."""

    def attend(token: Int[Array, ""]) -> tuple[Array, Array]:
        def add_block(softmax: _OnlineSoftmax, _first: Array, kv: Array, is_seen: Array) -> _OnlineSoftmax:
            return isolated(_OnlineSoftmax.add, softmax, q[token], kv, is_seen)

        softmax = _OnlineSoftmax(jnp.maximum(sink, -1e30), jnp.ones_like(sink), jnp.zeros(q.shape[1:], jnp.float32))
        for source in sources:
            softmax = fold_blocks(source, token, add_block, softmax)
        out, lse = isolated(_OnlineSoftmax.result, softmax)
        return out.astype(q.dtype), lse

    return lax.map(attend, jnp.arange(len(q)))


def norm_and_rope(q: Heads, rotation: Rotation, eps: float) -> Heads:
    """Returns the queries after an RMSNorm of each head, which has no weight, and RoPE."""
    return rotate(rms(q, eps).astype(q.dtype), rotation)


# The dispatch rule.


def unsupported_reason(q: Heads, sources: tuple[KVView, ...], sink: Sink) -> str | None:
    """Returns why the kernel cannot take these arguments, or None if it can."""
    tables = [source.rows for source in sources]
    if reason := (
        dispatch.unsupported_dtype(jnp.bfloat16, q)
        or dispatch.unsupported_dtype(jnp.bfloat16, *tables, what="rows")
        or dispatch.unsupported_dtype(jnp.float32, sink, what="a sink")
    ):
        return reason
    _, heads, head_dim = q.shape
    if head_dim != _KERNEL_HEAD_DIM or heads > _KERNEL_MOST_HEADS:
        return (
            f"the kernel takes up to {_KERNEL_MOST_HEADS} heads of width {_KERNEL_HEAD_DIM}, "
            f"not {heads} of width {head_dim}"
        )
    rows = max(len(table.store if isinstance(table, Paged) else table) for table in tables)
    if heads <= 32 and rows >= 2**23:  # Tokens then share a tile, and keep a mask in the low bits of the rows' numbers.
        return f"with {heads} heads the kernel takes fewer than 2^23 rows, not {rows}"
    return None


def reads_pages(source: KVView) -> bool:
    """Returns whether the kernel reads the FP8 pages themselves, and not a dequantized copy."""
    if not isinstance(source.rows, Paged) or source.rows.store.format != FP8_ROWS:
        return False
    rotary = source.rows.store.plain
    return rotary is not None and rotary.shape[1] == _KERNEL_ROTARY_DIMS and source.is_best_read_packed


# The kernel.


def kernel(
    q: Heads,
    sources: tuple[KVView, ...],
    sink: Sink,
    rotation: Rotation | None = None,
    eps: float = 0,
    invariant: bool = False,
) -> Result:
    """Returns what `golden` does; or, given a `rotation`, what `rope_attention` does."""
    from pallas_kernels.attention.forward import sparse_attention
    from pallas_kernels.attention.rope import Angles
    from pallas_kernels.attention.sources import FP8Rows, KVSource

    def for_kernel(source: KVView) -> KVSource:
        rows = source.rows
        if not isinstance(rows, Paged) or not reads_pages(source):
            return KVSource(whole(rows), source.start, source.count, source.width, source.picks)
        # The kernel stops at `count` by itself. Masking by it here would make this wait for the picks to be counted.
        numbers = row_numbers(source.start, jnp.full_like(source.count, source.width), source.picks, source.width)
        in_store = slots(rows.table, rows.page, numbers)
        return KVSource(FP8Rows(*jax.tree.leaves(rows.store)), None, source.count, source.width, in_store)

    angles = None if rotation is None else Angles(rotation.cos, rotation.sin)
    return sparse_attention(q, [for_kernel(source) for source in sources], sink, angles, eps, invariant)


# Its VJP.

_deterministic = jax.make_user_context(False)


def deterministic() -> contextlib.AbstractContextManager[Any]:
    """Makes the gradients that are traced inside it have the same bits in every run, as far as the kernels go.

    The backward kernels of attention and of the indexer's loss then sum in fixed point, and are slower. XLA's own
    scatters need `XLA_FLAGS=--xla_gpu_deterministic_ops=true`.

    Returns:
        A context manager.

    Example:
        >>> with dsv4.deterministic():
        ...     state, metrics = dsv4.train_step(state, tokens)
    """
    return _deterministic(True)


def is_deterministic() -> bool:
    """Returns whether this is traced inside `deterministic`."""
    return _deterministic.value


def _forward(*args: PyTree, eps: float = 0, invariant: bool = False) -> tuple[Result, Result]:
    result = kernel(*args, eps=eps, invariant=invariant)
    return result, result


def _backward(
    args: tuple[PyTree, ...], result: Result, cotangent: Result, eps: float = 0, invariant: bool = False
) -> tuple[PyTree, ...]:
    """`args` are those of `kernel`. A rotation among them depends only on positions, and gets no gradient."""
    from pallas_kernels.attention.backward import gradients
    from pallas_kernels.attention.rope import Angles
    from pallas_kernels.attention.sources import KVSource

    q, sources, sink, *rotation = args
    angles = Angles(*rotation[0]) if rotation else None
    tables, tables_pullback = jax.vjp(lambda sources: [whole(source.rows) for source in sources], sources)
    plain_sources = [
        KVSource(table, source.start, source.count, source.width, source.picks)
        for table, source in zip(tables, sources, strict=True)
    ]
    d_q, d_tables, d_sink = gradients(q, plain_sources, sink, result, cotangent, is_deterministic(), angles, eps)
    (d_sources,) = tables_pullback(d_tables)
    return d_q, d_sources, d_sink, *(None for _ in rotation)


# The op.


def attention(q: Heads, sources: tuple[KVView, ...], sink: Sink, backend: str, invariant: bool = False) -> Result:
    """Attends to the rows that each token sees, in one softmax over all sources.

    Args:
        q: The queries, after their norm and RoPE.
        sources: The window, and the compressed rows if the layer has any.
        sink: Each head's extra logit.
        backend: One of `dispatch.BACKENDS`.
        invariant: Whether the result is batch-invariant.

    Returns:
        `out`, and the log-sum-exp `lse`.
    """
    reason = unsupported_reason(q, sources, sink)
    gradient = dispatch.Gradient(_forward, _backward)
    args = (q, sources, sink)
    return dispatch.run("attention", backend, reason, kernel, golden, *args, gradient=gradient, invariant=invariant)


# The op with the queries' norm and RoPE fused in.


def rope_attention(
    q: Heads,
    sources: tuple[KVView, ...],
    sink: Sink,
    rotation: Rotation,
    eps: float,
    backend: str,
    invariant: bool = False,
) -> Result:
    """Runs `norm_and_rope`, `attention`, and the inverse RoPE of its output. That is one kernel, in each direction.

    Args:
        q: The queries as their projection gives them.
        sources: The window, and the compressed rows if the layer has any.
        sink: Each head's extra logit.
        rotation: RoPE's angles at each token's position.
        eps: The epsilon of the queries' norm.
        backend: One of `dispatch.BACKENDS`.
        invariant: Whether the result is batch-invariant.

    Returns:
        `out`, rotated back, and the log-sum-exp `lse`.
    """
    if rotation.dims != _KERNEL_ROTARY_DIMS:
        return _unfused(q, sources, sink, rotation, eps, backend, invariant)
    reason = unsupported_reason(q, sources, sink)
    gradient = dispatch.Gradient(_forward, _backward)
    args = (q, sources, sink, rotation)
    static = dict(eps=eps, invariant=invariant)
    return dispatch.run("attention", backend, reason, kernel, _unfused, *args, gradient=gradient, **static)


def _unfused(
    q: Heads,
    sources: tuple[KVView, ...],
    sink: Sink,
    rotation: Rotation,
    eps: float,
    backend: str = "xla",
    invariant: bool = False,
) -> Result:
    """The three steps of `rope_attention` one by one. With the default backend, this is its golden."""
    before = by_token(norm_and_rope, 2) if invariant else norm_and_rope
    after = by_token(rotate, 2) if invariant else rotate
    out, lse = attention(before(q, rotation, eps=eps), sources, sink, backend, invariant)
    # The rows served as values too, so the output carries their absolute rotation. This makes it relative.
    return after(out, rotation.inverse()), lse
