import jax
import jax.numpy as jnp
import pytest

from dsv4_jax.startup.options import FOR_TRAINING
from pallas_kernels import target


@pytest.mark.kernel
def test_layers_do_not_get_their_zeros_all_at_once():
    """The gradient of a gather starts from zeros, as each of these layers does. By default XLA holds those of all."""
    layers, rows = 8, 2**20

    def step(x, places):
        for _ in range(layers):
            x = jax.lax.optimization_barrier(jnp.zeros((rows, 16)).at[places].add(x))[places]
        return x

    sharding = jax.sharding.make_single_device_sharding(target.absent_h100s(1)[0])
    shapes = [((4, 16), jnp.float32), ((4,), jnp.int32)]
    lowered = jax.jit(step).lower(*(jax.ShapeDtypeStruct(*each, sharding=sharding) for each in shapes))

    def tables_held(options):
        return lowered.compile(options).memory_analysis().temp_size_in_bytes // (rows * 16 * 4)

    assert tables_held(FOR_TRAINING) <= 3  # The zeros, and the copies of two neighbouring layers.
    assert tables_held({}) >= layers - 1
