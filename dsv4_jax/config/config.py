"""The sizes of a DeepSeek-V4 model."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from dsv4_jax import _checks
from dsv4_jax.config import spellings

_PRESETS = ("tiny", "flash", "pro")
_MAY_BE_ZERO = ("num_hash_layers", "num_nextn_predict_layers", "original_seq_len", "swiglu_limit")


def bundled(name: str) -> Path:
    package = Path(__file__).parent.parent
    folder = package / "_checkpoints"  # Where a wheel keeps what a checkout has beside the package.
    return (folder if folder.is_dir() else package.parent / "checkpoints") / name


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Fields are named as in config.json on the hub. The defaults are what Flash and Pro share."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    max_position_embeddings: int = 1048576
    num_nextn_predict_layers: int = 1
    rms_norm_eps: float = 1e-6
    bos_token_id: int | None = 0
    eos_token_id: int | tuple[int, ...] | None = 1

    compress_ratios: tuple[int, ...]
    """0, 4 or 128 for each layer and then for each MTP layer, which has 0 if it is left out."""
    num_attention_heads: int
    head_dim: int = 512
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int = 1024
    sliding_window: int = 128
    index_n_heads: int = 64
    index_head_dim: int = 128
    index_topk: int
    use_index_cache: bool = False
    """An approximation: some layers of ratio 4 skip their indexer, and take the picks of the latest one that ran."""
    index_topk_freq: int = 1
    """With `use_index_cache`, one in so many of those layers runs its indexer."""
    index_topk_pattern: str | None = None
    """Or a letter for each layer of any ratio, which is S where the indexer is skipped."""

    qk_rope_head_dim: int = 64
    rope_theta: float = 10000.0
    compress_rope_theta: float = 160000.0
    original_seq_len: int = 65536
    """The length that YaRN stretches by `rope_factor`; 0 turns YaRN off."""
    rope_factor: float = 16.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0

    n_routed_experts: int
    num_experts_per_tok: int = 6
    num_hash_layers: int = 3
    moe_intermediate_size: int
    routed_scaling_factor: float
    swiglu_limit: float = 10.0
    """0 turns the clamp off."""
    expert_dtype: str = "fp4"

    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6

    dspark: bool = False
    """The checkpoint holds a DSpark drafter in place of MTP."""
    _other_keys: str = dataclasses.field(default="{}", compare=False, repr=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int:
                self._set(name, _checks.integer(name, value, 0 if name in _MAY_BE_ZERO else 1, 2**31 - 1))
            elif field.type is float:
                self._set(name, _checks.number(name, value))
                if value == 0 and name not in _MAY_BE_ZERO:
                    raise ValueError(f"{name} must be above 0")
        if isinstance(self.eos_token_id, list):
            self._set("eos_token_id", tuple(self.eos_token_id))
        for token in self._stop_tokens:
            _checks.integer("eos_token_id", token, 0, self.vocab_size - 1)
        if self.bos_token_id is not None:
            _checks.integer("bos_token_id", self.bos_token_id, 0, self.vocab_size - 1)
        _checks.one_of("expert_dtype", self.expert_dtype, ["fp4", "fp8"])
        _checks.one_of("use_index_cache", self.use_index_cache, [False, True])
        if isinstance(pattern := self.index_topk_pattern, list | tuple):
            self._set("index_topk_pattern", "".join(str(letter)[:1] for letter in pattern))
        elif not isinstance(pattern, str | None):
            raise ValueError(f"index_topk_pattern must be a letter for each layer, got {pattern!r}")
        self._check_ratios()
        self._check_sizes()

    @classmethod
    def preset(cls, name: str) -> "Config":
        """One of "tiny", "flash" and "pro"."""
        _checks.one_of("the preset", name, _PRESETS)
        return cls.read(bundled(f"{name}.json"))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Config":
        """Reads a config.json as the hub, DeepSeek's inference code or transformers spells it."""
        raw = _checks.json_object(Path(path))
        try:
            keys = spellings.read(raw)
            fields = [field for field in dataclasses.fields(cls) if not field.name.startswith("_")]
            missing = [f.name for f in fields if f.default is dataclasses.MISSING and f.name not in keys]
            if missing:
                raise ValueError(f"lacks {', '.join(missing)}")
            known = {field.name: keys.pop(field.name) for field in fields if field.name in keys}
            return cls(**known, _other_keys=json.dumps(keys))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def first_layers(self, layers: int) -> "Config":
        """The model cut after `layers` layers. A cut model has no MTP layer."""
        if _checks.integer("layers", layers, 1, self.num_hidden_layers) == self.num_hidden_layers:
            return self
        return dataclasses.replace(
            self,
            num_hidden_layers=layers,
            num_hash_layers=min(self.num_hash_layers, layers),
            num_nextn_predict_layers=0,
        )

    def _to_json(self) -> str:
        fields = dataclasses.asdict(self)
        others = json.loads(fields.pop("_other_keys"))
        return json.dumps(spellings.write(others | fields), indent=2, sort_keys=True) + "\n"

    @property
    def _stop_tokens(self) -> tuple[int, ...]:
        eos = self.eos_token_id
        return () if eos is None else eos if isinstance(eos, tuple) else (eos,)

    @property
    def _reusing_layers(self) -> list[int]:
        layers = [i for i, ratio in enumerate(self.compress_ratios[: self.num_hidden_layers]) if ratio == 4]
        if not self.use_index_cache:
            return []
        if self.index_topk_pattern is not None:
            return [i for i in layers[1:] if self.index_topk_pattern[i : i + 1] == "S"]
        return [i for number, i in enumerate(layers) if number % self.index_topk_freq]

    def _with_index_topk_freq(self, freq: int | None) -> "Config":
        if freq is None:
            return self
        return dataclasses.replace(self, use_index_cache=freq != 1, index_topk_freq=freq, index_topk_pattern=None)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_ratios(self) -> None:
        ratios, layers = self.compress_ratios, self.num_hidden_layers
        if not isinstance(ratios, list | tuple) or len(ratios) < layers:
            raise ValueError(f"compress_ratios must list a ratio for each of num_hidden_layers = {layers}")
        for ratio in ratios:
            if _checks.integer("each of compress_ratios", ratio, 0) in (1, 2):
                raise ValueError(f"compress_ratios holds a {ratio}: DeepSeek-V4.1 is not supported")
            _checks.one_of("each of compress_ratios", ratio, [0, 4, 128])
        drafts = _checks.integer("num_nextn_predict_layers", self.num_nextn_predict_layers, 0, 8)
        self._set("compress_ratios", (*ratios, *[0] * drafts)[: layers + drafts])

    def _check_sizes(self) -> None:
        rotary, heads, keys = self.qk_rope_head_dim, self.num_attention_heads, self.index_head_dim
        rules = {
            "qk_rope_head_dim must be even, below head_dim and at most index_head_dim": (
                rotary % 2 == 0 and rotary < self.head_dim and rotary <= keys
            ),
            "index_head_dim must be a power of two, and at least 32": keys >= 32 and keys.bit_count() == 1,
            "o_groups must divide num_attention_heads": heads % self.o_groups == 0,
            "num_experts_per_tok must be at most n_routed_experts": (self.num_experts_per_tok <= self.n_routed_experts),
            "hidden_size must be a multiple of 32": self.hidden_size % 32 == 0,
            "moe_intermediate_size must be a multiple of 32": self.moe_intermediate_size % 32 == 0,
            "rope_theta and compress_rope_theta must be above 1": (min(self.rope_theta, self.compress_rope_theta) > 1),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)
