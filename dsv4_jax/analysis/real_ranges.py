"""Random values in the ranges that the released weights have, for the small tensors that are far from N(0, 1).

A port or a kernel that is right on N(0, 1) can be wrong on these: bfloat16 cannot tell router biases near 9 apart, and
a logit of -43 leaves nothing but `hc_eps` for Sinkhorn's rounds to divide by.
"""

import numpy as np
from jaxtyping import Float32

_ROUTER_BIAS_MEANS = (8.0, 9.0)
_ROUTER_BIAS_STD = 0.05
_HC_BASE_RANGE = (-43.0, 10.0)
_HC_SCALE_RANGE = (0.02, 2.1)


def router_bias(rng: np.random.Generator, experts: int) -> Float32[np.ndarray, " experts"]:
    """Returns the biases of one router, which share a large offset and differ little."""
    mean = rng.uniform(*_ROUTER_BIAS_MEANS)
    return rng.normal(mean, _ROUTER_BIAS_STD, experts).astype(np.float32)


def hc_base(rng: np.random.Generator, streams: int) -> Float32[np.ndarray, " 2*streams+streams*streams"]:
    """Returns the static logits of one mHC mix: those of `pre`, of `post` and of `comb`.

    Each part reaches both ends of the range. Its other logits are moderate, since a mix that is saturated throughout
    would ignore its input, and hide mistakes in the projection.
    """
    parts = []
    for size in (streams, streams, streams * streams):
        logits = rng.normal(0, 2, size)
        ends = rng.permutation(size)[:2]
        logits[ends] = _HC_BASE_RANGE[::-1][: len(ends)]
        parts.append(logits)
    return np.concatenate(parts).astype(np.float32)


def hc_scale(rng: np.random.Generator) -> Float32[np.ndarray, " 3"]:
    """Returns the gains of one mHC mix's projections: both ends of the range and a value between, in any order."""
    return rng.permutation([*_HC_SCALE_RANGE, rng.uniform(*_HC_SCALE_RANGE)]).astype(np.float32)
