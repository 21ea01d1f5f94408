"""Hooks: how losses, inspection and benchmarks look into the forward pass."""

import dataclasses
from typing import Any

import jax

from dsv4_jax.context.metadata import AttentionMetadata
from dsv4_jax.context.taps import Taps
from dsv4_jax.layers.block import Block


class LayerHook:
    """Runs with one block, inside its remat and its `shard_map`, and gives the caller a summary of its taps.

    A hook is a pytree. On a mesh, its arrays must have an entry for each token, and are split as the tokens are.
    """

    def taps(self, block: Block) -> Taps:
        """Which of the block's taps to read, and which to replace."""
        raise NotImplementedError

    def summarize(self, block: Block, tapped: dict[str, Any], metadata: AttentionMetadata) -> Any:
        """Reduces the values that were read to what the caller gets, which must be the same on all devices.

        It is jitted. `metadata` is that of the first sub-batch.
        """
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReadTaps(LayerHook):
    """Gives the tapped values themselves, by name. It is for a model on one device."""

    wanted: Taps

    def taps(self, block: Block) -> Taps:
        return self.wanted

    def summarize(self, block: Block, tapped: dict[str, Any], metadata: AttentionMetadata) -> dict[str, Any]:
        return tapped
