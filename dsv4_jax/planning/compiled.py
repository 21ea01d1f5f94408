"""Compiles a job's largest step, with the kernels, for H100s that need not be there."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from dsv4_jax.inference import step
from dsv4_jax.inference.plan import Plan
from dsv4_jax.parallel.mesh import AXES, mesh_of, specs_of
from dsv4_jax.planning.job import Job
from dsv4_jax.training.step import train_step
from pallas_kernels import target

# The machine code is never run. Above 80% of the memory, XLA would look at length for values to compute again; and
# its search for fusions with several results takes time that grows far faster than the depth.
_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_disable_hlo_passes": "rematerialization,multi_output_fusion",
}


def lowered(job: Job) -> jax.stages.Lowered:
    if job.offload:
        raise ValueError("--compile does not go with --offload: a GPU that is not there has no host memory")
    try:
        mesh = mesh_of(target.absent_h100s(job.devices), [job.axes[axis] for axis in AXES])
    except RuntimeError:
        raise ValueError("compiling for a GPU needs JAX's CUDA plugin: install dsv4-jax[cuda]") from None

    def at(x: Any, spec: PartitionSpec | None = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec or PartitionSpec()))

    def shard_params[T](tree: T) -> T:
        return jax.tree.map(at, tree, specs_of(tree, mesh.shape))

    with target.assumed(True):
        model = job.model(mesh if job.devices > 1 else None)
        if job.mode != "generate":
            rows = [at(jax.ShapeDtypeStruct((job.batch, job.length), t)) for t in (jnp.int32, jnp.int32, bool)]
            return jax.jit(train_step, donate_argnums=0, keep_unused=True).lower(shard_params(job.state(model)), *rows)
        weights, structure = jax.tree.flatten(shard_params(model))
        rest = jax.tree.map(at, (*job.cache(model), Plan.empty(job.engine, 0, job.engine.chunk)))
        forward = jax.jit(step.advance, static_argnums=(0, 1), donate_argnums=(3, 4), keep_unused=True)
        return forward.lower(structure, job.engine, weights, *rest)


def compiled_bytes(job: Job) -> int:
    """On each device: the arguments, the results that do not take an argument's place, and all between."""
    memory = lowered(job).compile(_OPTIONS).memory_analysis()
    assert memory is not None
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
