import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.config.config import bundled
from tests.helpers import arrays, error
from tests.training import small

OPS = dsv4.goldens(dsv4.Config.read(bundled("demo/config.json")))


def test_compare_gives_the_worst_element_and_the_share_outside():
    want = np.full((10, 100), 128.0)
    got = want + 1
    got[2, :4], got[7, 3] = 130, 120
    result = dsv4.compare({"a": want, "b": got}, {"a": want, "b": want})
    assert dataclasses.astuple(result) == (True, 0.005, pytest.approx(error(got, want)), "['b']", (7, 3), 120, 128)
    got[0, 0] = 129.01
    assert not dsv4.compare(got, want) and "DIFFERS: 0.6% outside" in str(dsv4.compare(got, want))
    assert dsv4.compare(got, want, atol=7)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_is_too_many_unless_it_is_wanted(bad):
    odd = np.r_[np.ones(999), bad]
    assert dsv4.compare(odd, odd).outside == 0
    for result in (dsv4.compare(odd, np.ones(1000)), dsv4.compare(np.ones(1000), odd)):
        assert (result.ok, result.worst) == (False, (999,))


def test_integers_are_exact_or_sets():
    got, want = np.array([[1000, 3, 5, 7]]), np.array([[3, 5, 7, 1001]])
    assert dsv4.compare(np.sort(got), want).outside == dsv4.compare(got, want, as_sets=True).outside == 0.25
    with pytest.raises(ValueError, match="shape"):
        dsv4.compare(got[0], want)


@pytest.mark.parametrize(("name", "key"), [("fp8", "fp8_128"), ("fp8_rows", "fp8_64"), ("mxfp4", "fp4_32")])
def test_quantize(name, key):
    data = arrays("quant")
    rows = data["kind"] != "subnormal_inputs"
    packed = dsv4.quantize(data["x"][rows], name)
    np.testing.assert_array_equal(packed.dequantize(), data[f"{key}/roundtrip"][rows])
    assert f"{list(packed.shape)} in {key[:3].upper()}" in repr(packed) and f"each {key[4:]}," in repr(packed)


def wide(x):
    return np.asarray(x.dequantize() if hasattr(x, "codes") else x).astype(np.float64)


def test_the_public_goldens_compute_what_they_say():
    given = OPS["attention"].inputs(3)
    q, rows, sink, indices = *(wide(given[name]) for name in ("q", "rows", "sink")), np.asarray(given["indices"])
    p = np.exp(np.einsum("thd,tkd->thk", q, rows[indices]) / 512**0.5) * (indices >= 0)[:, None]
    total = p.sum(axis=2) + np.exp(sink)
    out, log = OPS["attention"].golden(**given)
    assert error(out, p @ rows[indices] / total[..., None]) < 2**-7 and error(log, np.log(total)) < 1e-5

    given = OPS["indexer"].inputs(3)
    scores = np.einsum("th,thn->tn", wide(given["weights"]), np.maximum(wide(given["q"]) @ wide(given["keys"]).T, 0))
    scores = np.where(np.arange(128) < np.asarray(given["visible"])[:, None], scores, -np.inf)
    assert dsv4.compare(OPS["index_scores"].golden(**given), scores, outside=0)
    assert dsv4.compare(OPS["indexer"].golden(**given), np.argsort(-scores)[:, :32], outside=0.03, as_sets=True)

    given = OPS["linear"].inputs(3)
    assert dsv4.compare(OPS["linear"].golden(**given), wide(dsv4.quantize(given["x"], "fp8")) @ wide(given["weight"]).T)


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


@pytest.mark.parametrize("name", OPS)
def test_every_op_takes_its_inputs(name):
    op = OPS[name]
    given = jax.eval_shape(lambda: op.inputs(130))
    want = jax.eval_shape(op.golden, **given)
    if op.has_kernel:
        assert jax.eval_shape(op.kernel, **given) == want
    else:
        with pytest.raises(ValueError, match="no kernel"):
            op.kernel(**given)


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


def test_a_model_does_not_part_from_itself():
    parting = dsv4.compare_models(small.model(), small.model(), small.TOKENS[0], atol=0, rtol=0, outside=0)
    assert parting.first is None and parting.drift[0] < 1e-5 and len(parting.rows) == 15
