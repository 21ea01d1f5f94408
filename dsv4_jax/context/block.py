"""The context of a block: it runs the two sublayers, each with a context of its own.

Each sublayer is jitted apart. So a model of any depth traces each kind once, and outside `jit` compiles each kind once.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from dsv4_jax.cache.kv_cache import LayerState
from dsv4_jax.context.attention import AttentionContext
from dsv4_jax.context.experts import MoEContext
from dsv4_jax.context.metadata import AttentionMetadata
from dsv4_jax.context.module_state import StateUpdates, recording_updates, under
from dsv4_jax.context.taps import TappedContext, Taps
from dsv4_jax.ops.expert_slots import ExpertSlots

Hidden = Float[Array, "t hidden"]
TopKIndices = Int[Array, "t k"]
"""For each token, the numbers of compressed rows in its own sequence, padded with -1."""


class TakesContext:
    """Marks a module that runs through `forward`, whose last argument is a context.

    A module without this mark is a user's own, and is called as docs/inspection.md says.
    """

    forward: Callable[..., Any]


@dataclasses.dataclass
class BlockContext(TappedContext):
    """For one call of one block. The call updates the fields."""

    sub_batches: Sequence[AttentionMetadata]
    """The run is one after another, such as decoding requests and then chunks of prompts."""
    kv_state: LayerState | None = None
    topk_indices: Sequence[TopKIndices] | None = None
    """`AttentionContext.topk_indices` of each sub-batch."""
    expert_slots: ExpertSlots | None = None
    state_updates: StateUpdates = dataclasses.field(default_factory=dict)

    def run_attention(self, attn: Any, x: Hidden) -> Hidden:
        """Runs `attn` on one sub-batch after another, so that each gets the kernels for its shape."""
        outputs = []
        topk_indices = []
        start = 0
        for number, metadata in enumerate(self.sub_batches):
            if number > 0:  # The earlier sub-batch reads the KV cache before this one writes it, which saves a copy.
                outputs, self.kv_state = lax.optimization_barrier((outputs, self.kv_state))
            end = start + metadata.num_tokens
            reused = self.topk_indices[number] if self.topk_indices else None
            result = _attention_sublayer(attn, x[start:end], metadata, self.kv_state, reused, self.taps)
            assert not result.tapped or len(self.sub_batches) == 1, "attention's taps need a single sub-batch"
            self._absorb("attn", result)
            self.kv_state = result.kv_state
            outputs.append(result.y)
            if result.topk_indices is not None:
                topk_indices.append(result.topk_indices)
            start = end
        self.topk_indices = topk_indices or None
        return jnp.concatenate(outputs)

    def run_ffn(self, ffn: Any, x: Hidden, tokens: Int[Array, " t"]) -> Hidden:
        """Runs `ffn` on all sub-batches together, so that they share one read of the experts' weights."""
        token_mask = jnp.concatenate([metadata.token_mask for metadata in self.sub_batches])
        result = _ffn_sublayer(ffn, x, tokens, token_mask, self.expert_slots, self.taps)
        self._absorb("ffn", result)
        self.expert_slots = result.expert_slots
        return result.y

    def _absorb(self, attribute: str, result: "_SublayerResult") -> None:
        self.tapped.update(result.tapped)
        self.state_updates.update(under(attribute, result.state_updates))


class _SublayerResult(NamedTuple):
    """A sublayer's output, and all that it changed, which would else not leave its `jit`."""

    y: Hidden
    tapped: dict[str, Any]
    state_updates: StateUpdates
    kv_state: LayerState | None = None
    topk_indices: TopKIndices | None = None
    expert_slots: ExpertSlots | None = None


@jax.jit
def _attention_sublayer(
    attn: Any,
    x: Hidden,
    metadata: AttentionMetadata,
    kv_state: LayerState | None,
    topk_indices: TopKIndices | None,
    taps: Taps,
) -> _SublayerResult:
    ctx = AttentionContext(metadata, kv_state, topk_indices, taps=taps)
    with recording_updates(attn) as updates:
        if isinstance(attn, TakesContext):
            y = attn.forward(x, ctx)
        elif kv_state is None and not metadata.split_axes:
            y = attn(x, metadata.positions)
        else:
            raise ValueError(f"{type(attn).__name__} in place of attention works with no cache and no context axis")
    return _SublayerResult(y.astype(x.dtype), ctx.tapped, updates, ctx.kv_state, ctx.topk_indices)


@jax.jit
def _ffn_sublayer(
    ffn: Any,
    x: Hidden,
    tokens: Int[Array, " t"],
    token_mask: Bool[Array, " t"],
    expert_slots: ExpertSlots | None,
    taps: Taps,
) -> _SublayerResult:
    # Padding that visits experts only wastes time. A lone token is seldom padding, and masking it costs a launch.
    ctx = MoEContext(token_mask if len(x) > 1 else None, expert_slots, taps=taps)
    with recording_updates(ffn) as updates:
        y = ffn.forward(x, tokens, ctx) if isinstance(ffn, TakesContext) else ffn(x, tokens, token_mask)
    return _SublayerResult(y.astype(x.dtype), ctx.tapped, updates, expert_slots=ctx.expert_slots)
