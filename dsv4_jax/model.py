"""The whole model."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float32, Int

from dsv4_jax import _checks, _device
from dsv4_jax.cache import kv_cache
from dsv4_jax.cache.kv_cache import Cache, LayerState
from dsv4_jax.config.config import Config
from dsv4_jax.layers.block import MTP, Block
from dsv4_jax.layers.linear import Dense
from dsv4_jax.layers.mhc import HyperHead
from dsv4_jax.layers.module import Module
from dsv4_jax.layers.norm import Norm
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops import dispatch
from dsv4_jax.ops.common import lookup
from dsv4_jax.ops.mhc import Streams
from dsv4_jax.parallel import mesh as meshes
from dsv4_jax.quant import numerics as modes
from dsv4_jax.runtime import metadata as batches
from dsv4_jax.runtime import spread
from dsv4_jax.runtime.metadata import AttentionMetadata, Spans
from dsv4_jax.runtime.offload import placement as offloading

Logits = Float32[Array, "b s vocab"]


class Model(Module):
    """DeepSeek-V4 with random weights. `load` makes one from a checkpoint.

    Args:
        numerics: "release" is DeepSeek's arithmetic on packed weights, which get no gradient. "exact" is
            float32 throughout, with no quantization, and every weight is a parameter. "mxfp8" is "release"
            with the inputs of linears rounded in blocks of 32. For training, "bfloat16" is "exact" in that type, and
            "qat" has bfloat16 parameters but computes what "release" computes from the saved checkpoint.
        backend: "auto" takes a kernel wherever one fits, "pallas" raises where none does, and "xla" takes none.
        mesh: from `make_mesh`, to spread the weights and the work over. Without one, the model lives on one device.
        frozen_experts: keeps the routed experts packed, and so untrained, in any numerics.
        index_format: of the indexer's keys and queries, "mxfp4", "fp8" or "fnuz". The default is that of `numerics`.
        offload: how many layers keep their packed experts in pinned host memory. The default is none if the model
            fits its one GPU, and else enough to generate. For training, `dsv4 plan` gives the number.
    """

    def __init__(
        self,
        config: Config,
        *,
        rngs: nnx.Rngs,
        numerics: str = "release",
        backend: str = "auto",
        mesh: jax.sharding.Mesh | None = None,
        frozen_experts: bool = False,
        index_format: str | None = None,
        offload: int | None = None,
        _block: Callable[[Spec, int, nnx.Rngs], Block] = Block,
    ) -> None:
        spec = make_spec(config, numerics, backend, mesh, frozen_experts, index_format)
        if not _checks.tracing():  # Tracing allocates nothing.
            offload = plan_offload(abstract(spec), offload)
            log_approximations(config)
        self.spec, c, on_host = spec, spec.config, offloading.spread_evenly(spec, offload or 0)

        def layer[B: Block](kind: Callable[[Spec, int, nnx.Rngs], B], i: int) -> B:
            return (
                offloading.moved(kind(spec, i, rngs))
                if i in on_host
                else meshes.shard_params(kind(spec, i, rngs), mesh)
            )

        # Each part is placed as it is drawn, so no device holds more than one layer whole.
        self.embed = meshes.shard_params({"embed": Dense(spec, c.vocab_size, c.hidden_size, rngs, std=1)}, mesh)[
            "embed"
        ]
        self.layers = nnx.List([layer(_block, i) for i in range(c.num_hidden_layers)])
        self.hc_head = meshes.shard_params(HyperHead(spec, rngs), mesh)
        self.norm = meshes.shard_params(Norm(spec, c.hidden_size), mesh)
        whole = dataclasses.replace(spec, backend="xla") if mesh else spec  # XLA itself splits the head's product.
        self.head = meshes.shard_params({"head": Dense(whole, c.vocab_size, c.hidden_size, rngs)}, mesh)["head"]
        drafters = range(c.num_hidden_layers, len(c.compress_ratios))
        self.mtp = nnx.List([layer(MTP, i) for i in drafters])
        self._files: Files | None = None  # Random weights came with none.

    @property
    def config(self) -> Config:
        return self.spec.config

    def __call__(self, tokens: Any, segment_ids: Any = None) -> Logits:
        """Logits for the token after each token.

        A run of equal `segment_ids` in a row is one sequence, and 0 is padding. Without them each row is one.
        """
        return self._of_sequences(tokens, segment_ids, mtp=False)

    def mtp_logits(self, tokens: Any, segment_ids: Any = None) -> Float32[Array, "b s-1 vocab"]:
        """The MTP layer's logits: row t predicts token t+2, from the tokens up to t+1."""
        self._require_mtp()
        return self._of_sequences(tokens, segment_ids, mtp=True)[:, :-1]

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
        real = lengths[:, None] > np.arange(width)
        self._check_vocabulary(tokens, real)
        if known := _checks.on_host(cache.lengths, lengths):
            for row in np.flatnonzero(known[0] + known[1] > cache.max_len)[:1]:
                raise ValueError(
                    f"the cache is full: row {row} holds {known[0][row]} tokens, and {known[1][row]} more "
                    f"would pass max_len = {cache.max_len}"
                )

        flat, failed = flatten(tokens, real, self.config.vocab_size)
        after = cache._grown(lengths, width, failed)
        lengths = after.lengths - cache.lengths
        batch = batches.in_rows(self.config, Spans(cache.lengths, lengths), width, cache._table)
        streams, layers = self._streams(flat, [batch], cache._layers)
        after = meshes.replicate(after, self.spec.mesh)
        if last_only:
            streams = streams[np.arange(rows) * width + jnp.maximum(lengths - 1, 0)]
        logits = _logits(self.hc_head, self.norm, self.head, streams, after._failed)
        return logits[:, 0] if last_only else logits, dataclasses.replace(after, _layers=layers)

    def _summary(self) -> str:
        return f"{len(self.layers)} layers in {self.spec.numerics.name} numerics"

    def _of_sequences(self, tokens: Any, segment_ids: Any, mtp: bool) -> Logits:
        given = self._whole_sequences(tokens, segment_ids)
        (rows, length), (tokens, ids) = given[0].shape, (spread.padded(x, self.spec.mesh) for x in given)
        flat, failed = flatten(tokens, ids != 0, self.config.vocab_size)
        parts, end = [spread.packed(self.spec.mesh, self.config, ids)], self.mtp[0] if mtp else self
        streams, _ = self._streams(flat, parts)
        if mtp:
            streams, _ = self._mtp_streams(streams, following(flat, ids), parts)
        return _logits(end.hc_head, end.norm, self.head, streams, failed)[:rows, :length]

    def _start(self, tokens: Int[Array, " t"]) -> Streams:
        return _embed(self.embed, tokens, self.config.hc_mult)

    def _mtp_start(self, streams: Streams, following: Int[Array, " t"]) -> Streams:
        return spread.projected(self.mtp[0], streams, lookup(self.embed.weight[...], following))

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
        return tokens, segment_ids

    def _check_vocabulary(self, tokens: Any, real: Any) -> None:
        if known := _checks.on_host(tokens, real):
            for token in known[0][_outside(known[0], known[1], self.config.vocab_size)][:1]:
                raise ValueError(f"token {token} is outside the vocabulary of {self.config.vocab_size}")

    def _streams(
        self, tokens: Int[Array, " t"], parts: Sequence[AttentionMetadata], states: tuple[LayerState, ...] | None = None
    ) -> tuple[Streams, tuple[Any, ...]]:
        return spread.through(list(self.layers), self._start, [tokens], parts, states)

    def _mtp_streams(
        self,
        streams: Streams,
        following: Int[Array, " t"],
        parts: Sequence[AttentionMetadata],
        state: LayerState | None = None,
    ) -> tuple[Streams, Any]:
        streams, (state,) = spread.through(
            [self.mtp[0]], self._mtp_start, [streams, following], parts, state and [state]
        )
        return streams, state


def following(tokens: Int[Array, " t"], segment_ids: Any) -> Int[Array, " t"]:
    """A sequence's last row has no next token, and must not see the next sequence's first."""
    return jnp.roll(jnp.where(batches.begins(segment_ids).ravel(), 0, tokens), -1)


def _outside(tokens: Any, real: Any, vocabulary: int) -> Any:
    return real & ((tokens < 0) | (tokens >= vocabulary))


@jax.jit
def flatten(tokens: Any, real: Any, vocabulary: int) -> tuple[Int[Array, " t"], Bool[Array, " b"]]:
    """The tokens, with 0 for any that cannot be embedded, and the rows in which such a one was real."""
    tokens = tokens.astype(jnp.int32)
    outside = _outside(tokens, real, vocabulary)
    return jnp.where(real & ~outside, tokens, 0).ravel(), outside.any(axis=1)


@functools.partial(jax.jit, static_argnames="streams")
def _embed(embed: Dense, tokens: Int[Array, " t"], streams: int) -> Streams:
    return jnp.repeat(lookup(embed.weight[...], tokens)[:, None], streams, axis=1)


def logits_of(collapse: HyperHead, norm: Norm, head: Dense, streams: Streams) -> Float32[Array, "t vocab"]:
    # For a single token on a GPU, XLA would fuse what follows into the head, and then reject its own fusion.
    return jax.lax.optimization_barrier(head(norm(collapse(streams))))


@jax.jit
def _logits(collapse: HyperHead, norm: Norm, head: Dense, streams: Streams, failed: Bool[Array, " b"]) -> Logits:
    logits = logits_of(collapse, norm, head, streams)
    return jnp.where(failed[:, None, None], jnp.nan, logits.reshape(len(failed), -1, logits.shape[1]))


@dataclasses.dataclass(frozen=True)
class Files:
    """The tokenizer and the other small files that came with a checkpoint, by name."""

    contents: tuple[tuple[str, bytes], ...] = dataclasses.field(default=(), repr=False)


def make_spec(
    config: Config,
    numerics: str,
    backend: str,
    mesh: jax.sharding.Mesh | None,
    frozen_experts: bool,
    index_format: str | None,
) -> Spec:
    if not isinstance(config, Config):
        raise ValueError(f"config must be a Config, such as Config.preset('tiny'), got {config!r:.80}")
    _checks.one_of("backend", backend, dispatch.BACKENDS)
    if mesh is not None:
        meshes.check(mesh, config)
    return Spec(config, modes.named(numerics, index_format), backend, bool(frozen_experts), mesh)


def log_approximations(config: Config) -> None:
    if layers := config._reusing_layers:
        logging.getLogger("dsv4_jax").warning(
            "use_index_cache is on, so results are approximate: layers %s reuse an earlier indexer's picks", layers
        )


def abstract(spec: Spec) -> Model:
    """A model that has shapes and types where its arrays would be."""
    options: dict[str, Any] = {
        "numerics": spec.numerics.name,
        "backend": spec.backend,
        "mesh": spec.mesh,
        "frozen_experts": spec.frozen_experts,
        "index_format": {format: name for name, format in modes.INDEX_FORMATS.items()}.get(spec.numerics.index),
    }
    c, kinds = spec.config, {}

    def block(spec: Spec, i: int, rngs: nnx.Rngs) -> Block:
        """Tracing each layer would take seconds."""
        if (kind := (c.compress_ratios[i], i < c.num_hash_layers, i in c._reusing_layers)) not in kinds:
            kinds[kind] = Block(spec, i, rngs)
        return jax.tree.map(lambda x: x, kinds[kind])

    return jax.eval_shape(lambda: Model(c, rngs=nnx.Rngs(0), _block=block, **options))


def plan_offload(model: Model, offload: int | None) -> int:
    """Raises unless an abstract model fits. Returns how many layers are offloaded, which None leaves open."""
    what = f"a model of {len(model.layers)} layers in {model.spec.numerics.name} numerics"
    size = meshes.bytes_each(model, meshes.sizes_of(model.spec.mesh))
    count = offloading.overflow(model.spec, size) if offload is None else offload
    on_host = len(offloading.spread_evenly(model.spec, count)) * offloading.layer_bytes(model.config)
    _device.fits_device(what, size - on_host, "take fewer layers, or a mesh of more devices, or offload more")
    offloading.check_host(on_host)
    if count and offload is None:
        logging.getLogger("dsv4_jax").warning("%s keeps %d layers' experts in host memory.", what.capitalize(), count)
    return count


def init_cache(model: Model, batch: int, max_len: int) -> Cache:
    """An empty cache for `batch` sequences of up to `max_len` tokens, with its pages assigned."""
    batch = _checks.integer("batch", batch, 1)
    max_len = _checks.integer("max_len", max_len, 1, model.config.max_position_embeddings)
    what, sizes = (
        f"a cache for {batch} × {max_len} tokens",
        (model.config, model.spec.numerics, batch, max_len),
    )
    if batch * max(max_len, kv_cache.PAGE + model.config.sliding_window) >= 2**31:
        raise ValueError(f"{what} is too large: it must hold fewer than 2^31 tokens")
    size = _device.bytes_of(_empty_cache.eval_shape(*sizes))
    if not _checks.tracing():
        _device.fits_device(what, size, "lower batch or max_len")
    return offloading.commit_to_devices(meshes.replicate(_empty_cache(*sizes), model.spec.mesh), model)


_empty_cache = jax.jit(kv_cache.empty, static_argnums=(0, 1, 2, 3))


def explain(model: Model, batch: int = 1, length: int = 1, max_len: int = 4096) -> list[dispatch.Choice]:
    """Which backend each op that has a kernel takes in `model.extend` at these sizes, and why."""
    shape = _checks.integer("batch", batch, 1), _checks.integer("length", length, 1)
    max_len = max(_checks.integer("max_len", max_len, 1), length)
    cache = _empty_cache.eval_shape(model.config, model.spec.numerics, batch, max_len)
    with dispatch.recording() as choices:
        jax.eval_shape(Model.extend, model, jax.ShapeDtypeStruct(shape, jnp.int32), cache)
    return list(dict.fromkeys(choices))
