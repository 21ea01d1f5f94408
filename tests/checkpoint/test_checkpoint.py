import json
import shutil

import jax
import numpy as np
import pytest
import safetensors

import dsv4_jax as dsv4
from dsv4_jax import _device
from dsv4_jax.checkpoint import files, shards, transfer
from tests.helpers import edit_json

LAYER_1 = "model-00003-of-00007.safetensors"


def contents(folder):
    """By the safetensors library's reading."""
    return {
        name: (tensor["dtype"], tensor["shape"], bytes(tensor["data"]))
        for file in folder.glob("*.safetensors")
        for name, tensor in safetensors.deserialize(file.read_bytes())
    }


def assert_same_weights(a, b):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(x, y)


def overwrite(file, name, value):
    with file.open("r+b") as stream:
        stream.seek(shards.read_header(file)[name].offset)
        stream.write(value.tobytes())


@pytest.mark.parametrize("case", ["tiny", "tiny_base"])
def test_save_writes_the_same_bytes(folder, loaded, tmp_path, case):
    model, want = loaded(case, "release"), contents(folder(case))
    dsv4.save(model, tmp_path / "a/b")
    assert contents(tmp_path / "a/b") == want
    indexes = [json.loads((path / files.INDEX).read_text()) for path in (tmp_path / "a/b", folder(case))]
    assert indexes[0] == indexes[1]
    assert dsv4.Config.read(tmp_path / "a/b/config.json") == dsv4.Config.read(folder(case) / "config.json")
    assert {name: list(x.shape) for name, x in dsv4.named_tensors(model).items()} == {
        name: shape for name, (_, shape, _) in want.items()
    }


@pytest.mark.parametrize("case", ["tiny", "tiny_base"])
def test_packing_an_exact_model_gives_the_release_again(folder, loaded, tmp_path, case):
    packed = dsv4.pack(loaded(case, "exact"))
    assert jax.tree.structure(packed) == jax.tree.structure(loaded(case, "release"))
    dsv4.save(packed, tmp_path)
    headers = [{name: tensor[:2] for name, tensor in contents(path).items()} for path in (tmp_path, folder(case))]
    assert headers[0] == headers[1]
    assert_same_weights(dsv4.load(tmp_path, "exact"), loaded(case, "exact"))


@pytest.mark.parametrize("case", ["tiny", pytest.param("tiny_base", marks=pytest.mark.slow)])
def test_tensors_that_are_read_in_pieces_keep_their_bytes(folder, tmp_path, monkeypatch, case):
    monkeypatch.setattr(transfer, "PIECE_BYTES", 3000)  # The last pieces overlap.
    dsv4.save(dsv4.load(folder(case)), tmp_path)
    assert contents(tmp_path) == contents(folder(case))


def test_saving_over_a_checkpoint_keeps_other_files(copy):
    (copy / "notes").mkdir()
    (copy / "notes/config.json").write_text("mine")
    dsv4.save(dsv4.load(copy, layers=1), copy)
    assert (copy / "notes/config.json").read_text() == "mine"
    assert len(list(copy.glob("*.safetensors"))) == 3
    assert len(dsv4.load(copy).layers) == 1
    assert list(copy.parent.iterdir()) == [copy]


def test_a_failed_save_changes_nothing(copy, loaded, monkeypatch):
    before, write = {file: file.read_bytes() for file in copy.iterdir()}, shards.write

    def fail_late(file, *args):
        if file.name == LAYER_1:
            raise OSError("No space left on device")
        return write(file, *args)

    monkeypatch.setattr(shards, "write", fail_late)
    for target in (copy, copy.parent / "new"):
        with pytest.raises(OSError, match="No space"):
            dsv4.save(loaded("tiny_base", "release"), target)
    assert {file: file.read_bytes() for file in copy.iterdir()} == before
    assert list(copy.parent.iterdir()) == [copy]


def test_first_layers_need_only_their_shards(copy, loaded):
    (copy / LAYER_1).unlink()
    model = dsv4.load(copy, layers=1)
    assert (len(model.layers), len(model.mtp)) == (1, 0)
    assert_same_weights(model.layers[0], loaded("tiny", "release").layers[0])
    with pytest.raises(ValueError, match="layers must be an integer from 1 to 4"):
        dsv4.load(copy, layers=5)


def rename_tensor(folder):
    index = folder / files.INDEX
    index.write_text(index.read_text().replace("layers.0.attn.wkv.scale", "layers.0.attn.wkv.weight_scale_inv"))


DAMAGE = {
    f"{LAYER_1} is cut short": lambda f: (f / LAYER_1).write_bytes((f / LAYER_1).read_bytes()[:-1]),
    f"{LAYER_1} is cut short or": lambda f: (f / LAYER_1).write_bytes(b""),
    f"{LAYER_1} has a damaged header": lambda f: (f / LAYER_1).write_bytes(b"\2" + bytes(7) + b"[]"),
    f"{LAYER_1} is a Git LFS": lambda f: (f / LAYER_1).write_text("version https://git-lfs.github.com/spec/v1\n"),
    f"lacks the shard {LAYER_1}": lambda f: (f / LAYER_1).unlink(),
    f"{LAYER_1} lacks the tensor layers.1": lambda f: shutil.copy(next(f.glob("*00002-of*")), f / LAYER_1),
    r"layers.0.attn.q_norm.weight .* is BF16 \[128\], .* \[256\]": lambda f: edit_json(
        f / "config.json", q_lora_rank=256
    ),
    r"layers.0.ffn.experts.0.w1.scale .* \[128, 8\], .* \[1, 2\]": (
        lambda f: edit_json(f / "config.json", expert_dtype="fp8")
    ),
    "unexpected tensor layers.0.ffn.experts.7": lambda f: edit_json(f / "config.json", n_routed_experts=7),
    "unexpected tensor layers.0.attn.wkv.weight_scale_inv.*requantization": rename_tensor,
    "weight_map": lambda f: edit_json(f / files.INDEX, weight_map={"embed.weight": "../other"}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_before_a_weight_is_read(copy, monkeypatch, message):
    DAMAGE[message](copy)
    monkeypatch.delattr(shards, "read")
    with pytest.raises(ValueError, match=message):
        dsv4.load(copy)


def test_values_that_headers_cannot_show(copy, folder, tmp_path):
    overwrite(copy / LAYER_1, "layers.1.ffn.gate.tid2eid", np.int64(2**32))
    with pytest.raises(ValueError, match=r"layers\.1\.ffn\.gate\.tid2eid names experts"):
        dsv4.load(copy)
    base = shutil.copytree(folder("tiny_base"), tmp_path / "base")
    overwrite(base / LAYER_1, "layers.1.ffn.experts.5.w2.scale", np.float32(0.3))
    with pytest.raises(ValueError, match=r"experts\.5\.w2\.scale has scales that are not powers of two"):
        dsv4.load(base)


def test_a_model_too_large_is_refused_with_the_sizes(copy, monkeypatch):
    class Small:
        platform, device_kind = "gpu", "a small card"

        def memory_stats(self):
            return {"bytes_limit": 1000, "bytes_in_use": 0}

    monkeypatch.setattr(_device, "default_device", Small)
    monkeypatch.delattr(shards, "read")
    with pytest.raises(ValueError, match=r"needs .* GB of memory, and a small card has .* GB free"):
        dsv4.load(copy)


def test_dspark_is_skipped_and_mtp_refused(copy, caplog):
    edit_json(copy / "config.json", dspark_block_size=5)
    (copy / "model-00007-of-00007.safetensors").write_bytes(b"never read")
    model = dsv4.load(copy)
    assert "mtp.* tensors" in caplog.text
    assert len(model.layers) == 4
    with pytest.raises(ValueError, match="DSpark"):
        model.mtp_logits([[1, 2]])


def test_missing_paths(tmp_path):
    for path in (tmp_path, tmp_path / "absent", "tests/absent"):
        with pytest.raises(FileNotFoundError, match=str(path)):
            dsv4.load(path)
