"""Multi-token prediction (V4 report, section 2.1, which takes it from DeepSeek-V3)."""

from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array, Float

from dsv4_jax.config.layer_spec import LayerSpec
from dsv4_jax.layers.block import Block
from dsv4_jax.layers.linear import Linear
from dsv4_jax.layers.mhc import HyperHead
from dsv4_jax.layers.norm import Norm
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops.mhc import Streams


class MTP(Block):
    """A block that predicts token p+2 from the backbone's last streams at p and the token at p+1.

    It has a way in, `project`, and its own `hc_head` and `norm`. The embedding and the head are the backbone's.
    """

    def __init__(self, spec: Spec, layer_spec: LayerSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, layer_spec, rngs)
        hidden = spec.config.hidden_size
        self.enorm = Norm(spec, hidden)
        self.e_proj = Linear(spec, (hidden, hidden), rngs)
        self.hnorm = Norm(spec, hidden)
        self.h_proj = Linear(spec, (hidden, hidden), rngs)
        self.hc_head = HyperHead(spec, rngs)
        self.norm = Norm(spec, hidden)

    @jax.jit
    def project(self, streams: Streams, next_embeddings: Float[Array, "t hidden"]) -> Streams:
        """The streams that this block starts from: each of the backbone's, projected, plus the next token's."""
        return first_streams(streams, next_embeddings, self.enorm, self.e_proj, self.hnorm, self.h_proj)


def first_streams(
    streams: Streams,
    next_embeddings: Float[Array, "t hidden"],
    enorm: Callable[[Array], Array],
    e_proj: Callable[[Array], Array],
    hnorm: Callable[[Array], Array],
    h_proj: Callable[[Array], Array],
) -> Streams:
    """`MTP.project`, given its four modules or any functions in their place."""
    from_token = e_proj(enorm(next_embeddings))
    from_streams = h_proj(hnorm(streams))
    return from_token[:, None] + from_streams
