"""A job, and the shapes of what it keeps on its devices."""

import dataclasses
import math
from typing import Any

import jax
from flax import nnx

from dsv4_jax import _checks
from dsv4_jax.config.config import Config
from dsv4_jax.inference import step
from dsv4_jax.inference.engine import CHUNK_TOKENS, PREFIXES
from dsv4_jax.inference.pages import pages_for
from dsv4_jax.inference.plan import Sizes
from dsv4_jax.layers.spec import Spec
from dsv4_jax.model import Model, abstract, make_spec
from dsv4_jax.parallel.mesh import AXES, check_sizes
from dsv4_jax.runtime.offload.placement import spread_evenly
from dsv4_jax.training.lora import add_lora
from dsv4_jax.training.recipe import MODES, Recipe
from dsv4_jax.training.step import TrainState


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    axes: dict[str, int]
    """Those left out are 1."""
    mode: str
    batch: int
    """Requests at a time, or rows in a step."""
    length: int
    frozen_experts: bool = False
    rank: int = 16
    accumulation: int = 1
    offload: int = 0

    def __post_init__(self) -> None:
        _checks.one_of("--mode", self.mode, ["generate", *MODES])
        _checks.integer("--length", self.length, 2, self.config.max_position_embeddings)
        _checks.integer("--batch", self.batch, 1, (2**31 - 1) // self.length)
        Recipe(accumulation=self.accumulation)._check_batch(self.batch)
        object.__setattr__(self, "axes", dict.fromkeys(AXES, 1) | self.axes)
        check_sizes(self.axes, self.config)
        if self.offload and self.devices > 1:
            raise ValueError("--offload is for one GPU, with no --mesh")
        spread_evenly(self.spec(), self.offload)

    @property
    def devices(self) -> int:
        return math.prod(self.axes.values())

    @property
    def engine(self) -> Sizes:
        return Sizes(self.batch, self.length, 0, CHUNK_TOKENS, PREFIXES)

    def spec(self, mesh: jax.sharding.Mesh | None = None) -> Spec:
        return make_spec(self.config, MODES.get(self.mode, "release"), "auto", mesh, self.frozen_experts, None)

    def model(self, mesh: jax.sharding.Mesh | None = None) -> Model:
        model = abstract(self.spec(mesh))
        return (
            jax.eval_shape(lambda m: add_lora(m, self.rank, rngs=nnx.Rngs(0)), model) if self.mode == "lora" else model
        )

    def cache(self, model: Model) -> Any:
        """With room for every request at its full length."""
        return step.empty.eval_shape(model.spec, self.engine, self.batch * pages_for(self.length))

    def state(self, model: Model) -> TrainState:
        return jax.eval_shape(TrainState.create, model, Recipe(accumulation=self.accumulation))
