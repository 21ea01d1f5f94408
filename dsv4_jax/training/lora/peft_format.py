"""The folder of adapters that PEFT and vLLM read: adapter_config.json beside adapter_model.safetensors.

The two differ only in the modules' names. PEFT has those of transformers, and vLLM those of DeepSeek's checkpoints,
which are ours. A tensor's key is `base_model.model.model.layers.N.<module>.lora_A.weight`, or `lora_B`.
"""

import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsv4_jax import _checks
from dsv4_jax.checkpoint import atomic, names, shards
from dsv4_jax.training.lora.contents import (
    Base,
    Contents,
    StoredAdapter,
    name_in_checkpoint,
    read_adapter,
)

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
_FILES = atomic.FileSet((CONFIG, TENSORS).__contains__, CONFIG, work_prefix=".dsv4-exporting-")

_log = logging.getLogger("dsv4_jax")

_PEFT_MODULES = {
    "attn.wq_a": "self_attn.q_a_proj",
    "attn.wq_b": "self_attn.q_b_proj",
    "attn.wkv": "self_attn.kv_proj",
    "attn.wo_a": "self_attn.o_a_proj",
    "attn.wo_b": "self_attn.o_b_proj",
    "attn.compressor.wkv": "self_attn.compressor.kv_proj",
    "attn.compressor.wgate": "self_attn.compressor.gate_proj",
    "attn.indexer.compressor.wkv": "self_attn.compressor.indexer.kv_proj",
    "attn.indexer.compressor.wgate": "self_attn.compressor.indexer.gate_proj",
    "attn.indexer.wq_b": "self_attn.compressor.indexer.q_b_proj",
    "attn.indexer.weights_proj": "self_attn.compressor.indexer.scorer.weights_proj",
    "ffn.shared_experts.w1": "mlp.shared_experts.gate_proj",
    "ffn.shared_experts.w3": "mlp.shared_experts.up_proj",
    "ffn.shared_experts.w2": "mlp.shared_experts.down_proj",
}
"""The linears of a layer, by our names."""
_OUR_MODULES = {ours: ours for ours in _PEFT_MODULES} | {theirs: ours for ours, theirs in _PEFT_MODULES.items()}
_LINEAR = re.compile(r"layers\.(\d+)\.(.+)")
_KEY = re.compile(r"base_model\.model\.((?:model\.)?layers\.(\d+)\.(.+))\.lora_([AB])\.weight")
_MOST_VLLM_RANK = 512

_HARMLESS_OPTIONS = frozenset(
    {
        # What `read` computes.
        *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
        # Where the adapters are, which the tensors show.
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
        # How they were made.
        *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
        *("lora_dropout", "eva_config", "runtime_config"),
        # Settings of features that another option turns on.
        *("megatron_core", "qalora_group_size"),
    }
)
"""Any other option must be off, or in `_ALLOWED_VALUES`. So one that a later PEFT adds is refused until it is known."""
_ALLOWED_VALUES = {
    "bias": ["none"],
    # The other ways to start, such as PiSSA, also change the base's weights.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


def is_in(folder: Path) -> bool:
    """Whether a folder has either of the two files."""
    return any(atomic.current_file(folder, name, _FILES) for name in (CONFIG, TENSORS))


def write(folder: Path, contents: Contents, format: str) -> None:
    """Writes the adapters for "peft" or for "vllm", or raises if that tool would not compute them all."""
    _check_fits(contents, format)
    adapters = {_their_name(linear, format): adapter for linear, adapter in contents.adapters.items()}
    tensors = {}
    for module, adapter in adapters.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = adapter.a
        tensors[f"base_model.model.{module}.lora_B.weight"] = adapter.b
    config = _config_for(adapters, format)
    atomic.remove_leftovers(folder, _FILES)
    with atomic.replacing_checkpoint(folder, _FILES) as new:
        shards.write_arrays(new / TENSORS, tensors, **contents.base.as_metadata())
        (new / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    if format == "peft" and any(linear.endswith(".wo_a") for linear in contents.adapters):
        _log.warning(
            "PEFT takes the grouped wo_a for a plain linear, and raises in its forward pass. "
            "Call merge_and_unload() there first, or drop '*.wo_a'."
        )


def read(folder: Path) -> Contents:
    """Reads a folder with the names of either tool."""
    config_file, file = (_current(folder, name) for name in (CONFIG, TENSORS))
    config = _checks.json_object(config_file)
    _check_options(config_file, config)
    entries, metadata = shards.read_with_metadata(file)
    if not entries:
        raise ValueError(f"{file} holds no tensors")

    matrices: dict[str, dict[str, shards.Entry]] = {}
    their_names = {}
    for key, entry in entries.items():
        match = _KEY.fullmatch(key)
        if match is None or match[3] not in _OUR_MODULES:
            raise ValueError(f"{file} has {key}, which is no adapter of a linear of attention or the shared expert")
        linear = f"layers.{int(match[2])}.{_OUR_MODULES[match[3]]}"
        if their_names.setdefault(linear, match[1]) != match[1]:
            raise ValueError(f"{file} adapts one linear twice, as {their_names[linear]} and as {match[1]}")
        matrices.setdefault(linear, {})[match[4]] = entry

    adapters = {}
    for linear, pair in matrices.items():
        adapter = read_adapter(linear, pair.get("A"), pair.get("B"), file)
        adapters[linear] = adapter._replace(gain=_gain(config_file, config, their_names[linear], len(adapter.a)))
    return Contents(adapters, {}, Base.of_metadata(file, metadata))


def _check_fits(contents: Contents, format: str) -> None:
    """Names all that the format cannot hold at once, so that one `drop` mends it."""
    reasons: dict[str, list[str]] = {}
    for key in contents.weights:
        reasons.setdefault("it holds no whole weights", []).append(name_in_checkpoint(key))
    for linear, adapter in contents.adapters.items():
        if reason := _why_not(linear, adapter, format):
            reasons.setdefault(reason, []).append(linear)
    if reasons:
        faults = [f"{_some_of(group)}, since {reason}" for reason, group in reasons.items()]
        raise ValueError(
            f"the format {format} cannot take {'; nor '.join(faults)}. Leave those out with drop (--drop), which loses "
            "what they have learnt, or merge the adapters and save the model"
        )
    if contents.base.overrides:
        raise ValueError(
            f"the format {format} has no place for the overrides of {', '.join(contents.base.overrides)}, with which "
            "the adapters were trained: merge the adapters and save the model"
        )
    if not contents.adapters:
        raise ValueError("drop leaves no adapter to write")
    if format == "vllm" and len({(len(adapter.a), adapter.gain) for adapter in contents.adapters.values()}) > 1:
        raise ValueError("the format vllm has one rank and one alpha for all adapters, and these differ")


def _why_not(linear: str, adapter: StoredAdapter, format: str) -> str | None:
    if linear.startswith("mtp."):
        return "its tool adapts no MTP layer, which the glob 'mtp' names"
    match = _LINEAR.fullmatch(linear)
    if match is None or match[2] not in _PEFT_MODULES:
        return "its tool has no such linear"
    if format == "vllm" and len(adapter.a) > _MOST_VLLM_RANK:
        return f"vLLM's ranks end at {_MOST_VLLM_RANK}"
    return None


def _some_of(tensor_names: list[str]) -> str:
    shown = names.abridged(tensor_names)
    return ", ".join(shown) if len(shown) <= 3 else f"{', '.join(shown[:2])} and {len(shown) - 2} more"


def _their_name(linear: str, format: str) -> str:
    _, layer, module = linear.split(".", 2)
    return f"model.layers.{layer}.{_PEFT_MODULES[module] if format == 'peft' else module}"


def _config_for(adapters: Mapping[str, StoredAdapter], format: str) -> dict[str, Any]:
    ranks = {module: len(adapter.a) for module, adapter in adapters.items()}
    alphas = {module: adapter.gain * ranks[module] for module, adapter in adapters.items()}
    first = next(iter(adapters))
    # PEFT adapts every module whose name ends in a target, so it gets whole names. vLLM takes their last parts.
    targets = set(adapters) if format == "peft" else {module.rpartition(".")[2] for module in adapters}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": ranks[first],
        "lora_alpha": alphas[first],
        "rank_pattern": {re.escape(module): rank for module, rank in ranks.items() if rank != ranks[first]},
        "alpha_pattern": {re.escape(module): alpha for module, alpha in alphas.items() if alpha != alphas[first]},
        "target_modules": sorted(targets),
        "bias": "none",
    }


def _current(folder: Path, name: str) -> Path:
    """One of the two files, also while a write that was killed has them half exchanged."""
    if file := atomic.current_file(folder, name, _FILES):
        return file
    if name == TENSORS and (folder / "adapter_model.bin").exists():
        raise ValueError(f"{folder} has adapter_model.bin, a pickle, which is never read: save it as {TENSORS}")
    raise FileNotFoundError(f"{folder} has no {name}")


def _check_options(file: Path, config: Mapping[str, Any]) -> None:
    _checks.one_of(f"peft_type in {file}", config.get("peft_type", "LORA"), ["LORA"])
    for option, value in config.items():
        if value and option not in _HARMLESS_OPTIONS and value not in _ALLOWED_VALUES.get(option, []):
            raise ValueError(f"{file} has {option} = {json.dumps(value):.80}, and only plain LoRA is computed")


def _gain(file: Path, config: Mapping[str, Any], module: str, rank: int) -> float:
    """What PEFT multiplies an adapter's product by. It takes the rank from the config, so that must be the tensors'."""
    stated_rank = _option_for(file, config, "r", "rank_pattern", module)
    if stated_rank != rank:
        raise ValueError(f"{file} gives {module} the rank {stated_rank!r}, and its tensors have {rank}")
    alpha = _checks.number(f"lora_alpha in {file}", _option_for(file, config, "lora_alpha", "alpha_pattern", module))
    use_rslora = config.get("use_rslora") or False
    _checks.one_of(f"use_rslora in {file}", use_rslora, [False, True])
    return alpha / (math.sqrt(rank) if use_rslora else rank)


def _option_for(file: Path, config: Mapping[str, Any], option: str, patterns: str, module: str) -> Any:
    """The value under the first regular expression that matches the end of the module's name, or else the option's."""
    try:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
    except (re.error, AttributeError) as error:
        raise ValueError(f"{patterns} in {file} must map regular expressions to numbers: {error}") from None
    if option not in config:
        raise ValueError(f"{file} lacks {option}")
    return config[option]
