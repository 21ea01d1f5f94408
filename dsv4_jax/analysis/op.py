"""An op that can be run on its own, and random inputs for it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from dsv4_jax import _checks, _device
from dsv4_jax.config.config import Config
from dsv4_jax.layers.linear import packed_normal
from dsv4_jax.quant import formats
from dsv4_jax.quant.formats import FP8_WEIGHTS, Format, Packed

Inputs = dict[str, Any]


class Draw:
    def __init__(self, seed: int) -> None:
        self.keys = (jax.random.fold_in(jax.random.key(seed), i) for i in itertools.count())

    def __call__(self, *shape: int, dtype: DTypeLike = jnp.bfloat16, format: Format | None = None) -> Array:
        return formats.fake_quantize(jax.random.normal(next(self.keys), shape, dtype), format)

    def wide(self, *shape: int) -> Array:
        return self(*shape, dtype=jnp.float32)

    def weight(self, *shape: int, format: Format = FP8_WEIGHTS) -> Packed:
        return packed_normal(next(self.keys), shape[-1] ** -0.5, shape, format)

    def distinct(self, tokens: int, k: int, among: int) -> Int[Array, "tokens k"]:
        return jax.lax.top_k(self.wide(tokens, among), k)[1]


@dataclasses.dataclass(frozen=True, repr=False)
class Op:
    """One op in `release` numerics. Its three versions take what `inputs` gives, by name."""

    name: str
    _config: Config
    _run: Callable[..., Any]
    _inputs: Callable[[Config, Draw, int], Inputs]
    has_kernel: bool = True

    def inputs(self, tokens: int = 128, seed: int = 0) -> Inputs:
        """Random, in the types and formats that the model gives the op."""
        tokens, seed = _checks.integer("tokens", tokens, 1, 2**20), _checks.integer("seed", seed, 0, 2**31 - 1)

        def draw() -> Inputs:
            return self._inputs(self._config, Draw(seed), tokens)

        _device.fits_device(f"the input of {self.name}", _device.bytes_of(jax.eval_shape(draw)), "take fewer tokens")
        return jax.jit(draw)()

    def golden(self, **inputs: Any) -> Any:
        """The specification, in `jax.numpy`."""
        return _jitted(self._run, self._config, "xla", inputs)

    def kernel(self, **inputs: Any) -> Any:
        """Needs a Hopper GPU."""
        if not self.has_kernel:
            raise ValueError(f"{self.name} has no kernel of its own")
        return _jitted(self._run, self._config, "pallas", inputs)

    def interpreted(self, **inputs: Any) -> Any:
        """The kernel in Pallas's interpreter, on the CPU, which is slow. It fails on a race."""
        from pallas_kernels.mosaic.interpreter import interpreted

        with interpreted():
            return jax.block_until_ready(self.kernel(**jax.device_put(inputs, jax.devices("cpu")[0])))

    def __repr__(self) -> str:
        return f"{self.name}: {self._run.__doc__}"


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _jitted(run: Callable[..., Any], config: Config, backend: str, inputs: Inputs) -> Any:
    return run(config, backend, **inputs)
