"""Index reuse, and the formats of the indexer's keys."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.config.layer_spec import reusing_layers
from dsv4_jax.layers.indexer import Indexer
from dsv4_jax.model import abstract
from tests.helpers import assert_same_logits, edit_json, error, random_tokens
from tests.training import small

CONFIG = dataclasses.replace(small.CONFIG, num_hidden_layers=2, num_nextn_predict_layers=0, compress_ratios=(4, 4))
TOKENS = random_tokens(1, 40)


def model_of(config, **options):
    return dsv4.Model(config, rngs=nnx.Rngs(0), numerics="exact", **options)


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ({"index_topk_freq": 4}, []),
        ({"use_index_cache": True, "index_topk_freq": 4}, [4, 6, 8]),
        ({"use_index_cache": True, "index_topk_freq": 4, "index_topk_pattern": "FFSSFFSF"}, [6]),
    ],
)
def test_which_layers_reuse(keys, layers):
    assert reusing_layers(dataclasses.replace(dsv4.Config.preset("flash").first_layers(11), **keys)) == layers


@pytest.mark.slow
def test_a_layer_that_reuses_attends_with_the_earlier_layers_picks(monkeypatch, caplog):
    plain = model_of(CONFIG)
    assert not caplog.text
    reusing = model_of(dataclasses.replace(CONFIG, use_index_cache=True, index_topk_freq=2))
    assert "approximate: layers [1]" in caplog.text
    got = reusing(TOKENS)
    assert error(got, plain(TOKENS)) > 1e-2
    assert_same_logits(reusing.extend(TOKENS, dsv4.init_cache(reusing, 1, 40))[0], got)
    nats = -np.asarray(jax.nn.log_softmax(got[0]))[np.arange(39), TOKENS[0, 1:]].mean()
    assert jax.jit(dsv4.loss)(reusing, TOKENS)[1]["cross_entropy"] == pytest.approx(nats, rel=1e-5)

    first = plain.layers[0]
    x = first.attn_norm(first.hc_attn(jnp.repeat(plain.embed.weight[...][TOKENS[0], None], 4, axis=1))[0])
    picks = first.attn.indexer(x, first.attn.latent(x))
    monkeypatch.setattr(Indexer, "forward", lambda *_: picks)
    assert_same_logits(jax.tree.unflatten(_traced_anew(plain), jax.tree.leaves(plain))(TOKENS), got)


def _traced_anew(model):
    return jax.tree.structure(abstract(dataclasses.replace(model.spec, backend="xla")))


def test_reuse_comes_from_a_checkpoint_or_an_argument_and_is_saved(copy, tmp_path, caplog):
    assert "use_index_cache" not in dsv4.load(copy, layers=1).config._to_json()
    edit_json(copy / "config.json", use_index_cache=True, index_topk_freq=2)
    assert not dsv4.load(copy, index_topk_freq=1).config.use_index_cache
    assert not caplog.text
    dsv4.save(dsv4.load(copy), tmp_path / "saved")
    assert "approximate: layers [3]" in caplog.text
    assert reusing_layers(dsv4.Config.read(tmp_path / "saved/config.json")) == [3]


@pytest.mark.parametrize(("name", "dtype"), [("fp8", jnp.float8_e4m3fn), ("fnuz", jnp.float8_e4m3fnuz)])
def test_keys_in_fp8_lose_nothing_in_the_cache(name, dtype):
    model = model_of(CONFIG.first_layers(1), index_format=name)
    logits, cache = model.extend(TOKENS, dsv4.init_cache(model, 1, 40))
    assert cache._layers[0].indexer.pages.codes.dtype == dtype
    assert_same_logits(logits, model(TOKENS))
