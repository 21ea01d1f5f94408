import json
import re

import pytest

# The compiler's GB for each GPU, by `dsv4 plan --compile` with jax 0.11.2.
COMPILED = {
    "--layers 4 --mesh expert=2,tensor=2 --batch 16 --length 8192": 5.56,
    "--layers 4 --mesh expert=2,context=2 --mode lora --batch 2 --length 8192": 14.69,
    "--layers 3 --mesh data=2,expert=4 --mode qat --batch 8 --length 2048": 48.62,
    "--layers 4 --length 1048000": 17.72,
    "--mesh expert=4 --batch 16 --length 32768": 51.26,
    "--mode lora --mesh expert=4,context=2 --batch 4 --length 8192": 64.50,
}


@pytest.mark.parametrize("job", COMPILED)
def test_the_estimate_is_close_to_the_compilers_figure(run, job):
    result = json.loads(run("plan", *job.split(), "--json")[1])
    assert result["fits"] and result["bytes"]["total"] / 1e9 == pytest.approx(COMPILED[job], rel=0.15)


@pytest.mark.slow
def test_a_step_compiles_for_four_h100s_with_the_kernels(run):
    job = next(iter(COMPILED))
    sizes = json.loads(run("plan", *job.split(), "--json", "--compile")[1])["bytes"]
    assert sizes["total"] == pytest.approx(sizes["compiler"], rel=0.15)


def test_what_does_not_fit_is_said(run):
    assert "does not fit 1 × H100" in run("plan", "--layers", 24)[1]
    for arguments, message in [
        (("--mesh", "experts=4"), "as in expert=4,tensor=2"),
        (("--mesh", "data=2,data=2"), "as in expert=4,tensor=2"),
        (("--mesh", "expert = 3"), "must divide n_routed_experts"),
        (("--mode", "train"), "lora"),
        (("--length", 2**21), "1048576"),
        (("--gpu", "a100"), "h200"),
        (("--offload", 1, "--mesh", "expert=2"), "for one GPU"),
        (("--offload", 1, "--mode", "qat"), "packed experts"),
    ]:
        assert message in run("plan", *arguments)[0]


def test_the_least_offload_that_fits_is_named(run):
    job = "plan", "--layers", 26
    least = int(re.search(r"It does with --offload (\d+)", run(*job)[1])[1])
    assert "does not fit" in run(*job, "--offload", least - 1)[1]
    out = run(*job, "--offload", least)[1]
    assert "It fits" in out and f"The host holds {least * 3 * 2**30 / 1e9:.2f} GB" in out  # 256 experts of 12 MiB.
