"""An op that can be run on its own: its golden, its kernel, and random inputs for both."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from dsv4_jax import _checks, _device
from dsv4_jax.analysis.random_inputs import RandomInputs
from dsv4_jax.config.config import Config
from dsv4_jax.quant.formats import Packed

Inputs = dict[str, Array | Packed]


class Parameter(NamedTuple):
    """What one of an op's inputs must be."""

    dtype: DTypeLike
    axes: str
    """Their names, such as "tokens d". Axes of one name have one length, and "..." stands for any number of axes."""
    may_be_packed: bool = False
    indexes: str | None = None
    """The axis that its values are places along, if any."""
    counts: str | None = None
    """The axis that its values are numbers of rows of, if any."""


class Definition(NamedTuple):
    """All that makes an op, but for the sizes."""

    run: Callable[..., PyTree]
    """Takes the config, the backend, and the inputs by name. Its docstring is the formula that the op prints."""
    draw: Callable[[Config, RandomInputs, int], Inputs]
    """Takes the config, a source of random arrays, and the number of tokens."""
    parameters: Mapping[str, Parameter]
    has_kernel: bool = True


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Op:
    """One op in `release` numerics, at the sizes of a config. Printing it gives its formula.

    `golden`, `kernel` and `interpreted` take what `inputs` returns, by name. Arrays may also come from NumPy or torch,
    and in any float type: each is first cast to the type that the model gives the op.
    """

    name: str
    _config: Config
    _definition: Definition

    @property
    def has_kernel(self) -> bool:
        """Whether `kernel` and `interpreted` can be called."""
        return self._definition.has_kernel

    def inputs(self, tokens: int = 128, seed: int = 0) -> Inputs:
        """Draws inputs on which the usual mistakes of a port show.

        Args:
            tokens: How many tokens they have, up to 2^20.
            seed: The same seed gives the same inputs.

        Returns:
            The inputs by name, in the types and formats that the model gives the op.
        """
        tokens = _checks.integer("tokens", tokens, 1, 2**20)
        seed = _checks.integer("seed", seed, 0, 2**31 - 1)

        @jax.jit
        def draw() -> Inputs:
            return self._definition.draw(self._config, RandomInputs(seed), tokens)

        _device.fits_device(f"the input of {self.name}", _device.bytes_of(draw.eval_shape()), "take fewer tokens")
        return draw()

    def golden(self, **inputs: Any) -> Any:
        """Returns the specification's result, computed in `jax.numpy` on any device."""
        return _run(self._definition.run, self._config, "xla", self._checked(inputs))

    def kernel(self, **inputs: Any) -> Any:
        """Returns the kernel's result. It needs a Hopper GPU."""
        if not self.has_kernel:
            raise ValueError(f"{self.name} has no kernel of its own")
        return _run(self._definition.run, self._config, "pallas", self._checked(inputs))

    def interpreted(self, **inputs: Any) -> Any:
        """Returns the kernel's result from Pallas's interpreter on the CPU, which is slow. It fails on a race."""
        from pallas_kernels.mosaic.interpreter import interpreted

        on_cpu = jax.device_put(self._checked(inputs), jax.devices("cpu")[0])
        with interpreted():
            return jax.block_until_ready(self.kernel(**on_cpu))

    def __repr__(self) -> str:
        return f"{self.name}: {self._definition.run.__doc__}"

    def _checked(self, given: dict[str, Any]) -> Inputs:
        """Returns the inputs in the op's own types, or raises a ValueError that names the one at fault."""
        parameters = self._definition.parameters
        if given.keys() != parameters.keys():
            raise ValueError(f"{self.name} takes {', '.join(parameters)}; got {', '.join(given) or 'nothing'}")
        inputs = {name: _as_input(name, given[name], parameter) for name, parameter in parameters.items()}
        lengths: dict[str, int] = {}
        for name, parameter in parameters.items():
            _check_axes(name, inputs[name].shape, parameter.axes.split(), lengths)
        for name, parameter in parameters.items():
            if parameter.indexes:
                _check_range(name, inputs[name], -1, lengths[parameter.indexes] - 1)
            if parameter.counts:
                _check_range(name, inputs[name], 0, lengths[parameter.counts])
        return inputs


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(run: Callable[..., PyTree], config: Config, backend: str, inputs: Inputs) -> Any:
    return run(config, backend, **inputs)


def _as_input(name: str, value: Any, parameter: Parameter) -> Array | Packed:
    if isinstance(value, Packed):
        return value if parameter.may_be_packed else value.dequantize(parameter.dtype)
    array = _checks.real_array(name, value)
    if jnp.issubdtype(parameter.dtype, jnp.integer) and not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must hold integers, got {array.dtype}")
    return jnp.asarray(array, parameter.dtype)


def _check_axes(name: str, shape: tuple[int, ...], axes: list[str], lengths: dict[str, int]) -> None:
    """Also records in `lengths` those of the axes that no earlier input had."""
    described = f"{name} must have shape [{', '.join(axes)}]"
    named = list(shape)
    if "..." in axes and len(shape) >= len(axes) - 1:
        start = axes.index("...")
        del named[start : start + len(shape) - len(axes) + 1]
        axes = [axis for axis in axes if axis != "..."]
    if len(named) != len(axes) or 0 in shape:
        raise ValueError(f"{described} and not be empty, got {list(shape)}")
    for axis, length in zip(axes, named, strict=True):
        if lengths.setdefault(axis, length) != length:
            raise ValueError(f"{described} with {axis} = {lengths[axis]}, got {list(shape)}")


def _check_range(name: str, values: Array | Packed, least: int, most: int) -> None:
    """A kernel would read out of bounds. Values that are being traced cannot be checked."""
    if known := _checks.on_host(values):
        for extreme in (np.min(known[0]), np.max(known[0])):
            _checks.integer(f"each of {name}", int(extreme), least, most)
