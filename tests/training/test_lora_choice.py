"""`targets` and `trainable`."""

import numpy as np
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.training import parameters
from tests.checkpoint.helpers import assert_same_model, perturbed
from tests.training.small import TOKENS, model
from tests.training.test_lora import weight_of


def chosen(numerics="release", **choice):
    return dsv4.add_lora(model(numerics, mtp=False), 2, rngs=nnx.Rngs(0), **choice)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"targets": ["*.attn.wq_?"]}, "attn.wq_a.lora attn.wq_b.lora"),
        ({"targets": "layers.0.attn.compressor"}, "attn.compressor.wkv.lora attn.compressor.wgate.lora"),
        ({"targets": ["*.wo_b.weight"], "trainable": ["head"]}, "attn.wo_b.lora head.weight"),
        ({"targets": ["*.wo_?"], "trainable": ["*.wo_a"]}, "attn.wo_b.lora attn.wo_a.weight"),
        ({"targets": [], "trainable": ["*.hc_attn_fn", "*.gate"]}, "hc_attn.fn ffn.gate.weight"),
        ({"targets": [], "trainable": "*.experts"}, " ".join(f"ffn.experts.w{n}.weight" for n in (1, 2, 3))),
    ],
)
def test_globs_choose_by_the_checkpoints_names(choice, expected):
    trained = {name.removesuffix(".a").removesuffix(".b") for name in parameters.values(chosen(**choice))}
    assert {name.removeprefix("layers.0.") for name in trained} == set(expected.split())


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"targets": ["*.wq_a", "*.q_proj"]}, r"targets: '\*.q_proj' matches no frozen linear"),
        ({"targets": ["wq_a"]}, r"write '\*.wq_a'"),
        ({"targets": ["head"]}, "matches no frozen linear that can have an adapter"),
        ({"targets": ["*.experts.*"]}, "matches no frozen linear"),
        ({"targets": ["*.wq_a"], "trainable": ["*.wq_a"]}, "matches no frozen linear"),
        ({"trainable": ["layers.0.attn_nrom"]}, "the nearest name is layers.0.attn_norm"),
        ({"trainable": ["*.gate.bias"]}, "matches no weight that can train"),
        ({"trainable": ["*.experts.3"]}, r"train together, so name layers\.0\.ffn\.experts"),
        ({"trainable": ["*.experts.*.w1"]}, "train together"),
        ({"targets": []}, "nothing would train"),
        ({"trainable": None}, "trainable must be globs"),
    ],
)
def test_a_bad_choice_is_refused(choice, message):
    with pytest.raises(ValueError, match=message):
        chosen(**choice)


def test_a_packed_weight_trains_from_its_own_values_and_all_else_stays():
    base = model("release", mtp=False)
    before = chosen(targets="*.wq_b", trainable=["*.attn.wkv", "norm"])
    np.testing.assert_array_equal(weight_of(before.layers[0].attn.wkv), weight_of(base.layers[0].attn.wkv))

    state, _ = dsv4.TrainState.create(before, dsv4.Recipe(warmup=0, learning_rate=0.01)).advance(TOKENS)
    old, new = (parameters.values(each, object) for each in (before, state.model))
    changed = {name for name in old if np.asarray(old[name]).tobytes() != np.asarray(new[name]).tobytes()}
    assert changed >= {"layers.0.attn.wkv.weight", "norm.weight", "layers.0.attn.wq_b.lora.b"}
    assert changed <= parameters.values(before).keys()


@pytest.mark.parametrize("targets", [["*.attn.wq_?"], []])
def test_weights_that_train_in_full_are_saved_loaded_and_merged(tmp_path, targets):
    fresh = chosen(targets=targets, trainable=["*.attn.wkv", "*.experts", "*norm", "hc_head_*"])
    trained = parameters.replaced(fresh, perturbed(parameters.values(fresh)))
    dsv4.save_lora(trained, tmp_path / "a.safetensors")
    assert_same_model(dsv4.load_lora(model("release", mtp=False), tmp_path / "a.safetensors"), trained)

    dsv4.save(dsv4.merge_lora(trained), tmp_path / "merged")
    merged = dsv4.load(tmp_path / "merged")
    np.testing.assert_array_equal(merged.layers[0].attn.wkv.matrix, trained.layers[0].attn.wkv.matrix)
    assert merged.layers[0].attn.wo_b.is_packed and not parameters.is_adapted(merged)


def test_adapters_for_the_first_layers_are_not_taken_for_a_whole_model(loaded, folder, tmp_path):
    """Any subset of linears may have adapters, so the tensors alone would not show it."""
    first = dsv4.add_lora(dsv4.load(folder("tiny"), layers=1), 2, rngs=nnx.Rngs(0))
    dsv4.save_lora(first, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match="that had 1 layers, and this one has 4"):
        dsv4.load_lora(loaded("tiny", "release"), tmp_path / "a.safetensors")
