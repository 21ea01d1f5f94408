"""Our own kernels pass every op's hard cases at Flash's sizes, in each mode that they take.

Each test prints its errors beside their limits, which `pytest -m gpu -rP` shows.
"""

import dataclasses
import functools

import jax
import pytest

import dsv4_jax as dsv4
from dsv4_jax.analysis.conformance import gradients, solving
from pallas_kernels import target
from tests.analysis import kit
from tests.analysis.ports.mistakes import BEFORE_ROUNDING, EXACT, FNUZ_KEYS, FP8_KEYS, MXFP8, RELEASE
from tests.kernels.harness import compile_for_h100

FLASH = dsv4.Config.preset("flash")
FLASH_BASE = dataclasses.replace(FLASH, expert_dtype="fp8")
WITH_KEYS = ["indexer", "paged_indexer", "index_compressor", "paged_index_compressor"]
# `mxfp8` differs from `release` only in the linears and the experts, which have no kernel for it, and `exact` has none.
KERNELS = [
    *(pytest.param(name, RELEASE, FLASH, id=name) for name, op in dsv4.goldens(FLASH).items() if op.has_kernel),
    *(pytest.param(name, mode, FLASH, id=f"{name}-{mode}") for name in WITH_KEYS for mode in (FP8_KEYS, FNUZ_KEYS)),
    *(
        pytest.param(name, BEFORE_ROUNDING, FLASH, id=f"{name}-unrounded")
        for name in ("compressor_4", "index_compressor")
    ),
    pytest.param("moe", RELEASE, FLASH_BASE, id="moe-fp8_experts"),
]
WITH_OWN_VJP = ["attention", "rank_attention", "routing", "moe", "linear", "hyper"]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "mode", "config"), KERNELS)
def test_a_kernel_passes_the_hard_cases(name, mode, config):
    op = kit.op_of.__wrapped__(name, mode, config)
    report = op.check(op.kernel)
    print(report)
    assert report


@pytest.mark.gpu
@pytest.mark.parametrize("name", WITH_OWN_VJP)
def test_a_kernels_gradients_are_within_their_tolerance(name):
    definition = dsv4.goldens(FLASH)[name]._definition
    inputs = solving.hard_case(name, definition, next(iter(definition.cases)))
    cotangents = gradients.draw_cotangents(jax.eval_shape(lambda: solving.golden_results(definition, inputs)))
    got, want = (gradients.pull_back(definition, backend, inputs, cotangents) for backend in ("pallas", "xla"))
    report = gradients.judge_gradients(name, definition, got, want)
    print(report)
    assert report


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mode", "config"), KERNELS)
def test_a_kernel_compiles_for_each_shape_of_the_hard_cases(name, mode, config):
    op = kit.op_of.__wrapped__(name, mode, config)
    by_shape = {str(jax.tree.map(jax.typeof, inputs)): inputs for inputs in op.cases().values()}
    for case, inputs in by_shape.items():
        with target.assumed(True):
            compiled = compile_for_h100(lambda inputs: op.kernel(**inputs), inputs)
        has_rows = all(leaf.size for leaf in jax.tree.leaves(compiled.out_info))
        assert "mosaic_gpu" in compiled.as_text() or not has_rows, case


@pytest.mark.parametrize(
    ("name", "mode"), [("linear", MXFP8), ("moe", MXFP8), ("attention", EXACT), ("hyper", EXACT)], ids=str
)
def test_a_kernel_refuses_a_mode_that_it_cannot_take(name, mode):
    op = kit.op_of(name, mode)
    with pytest.raises(ValueError, match=f"has no kernel for {name}"):
        jax.eval_shape(functools.partial(op.kernel, **op.inputs(9)))
