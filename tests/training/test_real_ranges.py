"""Training works also where routers and hyper-connections have the released weights' ranges."""

import jax
import numpy as np

import dsv4_jax as dsv4
from tests.helpers import with_real_ranges
from tests.training.small import MASK, SEGMENTS, TOKENS, model

RECIPE = dsv4.Recipe(steps=10, learning_rate=1e-2, clip=0.5, remat=False)  # As in test_step.py, to compile once.


def test_saturated_mixes_have_finite_gradients_and_a_bias_near_9_moves_by_its_rate():
    step = jax.jit(dsv4.train_step, static_argnames="stage")
    state = dsv4.TrainState.create(with_real_ranges(model(mtp=False)), RECIPE)
    losses = []
    for _ in range(4):
        before = state.model.layers[0].ffn.gate.bias[...]
        state, metrics = step(state, TOKENS, SEGMENTS, MASK)
        assert not metrics["skipped"]
        (load,) = np.asarray(metrics["expert_load"])
        moved = state.model.layers[0].ffn.gate.bias[...] - before
        np.testing.assert_allclose(moved, RECIPE.bias_rate * np.sign(load.mean() - load), atol=2**-20)  # One step at 9.
        losses.append(float(metrics["loss"]))
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.9 * losses[0]
