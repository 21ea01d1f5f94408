"""Manifold-constrained hyper-connections, which take the place of the residual sum."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsv4_jax.layers.linear import normal
from dsv4_jax.layers.module import Module
from dsv4_jax.layers.norm import Norm
from dsv4_jax.layers.spec import Spec
from dsv4_jax.ops import mhc
from dsv4_jax.ops.mhc import Mix, Residual, Streams


class _Mixer(Module):
    def __init__(self, spec: Spec, outputs: int, scales: int, rngs: nnx.Rngs) -> None:
        self.spec = spec
        width = spec.config.hc_mult * spec.config.hidden_size
        self.fn = nnx.Param(normal(rngs, (outputs, width), width**-0.5))
        self.base = nnx.Param(jnp.zeros(outputs, jnp.float32))
        self.scale = nnx.Param(jnp.full(scales, 0.5, jnp.float32))
        self.constants = mhc.Constants(spec.config.hc_sinkhorn_iters, spec.config.hc_eps, spec.config.rms_norm_eps)

    @property
    def _weights(self) -> mhc.Weights:
        return mhc.Weights(self.fn[...], self.base[...], self.scale[...])


class HyperConnection(_Mixer):
    """Wraps one sublayer: `x, mix = hc(streams)`, and then `streams = hc.expand(f(x), streams, mix)`."""

    def __init__(self, spec: Spec, rngs: nnx.Rngs) -> None:
        n = spec.config.hc_mult
        super().__init__(spec, 2 * n + n * n, 3, rngs)

    def __call__(self, streams: Streams) -> tuple[Float[Array, "t d"], Mix]:
        mix = mhc.mix_of(streams, self._weights, self.constants)
        return mhc.collapse(streams, mix.pre), mix

    def expand(self, y: Float[Array, "t d"], streams: Streams, mix: Mix) -> Streams:
        return mhc.expand(y, streams, mix)

    def step(self, residual: Residual, norm: Norm) -> mhc.Step:
        """The previous sublayer's `expand`, this call and the norm, as one op."""
        return mhc.step(residual, self._weights, norm.weight[...], self.constants, self.spec.backend)


class HyperHead(_Mixer):
    """Collapses the streams for good."""

    def __init__(self, spec: Spec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, spec.config.hc_mult, 1, rngs)

    def __call__(self, streams: Streams) -> Float[Array, "t d"]:
        return mhc.collapse(streams, mhc.final_pre(streams, self._weights, self.constants))
