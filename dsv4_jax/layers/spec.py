"""What every module is built from."""

import dataclasses

import jax

from dsv4_jax.config.config import Config
from dsv4_jax.quant.numerics import Numerics


@dataclasses.dataclass(frozen=True)
class Spec:
    """What every module is built from."""

    config: Config
    numerics: Numerics
    backend: str
    frozen_experts: bool = False
    mesh: jax.sharding.Mesh | None = None
