"""The paged, packed cache. Lengths alone say which of its rows are valid.

Compressed rows and indexer keys grow with the sequence, and live in pages. Window rows and the tokens of
unfinished groups do not grow: each request has rings for them, addressed by position.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dsv4_jax import _checks
from dsv4_jax.config.config import Config
from dsv4_jax.quant.formats import Format
from dsv4_jax.quant.numerics import Numerics
from dsv4_jax.quant.rows import Store

PAGE = 128
"""Tokens a page: 32 rows at ratio 4, and one at ratio 128."""
SPARE = 8
"""Places that a ring has beyond its need, and so the most tokens that can be taken back."""


def group_span(ratio: int) -> int:
    """The tokens that one compressed row pools. Groups of 4 overlap their predecessor."""
    return 2 * ratio if ratio == 4 else ratio


class CompressorState(NamedTuple):
    ring: Store
    """The values and gates of each request's latest tokens."""
    pages: Store


class LayerState(NamedTuple):
    window: Store
    compressor: CompressorState | None
    indexer: CompressorState | None

    def with_rings(self, change: Callable[[Array], Array]) -> "LayerState":
        """Each array of the rings has an equal run of rows for each slot."""
        groups = (own and own._replace(ring=jax.tree.map(change, own.ring)) for own in self[1:])
        return LayerState(jax.tree.map(change, self.window), *groups)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """What `Model.extend` has seen of each row of a batch. Make one with `init_cache`."""

    lengths: Int[Array, " batch"]
    """The tokens that each row holds."""
    max_len: int = dataclasses.field(metadata={"static": True})
    _layers: tuple[LayerState, ...]
    _table: Int[Array, "batch pages"]
    _peak: Int[Array, " batch"]
    """The greatest length since the row was last empty."""
    _failed: Bool[Array, " batch"]
    """A traced call was refused, so the row gives NaN until it is emptied."""
    _made_for: tuple[Config, Numerics] = dataclasses.field(metadata={"static": True})

    def truncate(self, lengths: Any) -> "Cache":
        """Cuts each row to 0 tokens, or to at most 8 below the greatest length it has had since then."""
        lengths = _checks.integers("lengths", lengths, self.lengths.shape)
        if known := _checks.on_host(lengths, self.lengths, self._peak):
            for row in _refused(*known).nonzero()[0][:1]:
                new, now, peak = (int(x[row]) for x in known)
                raise ValueError(
                    f"cannot truncate row {row} to {new}: lengths must be 0, or from "
                    f"{max(peak - SPARE, 0)} ({SPARE} below its greatest length) to {now}"
                )
        lengths = jnp.asarray(lengths, jnp.int32)
        refused = _refused(lengths, self.lengths, self._peak)
        return dataclasses.replace(
            self,
            lengths=jnp.where(refused, self.lengths, lengths),
            _peak=jnp.where(lengths == 0, 0, self._peak),
            _failed=(self._failed | refused) & (lengths != 0),
        )

    def _grown(self, new: Any, most: int, failed: Bool[Array, " batch"]) -> "Cache":
        """The lengths after `new` more tokens. A row that fails takes none."""
        new = jnp.asarray(new, jnp.int32)
        failed = failed | self._failed | (new < 0) | (new > most) | (self.lengths + new > self.max_len)
        lengths = self.lengths + jnp.where(failed, 0, new)
        return dataclasses.replace(self, lengths=lengths, _peak=jnp.maximum(self._peak, lengths), _failed=failed)


def _refused(new: Any, now: Any, peak: Any) -> Any:
    return (new != 0) & ((new < 0) | (new > now) | (new < peak - SPARE))


def empty_layer(config: Config, numerics: Numerics, ratio: int, slots: int, pages: int) -> LayerState:
    """With rings for `slots` requests."""

    def store(rows: int, width: int, format: Format | None, plain: int = 0) -> Store:
        one = jax.ShapeDtypeStruct((1, width), numerics.dtype)
        shapes = jax.eval_shape(lambda row: Store.of(row, format, plain), one)
        return jax.tree.map(lambda part: jnp.zeros((rows, part.shape[1]), part.dtype), shapes)

    def compressor(width: int, format: Format | None, plain: int = 0) -> CompressorState:
        span = group_span(ratio)
        ring = Store.of(jnp.zeros((slots * (span + SPARE), 2 * width * span // ratio), jnp.float32))
        return CompressorState(ring, store(pages * PAGE // ratio, width, format, plain))

    row = config.head_dim, numerics.rows, config.qk_rope_head_dim
    return LayerState(
        store(slots * (config.sliding_window + SPARE), *row),
        compressor(*row) if ratio else None,
        compressor(config.index_head_dim, numerics.index) if ratio == 4 else None,
    )


def empty(config: Config, numerics: Numerics, batch: int, max_len: int) -> Cache:
    pages, ratios = batch * -(-max_len // PAGE), config.compress_ratios[: config.num_hidden_layers]
    return Cache(
        lengths=jnp.zeros(batch, jnp.int32),
        max_len=max_len,
        _layers=tuple(empty_layer(config, numerics, ratio, batch, pages) for ratio in ratios),
        _table=jnp.arange(pages, dtype=jnp.int32).reshape(batch, -1),
        _peak=jnp.zeros(batch, jnp.int32),
        _failed=jnp.zeros(batch, bool),
        _made_for=(config, numerics),
    )
