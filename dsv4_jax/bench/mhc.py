"""Workloads of the hyper-connections."""

import functools

import jax
import jax.numpy as jnp

from dsv4_jax.bench.measure import BYTES, Workload
from dsv4_jax.ops import mhc

_TOLERANCE = 2e-3  # Half a bfloat16 step, if every result were rounded the other way.


def step(tokens: int, d: int = 4096) -> Workload:
    """One sublayer's post, and the next one's pre with its norm."""
    keys = jax.random.split(jax.random.key(0), 5)
    streams, y = (
        jax.random.normal(keys[0], (tokens, 4, d), jnp.bfloat16),
        jax.random.normal(keys[1], (tokens, d), jnp.bfloat16),
    )
    residual = mhc.Residual(streams, (y, mhc.Mix(jax.random.uniform(keys[2], (tokens, 24)))))
    fn = jax.random.normal(keys[3], (24, 4 * d)) * (4 * d) ** -0.5
    weights = mhc.Weights(fn, jax.random.normal(keys[4], (24,)), jnp.full(3, 0.5))
    run = functools.partial(mhc.step, constants=mhc.Constants(20, 1e-6, 1e-6))
    return Workload(run, (residual, weights, jnp.ones(d, y.dtype)), (28 * tokens * d + fn.nbytes) / BYTES, _TOLERANCE)
