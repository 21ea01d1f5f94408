"""The floors that docs/performance.md gives are those that the benchmarks compute. Nothing is allocated."""

import re
from pathlib import Path

import jax
import pytest
from flax import nnx

import dsv4_jax as dsv4
from dsv4_jax.bench import profile, roofline
from dsv4_jax.bench.profile import Launch
from dsv4_jax.bench.workloads import WORKLOADS

PAGE = (Path(__file__).parents[2] / "docs/performance.md").read_text()


def documented_floor(name):
    header = None
    for line in PAGE.splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if any(cell.startswith("Floor") for cell in cells):
            header = cells
        elif cells[1:2] == [f"`{name}`"]:
            cell = next(cell for title, cell in zip(header, cells, strict=True) if title.startswith("Floor"))
            return float(re.sub(r"[^\d.]", "", cell))
    raise LookupError(name)


def without_arrays(function):
    """The number that `function` computes from the shapes of the arrays that it makes."""
    results = []
    jax.eval_shape(lambda: results.append(function()))
    return results[0]


# The MoE's floor depends on the experts that its random tokens hit.
@pytest.mark.parametrize("name", [name for name in WORKLOADS if not re.search("^moe|4096_rows", name)])
def test_a_kernels_floor(name):
    floor_us = 1e6 * without_arrays(lambda: WORKLOADS[name]().floor)
    assert floor_us == pytest.approx(documented_floor(name), rel=5e-3, abs=0.05)


def test_a_models_floors():
    def floors():
        model = dsv4.Model(dsv4.Config.preset("flash").first_layers(4), rngs=nnx.Rngs(0))
        return [1e3 * roofline.prefill_seconds(model, 4096), 1e3 * roofline.decode_seconds(model, [6] * 4)]

    documented = [documented_floor("prefill_4_layers"), documented_floor("decode_4_layers_b1")]
    assert without_arrays(floors) == pytest.approx(documented, rel=2e-3)


def test_the_least_cache_has_the_windows_and_the_unfinished_groups():
    flash = dsv4.Config.preset("flash").first_layers(4)  # Ratios 0, 0, 4 and 128.
    unfinished = 8 * 2 * (512 + 128) + 128 * 512
    assert roofline.cache_bytes(flash, 0) == 4 * 128 * 583 + 8 * unfinished


def test_kernels_that_overlap_count_once_as_busy_and_in_full_by_op():
    launches = [Launch(0, 4000, "sparse_attention"), Launch(1000, 1000, "MemcpyH2D"), Launch(9000, 500, "fusion_7")]
    assert profile.summarize(launches)["ops"] == {
        "busy": 4.5,
        "launches": 3,
        "attention": 4.0,
        "copies from the host": 1.0,
        "XLA's other kernels": 0.5,
    }
