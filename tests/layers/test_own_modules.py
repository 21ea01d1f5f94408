"""Parts of the user's own in a model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dsv4_jax as dsv4
from tests.helpers import assert_same_logits, error
from tests.training.small import SEGMENTS, TOKENS, model


class Scaled(nnx.Module):
    """Of the position, in place of attention; and of the token, in place of the experts."""

    def __init__(self, gain):
        self.gain = nnx.Param(jnp.float32(gain))

    def __call__(self, x, numbers, real=None):
        return self.gain[...] * x * jnp.cos(numbers)[:, None]


def fresh():
    return jax.tree.map(lambda x: x, model(mtp=False))


def test_attention_and_experts_of_ones_own_run_and_train(tmp_path):
    own = fresh()
    layer, tokens = own.layers[0], TOKENS[0, 14:44]
    layer.attn, layer.ffn = Scaled(2), Scaled(3)
    streams = jnp.repeat(own.embed.weight[...][tokens][:, None], 4, axis=1)
    for hc, norm, gain, numbers in (
        (layer.hc_attn, layer.attn_norm, 2, np.arange(30)),
        (layer.hc_ffn, layer.ffn_norm, 3, tokens),
    ):
        x, mix = hc(streams)
        streams = hc.expand(gain * norm(x) * np.cos(numbers, dtype=np.float32)[:, None], streams, mix)
    assert_same_logits(own(TOKENS, SEGMENTS)[0, 14:44], own.head(own.norm(own.hc_head(streams))))

    state, _ = jax.jit(dsv4.train_step)(dsv4.TrainState.create(own, dsv4.Recipe(warmup=0)), TOKENS, SEGMENTS)
    assert abs(state.model.layers[0].ffn.gain[...] - 3) > 1e-4 < abs(state.model.layers[0].attn.gain[...] - 2)
    with pytest.raises(ValueError, match="Scaled in place of attention works with no cache"):
        own.extend(TOKENS, dsv4.init_cache(own, 2, 64))
    with pytest.raises(ValueError, match="module of your own"):
        dsv4.save(own, tmp_path)


def test_a_rule_for_the_picks_holds_with_and_without_a_cache():
    own = fresh()
    own.layers[0].attn.select = lambda picks, visible: visible[:, None] - 1 - jnp.arange(2)
    latest = (np.arange(48)[:, None] + 1) // 4 - 1 - np.arange(2)
    want, _ = dsv4.inspect(fresh(), TOKENS[1], [], picks={0: latest})
    assert error(want, fresh()(TOKENS, SEGMENTS)[1]) > 1e-2
    assert_same_logits(own(TOKENS, SEGMENTS)[1], want)
    assert_same_logits(own.extend(TOKENS, dsv4.init_cache(own, 2, 64))[0][1], want)


def test_modules_show_their_shapes_and_formats(loaded):
    packed = loaded("tiny", "release")
    assert len(repr(packed).splitlines()) < 25 and "1: Block, ratio 4" in repr(packed)
    assert "w1: Linear, [8, 128, 256] in FP4 E2M1 with a scale for each 32 (139.3 kB)" in str(packed.layers[0].ffn)
    assert "tid2eid: int32[" in packed._repr_html_()
