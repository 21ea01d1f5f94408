"""The lightning indexer: its scores and its picks, on one table of keys and on the paged KV cache."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsv4_jax.analysis.conformance import tolerances
from dsv4_jax.analysis.conformance.definition import Case, Definition, Inputs, Output, Parameter, int32
from dsv4_jax.analysis.conformance.random_inputs import RandomInputs
from dsv4_jax.analysis.goldens import paged
from dsv4_jax.analysis.goldens.batches import Batch
from dsv4_jax.cache.kv_cache import PAGE
from dsv4_jax.config.layer_spec import CSA_RATIO
from dsv4_jax.ops import indexer
from dsv4_jax.ops.kv_view import KVView
from dsv4_jax.runtime.cached_metadata import Requests

_TOKENS = 27
_KEYS_A_PAGE = PAGE // CSA_RATIO


def first_rows(rows: Array, count: Array) -> KVView:
    """The view in which each token sees the first `count` rows of a table."""
    return KVView(rows, jnp.zeros_like(count), count, len(rows))


class _Picking(Definition):
    """What all forms of the indexer share. Their inputs are `q`, `weights`, and whatever `keys_of` takes."""

    has_gradient = False

    def keys_of(self, tokens: int, *args: Any, **inputs: Any) -> KVView:
        """The keys that each of so many tokens sees."""
        raise NotImplementedError

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(q=self.activations("tokens heads d"), weights=self.activations("tokens heads"))

    @property
    def outputs(self) -> Mapping[str, Output]:
        tolerance = tolerances.by_type(self.numerics, tolerances.BFLOAT16_CHOICE, tolerances.FLOAT32_CHOICE)
        return dict(picks=Output("tokens keys", tolerance, is_choice=True))

    def run(self, backend: str, q: Array, weights: Array, **inputs: Array) -> Array:
        keys = self.keys_of(len(q), **inputs)
        return indexer.select(q, weights, keys, min(self.config.index_topk, keys.width), self.numerics.index, backend)

    def scores(self, q: Array, weights: Array, **inputs: Array) -> Array:
        return indexer.scores(q.astype(jnp.float32), weights, self.keys_of(len(q), **inputs))

    def draw_queries(self, random: RandomInputs, tokens: int) -> Inputs:
        heads = self.config.index_n_heads
        q = random.rows(tokens, heads, self.config.index_head_dim, format=self.numerics.index)
        return dict(q=q, weights=random.normal(tokens, heads))


class Indexer(_Picking):
    """The places of the best index_scores, ascending, and then -1. Of equal scores the first wins."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return dict(**super().parameters, keys=self.activations("keys d"), visible=int32("tokens", counts="keys"))

    def keys_of(self, tokens: int, keys: Array, visible: Array) -> KVView:
        return first_rows(keys, visible)

    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        count = 4 * self.config.index_topk
        return self.draw_queries(random, tokens) | dict(
            keys=random.rows(count, self.config.index_head_dim, format=self.numerics.index),
            visible=np.arange(1, tokens + 1) * count // tokens,  # From fewer than are picked up to all.
        )

    @property
    def cases(self) -> Mapping[str, Case]:
        return dict(
            random=functools.partial(self.draw, tokens=_TOKENS),
            few_keys=self._few_keys,
            negative_scores=self._negative_scores,
            ties=self._ties,
        )

    def _few_keys(self, random: RandomInputs) -> Inputs:
        """Tokens see no key, one, about a page of them, and about as many as are picked."""
        k = self.config.index_topk
        counts = [0, 1, 2, _KEYS_A_PAGE - 1, _KEYS_A_PAGE, _KEYS_A_PAGE + 1, k - 1, k, k + 1]
        return self.draw(random, _TOKENS) | dict(visible=np.minimum(np.resize(counts, _TOKENS), 4 * k))

    def _negative_scores(self, random: RandomInputs) -> Inputs:
        """No score is above 0, so 0 cannot stand for a key that is not seen."""
        inputs = self.draw(random, _TOKENS)
        return inputs | dict(weights=-abs(inputs["weights"]))

    def _ties(self, random: RandomInputs) -> Inputs:
        """There are only seven different keys. Some tokens score every key 0, or -0.

        All values are small integers, so each sum is exact. Else a right port could score equal keys differently, as a
        BLAS does that sums the last rows of a matrix in another order.
        """
        inputs = self.draw(random, _TOKENS)
        q, weights, keys = (random.normal(*inputs[name].shape).round().clip(-2, 2) for name in ("q", "weights", "keys"))
        weights[::4] *= 0
        keys = keys[random.numpy.integers(0, min(7, len(keys)), len(keys))]
        return inputs | dict(q=q, weights=weights, keys=keys)


class IndexScores(Indexer):
    """Σₕ weights[h] · relu(q[h] · key) for each token's first `visible` keys, and -inf for the others."""

    has_kernel = False
    has_gradient = True

    @property
    def outputs(self) -> Mapping[str, Output]:
        return dict(scores=Output("tokens keys", tolerances.by_type(self.numerics)))

    def run(self, backend: str, q: Array, weights: Array, **inputs: Array) -> Array:
        return indexer.scores(q, weights, self.keys_of(len(q), **inputs))


class PagedIndexer(paged.OnPagedCache, _Picking):
    """The indexer's picks for requests whose keys lie in `pages`, those that this call's tokens finish included."""

    @property
    def fixed_axes(self) -> Mapping[str, int]:
        return dict(rows=_KEYS_A_PAGE)

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        pages = self.cache_rows("pages rows d", self.numerics.index)
        return {**super().parameters, **paged.LENGTHS, **paged.PAGE_TABLE, "pages": pages}

    def keys_of(
        self, tokens: int, context_lens: Array, query_lens: Array, page_table: Array, pages: paged.CacheRows
    ) -> KVView:
        metadata = paged.metadata_of(self.config, CSA_RATIO, tokens, Requests(context_lens, query_lens), page_table)
        return paged.compressed_rows(metadata, paged.to_store(pages, None, self.numerics.dtype))

    def draw_batch(self, batch: Batch, random: RandomInputs) -> Inputs:
        pages = random.rows(batch.sizes.pages, _KEYS_A_PAGE, self.config.index_head_dim, format=self.numerics.index)
        cache = dict(page_table=batch.draw_page_table(random), pages=pages)
        return self.draw_queries(random, batch.sizes.tokens) | batch.lengths() | cache
