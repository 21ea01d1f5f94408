"""Translates between the three spellings of config.json and the fields of `Config`.

The fields are named as on the hub. DeepSeek's inference code uses shorter names, and transformers
writes layer types in place of ratios.
"""

from typing import Any

from dsv4_jax import _checks

Json = dict[str, Any]

ADDITIONS = "dsv4_jax"
ADDITIONS_VERSION = 1

_INFERENCE_NAMES = {
    "dim": "hidden_size",
    "moe_inter_dim": "moe_intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_hash_layers": "num_hash_layers",
    "n_mtp_layers": "num_nextn_predict_layers",
    "n_heads": "num_attention_heads",
    "n_activated_experts": "num_experts_per_tok",
    "score_func": "scoring_func",
    "route_scale": "routed_scaling_factor",
    "rope_head_dim": "qk_rope_head_dim",
    "window_size": "sliding_window",
    "norm_eps": "rms_norm_eps",
}
_YARN_NAMES = {
    "factor": "rope_factor",
    "original_max_position_embeddings": "original_seq_len",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
}
# Keys that would describe another model if they had another value.
_FIXED = {
    "model_type": "deepseek_v4",
    "attention_bias": False,
    "hidden_act": "silu",
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_key_value_heads": 1,
    "scoring_func": "sqrtsoftplus",
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
}
_QUANTIZATION = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}
INDEX_REUSE = {"use_index_cache": False, "index_topk_freq": 1, "index_topk_pattern": None}
_LAYER_TYPES = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def read(raw: Json) -> Json:
    """`raw` under the names of Config's fields. Keys that mean nothing here are passed on as they are."""
    _refuse_other_models(raw)
    keys = {name: value for name, value in raw.items() if value or name not in INDEX_REUSE}
    _take(keys, ADDITIONS, dict)
    for short, name in _INFERENCE_NAMES.items():
        if short in keys:
            _agree(keys, name, keys.pop(short), short)
    for name, value in _FIXED.items():
        _checks.one_of(name, keys.pop(name, value), [value])
    _read_quantization(keys)
    _read_rope(keys)
    _read_layer_types(keys)
    drafter = [name for name in keys if name.startswith("dspark_")]
    if drafter:
        keys = {name: value for name, value in keys.items() if name not in drafter}
        keys |= {"num_nextn_predict_layers": 0, "dspark": True}
    return keys


def write(fields: Json) -> Json:
    """The hub's spelling."""
    keys = {"architectures": ["DeepseekV4ForCausalLM"], **fields, **_FIXED, "torch_dtype": "bfloat16"}
    yarn = {hub: keys.pop(name) for hub, name in _YARN_NAMES.items()}
    keys["rope_scaling"] = {"type": "yarn", **yarn} if yarn["original_max_position_embeddings"] else None
    keys["quantization_config"] = _QUANTIZATION
    del keys["dspark"]  # That drafter is never loaded, so never saved.
    return {name: value for name, value in keys.items() if (name, value) not in INDEX_REUSE.items()}


def _agree(keys: Json, name: str, value: Any, source: str) -> None:
    if keys.setdefault(name, value) != value:
        raise ValueError(f"{name} is {keys[name]!r}, but {source} makes it {value!r}")


def _take(keys: Json, name: str, kind: type) -> Any:
    value = keys.pop(name, None)
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{name} must be a JSON {'object' if kind is dict else 'list'}, got {value!r}")
    return value or kind()


def _refuse_other_models(raw: Json) -> None:
    if str(raw.get("model_type")).startswith("deepseek_v41"):
        raise ValueError(f"model_type is {raw['model_type']!r}: DeepSeek-V4.1 is not supported")
    if raw.get("vision_n_layers"):
        raise ValueError("vision_n_layers is set: the vision variant is not supported")


def _read_quantization(keys: Json) -> None:
    scheme = _take(keys, "quantization_config", dict)
    foreign = [
        f"quantization_config.{name} is {scheme[name]!r}"
        for name, value in _QUANTIZATION.items()
        if scheme.get(name) not in (value, None)
    ]
    foreign += [
        f"{name} is {source[name]!r}"
        for source in (keys, scheme)
        for name in ("quantization", "quant_algo", "moe_quant_algo", "bits")
        if source.get(name)
    ]
    if foreign:
        raise ValueError(
            f"{foreign[0]:.200}: third-party requantizations are not supported, only DeepSeek's FP8 and FP4"
        )
    if scheme.get("expert_dtype"):
        _agree(keys, "expert_dtype", scheme["expert_dtype"], "quantization_config")
    if keys.get("expert_dtype", "") is None:
        del keys["expert_dtype"]
    for name in ("dtype", "torch_dtype", "scale_fmt"):  # The tensors' own headers settle these.
        keys.pop(name, None)


def _read_rope(keys: Json) -> None:
    if "rope_scaling" not in keys and "rope_parameters" not in keys:
        return
    yarn, parameters = _take(keys, "rope_scaling", dict), dict(_take(keys, "rope_parameters", dict))
    main, compress = _take(parameters, "main", dict), _take(parameters, "compress", dict)
    for name, source in (("rope_theta", main or parameters), ("compress_rope_theta", compress)):
        if "rope_theta" in source:
            _agree(keys, name, source["rope_theta"], "rope_parameters")
    yarn = compress or yarn or parameters
    kind = yarn.get("rope_type", yarn.get("type", "yarn" if "factor" in yarn else "default"))
    _checks.one_of("the type of rope_scaling", kind, ["yarn", "default"])
    _checks.one_of("the attention_factor of rope_scaling", yarn.get("attention_factor") or 1, [1])
    if kind == "default":
        keys["original_seq_len"] = 0
        return
    for hub, name in _YARN_NAMES.items():
        if hub in yarn:
            _agree(keys, name, yarn[hub], "rope_scaling")


def _read_layer_types(keys: Json) -> None:
    rates = _LAYER_TYPES | _take(keys, "compress_rates", dict)
    if types := _take(keys, "layer_types", list):
        for name in types:
            _checks.one_of("each of layer_types", name, rates)
        ratios, given = [rates[name] for name in types], _take(keys, "compress_ratios", list)
        if given and given[: len(ratios)] != ratios:
            raise ValueError("compress_ratios and layer_types disagree")
        keys["compress_ratios"] = given or ratios
    if routing := _take(keys, "mlp_layer_types", list):
        hashed = routing.count("hash_moe")
        if routing != ["hash_moe"] * hashed + ["moe"] * (len(routing) - hashed):
            raise ValueError("mlp_layer_types must be a run of 'hash_moe' and then a run of 'moe'")
        keys["num_hash_layers"] = hashed
    if (share := keys.pop("partial_rotary_factor", None)) and "qk_rope_head_dim" not in keys:
        width = _checks.integer("head_dim", keys.get("head_dim", 512), 1)
        keys["qk_rope_head_dim"] = round(_checks.number("partial_rotary_factor", share) * width)
