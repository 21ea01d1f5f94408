import json
import math

import jax
import numpy as np
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.bench import measure
from dsv4_jax.cli import bench
from tests.helpers import edit_json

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
    for arguments, message in [
        (("generate",), "give a prompt"),
        (("generate", folder("tiny")), "pass it with --model"),
        (("generate", "Hi", "--model", tmp_path / "absent"), "no folder"),
        (("generate", "Hi", "--model", folder("tiny")), "no tokenizer.json"),
        (("generate", "Hi", "--preset", "pro"), "GB of memory"),
        (("score", tmp_path / "empty"), "empty"),
        (("score", tmp_path / "wide"), "not UTF-8"),
        (("score", tmp_path / "absent"), "absent"),
        (("generate", "Hi", "--think"), "need --chat"),
        (("generate", "Hi", "--chat"), "not made for chat"),
        (("generate", "Hi", "--index-format", "int8"), "index_format"),
        (("bench", "other"), "attention_prefill"),
    ]:
        code, out, _ = run(*arguments)
        assert (message in code, "\n" in code, out) == (True, False, ""), code


def test_chat(run, saved, model):
    tokenizer, messages = dsv4.Tokenizer(model), [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    want = dsv4.generate(model, [tokenizer.encode_chat(messages, thinking=True)], 5)[0]
    result = json.loads(run("generate", "Hi", "-n", 5, "--chat", "--think", "--system", "S", "--json", *saved)[1])
    assert (result["tokens"], result["reasoning"], result["answer"]) == (want, tokenizer.decode(want), "")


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
def test_bench(run):
    code, out, _ = run("bench", "attention_prefill", "--json")
    result = json.loads(out)["results"]["attention_prefill"]
    assert code == 0
    assert result["floor_us"] < result["us"] < result["xla_us"]
