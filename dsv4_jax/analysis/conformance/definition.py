"""What makes an op: its inputs and results, the model's functions that compute it, and its hard cases."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float32

from dsv4_jax.analysis.conformance.random_inputs import RandomInputs
from dsv4_jax.analysis.conformance.tolerances import BFLOAT16_GRADIENT, Tolerance
from dsv4_jax.config.config import Config
from dsv4_jax.quant.formats import Format
from dsv4_jax.quant.numerics import Numerics

Inputs = dict[str, Any]
"""An op's arguments by name. Each is an array or a `Packed`."""
Case = Callable[[RandomInputs], Inputs]
"""Draws the inputs of one hard case."""


class Parameter(NamedTuple):
    """What one of an op's inputs must be."""

    dtype: DTypeLike
    """The type of its values, if it is not packed."""
    axes: str
    """Their names, such as "tokens d". Axes of one name have one length, and "..." stands for any number of axes."""
    is_weight: bool = False
    """Whether it is a quantized linear's matrix, which stays packed in whichever format it comes."""
    format: Format | None = None
    """The format that the KV cache holds it in, if it is a part of that and packed."""
    indexes: str | None = None
    """The axis that its values are places along, if any. -1 is no place."""
    counts: str | None = None
    """The axis that its values are numbers of rows of, if any."""


class Output(NamedTuple):
    """One of an op's results."""

    axes: str
    tolerance: Tolerance
    is_state: bool = False
    """Whether it is the input of the same name, with some rows written."""
    is_choice: bool = False
    """Whether each row is a set of places: those of the best `Definition.scores`, in any order and with -1 for none."""
    follows: str | None = None
    """The choice that it has a value for each member of, in the same order."""


@dataclasses.dataclass(frozen=True)
class Definition(abc.ABC):
    """One op at the sizes of a config, in one numerics mode. A subclass's docstring is the formula that the op prints.

    It compares by value, so jit compiles an op once however often `goldens` is called.
    """

    config: Config
    numerics: Numerics

    has_kernel: ClassVar[bool] = True
    has_gradient: ClassVar[bool] = True
    gradient_tolerance: ClassVar[Tolerance] = BFLOAT16_GRADIENT
    """Unless the mode is in float32."""
    rounds_rows: ClassVar[bool] = False
    """Whether its last step rounds rows to the KV cache's format, or to the indexer's."""

    @property
    @abc.abstractmethod
    def parameters(self) -> Mapping[str, Parameter]:
        """The inputs, in order."""

    @property
    @abc.abstractmethod
    def outputs(self) -> Mapping[str, Output]:
        """The results, in order."""

    @property
    @abc.abstractmethod
    def cases(self) -> Mapping[str, Case]:
        """The hard cases by name. They share a few shapes, since each shape is compiled anew."""

    @abc.abstractmethod
    def draw(self, random: RandomInputs, tokens: int) -> Inputs:
        """Draws inputs of so many tokens, in any float type."""

    @abc.abstractmethod
    def run(self, backend: str, *args: Any, **inputs: Any) -> Any:
        """Calls the model's functions on the inputs, which come by name."""

    @property
    def fixed_axes(self) -> Mapping[str, int]:
        """The lengths of those axes that the config decides, and not the inputs."""
        return {}

    def check_values(self, integers: Mapping[str, np.ndarray], lengths: Mapping[str, int]) -> None:  # noqa: B027
        """Raises a ValueError if the inputs of integers contradict each other, or the lengths of the named axes."""

    def scores(self, *args: Any, **inputs: Any) -> Float32[Array, "tokens candidates"]:
        """For an op that makes a choice: what it ranks candidates by, unrounded, with -inf for those that are out."""
        raise NotImplementedError

    def before_rounding(self) -> "Definition":
        """For an op that `rounds_rows`: the same op without that step."""
        return dataclasses.replace(self, numerics=dataclasses.replace(self.numerics, rows=None, index=None))

    def activations(self, axes: str) -> Parameter:
        """An input in the mode's type, which is bfloat16 or float32."""
        return Parameter(self.numerics.dtype, axes)

    def weight(self, axes: str) -> Parameter:
        """A quantized linear's matrix, which is packed unless the mode packs nothing."""
        return Parameter(self.numerics.dtype, axes, is_weight=self.numerics.packed)


def float32(axes: str) -> Parameter:
    """An input that is float32 in every mode."""
    return Parameter(np.float32, axes)


def int32(axes: str, indexes: str | None = None, counts: str | None = None) -> Parameter:
    """An input of integers."""
    return Parameter(np.int32, axes, indexes=indexes, counts=counts)
