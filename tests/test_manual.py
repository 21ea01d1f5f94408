"""The notebooks, the docs' samples and the installed package, as a user runs them."""

import copy
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import log_softmax

import dsv4_jax as dsv4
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
