"""`dsv4 vectors`, as a port in another program uses it: with the code of docs/porting.md, and nothing of ours."""

import json
import re
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import dsv4_jax as dsv4
from dsv4_jax.cli import make_app
from dsv4_jax.context.packed import sequence_metadata
from dsv4_jax.context.taps import Taps
from dsv4_jax.model import backbone_stack
from dsv4_jax.runtime.forward import forward
from dsv4_jax.runtime.hooks import ReadTaps
from tests.analysis import kit, ports
from tests.analysis.ports import backward
from tests.analysis.ports.machine import Machine
from tests.helpers import error

OPS = ["paged_index_compressor", "indexer", "attention", "index_compressor"]
BLOCKS = {"mxfp4": (32,), "fp8_rows": (64,), "fp8_weights": (128, 128), "fnuz": (128,)}


def from_the_page(function):
    page = (Path(__file__).parents[2] / "docs/porting.md").read_text()
    names = {"np": np}
    exec(next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def read_vector" in code), names)
    return names[function]


read_vector = from_the_page("read_vector")
write_result = from_the_page("write_result")


def part_of(file, part):
    """Arrays by name, and for a packed one its `codes`, `scales` and `format`."""
    tensors, metadata = read_vector(file)
    for name, format in json.loads(metadata["formats"]).items():
        codes, scales = tensors.pop(f"{name}.codes"), tensors.pop(f"{name}.scales")
        tensors[name] = types.SimpleNamespace(
            codes=codes, scales=scales, format=types.SimpleNamespace(block=BLOCKS[format])
        )
    return {name.removeprefix(f"{part}."): x for name, x in tensors.items() if name.startswith(f"{part}.")}


def save(file, tensors):
    file.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file({name: np.ascontiguousarray(x) for name, x in tensors.items()}, file)


def run_port(vectors, results, op, mistake=None):
    for file in (vectors / op).iterdir():
        machine = Machine(dsv4.Config(**json.loads(read_vector(file)[1]["config"])), mistake=mistake)
        result = ports.port(op, machine)(**part_of(file, "inputs"))
        names = kit.op_of(op)._definition.outputs
        result_file = results / op / file.name
        write_result(result_file, **dict(zip(names, result if isinstance(result, tuple) else [result], strict=True)))
        if op == "attention":
            cotangents = {f"d_{name}": x for name, x in part_of(file, "cotangents").items()}
            gradients = machine.call(backward.attention, part_of(file, "inputs") | cotangents)
            outputs = safetensors.numpy.load_file(result_file)
            save(result_file, outputs | {f"gradients.{name}": x for name, x in gradients.items()})


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A folder with `vectors`, and a right port's `results`. Not to be changed."""
    folder = tmp_path_factory.mktemp("vectors")
    (folder / "config.json").write_text(kit.CONFIG._to_json())
    for op in OPS:
        flags = ["--op", op, "--gradients" if op == "attention" else "--no-gradients"]
        arguments = ["vectors", "write", str(folder / "vectors"), "--config", str(folder / "config.json"), *flags]
        make_app(["vectors"])(arguments, standalone_mode=False)
        run_port(folder / "vectors", folder / "results", op)
    return folder


@pytest.fixture
def results(written, tmp_path):
    return shutil.copytree(written / "results", tmp_path / "results")


def test_a_right_port_passes(run, written):
    status, out, _ = run("vectors", "check", written / "vectors", written / "results")
    assert status == 0 and [line.split()[:2] for line in out.splitlines()] == [[op, "agrees"] for op in sorted(OPS)]


def test_the_files_have_the_true_types_and_a_version(written):
    with safetensors.safe_open(written / "vectors/paged_index_compressor/decode.safetensors", "numpy") as file:
        dtypes = [
            file.get_slice(f"inputs.{name}").get_dtype()
            for name in ("pages.codes", "pages.scales", "weight", "ring", "slots")
        ]
        assert dtypes == ["I8", "F8_E8M0", "BF16", "F32", "I32"]
        assert file.metadata()["dsv4_vectors"] == "1"


@pytest.mark.parametrize(
    ("op", "mistake", "case", "output"),
    [
        ("paged_index_compressor", "no overlap in decode", "decode", "pages"),
        ("indexer", "the last of equal scores wins", "ties", "picks"),
        ("attention", "the sink has no gradient", "random", "gradients.sink"),
    ],
)
def test_a_wrong_port_exits_with_1_and_is_told_where(run, written, results, op, mistake, case, output):
    run_port(written / "vectors", results, op, mistake)
    status, out, _ = run("vectors", "check", written / "vectors", results, "--op", op)
    assert status == 1 and f"{op} DIFFERS" in out and f"{case}: {output} is off at" in out
    status, out, _ = run("vectors", "check", written / "vectors", results, "--op", op, "--json")
    differing = [name for name, entry in json.loads(out)[op][case]["outputs"].items() if not entry["agrees"]]
    assert status == 1 and differing == [output]


def test_a_result_may_be_packed_and_one_that_differs_is_drawn(run, written, results, tmp_path):
    for name, change in (("decode", 0), ("drafts", 1)):
        file = written / "vectors/paged_index_compressor" / f"{name}.safetensors"
        tensors = {key: x for key, x in read_vector(file)[0].items() if key.startswith("outputs.")}
        tensors["outputs.pages.scales"] = tensors["outputs.pages.scales"] + np.uint8(change)
        save(results / "paged_index_compressor" / file.name, tensors)
    _, out, _ = run("vectors", "check", written / "vectors", results, "--plots", tmp_path / "plots")
    assert "paged_index_compressor DIFFERS in 1 of 6 cases: drafts." in out
    assert [file.name for file in (tmp_path / "plots").iterdir()] == ["paged_index_compressor.png"]


def without(name):
    return lambda file: save(file, {key: x for key, x in safetensors.numpy.load_file(file).items() if key != name})


@pytest.mark.parametrize(
    ("damage", "flags", "words"),
    [
        (Path.unlink, [], "there is no file"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), [], "is cut short"),
        (without("outputs.lse"), [], "lacks outputs.lse, and has "),
        (without("gradients.q"), ["--gradients"], "lacks gradients.q"),
    ],
)
def test_a_missing_or_damaged_result_differs(run, written, results, damage, flags, words):
    damage(results / "attention/few_rows.safetensors")
    status, out, _ = run("vectors", "check", written / "vectors", results, "--op", "attention", *flags)
    assert status == 1 and "DIFFERS in 1 of 5 cases: few_rows." in out and words in out


def test_a_vector_of_a_later_format_is_refused(run, written, tmp_path):
    file = shutil.copytree(written / "vectors/indexer", tmp_path / "later/indexer") / "ties.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"dsv4_vectors":"1"', b'"dsv4_vectors":"2"'))
    assert "has format 2, and this version" in run("vectors", "check", tmp_path / "later", written / "results")[0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("check vectors vectors", "holds the vectors themselves"),
        ("check results vectors", "is no test vector"),
        ("check vectors nowhere", "there is no folder nowhere"),
        ("check vectors/indexer results", "holds no test vectors"),
        ("check vectors results --op norm", "must be 'attention' or"),
        ("check vectors results --op index_compressor --gradients", "was written without gradients"),
        ("write results --config config.json --op indexer", "is no test vector, so it is not replaced"),
        ("write config.json", "is no folder"),
        ("write new --op sink", "each --op must be"),
        ("write new --op moe --before-rounding", "each --op must be 'compressor_4'"),
        ("write new --at-layer 1", "--at-layer needs --prompt"),
        ("write new --prompt x --at-layer 4", "each --at-layer must be an integer from 0 to 3"),
        ("write new --prompt x --config config.json", "a prompt needs weights"),
    ],
)
def test_bad_arguments_give_one_line(run, written, monkeypatch, arguments, words):
    monkeypatch.chdir(written)
    assert words in run("vectors", *arguments.split())[0]
    assert not (written / "new").exists()


def test_captured_vectors_hold_what_the_model_computes(run, tmp_path):
    """The paged ops reach the same values from an empty cache, so they are the model's functions."""
    prompt = "def main(arguments):\n    for name in arguments:\n        print(name, len(name))\n"
    ops = ["attention", "paged_attention_4", "paged_compressor_4", "paged_indexer", "moe", "hyper"]
    flags = [word for op in ops for word in ("--op", op)]
    flags += ["--layers", 2, "--at-layer", 1, "--no-gradients"]
    assert run("vectors", "write", tmp_path, "--prompt", prompt, *flags)[0] == 0

    model = dsv4.load("demo", layers=2)
    tokens = np.array(dsv4.Tokenizer(model).encode(prompt))
    taps = ReadTaps(Taps(frozenset(["attention", "lse", "compressor", "indexer", "experts", "hyper_ffn"])))
    metadata = sequence_metadata(model.config, len(tokens))
    _, want = forward(backbone_stack(model), tokens, [metadata], per_layer=[None, taps]).summaries

    def output(op, case, name):
        return Machine(model.config)._read(part_of(tmp_path / op / f"layer_1{case}.safetensors", "outputs")[name])

    def in_two_calls(op, name):
        return np.concatenate([output(op, "_prefill", name), output(op, "_decode", name)])

    end = len(tokens) // 4 * 4
    rows = np.hstack([output("paged_compressor_4", "_decode", name)[0] for name in ("pages", "rope_pages")])
    np.testing.assert_array_equal(rows[: end // 4], np.asarray(want["compressor"].rows, np.float64))
    np.testing.assert_array_equal(in_two_calls("paged_indexer", "picks")[:, : end // 4], want["indexer"][:end])
    assert error(in_two_calls("paged_attention_4", "out"), want["attention"][:end]) < 1e-3
    assert error(output("attention", "", "lse"), want["lse"]) < 1e-4
    assert error(output("moe", "", "y"), want["experts"]) < 1e-3
    assert error(output("hyper", "", "x"), want["hyper_ffn"].x) < 1e-3
