import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsv4_jax as dsv4
from dsv4_jax.inference.filters import filtered
from dsv4_jax.inference.plan import Plan, Sizes
from dsv4_jax.inference.sampling import sample
from tests.helpers import random_tokens
from tests.inference.engines import engine_of, logits_of, model_of, scripted
from tests.inference.reference import distribution

pytestmark = pytest.mark.long

PROMPTS = [random_tokens(n, seed=n).tolist() for n in (1, 40, 7)]


@pytest.fixture(scope="module")
def model(folder):
    return dsv4.load(folder("tiny"), "exact", layers=2)


@pytest.fixture
def _shared_engine(monkeypatch, optimized):
    """`generate` takes the shapes that the engine's tests compile. The command's tests have it choose its own."""
    monkeypatch.setattr("dsv4_jax.inference.generate.engine_for", lambda model, *_: engine_of(model))


@pytest.mark.usefixtures("_shared_engine")
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 0.2, "logit_bias": {9: 1}}])
def test_greedy_tokens_are_the_forward_passes_best(options):
    for prompt, new in zip(PROMPTS, dsv4.generate(model_of(), PROMPTS, max_new_tokens=9, **options), strict=True):
        logits = logits_of(SimpleNamespace(prompt=prompt, tokens=new), model_of())
        assert new == [distribution(logits[i], prompt + new[:i], **options).argmax() for i in range(9)]


@pytest.mark.usefixtures("_shared_engine")
def test_a_row_stops_at_the_eos_of_either_config_and_includes_it(tmp_path):
    def continued(model):
        return dsv4.generate(scripted(model, [10, 11, 12, 13, 1, 14]), [[10], [12], [13]], max_new_tokens=9)

    assert continued(model_of()) == [[11, 12, 13, 1], [13, 1], [1]]
    dsv4.save(model_of(), tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 12]}')
    assert continued(dsv4.load(tmp_path)) == [[11, 12], [13, 1], [1]]


@pytest.mark.usefixtures("_shared_engine")
def test_a_seed_repeats_and_rows_differ():
    def run(seed, others, **options):
        return dsv4.generate(model_of(), [PROMPTS[2], *others], 9, temperature=1.0, top_p=0.9, seed=seed, **options)

    first = run(1, [PROMPTS[2]] * 2)
    assert first[0] == run(1, PROMPTS)[0] != run(2, PROMPTS)[0]
    assert first[0] != first[1]
    assert run(None, []) != run(None, [])
    assert run(1, [], top_k=1) == run(2, [], min_p=1) == dsv4.generate(model_of(), [PROMPTS[2]], 9)


@pytest.mark.parametrize(
    ("temperature", "top_p", "want"),
    [
        (1.0, None, [1, 4, 2, 3]),
        (0.5, None, [1, 16, 4, 9]),
        (1.0, 0.65, [0, 4, 0, 3]),
        (1.0, 1e-9, [0, 1, 0, 0]),
    ],
)
def test_samples_have_the_distribution(temperature, top_p, want):
    logits = jnp.tile(jnp.log(jnp.array([1.0, 4, 2, 3])), (20000, 1))
    settings = (x and jnp.full(len(logits), x) for x in (temperature, top_p))
    tokens, logprobs = sample(logits, jax.random.split(jax.random.key(0), len(logits)), *settings)[:2]
    np.testing.assert_allclose(logprobs, np.log([0.1, 0.4, 0.2, 0.3])[tokens], rtol=1e-5)
    shares, want = np.bincount(tokens, minlength=4) / len(tokens), np.divide(want, sum(want))
    assert (abs(shares - want) <= 4 * np.sqrt(want * (1 - want) / len(tokens))).all()


def test_the_cuts_are_those_of_a_sort_and_keep_ties_together():
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(300, 500)) * rng.choice([1e-3, 1, 30], (300, 1))).astype(np.float32)
    logits[rng.random(logits.shape) < 0.1] = -np.inf
    settings = {
        "temperature": rng.choice([0.3, 1, 5], 300),
        "min_p": rng.choice([0, 0, 0.1, 1], 300),
        "top_k": rng.choice([0, 1, 7, 499], 300),
        "top_p": rng.choice([1, 1e-50, 0.31, 0.93], 300),
    }
    logits[0] = [3, 2, 2] + [1] * 497
    settings["min_p"][0], settings["top_k"][0], settings["top_p"][0] = 0, 2, 1
    is_kept = np.isfinite(jax.jit(filtered)(logits, **settings))
    assert is_kept[0].nonzero()[0].tolist() == [0, 1, 2]
    for row in range(1, 300):
        want = distribution(logits[row], [], **{name: values[row] for name, values in settings.items()})
        assert (is_kept[row] == np.isfinite(want)).all()


def test_few_shapes():
    sizes = Sizes(requests=256, max_len=8192, drafts=0, chunk=4096, prefixes=0)
    plans = [Plan.empty(sizes, rows, tokens) for rows in range(1, 257, 5) for tokens in range(0, 4097, 32)]
    assert len({tuple(x.shape for x in jax.tree.leaves(plan)) for plan in plans}) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": [[1], []]}, "prompt 1"),
        ({"prompts": [1, 2]}, "prompt 0"),
        ({"prompts": ["text"]}, "no tokenizer.json"),
        ({"prompts": "text"}, "a list of prompts"),
        ({"model": "demo"}, "expected a Model, got str: dsv4.load"),
        ({"prompts": [[256]]}, "token 256"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 5120}, "max_position_embeddings"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"seed": 0.5}, "seed"),
        ({"draft_tokens": 2}, "MTP"),
    ],
)
def test_bad_arguments_are_named(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        dsv4.generate(**{"model": model, "prompts": [[1]], **arguments})


def test_nothing_to_do(model):
    assert dsv4.generate(model, []) == []
    assert dsv4.generate(model, [[1]], max_new_tokens=0) == [[]]
