"""The compressors: on one whole sequence, and on the paged KV cache, in chunks and in decode."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsv4_jax.analysis.conformance import tolerances
from dsv4_jax.analysis.conformance.definition import Case, Definition, Inputs, Output, Parameter, float32
from dsv4_jax.analysis.conformance.random_inputs import RandomInputs
from dsv4_jax.analysis.goldens import paged
from dsv4_jax.analysis.goldens.batches import Batch
from dsv4_jax.analysis.goldens.positions import comparable_channels
from dsv4_jax.analysis.goldens.rows import gains_by_block
from dsv4_jax.cache.kv_cache import PAGE, CompressorState, LayerState, ring_size
from dsv4_jax.config.layer_spec import Compression, attention_spec
from dsv4_jax.context.attention import AttentionContext
from dsv4_jax.context.packed import sequence_metadata
from dsv4_jax.ops import compressor
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.quant.formats import Format
from dsv4_jax.quant.rows import whole
from dsv4_jax.runtime.cached_metadata import Requests

RELEASED_RATIOS = (4, 128)


@dataclasses.dataclass(frozen=True)
class AnyCompressor(Definition):
    """What all forms of a compressor share."""

    ratio: int
    for_indexer: bool = False

    rounds_rows = True

    @property
    def has_kernel(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.ratio in RELEASED_RATIOS

    @property
    def compression(self) -> Compression:
        compression = attention_spec(self.ratio).compression
        assert compression is not None
        return compression

    @property
    def d(self) -> int:
        """The width of a row."""
        return self.config.index_head_dim if self.for_indexer else self.config.head_dim

    @property
    def width(self) -> int:
        """That of a token's values, and of its gates."""
        return self.compression.series * self.d

    @property
    def format(self) -> Format | None:
        return self.numerics.index if self.for_indexer else self.numerics.rows

    @property
    def options(self) -> compressor.RowOptions:
        return compressor.RowOptions(self.for_indexer, self.format, self.config.rms_norm_eps)

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(
            values=float32("tokens width"),
            gates=float32("tokens width"),
            ape=float32("ratio width"),
            weight=self.activations("d"),
        )

    @property
    def outputs(self) -> Mapping[str, Output]:
        return dict(rows=Output("groups channels", tolerances.of_rows(self.numerics, self.format)))

    def draw_tokens(self, random: RandomInputs, tokens: int) -> Inputs:
        return dict(
            values=random.normal(tokens, self.width),
            gates=random.normal(tokens, self.width),
            ape=random.normal(self.ratio, self.width),
            weight=random.normal(self.d),
        )

    def with_block_scales(self, case: Case, random: RandomInputs) -> Inputs:
        """Draws a case, and changes the norm's weight so that the rows show which scale each block was rounded with."""
        inputs = case(random)
        if self.for_indexer:  # The Hadamard transform evens a key's blocks out. This tries the floor of their amax.
            return inputs | dict(weight=2.0**-28 * inputs["weight"])
        return inputs | dict(weight=gains_by_block(self.d) * inputs["weight"])

    def compress(self, ctx: AttentionContext, backend: str, **tokens: Array) -> KVView:
        """Does what the layer does after its two projections, for the inputs that `draw_tokens` names."""
        return ctx.compressed_kv(self.compression, self.pooling_inputs(ctx, **tokens), self.options, backend)

    def pooling_inputs(
        self, ctx: AttentionContext, values: Array, gates: Array, ape: Array, weight: Array
    ) -> compressor.Inputs:
        shape = (self.ratio, self.compression.series * len(weight))
        if ape.shape != shape:
            raise ValueError(f"ape must have shape {list(shape)}, got {list(ape.shape)}")
        groups = ctx.metadata.groups[self.compression]
        return compressor.Inputs(values, gates, groups.members, ape, weight, groups.rotation)


class Compressor(AnyCompressor):
    """A row for each finished group: Σ values · softmax(gates + ape), then norm, RoPE, any Hadamard, rounding."""

    def run(self, backend: str, **tokens: Array) -> Array:
        length = len(tokens["values"])
        ctx = AttentionContext(sequence_metadata(paged.one_layer(self.config, self.ratio), length))
        return whole(self.compress(ctx, backend, **tokens).rows)[: length // self.ratio]

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        return self.draw_tokens(random, tokens)

    @property
    def cases(self) -> Mapping[str, Case]:
        return dict(
            random=self._many_groups,
            no_group=functools.partial(self.draw, tokens=self.ratio - 1),
            one_group=functools.partial(self.draw, tokens=self.ratio),
            large_gates=self._large_gates,
            small_values=self._small_values,
            block_scales=functools.partial(self.with_block_scales, self._many_groups),
        )

    def _many_groups(self, random: RandomInputs) -> Inputs:
        """More than a page of groups, and then one that lacks its last token."""
        return self.draw(random, max(PAGE + 2 * self.ratio, 7 * self.ratio) - 1)

    def _large_gates(self, random: RandomInputs) -> Inputs:
        """exp overflows in half of the channels and underflows in the others, unless the largest is taken off."""
        inputs = self._many_groups(random)
        return inputs | dict(gates=4 * inputs["gates"] + np.resize([120, -120], self.width))

    def _small_values(self, random: RandomInputs) -> Inputs:
        """The norm's eps counts."""
        inputs = self._many_groups(random)
        return inputs | dict(values=math.sqrt(self.config.rms_norm_eps) * inputs["values"])


class CompressorCache(NamedTuple):
    """What attention's compressor keeps. The names are those of its inputs."""

    ring: Array
    pages: paged.CacheRows
    rope_pages: Array


class IndexCompressorCache(NamedTuple):
    """What the indexer's compressor keeps. The names are those of its inputs."""

    ring: Array
    pages: paged.CacheRows


class PagedCompressor(paged.OnPagedCache, AnyCompressor):
    """Continues requests: pools the groups that their tokens finish into `pages`, and keeps the tokens in `ring`."""

    @property
    def _packed_dims(self) -> int:
        return self.d if self.for_indexer else self.d - self.config.qk_rope_head_dim

    @property
    def fixed_axes(self) -> Mapping[str, int]:
        return {
            "width": self.width,
            "2·width": 2 * self.width,
            "d": self.d,
            "ring": ring_size(self.compression.span),
            "rows": PAGE // self.ratio,
            "packed": self._packed_dims,
            "rotary": self.config.qk_rope_head_dim,
        }

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        cache = dict(ring=float32("slots ring 2·width"), pages=self.cache_rows("pages rows packed", self.format))
        if not self.for_indexer:
            cache["rope_pages"] = self.activations("pages rows rotary")
        return {**super().parameters, **paged.LENGTHS, **paged.SLOTS, **paged.PAGE_TABLE, **cache}

    @property
    def outputs(self) -> Mapping[str, Output]:
        outputs = dict(
            ring=Output("slots rows channels", tolerances.COPY, is_state=True),
            pages=Output("pages rows channels", tolerances.of_rows(self.numerics, self.format), is_state=True),
        )
        if not self.for_indexer:
            outputs["rope_pages"] = Output(
                "pages rows channels", tolerances.of_rows(self.numerics, None), is_state=True
            )
        return outputs

    def run(
        self,
        backend: str,
        context_lens: Array,
        query_lens: Array,
        slots: Array,
        page_table: Array,
        ring: Array,
        pages: paged.CacheRows,
        rope_pages: Array | None = None,
        **tokens: Array,
    ) -> CompressorCache | IndexCompressorCache:
        requests = Requests(context_lens, query_lens, slots)
        metadata = paged.metadata_of(self.config, self.ratio, len(tokens["values"]), requests, page_table)
        ring_store = paged.to_store(ring, None, jnp.float32)
        state = CompressorState(ring_store, paged.to_store(pages, rope_pages, self.numerics.dtype))
        # The compressor reads and replaces its own field of a layer's state, and touches no other.
        ctx = AttentionContext(metadata, LayerState(window=ring_store, compressor=state, indexer=state))
        self.compress(ctx, backend, **tokens)

        assert ctx.kv_state is not None
        state = ctx.kv_state.indexer if self.for_indexer else ctx.kv_state.compressor
        assert state is not None and state.ring.plain is not None
        ring = state.ring.plain.reshape(ring.shape)
        pages, rope_pages = paged.from_store(state.pages, like=pages)
        return IndexCompressorCache(ring, pages) if rope_pages is None else CompressorCache(ring, pages, rope_pages)

    @property
    def cases(self) -> Mapping[str, Case]:
        cases = super().cases
        return {**cases, "block_scales": functools.partial(self.with_block_scales, cases["decode"])}

    def draw_batch(self, batch: Batch, random: RandomInputs) -> Inputs:
        batch = batch.with_shared_pages()
        rows = (batch.sizes.pages, PAGE // self.ratio)
        inputs = self.draw_tokens(random, batch.sizes.tokens) | batch.lengths()
        inputs["weight"] *= comparable_channels(self.config, batch.positions.max(keepdims=True), self.d)[0]
        inputs["slots"] = batch.draw_slots(random)
        inputs["page_table"] = batch.draw_page_table(random)
        inputs["ring"] = random.normal(batch.slots, ring_size(self.compression.span), 2 * self.width)
        inputs["pages"] = random.rows(*rows, self._packed_dims, format=self.format)
        if not self.for_indexer:
            inputs["rope_pages"] = random.normal(*rows, self.config.qk_rope_head_dim)
        return inputs
