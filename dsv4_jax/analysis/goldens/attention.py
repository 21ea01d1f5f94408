"""Attention: its core on one table of rows, and a whole layer's on the paged KV cache."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from dsv4_jax.analysis.conformance import libraries, tolerances
from dsv4_jax.analysis.conformance.definition import Case, Definition, Inputs, Output, Parameter, float32, int32
from dsv4_jax.analysis.conformance.random_inputs import RandomInputs
from dsv4_jax.analysis.goldens import paged
from dsv4_jax.analysis.goldens.batches import Batch
from dsv4_jax.analysis.goldens.indexer import first_rows
from dsv4_jax.analysis.goldens.positions import comparable_channels
from dsv4_jax.analysis.goldens.rows import rows_of_three_sizes
from dsv4_jax.cache.kv_cache import PAGE, LayerState, ring_size
from dsv4_jax.config.config import Config
from dsv4_jax.config.layer_spec import AttentionSpec, attention_spec
from dsv4_jax.context.attention import AttentionContext
from dsv4_jax.ops import attention
from dsv4_jax.quant.numerics import Numerics
from dsv4_jax.runtime.cached_metadata import Requests

_TOKENS = 27


def draw_sink(config: Config, random: RandomInputs, rows: int) -> Float32[np.ndarray, " heads"]:
    """A sink that weighs about as much as so many rows together."""
    return math.log(rows) + random.normal(config.num_attention_heads)


def outputs_with_rope(numerics: Numerics) -> dict[str, Output]:
    """The results of an op that applies the queries' norm and RoPE itself."""
    return dict(
        out=Output("tokens heads channels", tolerances.by_type(numerics, tolerances.ATTENTION)),
        lse=Output("tokens heads", tolerances.by_type(numerics, tolerances.LOG_SUM_EXP)),
    )


class Attention(Definition):
    """softmax(q·rows[indices] / √d, sink) · rows[indices], and the log of its denominator. Index -1 is no row."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(
            q=self.activations("tokens heads d"),
            rows=self.activations("rows d"),
            indices=int32("tokens k", indexes="rows"),
            sink=float32("heads"),
        )

    @property
    def outputs(self) -> Mapping[str, Output]:
        return dict(
            out=Output("tokens heads channels", tolerances.by_type(self.numerics, tolerances.ATTENTION)),
            lse=Output("tokens heads", tolerances.FLOAT32),
        )

    def run(self, backend: str, q: Array, rows: Array, indices: Array, sink: Array) -> attention.Result:
        all_rows = first_rows(rows, jnp.full(len(q), len(rows), jnp.int32))
        return attention.attention(q, (all_rows.pick(indices),), sink, backend)

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        config = self.config
        k = config.sliding_window + config.index_topk
        q = random.normal(tokens, config.num_attention_heads, config.head_dim)
        is_picked = random.normal(tokens, k) < 1.5  # About one index in 15 is -1.
        return dict(
            q=q,
            rows=random.normal(2 * k, config.head_dim),
            indices=np.where(is_picked, random.distinct(tokens, k, among=2 * k), -1),
            sink=draw_sink(config, random, k),
        )

    @property
    def cases(self) -> Mapping[str, Case]:
        return dict(
            random=functools.partial(self.draw, tokens=_TOKENS),
            few_rows=self._few_rows,
            leading_gaps=self._leading_gaps,
            extreme_sinks=self._extreme_sinks,
            large_logits=self._large_logits,
        )

    def _few_rows(self, random: RandomInputs) -> Inputs:
        """Tokens see no row, one, about a tile or a window of them, and all. The rest of their indices are -1."""
        inputs = self.draw(random, _TOKENS)
        k = inputs["indices"].shape[1]
        window = self.config.sliding_window
        counts = np.resize([0, 1, 2, 31, 32, 33, 63, 64, 65, window - 1, window, window + 1, k - 1, k], _TOKENS)
        indices = np.where(np.arange(k) < counts[:, None], random.distinct(_TOKENS, k, among=2 * k), -1)
        return inputs | dict(indices=indices, sink=draw_sink(self.config, random, 2))

    def _leading_gaps(self, random: RandomInputs) -> Inputs:
        """The -1s come first, so an online softmax starts on tiles that hold no row."""
        inputs = self._few_rows(random)
        return inputs | dict(indices=inputs["indices"][:, ::-1])

    def _extreme_sinks(self, random: RandomInputs) -> Inputs:
        """From a sink that counts for nothing to one on which exp overflows."""
        inputs = self._few_rows(random)
        return inputs | dict(sink=np.resize([-100, 0, 20, 95], len(inputs["sink"])))

    def _large_logits(self, random: RandomInputs) -> Inputs:
        """exp overflows, unless the largest logit is first taken off."""
        inputs = self.draw(random, _TOKENS)
        return inputs | dict(q=40 * inputs["q"])


class PagedResult(NamedTuple):
    """Attention's result, and the window's ring under the names that it has as inputs."""

    out: Array
    lse: Array
    window: paged.CacheRows
    rope_window: Array


@dataclasses.dataclass(frozen=True)
class PagedAttention(paged.OnPagedCache):
    """A layer's attention on the KV cache: norm and RoPE of q, one softmax, and RoPE back. It stores kv."""

    ratio: int

    @property
    def spec(self) -> AttentionSpec:
        return attention_spec(self.ratio)

    @property
    def _packed_dims(self) -> int:
        return self.config.head_dim - self.config.qk_rope_head_dim

    @property
    def fixed_axes(self) -> Mapping[str, int]:
        config = self.config
        axes = dict(d=config.head_dim, packed=self._packed_dims, rotary=config.qk_rope_head_dim)
        return axes | dict(ring=ring_size(config.sliding_window), rows=PAGE // (self.ratio or 1))

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        parameters = dict(
            q=self.activations("tokens heads d"),
            kv=self.activations("tokens d"),
            sink=float32("heads"),
            **paged.LENGTHS,
            **paged.SLOTS,
            window=self.cache_rows("slots ring packed", self.numerics.rows),
            rope_window=self.activations("slots ring rotary"),
        )
        if self.spec.compression:
            parameters |= paged.PAGE_TABLE
            parameters["pages"] = self.cache_rows("pages rows packed", self.numerics.rows)
            parameters["rope_pages"] = self.activations("pages rows rotary")
        if self.spec.has_indexer:
            parameters["picks"] = int32("tokens k")
        return parameters

    @property
    def outputs(self) -> Mapping[str, Output]:
        ring = Output("slots rows channels", tolerances.COPY, is_state=True)
        return outputs_with_rope(self.numerics) | dict(window=ring, rope_window=ring)

    def run(
        self,
        backend: str,
        q: Array,
        kv: Array,
        sink: Array,
        context_lens: Array,
        query_lens: Array,
        slots: Array,
        window: paged.CacheRows,
        rope_window: Array,
        page_table: Array | None = None,
        pages: paged.CacheRows | None = None,
        rope_pages: Array | None = None,
        picks: Array | None = None,
    ) -> PagedResult:
        dtype = self.numerics.dtype
        metadata = paged.metadata_of(
            self.config, self.ratio, len(q), Requests(context_lens, query_lens, slots), page_table
        )
        ctx = AttentionContext(metadata, LayerState(paged.to_store(window, rope_window, dtype), None, None))
        sources = [ctx.cache_window_rows(kv)]
        if pages is not None:
            compressed = paged.compressed_rows(metadata, paged.to_store(pages, rope_pages, dtype))
            sources.append(compressed if picks is None else compressed.pick(picks))
        rotation = ctx.rotation(self.spec.rope)
        out, lse = attention.rope_attention(q, tuple(sources), sink, rotation, self.config.rms_norm_eps, backend)

        assert ctx.kv_state is not None
        window, new_rope_window = paged.from_store(ctx.kv_state.window, like=window)
        assert new_rope_window is not None
        return PagedResult(out, lse, window, new_rope_window)

    def draw_batch(self, batch: Batch, random: RandomInputs) -> Inputs:
        config = self.config
        batch = batch.with_shared_pages()
        tokens = batch.sizes.tokens
        rotary_dims = config.qk_rope_head_dim
        is_comparable = comparable_channels(config, batch.positions.max(keepdims=True), config.head_dim)[0]

        def packed(*rows: int) -> paged.CacheRows | np.ndarray:
            return random.rows(*rows, self._packed_dims, format=self.numerics.rows)

        def rotary(*rows: int) -> np.ndarray:
            return random.normal(*rows, rotary_dims) * is_comparable[-rotary_dims:]

        rings = (batch.slots, ring_size(config.sliding_window))
        inputs: Inputs = dict(
            q=rows_of_three_sizes(config, random, tokens, config.num_attention_heads, config.head_dim) * is_comparable,
            kv=np.concatenate([libraries.values_of(packed(tokens)), rotary(tokens)], axis=1),
            sink=draw_sink(config, random, config.sliding_window),
            **batch.lengths(),
            slots=batch.draw_slots(random),
            window=packed(*rings),
            rope_window=rotary(*rings),
        )
        if self.spec.compression:
            pages = (batch.sizes.pages, PAGE // self.ratio)
            inputs |= dict(page_table=batch.draw_page_table(random), pages=packed(*pages), rope_pages=rotary(*pages))
        if self.spec.has_indexer:
            inputs["picks"] = random.picks((batch.positions + 1) // self.ratio, config.index_topk)
        return inputs
