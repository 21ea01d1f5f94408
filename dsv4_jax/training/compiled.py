"""`train_step` as `dsv4 train` runs it: compiled ahead for every stage, with the whole state donated."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Collection, Sequence

import jax
from jaxtyping import Array, ArrayLike

from dsv4_jax.ops import attention
from dsv4_jax.runtime.offload.placement import host_bytes
from dsv4_jax.startup import lowered
from dsv4_jax.startup.options import FOR_TRAINING
from dsv4_jax.training.losses.objective import Metrics
from dsv4_jax.training.step import TrainState, train_step

type StepFunction = Callable[..., tuple[TrainState, Metrics]]
"""`train_step` for one stage."""


def compile_steps(
    state: TrainState, batch: Sequence[ArrayLike], stages: Collection[str], deterministic: bool = False
) -> dict[str, StepFunction]:
    """Compiles all stages side by side, so that one that does not fit fails before the first step.

    Args:
        state: Gives the shapes.
        batch: The arguments of `train_step` that follow the state, for their shapes.
        stages: Those to compile.
        deterministic: Whether a GPU is to give the same bits in every run.

    Returns:
        The step of each stage. It uses up the state that it is given, frozen weights included.
    """
    if host_bytes(state.model) and not deterministic:
        # A model so deep that it is offloaded compiles far sooner layer by layer.
        return {stage: functools.partial(train_step, stage=stage) for stage in stages}

    options = FOR_TRAINING | ({"xla_gpu_deterministic_ops": True} if deterministic else {})
    jitted = jax.jit(training_step, static_argnums=(0, 1), donate_argnums=2, compiler_options=options)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = {}
        for stage in stages:
            program = jitted.lower(stage, deterministic, state, *batch)
            jobs[stage] = pool.submit(program.compile)
        return {stage: job.result() for stage, job in jobs.items()}


def training_step(stage: str, deterministic: bool, state: TrainState, *batch: Array) -> tuple[TrainState, Metrics]:
    """If all of the model is on one device, a program that an earlier process has lowered may stand in for tracing."""

    def step(state: TrainState, *batch: Array) -> tuple[TrainState, Metrics]:
        with attention.deterministic() if deterministic else contextlib.nullcontext():
            return train_step(state, *batch, stage=stage)

    if state.model.spec.mesh is not None or host_bytes(state.model):
        return step(state, *batch)

    def in_plain_containers(state: TrainState, *batch: Array) -> tuple[list[Array], Metrics]:
        state, metrics = step(state, *batch)
        return jax.tree.leaves(state), metrics

    leaves, metrics = lowered.call(in_plain_containers, f"train_step, {stage=}, {deterministic=}", state, *batch)
    return jax.tree.unflatten(jax.tree.structure(state), leaves), metrics
