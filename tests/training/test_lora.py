import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.training import parameters
from tests.helpers import assert_same_logits, error
from tests.training.small import TOKENS, model


def adapted(numerics, size=0.05):
    fresh, rng = dsv4.add_lora(model(numerics), 2, alpha=6, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    values = {n: size * rng.standard_normal(x.shape) for n, x in parameters.values(fresh).items() if n.endswith(".b")}
    return parameters.replaced(fresh, jax.tree.map(jax.numpy.asarray, values))


def test_adapters_start_as_nothing_and_then_equal_their_merge():
    assert_same_logits(adapted("exact", 0)(TOKENS), model()(TOKENS))
    own, merged = adapted("exact"), dsv4.merge_lora(adapted("exact"))
    assert error(own(TOKENS), model()(TOKENS)) > 0.1
    assert_same_logits(own(TOKENS), merged(TOKENS))
    assert jax.tree.structure(merged) == jax.tree.structure(model())
    (new,) = dsv4.generate(own, [TOKENS[0, :44].tolist()], 4)
    assert new == merged(np.array([[*TOKENS[0, :44], *new]] * 2))[0, 43:47].argmax(axis=1).tolist()


def test_the_file(tmp_path):
    own, file = adapted("release"), tmp_path / "new" / "a.safetensors"
    dsv4.save_lora(own, file)
    again = dsv4.load_lora(model("release"), file)
    jax.tree.map(np.testing.assert_array_equal, dsv4.named_tensors(again), dsv4.named_tensors(own))
    assert again.layers[0].attn.wkv.lora.gain == 3 and list(file.parent.iterdir()) == [file]

    wider = jax.eval_shape(lambda: dsv4.Model(dataclasses.replace(own.config, q_lora_rank=256), rngs=nnx.Rngs(0)))
    for other, message in [
        (wider, "no adapter of"),
        (model("release", mtp=False), "no place for mtp"),
        (own, "already"),
    ]:
        with pytest.raises(ValueError, match=message):
            dsv4.load_lora(other, file)
    with pytest.raises(ValueError, match="merge_lora"):
        dsv4.save(own, tmp_path / "model")
    file.write_bytes(file.read_bytes().replace(b'"dsv4_lora":"1"', b'"dsv4_lora":"2"'))
    with pytest.raises(ValueError, match="format 2"):
        dsv4.load_lora(model("release"), file)
