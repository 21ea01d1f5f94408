"""Pools each group of tokens into one row."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from dsv4_jax.formats.rows import Store, take_either


@jax.jit
def golden(
    projected: Float32[Array, "t 2*width"],
    carried: Store | None,
    members: Int[Array, "groups span"],
    ape: Float32[Array, "ratio width"],
) -> Float32[Array, "groups d"]:
    """Σ value · softmax(gate + ape) over a group's members, for each channel.

    A row of `projected` holds a token's values and then its gates. `members` numbers those rows and then the
    rows of `carried`, with -1 for none. Where a group spans twice its ratio, the earlier tokens give their
    first d channels and the later tokens their last d.
    """
    ratio, overlap = len(ape), members.shape[1] // len(ape)
    values, gates = jnp.split(take_either(projected, carried, members), 2, axis=-1)
    gates += jnp.tile(ape, (overlap, 1))
    if overlap == 2:
        d = ape.shape[1] // 2
        values, gates = (jnp.concatenate([x[:, :ratio, :d], x[:, ratio:, d:]], 1) for x in (values, gates))
    gates = jnp.where(members[..., None] >= 0, gates, -1e30)  # Finite, as a spare group has no member.
    return (jax.nn.softmax(gates, axis=1) * values).sum(axis=1)
