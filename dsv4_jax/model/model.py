"""The whole model."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float32, Int

from dsv4_jax import _checks
from dsv4_jax.cache import state
from dsv4_jax.cache.state import Cache, LayerState
from dsv4_jax.config import Config
from dsv4_jax.formats import numerics as modes
from dsv4_jax.model import batch as batches
from dsv4_jax.model.batch import Batch
from dsv4_jax.model.block import MTP, Block
from dsv4_jax.model.hyper import HyperHead
from dsv4_jax.model.weights import Dense, Norm, Spec
from dsv4_jax.ops import dispatch
from dsv4_jax.ops.hyper import Streams

Tokens = Int[Array, "b s"]
Logits = Float32[Array, "b s vocab"]


class Model(nnx.Module):
    """DeepSeek-V4 with random weights. `load` makes one from a checkpoint.

    Args:
        numerics: "release" is DeepSeek's arithmetic on packed weights, which get no gradient. "exact" is
            float32 throughout, with no quantization, and every weight is a parameter.
        backend: "auto" takes a kernel wherever one fits, "pallas" raises where none does, and "xla" takes none.
        mesh: must be None. A model lives on one device.
    """

    def __init__(
        self,
        config: Config,
        *,
        rngs: nnx.Rngs,
        numerics: str = "release",
        backend: str = "auto",
        mesh: jax.sharding.Mesh | None = None,
    ) -> None:
        spec = make_spec(config, numerics, backend, mesh)
        if not _checks.tracing():  # Tracing allocates nothing.
            check_fits(abstract(spec))
        self.spec, c = spec, spec.config
        self.embed = Dense(spec, c.vocab_size, c.hidden_size, rngs, std=1)
        self.layers = nnx.List([Block(spec, index, rngs) for index in range(c.num_hidden_layers)])
        self.hc_head = HyperHead(spec, rngs)
        self.norm = Norm(spec, c.hidden_size)
        self.head = Dense(spec, c.vocab_size, c.hidden_size, rngs)
        self.mtp = nnx.List([MTP(spec, i, rngs) for i in range(c.num_hidden_layers, len(c.compress_ratios))])
        self._files: Files | None = None  # Random weights came with none.

    @property
    def config(self) -> Config:
        return self.spec.config

    def __call__(self, tokens: Any, segment_ids: Any = None) -> Logits:
        """Logits for the token after each token.

        A run of equal `segment_ids` in a row is one sequence, and 0 is padding. Without them each row is one.
        """
        return self._forward(*self._whole_sequences(tokens, segment_ids))

    def mtp_logits(self, tokens: Any, segment_ids: Any = None) -> Float32[Array, "b s-1 vocab"]:
        """The MTP layer's logits: row t predicts token t+2, from the tokens up to t+1."""
        self._require_mtp()
        return self._forward_mtp(*self._whole_sequences(tokens, segment_ids))

    def extend(
        self, tokens: Any, cache: Cache, lengths: Any = None, *, last_only: bool = False
    ) -> tuple[Float32[Array, "b ... vocab"], Cache]:
        """Continues each row of `cache` with its first `lengths[b]` tokens, or with all.

        Returns the logits, [B, S, V], or with `last_only` those of each row's last real token, [B, V], and the
        new cache. Under `jax.jit`, donate the cache to have it updated in place.
        """
        if not isinstance(cache, Cache) or cache._made_for != (self.config, self.spec.numerics):
            raise ValueError("the cache was not made for this model's config and numerics: use init_cache")
        rows = len(cache.lengths)
        tokens = _checks.integers("tokens", tokens, (rows, "length"))
        width = tokens.shape[1]
        lengths = np.full(rows, width) if lengths is None else _checks.integers("lengths", lengths, (rows,))
        if isinstance(lengths, np.ndarray):
            for length in lengths.tolist():
                _checks.integer("each of lengths", length, 0, width)
        self._check_vocabulary(tokens, np.arange(width) < lengths[:, None])
        if known := _checks.on_host(cache.lengths, lengths):
            for row in np.flatnonzero(known[0] + known[1] > cache.max_len)[:1]:
                raise ValueError(
                    f"the cache is full: row {row} holds {known[0][row]} tokens, and {known[1][row]} more "
                    f"would pass max_len = {cache.max_len}"
                )
        return self._extend(tokens.astype(np.int32), cache, lengths.astype(np.int32), last_only)

    def _require_mtp(self) -> None:
        if self.config.dspark:
            raise ValueError("this checkpoint has a DSpark drafter (dspark_* keys) and no MTP layer")
        if not self.mtp:
            raise ValueError("this model has no MTP layer: num_nextn_predict_layers is 0")

    def _whole_sequences(self, tokens: Any, segment_ids: Any) -> tuple[Any, Any]:
        tokens = _checks.integers("tokens", tokens, ("batch", "length"))
        if segment_ids is None:
            segment_ids = np.ones(tokens.shape, np.int32)
        segment_ids = _checks.integers("segment_ids", segment_ids, tokens.shape)
        self._check_vocabulary(tokens, segment_ids != 0)
        return tokens.astype(np.int32), segment_ids

    def _check_vocabulary(self, tokens: Any, real: Any) -> None:
        if known := _checks.on_host(tokens, real):
            for token in known[0][self._outside(*known)][:1]:
                raise ValueError(f"token {token} is outside the vocabulary of {self.config.vocab_size}")

    def _outside(self, tokens: Any, real: Any) -> Any:
        return real & ((tokens < 0) | (tokens >= self.config.vocab_size))

    def _embed(self, tokens: Int[Array, " t"]) -> Array:
        return self.embed.weight[...][tokens]

    def _flat(self, tokens: Tokens) -> Int[Array, " t"]:
        return jnp.clip(tokens, 0, self.config.vocab_size - 1).ravel()

    def _streams(
        self, tokens: Tokens, batch: Batch, states: tuple[LayerState, ...] | None = None
    ) -> tuple[Streams, tuple[Any, ...]]:
        flat, new_states = self._flat(tokens), []
        streams = jnp.repeat(self._embed(flat)[:, None], self.config.hc_mult, axis=1)
        for index, layer in enumerate(self.layers):
            streams, layer_state = layer.extend(streams, flat, batch, states and states[index])
            new_states.append(layer_state)
        return streams, tuple(new_states)

    def _logits(self, last: "Model | MTP", streams: Streams, failed: Bool[Array, " b"]) -> Logits:
        logits = self.head(last.norm(last.hc_head(streams))).reshape(len(failed), -1, self.config.vocab_size)
        return jnp.where(failed[:, None, None], jnp.nan, logits)

    @jax.jit
    def _forward(self, tokens: Tokens, segment_ids: Tokens) -> Logits:
        streams, _ = self._streams(tokens, batches.packed(self.config, segment_ids))
        return self._logits(self, streams, self._outside(tokens, segment_ids != 0).any(axis=1))

    @jax.jit
    def _forward_mtp(self, tokens: Tokens, segment_ids: Tokens) -> Logits:
        batch, mtp = batches.packed(self.config, segment_ids), self.mtp[0]
        streams, _ = self._streams(tokens, batch)
        # A sequence's last row has no next token. It must not see the next sequence's first.
        follows = jnp.roll(segment_ids, -1, axis=1) == segment_ids
        ahead = self._flat(jnp.where(follows, jnp.roll(tokens, -1, axis=1), 0))
        streams, _ = mtp.extend(mtp.project(streams, self._embed(ahead)), ahead, batch, None)
        return self._logits(mtp, streams, self._outside(tokens, segment_ids != 0).any(axis=1))[:, :-1]

    @functools.partial(jax.jit, static_argnums=4)
    def _extend(
        self, tokens: Tokens, cache: Cache, lengths: Int[Array, " b"], last_only: bool
    ) -> tuple[Float32[Array, "b ... vocab"], Cache]:
        rows, width = tokens.shape
        failed = cache._failed | self._outside(tokens, jnp.arange(width) < lengths[:, None]).any(axis=1)
        failed |= (lengths < 0) | (lengths > width) | (cache.lengths + lengths > cache.max_len)
        lengths = jnp.where(failed, 0, lengths)
        batch = batches.continued(self.config, cache.lengths, lengths, width, cache._table)
        streams, layers = self._streams(tokens, batch, cache._layers)
        if last_only:
            streams = streams[jnp.arange(rows) * width + jnp.maximum(lengths - 1, 0)]
        logits, total = self._logits(self, streams, failed), cache.lengths + lengths
        cache = dataclasses.replace(
            cache, lengths=total, _layers=layers, _peak=jnp.maximum(cache._peak, total), _failed=failed
        )
        return logits[:, 0] if last_only else logits, cache


@dataclasses.dataclass(frozen=True)
class Files:
    """The tokenizer and the other small files that came with a checkpoint, by name."""

    contents: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)


def make_spec(config: Config, numerics: str, backend: str, mesh: jax.sharding.Mesh | None) -> Spec:
    if not isinstance(config, Config):
        raise ValueError(f"config must be a Config, such as Config.preset('tiny'), got {config!r:.80}")
    _checks.one_of("backend", backend, dispatch.BACKENDS)
    if mesh is not None:
        raise ValueError("mesh must be None: running across devices is not supported yet")
    return Spec(config, modes.named(numerics), backend)


def abstract(spec: Spec) -> Model:
    """A model that has shapes and types where its arrays would be."""
    options: dict[str, Any] = {"numerics": spec.numerics.name, "backend": spec.backend}
    return jax.eval_shape(lambda: Model(spec.config, rngs=nnx.Rngs(0), **options))


def check_fits(model: Model) -> None:
    what = f"a model of {len(model.layers)} layers in {model.spec.numerics.name} numerics"
    _checks.fits_device(what, _checks.bytes_of(model), "take fewer layers")


def init_cache(model: Model, batch: int, max_len: int) -> Cache:
    """An empty cache for `batch` sequences of up to `max_len` tokens, with its pages assigned."""
    batch = _checks.integer("batch", batch, 1)
    max_len = _checks.integer("max_len", max_len, 1, model.config.max_position_embeddings)
    what, sizes = f"a cache for {batch} × {max_len} tokens", (model.config, model.spec.numerics, batch, max_len)
    if batch * max(max_len, state.PAGE + model.config.sliding_window) >= 2**31:
        raise ValueError(f"{what} is too large: it must hold fewer than 2^31 tokens")
    size = _checks.bytes_of(_empty_cache.eval_shape(*sizes))
    if not _checks.tracing():
        _checks.fits_device(what, size, "lower batch or max_len")
    return _empty_cache(*sizes)


_empty_cache = jax.jit(state.empty, static_argnums=(0, 1, 2, 3))


def explain(model: Model, batch: int = 1, length: int = 1, max_len: int = 4096) -> list[dispatch.Choice]:
    """Which backend each op that has a kernel takes in `model.extend` at these sizes, and why."""
    shape = _checks.integer("batch", batch, 1), _checks.integer("length", length, 1)
    max_len = max(_checks.integer("max_len", max_len, 1), length)
    cache = _empty_cache.eval_shape(model.config, model.spec.numerics, batch, max_len)
    with dispatch.recording() as choices:
        jax.eval_shape(Model.extend, model, jax.ShapeDtypeStruct(shape, jnp.int32), cache)
    return list(dict.fromkeys(choices))
