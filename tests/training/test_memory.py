import jax
import numpy as np
import pytest
from flax import nnx

import dsv4_jax as dsv4


def _state():
    model = dsv4.Model(dsv4.Config.preset("flash").first_layers(12), rngs=nnx.Rngs(0), backend="pallas")
    recipe = dsv4.Recipe(learning_rate=1e-3, warmup=0)  # One step must move outputs by more than a bfloat16 step.
    return dsv4.TrainState.create(dsv4.add_lora(model, rngs=nnx.Rngs(0)), recipe)


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_a_lora_step_on_12_flash_layers_at_16384_tokens():
    tokens = np.random.default_rng(0).integers(2, 129280, (1, 16384), dtype=np.int32)
    step = jax.jit(dsv4.train_step, donate_argnums=0).lower(jax.eval_shape(_state), tokens).compile()
    memory = step.memory_analysis()
    print(f"{memory.argument_size_in_bytes / 1e9:.1f} GB of state, {memory.temp_size_in_bytes / 1e9:.1f} GB of scratch")
    state, first = step(_state(), tokens)
    _, second = step(state, tokens)
    print(f"The loss went from {first['cross_entropy']:.4f} to {second['cross_entropy']:.4f}")
    assert not first["skipped"] and not second["skipped"]
    assert second["cross_entropy"] < first["cross_entropy"]
