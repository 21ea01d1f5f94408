"""What tests of any folder share: the oracle's arrays, measures of error, and random inputs."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from dsv4_jax.analysis import real_ranges

ORACLE = Path(__file__).parent / "oracle"


@functools.cache
def arrays(name):
    """The oracle's arrays in a file such as "tiny/expected", by name."""
    return dict(np.load(ORACLE / f"{name}.npz"))


def error(got, want, axis=None):
    """|got - want| / |want| in the L2 norm."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape
    return np.sqrt(((got - want) ** 2).sum(axis) / np.maximum((want**2).sum(axis), 1e-300))


def worst_error(got, want):
    """The largest `error` among the arrays of two like trees. It is NaN if any is, which Python's `max` would hide."""
    return np.max(jax.tree.leaves(jax.tree.map(error, got, want)))


def assert_same_logits(got, want):
    """The oracle's bound for `exact` numerics, at every position."""
    assert error(got, want, axis=-1).max() <= 1e-4


def random_tokens(*shape, seed=0):
    """Token ids that every test model's vocabulary holds, without BOS and EOS."""
    return np.random.default_rng(seed).integers(2, 256, shape, dtype=np.int32)


def with_real_ranges(model, seed=0):
    """A copy of `model` whose router biases and mHC bases and scales lie where the released ones do.

    It has the same shapes and types, and so compiles nothing anew.
    """
    rng = np.random.default_rng(seed)
    model = jax.tree.map(lambda x: x, model)
    for layer in (*model.layers, *model.mtp):
        for mixer in (layer.hc_attn, layer.hc_ffn):
            mixer.base.set_value(jnp.asarray(real_ranges.hc_base(rng, model.config.hc_mult)))
            mixer.scale.set_value(jnp.asarray(real_ranges.hc_scale(rng)))
        if hasattr(layer.ffn.gate, "bias"):
            layer.ffn.gate.bias.set_value(jnp.asarray(real_ranges.router_bias(rng, model.config.n_routed_experts)))
    return model


def edit_json(path, **changes):
    """Changes keys of the JSON object in a file. A value of None removes the key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))
