"""The notebooks, the docs' samples and the installed package, as a user runs them."""

import copy
import json
import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import log_softmax

import dsv4_jax as dsv4
from dsv4_jax.bench.workloads import MODEL_BENCHMARKS, WORKLOADS
from tests.training.small import command

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
SHORT_VERSIONS = {
    "6-ablation": "LAYERS, STEPS, LENGTH = 2, 5, 160",
    "7-grpo": "LAYERS, ITERATIONS, PROMPTS, GROUP, HELD_OUT, EVALUATE_EVERY = 1, 2, 1, 4, 4, 2",
}


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.manual
@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_a_notebook_runs_and_draws_the_pictures_that_it_is_committed_with(file):
    import nbclient  # Not at the top, so that `pytest -m gpu` needs no Jupyter.
    import nbformat

    def pictures():
        return sum("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))

    notebook = nbformat.read(file, 4)
    committed = pictures()
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", []):
            cell.source += "\n" + SHORT_VERSIONS[file.stem]
    nbclient.NotebookClient(notebook, timeout=600).execute()
    assert pictures() == committed > 0


@pytest.mark.manual
@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.stem)
def test_a_pages_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "sample"}
    exec(compile("\n".join(samples(page)), page, "exec"), names)
    if page.stem == "post-training":
        assert_post_training_learns(SimpleNamespace(**names))


def assert_post_training_learns(sample):
    """Judged by whole logits, which share no code with the samples' losses."""

    def distributions(model, tokens, segment_ids, is_completion):
        return np.roll(log_softmax(model(tokens, segment_ids), axis=2), 1, axis=1) * is_completion[..., None]

    def gains(model, rows):
        change = distributions(model, *rows) - distributions(sample.base, *rows)
        return np.take_along_axis(change, rows[0][..., None], axis=2).sum(axis=(1, 2))

    pairs = sample.tokens, sample.segment_ids, sample.is_completion
    chosen, rejected = gains(sample.dpo.model, pairs).reshape(2, 2).T
    assert (chosen > rejected + 1).all()
    teacher, before, after = (distributions(m, *pairs) for m in (sample.dpo.model, sample.base, sample.distilled.model))
    assert (np.exp(teacher) * (teacher - after)).sum() < 0.5 * (np.exp(teacher) * (teacher - before)).sum()
    assert gains(sample.grpo.model, sample.rows) @ sample.advantages > 1

    batch = *sample.rows, sample.advantages[:, None]
    loaded = copy.deepcopy(sample.base)
    loaded.value_head = sample.critic.value_head
    loaded = dsv4.load_lora(loaded, "critic.safetensors")
    assert sample.value_loss(loaded, *batch)[0] < 0.5 * sample.value_loss(sample.critic, *batch)[0]


@pytest.mark.manual
def test_the_chart_holds_the_benchmarks_times(tmp_path):
    def labels(file):
        return re.findall(r">([\d.]+) ms<", file.read_text())

    runpy.run_path(ROOT / "docs/chart.py")["draw"](ROOT / "docs/speed.json", tmp_path / "new.svg")
    assert labels(tmp_path / "new.svg") == labels(ROOT / "docs/speed.svg")


@pytest.fixture(scope="module")
def results():
    runs = json.loads((ROOT / "docs/speed.json").read_text())
    return {name: result for run in runs for name, result in run["results"].items()}


def test_the_tables_hold_the_benchmarks_times(results):
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("performance.md", "batch-invariance.md"))
    rows = re.findall(r"^\| `(\w+)` \| (.*)", pages, re.MULTILINE)
    for name in [*WORKLOADS, *(name for name in MODEL_BENCHMARKS if re.match("prefill|decode|lora_step", name))]:
        time = results[name]["us"] / (1 if name in WORKLOADS else 1000)
        cells = [row.split(" | ")[0 if "invariant" in name else 1] for of_row, row in rows if of_row == name]
        assert cells, name
        for cell in (cell.strip(" |").replace(",", "") for cell in cells):
            assert float(cell) == round(time, len(cell.partition(".")[2])), name


def test_the_pages_hold_the_other_benchmarks_figures(results):
    def row(*cells):
        return f"| {' | '.join(cells)} |"

    def in_ms(key, *names):
        return row(*(f"{results[name][key] / 1000:.0f}" for name in names))

    def drafting(name, drafts):
        greedy, sampled = (results[name][f"{drafts} drafts, temperature {temperature}"] for temperature in (0, 1))
        return [row(f"{each['tokens_a_step']:.2f}", f"{each['tokens_a_second']:,}") for each in (greedy, sampled)]

    engine, loading, dspark, lora = (
        results[name] for name in ("engine", "loading", "dspark_16_layers_b1", "whole_lora")
    )
    figures = {
        "performance.md": [
            *(
                row(f"{n:,}", f"{results['long_prompts'][f'{n} tokens']['seconds']:.3g}")
                for n in (10**4, 10**5, 1048000)
            ),
            *(row(f"{seconds:.2f}") for key, seconds in loading.items() if key.endswith("seconds")),
            row(f"{engine['seconds']} s"),
            *(row(f"{engine[key] / 1000:.2f} ms") for key in ("us", "bare_us")),
            *(cells for drafts in (2, 4) for cells in drafting("speculation", drafts)),
            *(cells for drafts in (2, 5) for cells in drafting("speculation_dspark", drafts)),
            f"{dspark['us'] / 1000:.2f} ms and {dspark['plain_us'] / 1000:.2f} ms",
        ],
        "post-training.md": [
            *(in_ms(key, "rl_iteration") for key in results["rl_iteration"] if key.endswith("_us")),
            *(in_ms(key, "optimize", "optimize_compiled") for key in results["optimize"] if key.endswith("_us")),
        ],
        "scaling.md": [
            *(in_ms(key, "one_rank_64k", "one_rank_256k") for key in results["one_rank_64k"]),
            f"{lora['tokens_a_second']:,.0f} tokens a second",
            f"{results['whole_decode_skewed']['tokens_a_second']:.1f} tokens a",
            f"{results['expert_hit_rate']['hit_rate']:.1%}",
        ],
    }
    for page, texts in figures.items():
        assert not [text for text in texts if text not in (ROOT / "docs" / page).read_text()], page


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "notebooks/README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / (path or page.name)).read_text(), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], page


def test_the_cuda_extra_asks_for_the_jax_that_the_kernels_are_tested_with():
    (requirement,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cuda"]
    locked = {entry["name"]: entry["version"] for entry in tomllib.loads((ROOT / "uv.lock").read_text())["package"]}
    assert requirement.startswith(f"jax[cuda13]=={locked['jax']};")


@pytest.mark.manual
@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_package_generates_and_trains_outside_the_checkout(way, inputs, tmp_path):
    """The environment holds only what the package asks for, and the demo model must come with it.

    The wheel gets the versions that the tests run with, and so shares their compiled programs. The git URL installs
    the last commit with the newest versions.
    """
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV", "UV_PYTHON")}

    def run(*words):
        return subprocess.check_output(list(map(str, words)), cwd=tmp_path, env=env, text=True)

    run("uv", "venv", "--python", sys.executable)
    if way == "wheel":
        run("uv", "build", ROOT, "--out-dir", tmp_path)
        versions = tmp_path / "versions.txt"
        versions.write_text(run("uv", "pip", "freeze", "--exclude-editable", "--python", sys.executable))
        run("uv", "pip", "install", next(tmp_path.glob("*.whl")), "--constraint", versions)
    else:
        run("uv", "pip", "install", f"git+{ROOT.as_uri()}")
    # Each of these two tokens leads by over a nat. The third is a near tie, which CPUs round differently.
    assert run(".venv/bin/dsv4", "generate", "def main(").startswith("args,")
    assert "Exported: validation loss" in run(".venv/bin/dsv4", *command(inputs, way))
