"""SIGTERM and Ctrl-C, which make a run save and stop."""

import os
import signal
import sys
import time
from types import FrameType
from typing import Self

import jax

from dsv4_jax.parallel import processes

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_SECONDS = 1.0
"""A launcher may pass on a Ctrl-C that the terminal has also delivered. So soon after the first, it is the same one."""


class Stopped(Exception):
    """A signal ended the run, which has saved its last step.

    Attributes:
        exit_code: As a shell gives it for that signal.
    """

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"Stopped after step {step}, which is saved. The same command resumes the run.")
        self.exit_code = 128 + signal_number


class StopSignals:
    """Handles SIGTERM and Ctrl-C inside a `with`, and raises nothing in the middle of a step or a save.

    Until `defer` is called there is nothing to save, so a signal ends the process at once, even in a compilation. From
    then on a signal is only noted, for `agreed`. A second Ctrl-C always ends the process, which loses only the steps
    since the last checkpoint.

    Args:
        mesh: A signal to any of its processes stops them all.
    """

    def __init__(self, mesh: jax.sharding.Mesh | None) -> None:
        self._mesh = mesh
        self._deferring = False
        self._received = 0  # The first signal's number.
        self._received_at = 0.0

    def __enter__(self) -> Self:
        self._handlers_before = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers_before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(self) -> None:
        """From now on, a signal waits until the loop asks for it."""
        self._deferring = True

    def agreed(self) -> int:
        """The number of a signal that any process has received, or 0. All must call this, and get the same answer."""
        return -processes.min_over_processes(-self._received, self._mesh)

    def _handle(self, number: int, _: FrameType | None) -> None:
        is_repeated = self._received and time.monotonic() - self._received_at > _ECHO_SECONDS
        if not self._deferring or (number == signal.SIGINT and is_repeated):
            _exit_at_once(number)
        if not self._received:
            self._received = number
            self._received_at = time.monotonic()


def _exit_at_once(signal_number: int) -> None:
    """An exception would wait for the threads that compile or write, and unwind through Orbax's event loop."""
    message = "Stopped without saving. The same command resumes the run from its last checkpoint.\n"
    if sys.stderr.isatty():
        message = f"\n{message}"  # Below the status line.
    os.write(2, message.encode())  # The signal may have come in the middle of a write to sys.stderr.
    os._exit(128 + signal_number)
