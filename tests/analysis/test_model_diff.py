import jax
import jax.numpy as jnp
import pytest

import dsv4_jax as dsv4
from tests.helpers import arrays
from tests.training import small


@pytest.mark.parametrize(("name", "layer", "key"), [
    ("compressor_4", 1, "compressed"), ("compressor_128", 2, "compressed"), ("index_compressor", 1, "index_k"),
])  # fmt: skip
def test_the_public_compressors_give_the_oracles_rows(loaded, name, layer, key):
    model, data = loaded("tiny", "release"), arrays("tiny/modules_release")
    attn, x = model.layers[layer].attn, jnp.asarray(data["x"][0], jnp.bfloat16)
    own = attn.indexer.compressor if key == "index_k" else attn.compressor
    op = dsv4.goldens(model.config)[name]
    got = op.golden(values=own.wkv(x), gates=own.wgate(x), ape=own.ape[...], weight=own.norm.weight[...])
    assert dsv4.compare(got, data[f"layers.{layer}.attn/{key}"][0], outside=0.1)


@pytest.mark.parametrize(("path", "op"), [("attn.wo_b", "output_projection"), ("ffn.experts.w2", "experts")])
def test_the_op_that_parts_is_named_and_no_other(path, op):
    reference = small.model()
    changed = jax.tree.map(lambda x: x, reference)
    linear = changed.layers[0]
    for name in path.split("."):
        linear = getattr(linear, name)
    linear.weight.set_value(1.1 * linear.weight[...])
    parting = dsv4.compare_models(changed, reference, small.TOKENS[0])
    assert [row for row in parting.rows if not row.comparison] == [parting.first]
    assert parting.first[:2] == (0, op) and parting.first.comparison.error == pytest.approx(0.1, rel=1e-3)
    assert parting.drift[0] > 1e-3 and f"parts: {op} in layer 0" in repr(parting)


def test_negated_index_weights_part_even_where_every_row_is_picked():
    reference = small.model()
    changed = jax.tree.map(lambda x: x, reference)
    weight = changed.layers[0].attn.indexer.weights_proj.weight
    weight.set_value(-weight[...])
    # Twelve tokens make three rows, and the indexer picks three. So the picks cannot differ.
    parting = dsv4.compare_models(changed, reference, small.TOKENS[0, :12])
    assert [row[:2] for row in parting.rows if not row.comparison] == [(0, "index_scores")]


def test_a_zeroed_mtp_layer_parts():
    reference = small.model()
    changed = jax.tree.map(lambda x: x, reference)
    changed.mtp[0] = jax.tree.map(jnp.zeros_like, changed.mtp[0])
    parting = dsv4.compare_models(changed, reference, small.TOKENS[0])
    parted = [row for row in parting.rows if not row.comparison]
    assert {row.layer for row in parted} == {1}
    assert {"mtp_projection", "latent", "experts", "mtp_head"} <= {row.op for row in parted}


def test_a_model_does_not_part_from_itself():
    parting = dsv4.compare_models(small.model(), small.model(), small.TOKENS[0], atol=0, rtol=0, outside=0)
    assert parting.first is None and parting.drift[0] < 1e-5 and len(parting.rows) == 17 + 12
