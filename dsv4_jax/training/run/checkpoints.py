"""A run's Orbax checkpoints, each of which is there whole or not at all.

Orbax's handler reads and writes the arrays. Its CheckpointManager is not used: where one process fails, that leaves
the others waiting at a barrier, whereas here all learn of the failure, and fall back or stop together.
"""

import contextlib
import gc
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from dsv4_jax.parallel import processes

_UNFINISHED = ".orbax-checkpoint-tmp"
"""Ends the name of a checkpoint while it is written or removed."""
_ITEM = "default"
"""The subfolder in which Orbax's CheckpointManager looks for the arrays."""

Tree = dict[str, Any]
"""Nested dictionaries of arrays."""


class Checkpoints:
    """The checkpoints in a folder, each in a subfolder that is named by its step.

    Args:
        folder: Need not exist yet.
        mesh: All its processes make the same calls, and see the same folder.
    """

    def __init__(self, folder: Path, mesh: jax.sharding.Mesh | None) -> None:
        self._folder = folder
        self._mesh = mesh
        self._whole_step: int | None = None  # The latest that was saved or restored.

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, the latest first."""
        names = [entry.name for entry in self._folder.glob("*")]
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def remove_leftovers(self) -> None:
        """Removes what a killed save left behind. Only the process that writes may call this."""
        for leftover in self._folder.glob(f"*{_UNFINISHED}*"):
            shutil.rmtree(leftover)

    def save(self, step: int, tree: Tree) -> None:
        """Writes a checkpoint and waits for it. Then it removes all others but the last one that was whole.

        Raises:
            OSError: In every process, if any could not write. The earlier checkpoints are then as they were.
        """
        unfinished = self._folder / f"{step}{_UNFINISHED}"
        arrays = epath.Path((unfinished / _ITEM).resolve())
        handler = ocp.StandardCheckpointHandler()

        def commit() -> None:
            handler.finalize(arrays)
            if step in self.steps():  # It could not be restored.
                shutil.rmtree(self._folder / str(step))
            unfinished.rename(self._folder / str(step))

        is_writer = processes.is_writer(self._mesh)
        cause = (
            self._attempt(lambda: arrays.mkdir(parents=True), here=is_writer)
            or self._attempt(lambda: handler.save(arrays, args=ocp.args.StandardSave(tree)))  # pyright: ignore[reportCallIssue]
            or self._attempt(commit, here=is_writer)
        )
        if cause:
            if is_writer:
                shutil.rmtree(unfinished, ignore_errors=True)
            raise OSError(f"step {step} could not be saved in {self._folder}: {cause}")

        with processes.writing(self._mesh):
            if is_writer:
                for old in set(self.steps()) - {step, self._whole_step}:
                    (self._folder / str(old)).rename(self._folder / f"{old}{_UNFINISHED}")
                self.remove_leftovers()
        self._whole_step = step

    def restore_latest(self, shapes: Tree, say: Callable[[str], None]) -> Tree:
        """Reads the latest checkpoint that can be read.

        Args:
            shapes: The shape, the type and the sharding to give each array.
            say: Is told of each checkpoint that is passed over.

        Returns:
            The arrays.
        """
        restored: list[Tree] = []

        def restore(step: int) -> None:
            arrays = epath.Path((self._folder / str(step) / _ITEM).resolve())
            restored.append(ocp.StandardCheckpointHandler().restore(arrays, args=ocp.args.StandardRestore(shapes)))  # pyright: ignore[reportCallIssue]

        failures = []
        for step in self.steps():
            restored.clear()
            if cause := self._attempt(lambda step=step: restore(step)):
                failures.append(f"{self._folder / str(step)} cannot be read ({cause})")
                continue
            for failure in failures:
                say(f"{failure}, so the run takes the checkpoint before.")
            self._whole_step = step
            return restored[0]
        raise ValueError(f"the run has no whole checkpoint: {failures[0]}")

    def _attempt(self, action: Callable[[], Any], here: bool = True) -> str | None:
        """Runs `action` if `here`, and waits for the other processes. Returns the cause if it failed in any."""
        cause = None
        if here:
            with _without_library_logs():
                try:
                    action()
                except Exception as error:  # Orbax raises no narrower type.
                    cause = _root_cause(error)
                if cause:
                    gc.collect()  # Orbax's abandoned tasks log their tracebacks when they are collected.
        all_succeeded = processes.min_over_processes(int(cause is None), self._mesh)
        return None if all_succeeded else cause or "another process failed, and says why"


@contextlib.contextmanager
def _without_library_logs() -> Iterator[None]:
    """Orbax logs a traceback for each array that fails, besides raising."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def _root_cause(error: BaseException) -> str:
    """One short line from an error of Orbax, which wraps TensorStore's, which quotes all its settings."""
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    message = str(error).strip().partition("\n")[0] or type(error).__name__
    if os_error := re.search(r"\[os_error_code='(\d+)'\]", message):
        return os.strerror(int(os_error[1]))
    return message.partition(" [")[0].rpartition('": ')[2][:200]  # After the last path that it quotes.
