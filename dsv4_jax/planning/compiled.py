"""Compiles a job's largest step, with the kernels, for H100s that need not be there."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dsv4_jax.inference import step
from dsv4_jax.inference.plan import Plan
from dsv4_jax.model import Model
from dsv4_jax.parallel.homes import home_specs
from dsv4_jax.parallel.mesh import AXES, mesh_of
from dsv4_jax.parallel.sharding import partition_specs
from dsv4_jax.planning.job import Job
from dsv4_jax.startup.options import FOR_TRAINING
from dsv4_jax.training.step import train_step
from pallas_kernels import target

# The machine code is never run. Above 80% of the memory, XLA would look at length for values to compute again.
OPTIONS: dict[str, Any] = FOR_TRAINING | {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_disable_hlo_passes": FOR_TRAINING["xla_disable_hlo_passes"] + ",rematerialization",
}


def compiled_bytes(job: Job) -> int:
    """Returns the compiler's figure for each device: the arguments, the temporaries, and results that reuse neither."""
    memory = _lower(job).compile(OPTIONS).memory_analysis()
    assert memory is not None
    new_results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_results


def absent_mesh(job: Job) -> Mesh:
    """Returns the job's mesh, of H100s that can be compiled for."""
    try:
        return mesh_of(target.absent_h100s(job.devices), [job.axes[axis] for axis in AXES])
    except RuntimeError:
        raise ValueError("compiling for a GPU needs JAX's CUDA plugin: install dsv4-jax[cuda]") from None


def _lower(job: Job) -> jax.stages.Lowered:
    if job.offload:
        raise ValueError("--compile does not go with --offload: a GPU that is not there has no host memory")
    mesh = absent_mesh(job)
    with target.assumed(True):
        model = job.model(mesh if job.devices > 1 else None)
        lower = _lower_engine_step if job.mode == "generate" else _lower_train_step
        return lower(job, model, mesh)


# Both keep unused arguments, since weights that a step does not read still take their memory.


def _lower_engine_step(job: Job, model: Model, mesh: Mesh) -> jax.stages.Lowered:
    weights, structure = jax.tree.flatten(sharded(model, mesh))
    largest_plan = Plan.joined([Plan.empty(job.engine, rows=0, tokens=job.engine.chunk)] * job.engine.homes)
    state_and_plan = _split_by_home((job.cache(model), largest_plan), mesh)
    engine_step = jax.jit(step.engine_step, static_argnums=(0, 1), donate_argnums=3, keep_unused=True)
    return engine_step.lower(structure, job.engine, weights, *state_and_plan)


def _lower_train_step(job: Job, model: Model, mesh: Mesh) -> jax.stages.Lowered:
    tokens = jax.ShapeDtypeStruct((job.batch, job.length), jnp.int32)
    segment_ids = jax.ShapeDtypeStruct(tokens.shape, jnp.int32)
    mask = jax.ShapeDtypeStruct(tokens.shape, bool)
    batch = _replicated((tokens, segment_ids, mask), mesh)
    return jax.jit(train_step, donate_argnums=0, keep_unused=True).lower(sharded(job.state(model), mesh), *batch)


def sharded[T](tree: T, mesh: Mesh) -> T:
    """Gives abstract weights the shardings that real ones would have."""
    return jax.tree.map(lambda x, spec: _placed(x, mesh, spec), tree, partition_specs(tree, mesh.shape))


def _split_by_home[T](tree: T, mesh: Mesh) -> T:
    return jax.tree.map(lambda x, spec: _placed(x, mesh, spec), tree, home_specs(tree))


def _replicated[T](tree: T, mesh: Mesh) -> T:
    return jax.tree.map(lambda x: _placed(x, mesh, PartitionSpec()), tree)


def _placed(x: jax.ShapeDtypeStruct, mesh: Mesh, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
