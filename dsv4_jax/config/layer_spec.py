"""What kind of layer each one is. This is the only place that gives a compression ratio a meaning.

A spec holds no layer number, so equal layers share one trace and one compiled program.
"""

import dataclasses
from typing import Literal, NamedTuple

from dsv4_jax.config.config import Config

type Rope = Literal["plain", "compressed"]
"""Which RoPE a layer has: base `rope_theta`, or base `compress_rope_theta` with YaRN."""

type Router = Literal["score", "hash"]
"""How a token's experts are chosen: by their affinity scores, or from a table of token ids."""

CSA_RATIO = 4
"""The compression ratio m of Compressed Sparse Attention. Any greater ratio is the m' of an HCA layer."""


class Compression(NamedTuple):
    """How a compressor pools tokens into rows of the KV cache."""

    ratio: int
    """A row is made for each group of so many tokens."""
    overlap: bool
    """Whether a row also pools the group before its own."""
    rope: Rope

    @property
    def series(self) -> int:
        """How many series of values and gates a token has: one for each group that pools it."""
        return 2 if self.overlap else 1

    @property
    def span(self) -> int:
        """How many tokens one row pools."""
        return self.series * self.ratio


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """What a layer attends to besides its sliding window."""

    ratio: int
    """Tokens to a compressed row. With 0 the layer has no compressor."""
    overlap: bool
    rope: Rope
    has_indexer: bool
    """Whether attention takes the top k compressed rows. If not, it takes all."""
    reuses_topk: bool = False
    """Whether the top k are those of the latest indexer that ran at this ratio, and the layer's own is skipped."""

    @property
    def compression(self) -> Compression | None:
        return Compression(self.ratio, self.overlap, self.rope) if self.ratio else None

    @property
    def name(self) -> str:
        """The V4 report's name for this kind of attention."""
        if self.has_indexer:
            return "CSA"
        return "HCA" if self.ratio else "sliding window"


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """All that tells one layer from another."""

    attention: AttentionSpec
    router: Router


def attention_spec(ratio: int) -> AttentionSpec:
    """The attention that an entry of `compress_ratios` stands for (V4 report, section 2.3)."""
    if ratio == 0:
        return AttentionSpec(ratio, overlap=False, rope="plain", has_indexer=False)
    if ratio == CSA_RATIO:
        return AttentionSpec(ratio, overlap=True, rope="compressed", has_indexer=True)
    return AttentionSpec(ratio, overlap=False, rope="compressed", has_indexer=False)


def layer_specs(config: Config) -> list[LayerSpec]:
    """The specs of the backbone's layers, and then those of the MTP layers."""
    specs: list[LayerSpec] = []
    for index, ratio in enumerate(config.compress_ratios):
        attention = attention_spec(ratio)
        attention = dataclasses.replace(attention, reuses_topk=_reuses_topk(config, attention, earlier=specs))
        router = "hash" if index < config.num_hash_layers else "score"
        specs.append(LayerSpec(attention, router))
    return specs


def compressions(config: Config) -> list[Compression]:
    """Each kind of compression that some layer has."""
    kinds = {layer.attention.compression for layer in layer_specs(config)}
    return sorted(kind for kind in kinds if kind is not None)


def reusing_layers(config: Config) -> list[int]:
    """The layers that skip their indexer under `use_index_cache`."""
    return [index for index, layer in enumerate(layer_specs(config)) if layer.attention.reuses_topk]


def _reuses_topk(config: Config, attention: AttentionSpec, earlier: list[LayerSpec]) -> bool:
    """Picks number a layer's groups, so only layers of one ratio share them. The first of those makes its own."""
    index = len(earlier)
    if not config.use_index_cache or not attention.has_indexer or index >= config.num_hidden_layers:
        return False
    num_before = sum(layer.attention.has_indexer and layer.attention.ratio == attention.ratio for layer in earlier)
    if config.index_topk_pattern is not None:
        return num_before > 0 and config.index_topk_pattern[index : index + 1] == "S"
    return num_before % config.index_topk_freq != 0
