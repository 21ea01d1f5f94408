import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.quant.formats import dequantize
from dsv4_jax.training import parameters
from tests.checkpoint.helpers import assert_same_model, perturbed
from tests.helpers import assert_same_logits, error
from tests.training.small import TOKENS, model


def trained(fresh, size=0.05):
    """`fresh` with random values in place of the zeros of each adapter's b."""
    rng = np.random.default_rng(0)
    values = {n: size * rng.standard_normal(x.shape) for n, x in parameters.values(fresh).items() if n.endswith(".b")}
    return parameters.replaced(fresh, jax.tree.map(jax.numpy.asarray, values))


def adapted(numerics, size=0.05):
    return trained(dsv4.add_lora(model(numerics), 2, alpha=6, rngs=nnx.Rngs(0)), size)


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
    file.write_bytes(file.read_bytes().replace(b'"dsv4_lora":"2"', b'"dsv4_lora":"3"'))
    with pytest.raises(ValueError, match="format 3"):
        dsv4.load_lora(model("release"), file)


def weight_of(linear):
    return np.asarray(dequantize(linear.matrix, np.float32))


@pytest.mark.parametrize("numerics", ["release", "qat"])
def test_a_merge_and_its_checkpoint_keep_an_update_of_one_percent(numerics, tmp_path):
    own = adapted(numerics, 2.4e-3)
    linear = own.layers[0].attn.wkv
    update = 3 * np.asarray(linear.lora.b[...], np.float32) @ np.asarray(linear.lora.a[...], np.float32)
    assert 0.008 < np.linalg.norm(update) / np.linalg.norm(weight_of(linear)) < 0.012

    def share_kept(result):
        return np.vdot(weight_of(result.layers[0].attn.wkv) - weight_of(linear), update) / np.vdot(update, update)

    merged = dsv4.merge_lora(own)
    dsv4.save(merged, tmp_path)
    saved = dsv4.load(tmp_path)
    assert 0.95 < share_kept(merged) == share_kept(saved) < 1.05
    assert share_kept(dsv4.pack(merged)) < 0.6  # What FP8 would keep.
    assert saved.layers[0].ffn.experts.w1.is_packed
    if numerics == "release":
        assert_same_model(saved, merged)
        assert jax.tree.structure(dsv4.pack(merged)) == jax.tree.structure(model("release"))


def cross_entropy(model, tokens):
    logprobs = jax.nn.log_softmax(model(tokens)[:, :-1])
    return -float(np.take_along_axis(np.asarray(logprobs), tokens[:, 1:, None], axis=2).mean())


def demo_with_adapters(**options):
    """Adapters of random values, which cost the demo model a clear part of what it knows.

    Any change of a weight rounds the activations anew, which moves each token's loss at random. The mean over one row
    would be as uncertain as the bound that it is held to, so there are 16.
    """
    base = dsv4.load("demo", **options)
    tokens = np.reshape(dsv4.Tokenizer(base).encode(Path(dataclasses.__file__).read_text())[-4096:], (16, 256))
    return base, trained(dsv4.add_lora(base, 8, rngs=nnx.Rngs(0)), 0.1), tokens


@pytest.mark.parametrize(
    "backend", [pytest.param("xla", marks=pytest.mark.slow), pytest.param("pallas", marks=pytest.mark.gpu)]
)
def test_the_merged_demo_has_the_loss_of_its_adapters_and_generates(backend):
    base, own, tokens = demo_with_adapters(backend=backend, offload=1)
    merged = dsv4.merge_lora(own)
    before, want, got = (cross_entropy(each, tokens) for each in (base, own, merged))
    print(f"cross-entropy: base {before:.4f}, with adapters {want:.4f}, merged {got:.4f}")
    assert abs(got - want) < 0.1 * (want - before)
    (new,) = dsv4.generate(merged, [tokens[0, :200].tolist()], 2)
    logits = merged(np.array([[*tokens[0, :200], *new, *[0] * 54]]))[0, 199:201]
    assert np.all(logits.max(axis=1) - logits[np.arange(2), np.array(new)] < 0.25)


def test_a_merged_model_computes_what_its_adapters_did():
    own = adapted("release")
    want = own(TOKENS)
    assert error(dsv4.merge_lora(own)(TOKENS), want) < 0.25 * error(model("release")(TOKENS), want)


def test_a_merged_model_has_a_kernel_for_every_op_and_gradients_for_its_linears():
    """The shared expert's two input projections share a kernel, which takes both packed or neither."""
    base = dsv4.load("demo", backend="pallas", layers=2)
    merged = dsv4.merge_lora(dsv4.add_lora(base, 2, rngs=nnx.Rngs(0)))
    merged.layers[0].ffn.shared_experts.w1 = base.layers[0].ffn.shared_experts.w1
    assert {choice.backend for choice in dsv4.explain(merged)} == {"pallas"}
    trains = parameters.values(merged)
    assert "layers.1.attn.wkv.weight" in trains and "layers.1.ffn.experts.w1.weight" not in trains


@pytest.mark.mesh
def test_a_merged_model_is_saved_and_runs_and_trains_on_a_mesh(folder, tmp_path):
    def merged(mesh):
        return dsv4.merge_lora(trained(dsv4.add_lora(dsv4.load(folder("tiny"), mesh=mesh, layers=1), rngs=nnx.Rngs(0))))

    mesh = dsv4.make_mesh(data=2, tensor=2)
    spread = merged(mesh)
    assert error(spread(TOKENS), merged(None)(TOKENS)) < 0.05
    dsv4.save(spread, tmp_path)
    assert_same_model(dsv4.load(tmp_path, mesh=mesh), spread)
    release = dsv4.load(folder("tiny"), mesh=mesh, layers=1)
    for got, want in zip(jax.tree.leaves(dsv4.pack(spread)), jax.tree.leaves(release), strict=True):
        assert got.sharding.is_equivalent_to(want.sharding, got.ndim)
    state, _ = jax.jit(dsv4.train_step)(dsv4.TrainState.create(spread, dsv4.Recipe(warmup=0)), TOKENS)
    assert error(state.model.layers[0].attn.wq_b.matrix, spread.layers[0].attn.wq_b.matrix) > 0


class Scaled(nnx.Module):
    """A block of one's own around the original."""

    def __init__(self, inner, gain):
        self.inner = inner
        self.gain = nnx.Param(jax.numpy.float32(gain))

    def __call__(self, x, tokens, real=None):
        return self.gain[...] * self.inner(x, tokens, real)


def with_own_ffn(base, gain):
    base = parameters.copy(base)
    base.layers[0].ffn = Scaled(base.layers[0].ffn, gain)
    return base


def test_a_block_of_ones_own_trains_beside_the_adapters():
    own = dsv4.add_lora(with_own_ffn(model(), 2), 2, rngs=nnx.Rngs(0))
    assert [name for name in parameters.values(own) if ".lora." not in name] == ["layers.0.ffn.gain"]
    assert parameters.values(dsv4.merge_lora(own)).keys() == parameters.values(with_own_ffn(model(), 2)).keys()


def test_a_block_of_ones_own_is_saved_with_the_adapters(tmp_path):
    file = tmp_path / "a.safetensors"
    own = with_own_ffn(adapted("exact"), 3)
    dsv4.save_lora(own, file)
    assert_same_model(dsv4.load_lora(with_own_ffn(model(), 1), file), own)
    with pytest.raises(ValueError, match="made for another model"):
        dsv4.load_lora(model(), file)


def test_a_part_that_is_swapped_in_after_add_lora_trains_in_full_and_is_saved(tmp_path):
    own = adapted("exact")
    own.layers[0].ffn = perturbed(model().layers[0].ffn)
    own.layers[0].ffn.gate.bias = model().layers[0].ffn.gate.bias
    dsv4.save_lora(own, tmp_path / "a.safetensors")
    assert_same_model(dsv4.load_lora(model(), tmp_path / "a.safetensors"), own)


def test_what_could_not_be_read_back_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="holds NaN"):
        dsv4.save_lora(adapted("exact", np.nan), tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match="is a folder: give a file"):
        dsv4.save_lora(adapted("exact"), tmp_path)
    assert not list(tmp_path.iterdir())


def test_files_that_others_wrote(tmp_path):
    file = tmp_path / "adapters.safetensors"
    halves = {name: np.asarray(x, np.float16) for name, x in parameters.values(adapted("exact")).items()}

    def load(gain="3.0", **changes):
        safetensors.numpy.save_file(halves | changes, file, {"dsv4_lora": "1", "gain": gain})
        return dsv4.load_lora(model(), tmp_path)  # As a run folder.

    with pytest.raises(FileNotFoundError, match=r"a folder with no adapters\.safetensors"):
        dsv4.load_lora(model(), tmp_path)
    jax.tree.map(np.testing.assert_array_equal, parameters.values(load()), halves)
    for gain in ("nan", "inf", "two"):
        with pytest.raises(ValueError, match=f"the gain in .* must be a finite number, got '{gain}'"):
            load(gain)
    name = "layers.0.attn.wkv.lora.a"
    safetensors.numpy.save_file({k: x for k, x in halves.items() if "mtp" not in k}, file, {"dsv4_lora": "1"})
    with pytest.raises(ValueError, match=r"no adapter of .* for mtp"):  # In format 1, every linear has one.
        dsv4.load_lora(model(), file)
    with pytest.raises(ValueError, match=f"{name} in .* holds NaN"):
        load(**{name: halves[name] * np.float16("nan")})
    with pytest.raises(ValueError, match=f"{name} in .* is F64"):
        load(**{name: halves[name].astype(np.float64)})
