"""How modules show themselves: as a tree with shapes, formats and sizes, which folds in a notebook."""

import html
from typing import Any

from flax import nnx
from rich.filesize import decimal

from dsv4_jax import _device


class Module(nnx.Module):
    def _summary(self) -> str:
        return ""

    def __repr__(self) -> str:
        return "\n".join(_lines("", self, depth=2))

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return f'<div style="font-family: monospace">{_folded("", self, "open")}</div>'


def _children(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, nnx.Variable):
        return []
    items = enumerate(node) if isinstance(node, nnx.List) else vars(node).items()
    return [(f"{name}: ", child) for name, child in items if isinstance(child, nnx.Module | nnx.Variable)]


def _line(name: str, node: Any) -> str:
    if isinstance(node, nnx.Variable):
        value = node.get_value()
        what = f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else str(value)
        what += "" if isinstance(node, nnx.Param) else ", frozen"
    else:
        what = ", ".join(filter(None, (type(node).__name__, node._summary() if isinstance(node, Module) else "")))
    return f"{name}{what} ({decimal(_device.bytes_of(node))})"


def _lines(name: str, node: Any, depth: int) -> list[str]:
    below = (line for pair in _children(node) if depth for line in _lines(*pair, depth - 1))
    return [_line(name, node), *(f"  {line}" for line in below)]


def _folded(name: str, node: Any, state: str = "") -> str:
    line, below = html.escape(_line(name, node)), "".join(_folded(*pair) for pair in _children(node))
    if not below:
        return f"<div>{line}</div>"
    return f'<details {state}><summary>{line}</summary><div style="margin-left: 2em">{below}</div></details>'
