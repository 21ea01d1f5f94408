"""The base of our modules, which show themselves as a tree of shapes, formats and sizes that folds in a notebook."""

import html

from flax import nnx
from rich.filesize import decimal

from dsv4_jax import _device

type _Node = nnx.Module | nnx.Variable


class Module(nnx.Module):
    def _summary(self) -> str:
        """What the module's line of the tree says after its class."""
        return ""

    def __repr__(self) -> str:
        return "\n".join(_text_tree("", self, depth=2))

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return f'<div style="font-family: monospace">{_html_tree("", self, unfolded=True)}</div>'


def _children(node: _Node) -> list[tuple[str, _Node]]:
    """The modules and variables that `node` holds, each with its label."""
    if isinstance(node, nnx.Variable):
        return []
    items = enumerate(node) if isinstance(node, nnx.List) else vars(node).items()
    return [(f"{name}: ", child) for name, child in items if isinstance(child, nnx.Module | nnx.Variable)]


def _line(label: str, node: _Node) -> str:
    if isinstance(node, nnx.Variable):
        value = node.get_value()
        description = f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else str(value)
        if not isinstance(node, nnx.Param):
            description += ", frozen"
    else:
        description = type(node).__name__
        if isinstance(node, Module) and node._summary():
            description += f", {node._summary()}"
    return f"{label}{description} ({decimal(_device.bytes_of(node))})"


def _text_tree(label: str, node: _Node, depth: int) -> list[str]:
    lines = [_line(label, node)]
    if depth > 0:
        for child_label, child in _children(node):
            lines += [f"  {line}" for line in _text_tree(child_label, child, depth - 1)]
    return lines


def _html_tree(label: str, node: _Node, unfolded: bool = False) -> str:
    line = html.escape(_line(label, node))
    children = "".join(_html_tree(child_label, child) for child_label, child in _children(node))
    if not children:
        return f"<div>{line}</div>"
    tag = "<details open>" if unfolded else "<details>"
    return f'{tag}<summary>{line}</summary><div style="margin-left: 2em">{children}</div></details>'
