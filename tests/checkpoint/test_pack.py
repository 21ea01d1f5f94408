import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsv4_jax as dsv4
from tests.checkpoint.helpers import assert_same_model, assert_same_weights, contents


@pytest.mark.parametrize("case", ["tiny", "tiny_base"])
def test_packing_an_exact_model_gives_the_release_again(folder, loaded, tmp_path, case):
    exact = loaded(case, "exact")
    packed = dsv4.pack(exact)
    assert exact.layers[0].attn.wkv.matrix.dtype == np.float32
    assert jax.tree.structure(packed) == jax.tree.structure(loaded(case, "release"))  # As `set_weights` requires.
    dsv4.save(packed, tmp_path)
    types = {name: tensor[:2] for name, tensor in contents(tmp_path).items()}
    assert types == {name: tensor[:2] for name, tensor in contents(folder(case)).items()}
    assert_same_weights(dsv4.load(tmp_path, "exact"), exact)  # A block's scale may differ, but not its values.


def test_what_is_packed_is_shared_and_the_options_stay(folder):
    mxfp8 = dsv4.load(folder("tiny"), "mxfp8", layers=1)
    assert_same_model(dsv4.pack(mxfp8), mxfp8)

    qat = dsv4.load(folder("tiny"), "qat", "xla", layers=1, frozen_experts=True, index_format="fp8")
    release = dsv4.load(folder("tiny"), "release", "xla", layers=1, index_format="fp8")
    packed = dsv4.pack(qat)
    assert jax.tree.structure(packed) == jax.tree.structure(release)
    assert packed.layers[0].ffn.experts.w1.matrix.codes is qat.layers[0].ffn.experts.w1.matrix.codes


def test_nan_is_refused_since_fp4_would_hide_it(exact):
    model = jax.tree.map(lambda array: array, exact)
    weight = model.layers[2].ffn.experts.w3.weight
    weight.set_value(weight[...].at[1, 2, 3].set(jnp.nan))
    with pytest.raises(ValueError, match=r"layers\.2\.ffn\.experts\.\*\.w3\.weight is not finite"):
        dsv4.pack(model)
