"""An op that can be run on its own: its golden, its kernel, inputs for both, and the check of a port."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from dsv4_jax import _checks
from dsv4_jax.analysis.conformance import libraries, solving
from dsv4_jax.analysis.conformance.arguments import checked_inputs
from dsv4_jax.analysis.conformance.definition import Definition, Inputs
from dsv4_jax.analysis.conformance.judge import Expected, judge
from dsv4_jax.analysis.conformance.report import CaseReport, Report


class _Solved(NamedTuple):
    """A hard case, with what the golden gives for it."""

    inputs: Inputs
    expected: Expected


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Op:
    """One op in one numerics mode, at the sizes of a config. Printing it gives its formula.

    `golden`, `kernel` and `interpreted` take what `inputs` returns, by name. Arrays may also come from NumPy or torch,
    and in any float type: each is first cast to the type that the model gives the op.
    """

    name: str
    _definition: Definition
    _solved: dict[str, _Solved] = dataclasses.field(default_factory=dict, init=False)
    """Kept, so that checking a second port runs only that port."""

    @property
    def has_kernel(self) -> bool:
        """Whether the op has a kernel. `kernel` and `interpreted` raise for sizes and modes that it cannot take."""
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
        return solving.drawn(self.name, self._definition, functools.partial(self._definition.draw, tokens=tokens), seed)

    def cases(self) -> dict[str, Inputs]:
        """Returns the hard cases that `check` runs: for each name, inputs as `inputs` gives them."""
        return {name: solving.hard_case(self.name, self._definition, name) for name in self._definition.cases}

    def golden(self, **inputs: Any) -> Any:
        """Returns the specification's result, computed in `jax.numpy` on any device."""
        return solving.run(self._definition, "xla", self._checked(inputs))

    def kernel(self, **inputs: Any) -> Any:
        """Returns the kernel's result. It needs a Hopper GPU."""
        if not self.has_kernel:
            raise ValueError(f"{self.name} has no kernel of its own")
        return solving.run(self._definition, "pallas", self._checked(inputs))

    def interpreted(self, **inputs: Any) -> Any:
        """Returns the kernel's result from Pallas's interpreter on the CPU, which is slow. It fails on a race."""
        from pallas_kernels.mosaic.interpreter import interpreted

        on_cpu = jax.device_put(self._checked(inputs), jax.devices("cpu")[0])
        with interpreted():
            return jax.block_until_ready(self.kernel(**on_cpu))

    def check(self, port: Callable[..., Any], arrays: str = "jax", cases: Iterable[str] | None = None) -> Report:
        """Runs a port on the hard cases, and compares its results with the golden's within the op's own tolerance.

        Args:
            port: Takes a case's inputs by name, as copies that it may overwrite. It returns what `golden` does, or a
                dict of those arrays by name. They may be of JAX, NumPy or torch, in any float type, packed or not.
            arrays: The library of the arrays that the port is given: "jax", "numpy" or "torch".
            cases: The names of the cases to run. The default is all.

        Returns:
            A report, which is true if every case agrees. A case in which the port raises an exception differs.

        Example:
            >>> def test_my_attention():
            ...     assert dsv4.goldens(config)["attention"].check(my_attention, arrays="torch")
        """
        if not callable(port):
            raise ValueError(f"port must be a function of {', '.join(self._definition.parameters)}, got {port!r:.60}")
        _checks.one_of("arrays", arrays, libraries.LIBRARIES)
        names = list(self._definition.cases if cases is None else [cases] if isinstance(cases, str) else cases)
        for name in names or [None]:
            _checks.one_of(f"each of cases of {self.name}", name, self._definition.cases)
        return Report(self.name, {name: self._check_case(port, arrays, name) for name in names})

    def before_rounding(self) -> "Op":
        """Returns this op without its last rounding to FP8 or FP4, which hides small errors and enlarges others.

        Raises:
            ValueError: Unless the op makes rows for the KV cache or the indexer.
        """
        if not self._definition.rounds_rows:
            raise ValueError(f"{self.name} does not round its result to FP8 or FP4")
        return Op(self.name, self._definition.before_rounding())

    def __repr__(self) -> str:
        return f"{self.name}: {type(self._definition).__doc__}"

    def _checked(self, given: Mapping[str, Any]) -> Inputs:
        return checked_inputs(self.name, self._definition, given)

    def _check_case(self, port: Callable[..., Any], library: str, name: str) -> CaseReport:
        if name not in self._solved:
            inputs = solving.hard_case(self.name, self._definition, name)
            self._solved[name] = _Solved(jax.device_get(inputs), solving.solve(self._definition, inputs))
        inputs, expected = self._solved[name]
        copies = {key: libraries.copy_into(library, inputs[key]) for key in self._definition.parameters}
        try:
            result = jax.block_until_ready(port(**copies))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            failure = f"the port raised {error!r:.300} at {Path(frame.filename).name}:{frame.lineno}"
            return CaseReport(name, failure=failure, exception=error)
        return judge(name, result, expected)
