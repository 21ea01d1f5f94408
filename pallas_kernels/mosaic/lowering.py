"""Lowers each traced kernel once for all programs, where JAX does so once for each.

Mosaic lowers in Python, and takes seconds for a large kernel. A model that runs layer by layer has a program for each
kind of layer and each pass, and those share most of their kernels.
"""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from jax._src.pallas.mosaic_gpu import pallas_call_registration
from jax.interpreters import mlir
from jaxlib.mlir import ir

type _Attributes = dict[str, str]
"""Those of a kernel's custom call, which hold its code. They are text, since each program has its own MLIR context."""

_lowered: weakref.WeakKeyDictionary[Any, dict[Hashable, _Attributes]] = weakref.WeakKeyDictionary()
"""By the kernel's jaxpr, which `jit` keeps for as long as it may use it, and then by all else that its call has."""


@functools.cache
def reuse_across_programs() -> None:
    """Applies to every kernel that is lowered from now on, and that becomes one custom call on its own operands."""
    lower = pallas_call_registration.mpmd_map_mgpu_lowering_rule

    def lower_once(ctx: mlir.LoweringRuleContext, *operands: Any, jaxprs: Sequence[Any], **params: Any) -> Any:
        known = _lowered.setdefault(jaxprs[0], {})
        key = (*ctx.avals_in, *ctx.avals_out, *params.items(), ctx.is_forward_compat(), ctx.module_context.axis_context)
        if key in known:
            return _custom_call(ctx, operands, known[key]).results
        results = lower(ctx, *operands, jaxprs=jaxprs, **params)
        call = results[0].owner if len(results) else None
        if call is not None and tuple(call.operands) == operands and len(call.results) == len(results):
            known[key] = {name: str(call.attributes[name]) for name in call.attributes}
        return results

    pallas_call_registration.mpmd_map_mgpu_lowering_rule = lower_once


def _custom_call(ctx: mlir.LoweringRuleContext, operands: Sequence[Any], attributes: _Attributes) -> Any:
    return ir.Operation.create(
        "stablehlo.custom_call",
        results=[mlir.aval_to_ir_type(ctx.module_context, aval) for aval in ctx.avals_out],
        operands=list(operands),
        attributes={name: ir.Attribute.parse(text) for name, text in attributes.items()},
    )
