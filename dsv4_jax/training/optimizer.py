"""Muon for the matrices and AdamW for the rest, as a direction that the step scales by its learning rate."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Float32

from dsv4_jax.ops.common import einsum
from dsv4_jax.training.parameters import Values

_NEWTON_SCHULZ = ((3.4445, -4.7750, 2.0315),) * 8 + ((2.0, -1.5, 0.5),) * 2
_RMS = 0.18
_SMALL = 1 << 22
"""Parameters of up to so many values go through the iteration together, if their matrices have one shape."""


def takes_muon(name: str, value: Array) -> bool:
    return value.ndim >= 2 and name not in ("embed.weight", "head.weight") and ".lora." not in name


def orthogonalised(x: Float[Array, "n short long"]) -> Float32[Array, "n short long"]:
    """Takes the singular values of each matrix close to 1."""

    def iterate(x: Array, coefficients: Array) -> tuple[Array, None]:
        a, b, c = coefficients
        gram = einsum("nik,njk->nij", x, x).astype(x.dtype)
        polynomial = (b * gram + c * einsum("nik,nkj->nij", gram, gram)).astype(x.dtype)
        return (a * x + einsum("nij,njk->nik", polynomial, x)).astype(x.dtype), None

    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-30
    return jax.lax.scan(iterate, x.astype(jnp.bfloat16), jnp.array(_NEWTON_SCHULZ))[0].astype(jnp.float32)


def _orthogonalise_all(updates: Any, _: Any) -> Values:
    """Each expert of a stack is a matrix of its own."""
    groups: dict[Any, Values] = {}
    for name, x in updates.items():
        if not isinstance(x, optax.MaskedNode):
            short, long = sorted(x.shape[-2:])
            wide = x if x.shape[-2] == short else x.mT
            groups.setdefault((short, long) if x.size <= _SMALL else name, {})[name] = wide.reshape(-1, short, long)
    new = dict(updates)
    for group in groups.values():
        stack = orthogonalised(jnp.concatenate(list(group.values())))
        for name, x in group.items():
            own, stack = stack[: len(x)] * (_RMS * math.sqrt(x.shape[2])), stack[len(x) :]
            new[name] = (own if updates[name].shape[-2] == x.shape[1] else own.mT).reshape(updates[name].shape)
    return new


def _labels(values: Any) -> dict[str, str]:
    return {name: "muon" if takes_muon(name, value) else "adam" for name, value in values.items()}


def direction(weight_decay: float) -> optax.GradientTransformation:
    muon = optax.chain(optax.trace(0.95, nesterov=True), optax.stateless(_orthogonalise_all))
    either = optax.partition({"muon": muon, "adam": optax.scale_by_adam(0.9, 0.95, 1e-20)}, _labels)
    return optax.chain(either, optax.add_decayed_weights(weight_decay))
