"""The indexer: picks the compressed rows that a token attends to in a layer of ratio 4."""

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from dsv4_jax.cache.kv_cache import CompressorState
from dsv4_jax.layers.compressor import Compressor
from dsv4_jax.layers.linear import Dense, Linear
from dsv4_jax.layers.module import Module
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops import indexer
from dsv4_jax.ops.compressor import index_row
from dsv4_jax.quant.formats import Format
from dsv4_jax.runtime.metadata import AttentionMetadata, single

Hidden = Float[Array, "t hidden"]
Latent = Float[Array, "t rank"]
Picks = Int[Array, "t k"]


class Indexer(Module):
    def __init__(self, spec: Spec, rngs: nnx.Rngs) -> None:
        self.spec, c = spec, spec.config
        self.wq_b = Linear(spec, (c.index_n_heads * c.index_head_dim, c.q_lora_rank), rngs)
        self.weights_proj = Dense(spec, c.index_n_heads, c.hidden_size, rngs)
        self.compressor = Compressor(spec, 4, rngs, for_indexer=True)

    def __call__(self, x: Hidden, qr: Latent) -> Picks:
        """The groups that each token of one sequence picks, ascending, and then -1."""
        return self.extend(x, qr, single(self.spec.config, len(x)), None)[0]

    def scores(self, x: Hidden, qr: Latent) -> Float[Array, "t groups"]:
        """What the picks are the best of; -inf for groups that are not yet finished."""
        batch = single(self.spec.config, len(x))
        keys, _ = self.compressor.extend(x, batch, None)
        return indexer.scores(*self.queries(x, qr, batch), keys)[:, : len(x) // 4]

    def queries(self, x: Hidden, qr: Latent, batch: AttentionMetadata) -> tuple[indexer.Queries, indexer.Weights]:
        q = self.rows(qr, batch, self.spec.numerics.index)
        return q, (self.weights_proj(x) * (q.shape[1] * q.shape[2]) ** -0.5).astype(x.dtype)

    def rows(self, qr: Latent, batch: AttentionMetadata, format: Format | None) -> indexer.Queries:
        q = self.wq_b(qr).reshape(len(qr), -1, self.spec.config.index_head_dim)
        return index_row(q, batch.rotations[True], format)

    def extend(
        self, x: Hidden, qr: Latent, batch: AttentionMetadata, state: CompressorState | None
    ) -> tuple[Picks, CompressorState | None]:
        keys, state = self.compressor.extend(x, batch, state)
        q, weights, keys = jax.lax.stop_gradient((*self.queries(x, qr, batch), keys))
        k = min(self.spec.config.index_topk, keys.width)
        return indexer.select(q, weights, keys, k, self.spec.numerics.index, self.spec.backend), state
