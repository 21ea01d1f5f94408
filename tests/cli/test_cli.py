import json
import math
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.bench import measure
from dsv4_jax.cli import bench, options
from dsv4_jax.ops import dispatch
from dsv4_jax.quant import numerics
from tests.helpers import edit_json
from tests.inference.engines import scripted
from tests.inference.reference import distribution, gumbel_noise
from tests.text.byte_tokenizers import ANSWER, END, START, THINK, USER, spelled

TEXT = "Größe 1\n<｜end▁of▁sentence｜> [b]x\n"


@pytest.fixture(scope="module")
def model():
    return dsv4.Model(dsv4.Config.preset("tiny").first_layers(1), rngs=nnx.Rngs(0), numerics="exact")


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    dsv4.save(model, path := tmp_path_factory.mktemp("saved"))
    return "--model", path, "--numerics", "exact"


def test_text_stays_text(model):
    tokenizer = dsv4.Tokenizer(model)
    tokens = tokenizer.encode(TEXT)
    assert (tokens[0], len(tokens), min(tokens[1:]) > 1) == (0, 1 + len(TEXT.encode()), True)
    assert tokenizer.decode(tokens) == TEXT


def test_generate_from_the_preset_and_from_its_folder(run, saved, model):
    want = dsv4.generate(model, [dsv4.Tokenizer(model).encode("Hi")], 5)[0]
    code, out, err = run("generate", "Hi", "-n", 5, "--json", "--preset", "tiny", "--layers", 1, "--numerics", "exact")
    assert (code, json.loads(out)["tokens"], "random weights" in err) == (0, want, True)
    assert run("generate", "Hi", "-n", 5, *saved) == (0, dsv4.Tokenizer(model).decode(want) + "\n", "")


def test_a_short_job_takes_the_sampling_options(run, saved, model):
    settings = {"temperature": 0.5, "top_k": 30, "min_p": 0.01, "top_p": 0.9, "repetition_penalty": 0.3}
    flags = [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), value)]
    flags += ["--logit-bias", "7=2", "--logit-bias", "1=-inf", "--sampled-logprobs", "--top-logprobs", 1, "--json"]
    result = json.loads(run("generate", "Hello, you", "-n", 20, *flags, *saved)[1])
    tokens = dsv4.Tokenizer(model).encode("Hello, you") + result["tokens"]
    logits, noise = np.asarray(model(np.resize(tokens, (1, 64))))[0, 10:], gumbel_noise(0, 20, model.config.vocab_size)
    for index, token in enumerate(result["tokens"]):
        want = distribution(logits[index], tokens[: 11 + index], logit_bias={7: 2, 1: -np.inf}, **settings)
        assert token == np.argmax(want + np.asarray(noise)[index])
        assert result["sampled_logprobs"][index] == pytest.approx(want[token], abs=1e-4)
        assert list(result["top_logprobs"][index]) == [str(logits[index].argmax())]
    assert index == 19


@pytest.mark.parametrize("context", [100, 33])
def test_score(run, saved, model, tmp_path, context):
    tokens, nats = np.array(dsv4.Tokenizer(model).encode(TEXT)), 0
    for start in range(0, len(tokens) - 1, context):
        part = tokens[start : start + context + 1]
        log_p = jax.nn.log_softmax(model(np.resize(part, (1, 64))))[0]
        nats -= float(log_p[np.arange(len(part) - 1), part[1:]].sum())
    for content in (TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")):
        (tmp_path / "text").write_bytes(content)
        result = json.loads(run("score", tmp_path / "text", "--json", "--context", context, *saved)[1])
        assert result["perplexity"] == pytest.approx(math.exp(nats / (len(tokens) - 1)), rel=1e-4)
        assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(TEXT.encode()), rel=1e-4)


def test_errors_are_one_line(run, folder, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "wide").write_text("text", encoding="utf-16")
    (tmp_path / "no_bom").write_text("text", encoding="utf-16-le")
    for arguments, message in [
        (("generate",), "give a prompt"),
        (("generate", folder("tiny")), "pass it with --model"),
        (("generate", "Hi", "--model", tmp_path / "absent"), "no folder"),
        (("generate", "Hi", "--model", folder("tiny")), "no tokenizer.json"),
        (("generate", "Hi", "--preset", "pro"), "GB of memory"),
        (("score", tmp_path / "empty"), "empty"),
        (("score", tmp_path / "wide"), "not UTF-8"),
        (("score", tmp_path / "absent"), "absent"),
        (("generate", "Hi", "--logit-bias", "a=1"), "takes a token id and a number"),
        (("generate", "Hi", "--logit-bias", "99999=1"), "each token of logit_bias"),
        (("generate", "Hi", "--top-logprobs", 2), "need --json"),
        (("generate", "Hi", "--samples", 2), "need --input"),
        (("generate", "Hi", "--input", __file__), "only one of them"),
        (("generate", "--input", __file__, "--samples", 2), "needs a --temperature"),
        (("generate", "Hi", "--think"), "need --chat"),
        (("generate", "Hi", "--chat"), "not made for chat"),
        (("score", tmp_path / "no_bom"), "no_bom is not UTF-8 text (a NUL"),
        (("generate", "--prompt-file", tmp_path / "no_bom"), "no_bom is not UTF-8 text (a NUL"),
        (("score", tmp_path), "is a folder"),
        (("generate", "Hi", "--chat", "--markers"), "does not go with --chat"),
        (("generate", "Hi", "--revision", "main"), "--revision needs --model"),
        (("score", __file__, "--model", "demo", "--revision", "main"), "a revision is for a hub id"),
        (("generate", "Hi", "--lora", tmp_path / "absent"), "--lora: there is no file or folder"),
        (("generate", "Hi", "--mesh", "data=1", "--coordinator", "no-port"), "takes HOST:PORT or auto"),
        (("generate", "Hi", "--mesh", "data=1,data=2"), "--mesh takes sizes"),
        (("bench", "other"), "attention_prefill"),
    ]:
        code, out, _ = run(*arguments)
        assert (message in code, "\n" in code, out) == (True, False, ""), code


def test_chat(run, saved, model):
    tokenizer, messages = dsv4.Tokenizer(model), [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    want = dsv4.generate(model, [tokenizer.encode_chat(messages, thinking=True)], 5)[0]
    result = json.loads(run("generate", "Hi", "-n", 5, "--chat", "--think", "--system", "S", "--json", *saved)[1])
    assert (result["tokens"], result["reasoning"], result["answer"]) == (want, tokenizer.decode(want), "")


@pytest.fixture
def saying(model, tmp_path):
    """The flags of a checkpoint that follows each of some tokens with the next."""

    def saying(tokens, is_special=True):
        dsv4.save(scripted(model, tokens), tmp_path / "scripted")
        file = tmp_path / "scripted/tokenizer.json"
        added = json.loads(file.read_text())["added_tokens"]
        edit_json(file, added_tokens=added[:2] + [token | {"special": is_special} for token in added[2:]])
        return "--model", tmp_path / "scripted"

    return saying


@pytest.mark.parametrize("is_special", [True, False])
def test_with_reasoning_stop_strings_apply_to_the_answer(run, saying, is_special):
    script = [THINK, *spelled("a;b"), ANSWER, *spelled("42.x"), END]
    command = "generate", "Hi", "--chat", "--think", *saying(script, is_special), "--stop", ";"
    assert run(*command) == (0, "42.x\n", "a;b\n")
    result = json.loads(run(*command, "--stop", ".", "--json")[1])
    assert (result["reasoning"], result["answer"], result["tokens"]) == ("a;b", "42", script[1:-2])
    assert run(*command, "-n", 2) == (0, "\n", "a;\n")


def test_markers_make_a_formatted_text_tokens(run, saying, tmp_path):
    flags = saying([START, USER, *spelled("ok"), END])
    formatted = "<｜begin▁of▁sentence｜><｜User｜>"
    result = json.loads(run("generate", formatted, "--markers", "--json", *flags)[1])
    assert (result["prompt_tokens"], result["text"]) == (2, "ok")
    result = json.loads(run("generate", formatted, "-n", 1, "--json", *flags)[1])
    assert result["prompt_tokens"] == 1 + len(formatted.encode())

    (tmp_path / "text").write_text(formatted + "ok", encoding="utf-8")
    result = json.loads(run("score", tmp_path / "text", "--markers", "--json", *flags)[1])
    assert (result["tokens"], result["bytes"]) == (3, len("<｜User｜>ok".encode()))
    assert result["perplexity"] == pytest.approx(1, abs=1e-3)


def test_the_numerics_are_the_checkpoints_own_by_default(run, saved):
    command = "generate", "Hi", "-n", 3, "--json"
    assert run(*command, *saved[:2]) == run(*command, *saved)


def test_lora_takes_a_runs_folder(run, saved, model, tmp_path):
    command = "generate", "Hi", "-n", 0, *saved, "--lora", tmp_path
    assert "adapters.safetensors" in run(*command)[0]
    dsv4.save_lora(dsv4.add_lora(model, 2, rngs=nnx.Rngs(0)), tmp_path / "adapters.safetensors")
    assert run(*command) == (0, "\n", "")


def test_a_prompt_that_is_too_long_for_a_file_name(run):
    code, out, _ = run(
        "generate", "語" * 100, "-n", 0, "--json", "--preset", "tiny", "--layers", 1, "--numerics", "exact"
    )
    assert (code, json.loads(out)["prompt_tokens"]) == (0, 301)


@pytest.mark.parametrize(
    ("size", "message"), [(10**6, "passes max_position_embeddings = 2048"), (20 * 10**6, "limit of 16,777,216 bytes")]
)
def test_a_huge_prompt_is_refused_before_it_is_tokenized_or_a_model_loaded(run, tmp_path, monkeypatch, size, message):
    monkeypatch.delattr(dsv4.Tokenizer, "encode_batch")
    monkeypatch.delattr(dsv4, "load")
    (tmp_path / "prompt").write_bytes(b"x" * size)
    assert message in run("generate", "--prompt-file", tmp_path / "prompt")[0]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(("generate", "--index-format", "int8"), "'fnuz'"), (("score",), "file"), (("generate", "--top"), "--top")],
)
def test_a_wrong_command_line_is_one_line(run, arguments, named):
    code, out, err = run(*arguments)
    assert (code, out, err.count("\n"), named in err.lower()) == (2, "", 1, True), err


@pytest.mark.parametrize(
    "error",
    [
        MemoryError("Unable to allocate"),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nBufferAssignment stats"),
        RuntimeError("Unable to initialize backend 'cuda'"),
        OSError("two\nlines"),
    ],
)
def test_a_failure_of_the_environment_is_one_line(run, monkeypatch, error):
    monkeypatch.setattr(dsv4, "load", mock.Mock(side_effect=error))
    code, _, _ = run("generate", "Hi")
    assert str(error).splitlines()[0] in code and "\n" not in code


def test_a_bug_keeps_its_traceback(run, monkeypatch):
    monkeypatch.setattr(dsv4, "load", mock.Mock(side_effect=RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        run("generate", "Hi")


@pytest.mark.parametrize("arguments", [(), ("generate", "--help"), ("train", "--help")])
def test_help_gives_flags_no_type(run, arguments):
    code, out, _ = run(*arguments)
    assert (code, "Usage" in out, "bool" in out) == (0, True, False)


def test_the_choices_are_the_librarys():
    assert set(options.NumericsName) == set(numerics.MODES)
    assert set(options.IndexFormatName) == set(numerics.INDEX_FORMATS)
    assert set(options.BackendName) == set(dispatch.BACKENDS)
    assert all(dsv4.Config.preset(name) for name in options.PresetName)


@pytest.mark.slow
def test_the_demo_is_the_default_and_its_drafts_are_accepted(run):
    result = json.loads(run("generate", "def main(", "--draft-tokens", 1, "--stop", "\n\n", "--json")[1])
    assert "):\n    " in result["text"]
    assert result["acceptance_rate"] > 0.3


@pytest.mark.parametrize("route", ["--index-topk-freq", "--config", "--model"])
def test_bench_refuses_index_reuse_or_marks_every_result(run, copy, monkeypatch, route):
    edit_json(copy / "config.json", use_index_cache=True, index_topk_freq=2)
    value = {"--index-topk-freq": 2, "--config": copy / "config.json", "--model": copy}[route]
    monkeypatch.setattr(bench, "is_hopper", lambda _: True)
    monkeypatch.setattr(bench, "measure", lambda *_: {"us": 1, "xla_us": 2, "floor_us": 1, "error": 0})
    monkeypatch.setattr(bench, "WORKLOADS", dict.fromkeys(bench.WORKLOADS, list))
    names = "bench", "hyper_decode", "linear_decode"
    assert "--allow-approximate" in run(*names, route, value)[0]
    results = json.loads(run(*names, route, value, "--allow-approximate", "--json")[1])["results"]
    assert [result["approximate"] for result in results.values()] == [True, True]
    assert run(*names, route, value, "--allow-approximate")[1].count("(approximate)") == 2
    assert "approximate" not in run(*names, "--json")[1]


def test_a_wrong_kernel_is_not_timed():
    workload = measure.Workload(lambda x, backend: x + (backend == "pallas"), (np.ones(4),), 1, 1e-3)
    with pytest.raises(ValueError, match="off is wrong"):
        measure.measure("off", workload)


@pytest.mark.gpu
def test_bench(run, tmp_path):
    code, out, _ = run("bench", "linear_decode", "attention_prefill", "--json", "--profile", tmp_path)
    result = json.loads(out)["results"]["attention_prefill"]
    assert code == 0
    assert result["floor_us"] < result["us"] < result["xla_us"]
    assert result["profile"]["attention"] > result["floor_us"]


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [(["--help"], {"jax", "numpy"}), (["generate", "--help"], {"orbax", "matplotlib", "huggingface_hub"})],
)
def test_a_command_imports_only_what_it_uses(arguments, unused):
    command = [sys.executable, "-X", "importtime", "-m", "dsv4_jax", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in process.stderr.splitlines()}
    assert "typer" in imported and not imported & unused and "Continue a prompt" in process.stdout
