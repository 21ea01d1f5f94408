import functools
import json
from pathlib import Path

import numpy as np

ORACLE = Path(__file__).parent / "oracle"


@functools.cache
def arrays(name):
    return dict(np.load(ORACLE / f"{name}.npz"))


def error(got, want, axis=None):
    """|got - want| / |want| in the L2 norm."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape
    return np.sqrt(((got - want) ** 2).sum(axis) / np.maximum((want**2).sum(axis), 1e-300))


def assert_same_logits(got, want):
    """The oracle's bound for `exact` numerics, at every position."""
    assert error(got, want, axis=-1).max() <= 1e-4


def random_tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(2, 256, shape, dtype=np.int32)


def edit_json(path, **changes):
    """A value of None removes the key."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))
