"""The docs' tables and chart hold the figures of docs/speed.json."""

import json
import re
import runpy
from pathlib import Path

import pytest

from dsv4_jax.bench.workloads import COMMAND_BENCHMARKS, MODEL_BENCHMARKS, WORKLOADS

ROOT = Path(__file__).parent.parent
RUNS = json.loads((ROOT / "docs/speed.json").read_text())
H100 = "NVIDIA H100 80GB HBM3"
H200 = "NVIDIA H200"


def latest_results(*devices):
    return {name: result for run in RUNS if run["device"] in devices for name, result in run["results"].items()}


def cells(*texts):
    return f"| {' | '.join(texts)} |"


@pytest.fixture(scope="module")
def results():
    return latest_results(H100, H200, "cpu")


@pytest.mark.manual
def test_the_chart_holds_the_benchmarks_times(tmp_path):
    def labels(file):
        return re.findall(r">([\d.]+) ms<", file.read_text())

    runpy.run_path(ROOT / "docs/chart.py")["draw"](ROOT / "docs/speed.json", tmp_path / "new.svg")
    assert labels(tmp_path / "new.svg") == labels(ROOT / "docs/speed.svg")


def test_every_benchmark_has_a_result(results):
    assert set(results) == {*WORKLOADS, *MODEL_BENCHMARKS, *COMMAND_BENCHMARKS}


def test_the_tables_hold_the_benchmarks_times(results):
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("performance.md", "batch-invariance.md"))
    rows = re.findall(r"^\| `(\w+)` \| (.*)", pages, re.MULTILINE)
    for name in [*WORKLOADS, *(name for name in MODEL_BENCHMARKS if re.match("prefill|decode|lora_step", name))]:
        time = results[name]["us"] / (1 if name in WORKLOADS else 1000)
        cells = [row.split(" | ")[0 if "invariant" in name else 1] for of_row, row in rows if of_row == name]
        assert cells, name
        for cell in (cell.strip(" |").replace(",", "") for cell in cells):
            assert float(cell) == round(time, len(cell.partition(".")[2])), name


def test_batch_invariance_is_compared_within_one_run():
    page = (ROOT / "docs/batch-invariance.md").read_text()
    for name in filter(re.compile("(prefill|decode).*_invariant").match, MODEL_BENCHMARKS):
        (results,) = (run["results"] for run in RUNS if name in run["results"])
        with_switch = results[name]["us"]
        without_switch = results[name.removesuffix("_invariant")]["us"]
        assert cells(f"`{name}`", f"{with_switch / 1000:.3g}", f"{with_switch / without_switch - 1:.0%}") in page


def test_the_performance_page_holds_the_other_benchmarks_figures(results):
    page = (ROOT / "docs/performance.md").read_text()
    for length in (10_000, 100_000, 1_048_000):
        seconds = results["long_prompts"][f"{length} tokens"]["seconds"]
        assert cells(f"{length:,}", f"{seconds:.3f}") in page
    assert f"takes {results['long_prompts']['first_prompt_seconds']} s" in page
    for key, value in results["loading"].items():
        if key.endswith("seconds"):
            assert cells(f"{value:.2f}") in page

    engine = results["engine"]
    assert cells(f"{engine['seconds']} s") in page
    assert cells(f"{engine['us'] / 1000:.2f} ms") in page
    assert cells(f"{engine['bare_us'] / 1000:.2f} ms") in page

    for name, drafts in (("speculation", 2), ("speculation", 4), ("speculation_dspark", 2), ("speculation_dspark", 5)):
        for temperature in (0, 1):
            rates = results[name][f"{drafts} drafts, temperature {temperature}"]
            assert cells(f"{rates['tokens_a_step']:.2f}", f"{rates['tokens_a_second']:,}") in page
    dspark = results["dspark_16_layers_b1"]
    assert f"{dspark['us'] / 1000:.2f} ms and {dspark['plain_us'] / 1000:.2f} ms" in page


@pytest.mark.parametrize(
    ("page", "columns"),
    [
        ("post-training.md", ["rl_iteration"]),
        ("post-training.md", ["optimize", "optimize_compiled"]),
        ("scaling.md", ["one_rank_64k", "one_rank_256k"]),
    ],
)
def test_a_table_has_a_row_for_each_time_of_its_benchmarks(results, page, columns):
    text = (ROOT / "docs" / page).read_text()
    keys = [key for key in results[columns[0]] if key.endswith("_us")]
    assert keys
    for key in keys:
        assert cells(*(f"{results[name][key] / 1000:.0f}" for name in columns)) in text


def test_the_scaling_page_holds_the_rates_of_all_layers(results):
    page = (ROOT / "docs/scaling.md").read_text()
    on_cards = [latest_results(card)["whole_generation"] for card in (H100, H200)]
    assert cells(*(f"{result['link_bytes_a_second'] / 1e9:.0f}" for result in on_cards)) in page
    for part, form in ("prefill", ",.0f"), ("decode", ".1f"):
        rates = [(result[part]["tokens_a_second"], result[part]["floor_tokens_a_second"]) for result in on_cards]
        assert cells(*(f"{rate:{form}} ({ceiling:{form}})" for rate, ceiling in rates)) in page
    assert f"{results['whole_lora']['tokens_a_second']:,.0f} tokens a second" in page
    assert f"{results['whole_decode_skewed']['tokens_a_second']:.1f} tokens a" in page
    assert f"{results['expert_hit_rate']['hit_rate']:.1%}" in page


def test_the_sampling_table_holds_each_settings_time(results):
    section = (ROOT / "docs/performance.md").read_text().split("### Sampling options")[1].split("###")[0]
    in_table = re.findall(r"\| ([\d.]+) \|$", section, re.MULTILINE)
    assert in_table == [f"{us / 1000:.2f}" for us in sorted(results["sampling"]["decode_us"].values())]
    for us in results["sampling"]["prefill_us"].values():
        assert f"{us / 1000:.1f} ms" in section


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("start_help", "cpu"),
        ("start_generate", "cpu"),
        ("start_generate", H100),
        ("compiling", H100),
        ("start_lora", H100),
    ],
)
def test_the_startup_page_holds_both_processes_times(name, device):
    result = latest_results(device)[name]
    times = cells(*(f"{result[process]['process_seconds']:.1f}" for process in ("first", "second")))
    rows = (ROOT / "docs/startup.md").read_text().splitlines()
    assert any(row.startswith(f"| `{name}`") and row.endswith(times) for row in rows)
