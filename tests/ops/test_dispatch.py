import jax
import jax.numpy as jnp
import pytest

import dsv4_jax as dsv4
from dsv4_jax.ops import attention, dispatch
from dsv4_jax.ops.keys import Keys
from pallas_kernels.target import is_hopper


@pytest.mark.parametrize(
    ("shape", "dtype", "fits"),
    [
        ((1, 8, 512), jnp.bfloat16, True),
        ((4097, 128, 512), jnp.bfloat16, True),
        ((1, 129, 512), jnp.bfloat16, False),
        ((1, 64, 256), jnp.bfloat16, False),
        ((1, 64, 512), jnp.float32, False),
    ],
)
def test_what_the_attention_kernel_takes(shape, dtype, fits):
    assert (attention.obstacle(jax.ShapeDtypeStruct(shape, dtype), (Keys(jnp.zeros((1, 512)), None, None, 1),)) is None) == fits


def test_the_rule():
    assert dispatch.choose("op", "auto", None, None).backend == "pallas"
    assert dispatch.choose("op", "xla", None, None).backend == "xla"
    for obstacles in (("why", None), (None, "why")):
        assert dispatch.choose("op", "auto", *obstacles) == dispatch.Choice("op", "xla", "why")
        with pytest.raises(ValueError, match="no kernel for op: why"):
            dispatch.choose("op", "pallas", *obstacles)


def test_explain_gives_the_reason_every_time(exact):
    for _ in range(2):
        assert dispatch.Choice("attention", "xla", "the kernel takes bfloat16, not float32") in dsv4.explain(exact)


@pytest.mark.skipif(is_hopper(jax.devices()[0]), reason="the kernel runs here")
def test_a_kernel_that_was_asked_for_raises_without_a_gpu():
    keys = Keys(jnp.zeros((1, 512), jnp.bfloat16), jnp.zeros(1, int), jnp.ones(1, int), 1)
    with pytest.raises(ValueError, match="need a Hopper GPU"):
        attention.attention(jnp.zeros((1, 64, 512), jnp.bfloat16), (keys,), jnp.zeros(64), "pallas")
