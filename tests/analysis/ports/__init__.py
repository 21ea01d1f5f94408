"""A second implementation of every op, in NumPy and from docs/porting.md, with a switch for each usual mistake.

It shares no arithmetic with the package. With no mistake it is a right port, in float64 or in float32 with its sums
reversed.
"""

import functools
import re

from tests.analysis.ports import attention, compressor, indexer, linear, mhc, moe, rows
from tests.analysis.ports.machine import Machine

_PORTS = {
    "attention": attention.attention,
    "paged_attention": attention.paged_attention,
    "rank_attention": attention.rank_attention,
    "index_scores": indexer.index_scores,
    "indexer": indexer.indexer,
    "paged_indexer": indexer.paged_indexer,
    "compressor": compressor.compressor,
    "paged_compressor": compressor.paged_compressor,
    "rank_compressor": compressor.rank_compressor,
    "index_compressor": functools.partial(compressor.compressor, ratio=4, for_indexer=True),
    "paged_index_compressor": functools.partial(compressor.paged_compressor, ratio=4, for_indexer=True),
    "rank_index_compressor": functools.partial(compressor.rank_compressor, ratio=4, for_indexer=True),
    "routing": moe.routing,
    "moe": moe.moe,
    "shared_expert": moe.expert,
    "linear": linear.linear,
    "grouped_linear": linear.grouped_linear,
    "mtp_projection": linear.mtp_projection,
    "hyper": mhc.hyper,
    "rope": rows.rope,
    "hadamard": rows.hadamard,
    "norm": rows.norm,
    "window_rows": rows.window_rows,
    "index_queries": rows.index_queries,
}


def port(op, machine: Machine):
    """The port of the op of this name. It takes NumPy's arrays."""
    kind, ratio = re.fullmatch(r"(.*?)(?:_(\d+))?", op).groups()
    function = _PORTS[kind] if ratio is None else functools.partial(_PORTS[kind], ratio=int(ratio))
    return lambda **inputs: machine.call(function, inputs)
