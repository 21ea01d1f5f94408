import dataclasses
import json

import pytest

from dsv4_jax import Config
from tests.helpers import ORACLE

HUB = json.loads((ORACLE / "tiny/config.json").read_text())
TINY = Config.read(ORACLE / "tiny/config.json")
SAME_NAME = ("vocab_size", "n_routed_experts", "q_lora_rank", "head_dim", "o_groups", "o_lora_rank")
INFERENCE = {
    **{key: HUB[key] for key in (*SAME_NAME, "index_n_heads", "index_topk", "compress_ratios")},
    **{"dim": 256, "moe_inter_dim": 128, "n_layers": 4, "n_hash_layers": 2, "n_heads": 4, "window_size": 64},
    **{"n_activated_experts": 3, "score_func": "sqrtsoftplus", "route_scale": 1.5, "rope_head_dim": 64},
    **{"original_seq_len": 320, "rope_factor": 16, "dtype": "fp8", "scale_fmt": "ue8m0"},
}
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
REWRITTEN = ("compress_ratios", "num_hash_layers", "rope_scaling", "qk_rope_head_dim", "compress_rope_theta")
TRANSFORMERS = {
    **{key: value for key, value in HUB.items() if key not in REWRITTEN},
    "layer_types": ["sliding_attention", SPARSE, HEAVY, SPARSE],
    "compress_rates": {SPARSE: 4, HEAVY: 128},
    "mlp_layer_types": ["hash_moe", "hash_moe", "moe", "moe"],
    "partial_rotary_factor": 0.25,
    "rope_parameters": {
        "main": {"rope_type": "default", "rope_theta": 10000},
        "compress": {
            **HUB["rope_scaling"],
            "rope_type": "yarn",
            "rope_theta": 160000,
            "attention_factor": 1.0,
        },
    },
}


def read(tmp_path, content, encoding="utf-8"):
    (tmp_path / "config.json").write_text(json.dumps(content), encoding=encoding)
    return Config.read(tmp_path / "config.json")


def test_the_hubs_spelling():
    assert (TINY.compress_ratios, TINY.original_seq_len, TINY.sliding_window) == ((0, 4, 128, 4, 0), 320, 64)


def test_the_other_spellings(tmp_path):
    assert read(tmp_path, TRANSFORMERS) == TINY
    assert read(tmp_path, INFERENCE) == dataclasses.replace(TINY, max_position_embeddings=1048576)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_and_unknown_keys(tmp_path, encoding):
    config = read(tmp_path, HUB | {"note": "é"}, encoding)
    assert config == TINY
    assert json.loads(config._to_json()).items() >= (HUB | {"note": "é"}).items()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "deepseek_v41_text"}, "V4.1"),
        ({"compress_ratios": [0, 2, 1, 4, 0]}, "V4.1"),
        ({"model_type": "llama"}, "model_type"),
        ({"vision_n_layers": 24}, "vision_n_layers"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq.*requantizations"),
        ({"quantization_config": {"quant_method": "fp8", "moe_quant_algo": "NVFP4"}}, "NVFP4"),
        ({"quantization": {"bits": 4}}, "requantizations"),
        ({"expert_dtype": "int4"}, "expert_dtype"),
        ({"compress_ratios": [0, 4]}, "compress_ratios"),
        ({"compress_ratios": [0, 4, 8, 4]}, "compress_ratios"),
        ({"hidden_size": "256"}, "hidden_size"),
        ({"hidden_size": -256}, "hidden_size"),
        ({"dim": 512}, "hidden_size is 256, but dim"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        ({"rope_scaling": 4}, "rope_scaling"),
        ({"o_groups": 3}, "o_groups"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"layer_types": [SPARSE] * 4}, "layer_types"),
    ],
)
def test_refusals_name_the_key(tmp_path, changes, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        read(tmp_path, HUB | changes)


def test_a_missing_key_and_a_broken_file(tmp_path):
    with pytest.raises(ValueError, match="lacks index_topk"):
        read(tmp_path, {key: value for key, value in HUB.items() if key != "index_topk"})
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        Config.read(tmp_path / "config.json")
    with pytest.raises(ValueError, match="'tiny' or 'flash' or 'pro'"):
        Config.preset("small")
