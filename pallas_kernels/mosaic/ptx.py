"""Inline PTX, for the instructions that Pallas lacks. Every use has a plain twin for the interpreter."""

import contextlib
import dataclasses
import functools
import importlib
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels import target

SCALAR = plgpu.Layout.WG_SPLAT(())
EVICT_FIRST = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"

# Mosaic starts ptxas to ask its version at every cast of a predicate or a byte: over a second for a decode step.
with contextlib.suppress(ImportError, AttributeError):  # Without CUDA, or in a jax that does not ask.
    _extension: Any = importlib.import_module("jax._src.lib.mosaic_gpu")._mosaic_gpu_ext
    _extension._get_ptxas_isa_version = functools.cache(_extension._get_ptxas_isa_version)


class Shared(NamedTuple):
    """The 32-bit address of a reference in shared memory."""

    ref: Any
    transforms: tuple[Any, ...] = ()


class Global(NamedTuple):
    """The 64-bit address of a reference in global memory."""

    ref: Any
    written: bool = False


class Registers(NamedTuple):
    """An array as the 32-bit words that each thread holds of it, in the order of its layout."""

    array: Any
    layout: Any


def asm(text: str, *operands: Any, returns: Any = None, pure: bool = False) -> Any:
    """Emits `text`, in which $0, $1, … are the words of the result and then those of the operands.

    A bare operand is a 32-bit scalar. `returns` is a `plgpu.ShapeDtypeStruct` or a tuple of them. The compiler may
    move a `pure` statement, or drop it.
    """
    wrapped = [o if isinstance(o, Shared | Global | Registers) else Registers(o, SCALAR) for o in operands]
    results, structure = jax.tree.flatten(returns)

    @plgpu.inline_mgpu(arg_types=tuple(map(_argument_type, wrapped)), return_type=returns)
    def emit(_: Any, *values: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        words = [word for operand, value in zip(wrapped, values, strict=True) for word in _words(operand, value)]
        counts = [_word_count(result) for result in results]
        constraints = ["=&r"] * sum(counts) + ["r" if word.type == i32 else "l" for word in words]
        fields = ",".join(["i32"] * sum(counts))
        kind = "!llvm.void" if not fields else fields if fields == "i32" else f"!llvm.struct<({fields})>"
        out = llvm.inline_asm(
            ir.Type.parse(kind),
            words,
            "{\n" + text + "\n}",
            ",".join(constraints + ["~{memory}"] * (not pure)),
            has_side_effects=not pure,
        )
        flat = iter([out] if fields == "i32" else [llvm.extractvalue(i32, out, [i]) for i in range(sum(counts))])
        arrays = [_array(result, [next(flat) for _ in range(n)]) for result, n in zip(results, counts, strict=True)]
        return jax.tree.unflatten(structure, arrays)

    return emit(*(operand[0] for operand in wrapped))


def end_basic_block() -> None:
    """A branch that changes nothing, and that ptxas moves no work across. That keeps down the registers in use."""
    if not target.interpreting():
        asm(".reg .pred p; .reg .b32 t; AGAIN: mov.u32 t, %clock; setp.eq.u32 p, t, 0; @p bra AGAIN;")


def _argument_type(operand: Shared | Global | Registers) -> Any:
    if isinstance(operand, Registers):
        return operand.layout
    if isinstance(operand, Shared):
        return plgpu.RefType(operand.transforms)
    # From jax 0.12 on, a reference counts as written unless it says otherwise, and an input may not be.
    access = {field.name: operand.written for field in dataclasses.fields(plgpu.RefType) if field.name == "write"}
    return plgpu.RefType(**access)  # pyright: ignore[reportArgumentType]


def _words(operand: Shared | Global | Registers, value: Any) -> list[Any]:
    i32 = ir.IntegerType.get_signless(32)
    if not isinstance(operand, Registers):
        kind = i32 if isinstance(operand, Shared) else ir.IntegerType.get_signless(64)
        return [llvm.ptrtoint(kind, mgpu.utils.memref_ptr(value))]
    words = []
    for register in value.registers.flat:
        count = mgpu.utils.bitwidth(register.type) // 32
        if count == 1:
            words.append(mgpu.utils.bitcast(register, i32))
        else:
            vector = mgpu.utils.bitcast(register, ir.VectorType.get((count,), i32))
            words += [llvm.extractelement(vector, mgpu.c(i, i32)) for i in range(count)]
    return words


def _word_count(result: Any) -> int:
    layout = result.layout.to_mgpu()
    register = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(result.dtype))
    return math.prod(layout.registers_shape(result.shape)) * mgpu.utils.bitwidth(register) // 32


def _array(result: Any, words: list[Any]) -> Any:
    layout, i32 = result.layout.to_mgpu(), ir.IntegerType.get_signless(32)
    kind = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(result.dtype))
    registers = np.empty(layout.registers_shape(result.shape), object)
    count = len(words) // registers.size
    for i in range(registers.size):
        register = words[i * count]
        if count > 1:
            register = llvm.mlir_undef(ir.VectorType.get((count,), i32))
            for j in range(count):
                register = llvm.insertelement(register, words[i * count + j], mgpu.c(j, i32))
        registers.flat[i] = mgpu.utils.bitcast(register, kind)
    signed = mgpu.utils.is_signed(result.dtype)
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)
