"""Runs Mosaic GPU kernels without a GPU: in Pallas's interpreter, and through ptxas for an H100."""

import contextlib
import functools
import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from dsv4_jax.quant.formats import as_stored
from pallas_kernels import target
from pallas_kernels.mosaic.interpreter import interpreted


def on_absent_h100(tree):
    """The shapes of `tree` on that device. The host's arrays too, since a GPU that is not there has no host memory."""
    h100 = jax.sharding.make_single_device_sharding(target.absent_h100s(1)[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=h100), tree)


def compile_for_h100(function, *args):
    args = on_absent_h100(args)
    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"):
        return jax.jit(function).lower(*args).compile()


def assert_compiles_cleanly(capfd, function, *args, most_registers=255):
    """No spill, no ignored setmaxnreg and no serialised wgmma, which ptxas only prints."""
    compiled = compile_for_h100(function, *args)
    log = "".join(capfd.readouterr())
    spills = re.findall(r"(\d+) bytes spill", log)
    assert spills, "ptxas did not run"
    assert set(spills) == {"0"}, log
    assert not re.search("serialized|ignored", log), log
    assert max(map(int, re.findall(r"Used (\d+) registers", log))) <= most_registers, log
    return compiled


def pulled_back(function, *args):
    """The gradients of `function` for a fixed random cotangent, and its results."""
    results, pull = jax.vjp(function, *args)

    def draw(x):
        return as_stored(jax.random.normal(jax.random.key(1), x.shape).astype(x.dtype)).astype(x.dtype)

    return pull(jax.tree.map(draw, results)), results


def in_float32(tree):
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, tree)


_poisoning = jax.make_user_context(False)  # Has every kernel traced anew.


def _on_poisoned_memory(kernel, body, *, out_type, **options):
    def run(*args):
        outs = jax.tree.map(
            lambda x: jax.new_ref(jnp.full(x.shape, -1, f"int{8 * x.dtype.itemsize}").view(x.dtype)), out_type
        )
        out_refs = outs if isinstance(outs, list | tuple) else [outs]
        kernel(lambda *refs: body(*refs[: len(args)], *out_refs, *refs[len(args) :]), out_type=(), **options)(*args)
        return jax.tree.map(jax.freeze, outs)

    return run


def poisoned():
    """Kernels that are traced inside this find every bit of their results set, which is NaN in each float type."""
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(plgpu, "kernel", functools.partial(_on_poisoned_memory, plgpu.kernel)))
    stack.enter_context(_poisoning(True))
    return stack


def twice(function, *args):
    """The result, which must have the same bits in a second run on poisoned memory."""
    got = jax.jit(function)(*args)
    with poisoned():
        jax.tree.map(np.testing.assert_array_equal, jax.jit(function)(*args), got)
    return got


def interpret(function, *args):
    with interpreted():
        return jax.jit(function)(*args)
