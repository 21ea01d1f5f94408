"""Folders of adapters for PEFT and vLLM. tests/model/test_transformers.py runs them in the real PEFT."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.training import parameters
from tests.checkpoint.helpers import all_files, assert_same_model
from tests.helpers import edit_json
from tests.training.small import model
from tests.training.test_lora import adapted, trained

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
PREFIX = "base_model.model.model.layers.0."


def without_mtp(**choice):
    return trained(dsv4.add_lora(model(), 2, alpha=6, rngs=nnx.Rngs(0), targets="layers", **choice))


@pytest.fixture
def exported(tmp_path):
    dsv4.save_lora(without_mtp(), tmp_path / "peft", "peft")
    return tmp_path / "peft"


@pytest.mark.parametrize("format", ["peft", "vllm"])
def test_what_is_exported_loads_again(tmp_path, format):
    dsv4.save_lora(without_mtp(), tmp_path, format)
    for location in (tmp_path, tmp_path / TENSORS):
        assert_same_model(dsv4.load_lora(model(), location), without_mtp())


def test_vllm_gets_the_names_that_its_source_has(tmp_path):
    """vLLM's `DeepseekV4ForCausalLM` packs wq_a with wkv, wkv with wgate and w1 with w3, and skips `mtp.`."""
    own = adapted("exact")
    dsv4.save_lora(own, tmp_path, "vllm", drop="mtp")
    tensors = safetensors.numpy.load_file(tmp_path / TENSORS)
    modules = [
        "attn.wq_a",
        "attn.wq_b",
        "attn.wkv",
        "attn.wo_a",
        "attn.wo_b",
        "attn.compressor.wkv",
        "attn.compressor.wgate",
        "attn.indexer.wq_b",
        "attn.indexer.weights_proj",
        "attn.indexer.compressor.wkv",
        "attn.indexer.compressor.wgate",
        "ffn.shared_experts.w1",
        "ffn.shared_experts.w2",
        "ffn.shared_experts.w3",
    ]
    assert tensors.keys() == {f"{PREFIX}{module}.lora_{matrix}.weight" for module in modules for matrix in "AB"}
    np.testing.assert_array_equal(tensors[f"{PREFIX}attn.wkv.lora_B.weight"], own.layers[0].attn.wkv.lora.b[...])
    config = json.loads((tmp_path / CONFIG).read_text())
    assert (config["peft_type"], config["r"], config["lora_alpha"]) == ("LORA", 2, 6)
    assert set(config["target_modules"]) == {module.rpartition(".")[2] for module in modules}


@pytest.mark.parametrize("format", ["peft", "vllm"])
def test_nothing_is_dropped_unasked(tmp_path, format):
    own = dsv4.add_lora(model(), 2, rngs=nnx.Rngs(0), trainable=["*.hc_ffn_fn"])
    with pytest.raises(ValueError, match=r"take layers\.0\.hc_ffn_fn, .*no whole weights; nor mtp\.0\..*no MTP layer"):
        dsv4.save_lora(own, tmp_path / "out", format)
    with pytest.raises(ValueError, match=r"drop: '\*\.q_proj' matches no adapter"):
        dsv4.save_lora(own, tmp_path / "out", format, drop=["mtp", "*.q_proj"])
    with pytest.raises(ValueError, match="leaves no adapter"):
        dsv4.save_lora(own, tmp_path / "out", format, drop="*")
    assert not list(tmp_path.iterdir())
    dsv4.save_lora(own, tmp_path / "out", format, drop=["mtp.*", "*.hc_ffn_fn"])


def test_vllm_takes_one_rank_of_at_most_512(tmp_path):
    with pytest.raises(ValueError, match="ranks end at 512"):
        dsv4.save_lora(dsv4.add_lora(model(), 513, rngs=nnx.Rngs(0), targets="layers.*.wq_a"), tmp_path, "vllm")
    mixed = without_mtp()
    mixed.layers[0].attn.wkv.lora.gain = 0.5
    with pytest.raises(ValueError, match="one rank and one alpha"):
        dsv4.save_lora(mixed, tmp_path, "vllm")
    dsv4.save_lora(mixed, tmp_path / "a.safetensors")
    assert_same_model(dsv4.load_lora(model(), tmp_path / "a.safetensors"), mixed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora = true"),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights = "pissa"'),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"bias": "all"}, "bias"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"an_option_of_next_year": 1}, "an_option_of_next_year"),
        ({"peft_type": "IA3"}, "peft_type .* must be 'LORA'"),
        ({"r": 4}, "the rank 4, and its tensors have 2"),
        ({"lora_alpha": "6"}, "lora_alpha .* must be a finite number"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern .* regular expressions"),
    ],
)
def test_an_option_that_we_do_not_compute_is_refused_by_name(exported, options, message):
    edit_json(exported / CONFIG, **options)
    with pytest.raises(ValueError, match=message) as refusal:
        dsv4.load_lora(model(), exported)
    assert CONFIG in str(refusal.value)


def test_damaged_and_ambiguous_folders_are_named(exported):
    tensors = safetensors.numpy.load_file(exported / TENSORS)
    a = tensors[f"{PREFIX}self_attn.kv_proj.lora_A.weight"]
    for changes, message in [
        ({"base_model.model.lm_head.lora_A.weight": a}, "lm_head.lora_A.weight, which is no adapter"),
        ({f"{PREFIX}attn.wkv.lora_A.weight": a}, "adapts one linear twice"),
        ({f"{PREFIX}self_attn.kv_proj.lora_A.weight": None}, "only one of the two matrices"),
        ({f"{PREFIX}self_attn.kv_proj.lora_A.weight": a.T.copy()}, "has the shapes"),
        ({f"{PREFIX}self_attn.kv_proj.lora_A.weight": a * np.nan}, "holds NaN"),
    ]:
        safetensors.numpy.save_file({k: x for k, x in (tensors | changes).items() if x is not None}, exported / TENSORS)
        with pytest.raises(ValueError, match=message) as refusal:
            dsv4.load_lora(model(), exported)
        assert TENSORS in str(refusal.value)

    dsv4.save_lora(without_mtp(), exported / "adapters.safetensors")
    with pytest.raises(ValueError, match="has both"):
        dsv4.load_lora(model(), exported)
    (exported / TENSORS).rename(exported / "adapter_model.bin")
    with pytest.raises(ValueError, match="a pickle, which is never read"):
        dsv4.load_lora(model(), exported / CONFIG)


def test_an_export_into_a_checkpoints_folder_leaves_the_checkpoint(tmp_path):
    dsv4.save(model(), tmp_path)
    before = all_files(tmp_path)
    for _ in range(2):
        dsv4.save_lora(without_mtp(), tmp_path, "peft")
    assert all_files(tmp_path).keys() - before.keys() == {CONFIG, TENSORS}
    assert before.items() <= all_files(tmp_path).items()


@pytest.mark.parametrize("renames", range(4))
def test_an_export_that_is_killed_leaves_one_whole_set(exported, monkeypatch, renames):
    """From the first rename on, the new files count."""
    new = parameters.replaced(without_mtp(), {name: 2 * x for name, x in parameters.values(without_mtp()).items()})
    for linear in (module for _, module in nnx.iter_graph(new) if hasattr(module, "gain")):
        linear.gain = 1.0
    replace, left = Path.replace, iter(range(renames))

    def replace_until_killed(file, target):
        if next(left, None) is None:
            raise SystemExit
        return replace(file, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_killed)
        with pytest.raises(SystemExit):
            dsv4.save_lora(new, exported, "peft")
    assert_same_model(dsv4.load_lora(model(), exported), new)
    dsv4.save_lora(new, exported, "peft")
    assert all_files(exported).keys() == {CONFIG, TENSORS}


def test_the_command_exports_a_run(run, tmp_path):
    dsv4.save_lora(adapted("exact"), tmp_path / "adapters.safetensors")
    assert "no MTP layer" in run("export", tmp_path, "--format", "vllm")[0]
    assert run("export", tmp_path, "--format", "vllm", "--drop", "mtp")[:2] == (0, f"Wrote {tmp_path / 'vllm'}\n")
    got, want = dsv4.load_lora(model(), tmp_path / "vllm"), parameters.values(adapted("exact"))
    want = {name: x for name, x in want.items() if "mtp" not in name}
    jax.tree.map(np.testing.assert_array_equal, parameters.values(got), want)

    over_itself = ("export", tmp_path, "--format", "dsv4", "--drop", "mtp", "-o", tmp_path / "adapters.safetensors")
    assert "would replace the adapters that are read" in run(*over_itself)[0]
