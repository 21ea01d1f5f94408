"""Taps: named values inside a layer, which a caller can read or replace without a forward pass of its own."""

import dataclasses
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Taps:
    """What a caller wants of one layer's taps. A tap that it does not name costs nothing.

    The names are those that the modules of `layers/` give to `ctx.tap`.
    """

    reads: frozenset[str] = dataclasses.field(default=frozenset(), metadata={"static": True})
    replacements: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(kw_only=True)
class TappedContext:
    """What all contexts share."""

    taps: Taps = dataclasses.field(default_factory=Taps)
    tapped: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The values that were read, as the layer computed them."""

    def tap[T](self, name: str, value: T) -> T:
        """Offers `value` under `name`, and returns what the layer goes on with: `value`, or its replacement."""
        if name in self.taps.reads:
            self.tapped[name] = value
        if name not in self.taps.replacements:
            return value
        return jax.tree.map(lambda new, old: new.astype(old.dtype), self.taps.replacements[name], value)
