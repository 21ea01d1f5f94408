"""A burst is one CUDA graph, in which XLA orders a loop only through the kernels of its condition."""

import re

import jax
import pytest

import dsv4_jax as dsv4
from dsv4_jax.inference import step
from dsv4_jax.inference.penalties import empty_penalties
from dsv4_jax.inference.plan import Plan
from dsv4_jax.planning.job import Job
from tests.kernels.harness import on_absent_h100


def compiled_burst(rows, with_options):
    job = Job(dsv4.Config.preset("tiny").first_layers(1), {}, "generate", rows, 128)
    model = job.model()
    weights, structure = jax.tree.flatten(model)
    state = job.cache(model)
    plan = Plan.empty(job.engine, rows, tokens=0)
    if with_options:
        state = state.with_penalties(jax.eval_shape(lambda: empty_penalties(None, rows, job.config.vocab_size)))
        plan = plan.with_options()
    arguments = on_absent_h100((weights, state, plan))
    return step.burst_program.lower(structure, job.engine, *arguments).compile().as_text()


@pytest.mark.kernel
@pytest.mark.parametrize(("rows", "with_options"), [(1, False), (8, False), (1, True)])
def test_every_loops_condition_launches_a_kernel(rows, with_options):
    program = compiled_burst(rows, with_options)
    conditions = re.findall(r"condition=(%[\w.]+)", program)
    assert len(conditions) >= 2  # The burst's own, and the sampler's.
    for name in conditions:
        computation = re.search(rf"^{re.escape(name)} \(.*?^}}", program, re.DOTALL | re.MULTILINE)[0]
        assert " fusion(" in computation, computation


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8])
def test_a_nucleus_of_one_token_gives_the_greedy_text(rows):
    """Both runs take one program, so they have the same logits."""
    engine = dsv4.Engine(dsv4.load("demo", layers=1), max_requests=rows, max_len=256, prefixes=0)

    def tokens(temperature, top_p):
        settings = {"top_p": top_p, "sampled_logprobs": False, "stop_tokens": ()}
        requests = [engine.submit([5 + row], 200, temperature, seed=row, **settings) for row in range(rows)]
        engine.run()
        return [request.tokens for request in requests]

    greedy = tokens(0.0, 1.0)
    assert tokens(2.0, 1.0) != greedy
    assert tokens(2.0, 1e-9) == greedy
