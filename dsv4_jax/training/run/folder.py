"""The folder of a run: who may write to it, and what it binds the run to.

A run is *started* once it has a checkpoint. From then on it resumes only with the same settings, data and base. A run
that never saved, such as one that did not fit its device, binds no one.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import jax

from dsv4_jax import _checks, _progress
from dsv4_jax.checkpoint import atomic
from dsv4_jax.model import Model
from dsv4_jax.parallel import processes
from dsv4_jax.training import lora
from dsv4_jax.training.run import extension, log, start
from dsv4_jax.training.run import state as stored_state
from dsv4_jax.training.run.checkpoints import Checkpoints
from dsv4_jax.training.run.lock import locked
from dsv4_jax.training.run.settings import Settings, difference
from dsv4_jax.training.step import TrainState

FORMAT = 2
"""The version of all that is in a run's folder."""


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The content of run.json."""

    format: int
    settings: Settings
    base: str | None = None
    """Where the base was when the run was started. It may move: the `weights` setting says which it is."""
    started_in_format: int = FORMAT
    """The format by whose rules the run's data files are found."""
    earlier_steps: tuple[int, ...] = ()
    """The `steps` that the run had before each time that it was extended."""


_ABSENT_IN_FORMAT_1 = {"markers": False, "field": None, "columns": {}, "targets": None, "trainable": []}
"""The settings that such a run had no choice of."""


@contextlib.contextmanager
def open_run_folder(path: Path, mesh: jax.sharding.Mesh | None = None) -> Iterator["RunFolder"]:
    """Makes or opens a run's folder, and keeps other runs out of it for the block.

    Args:
        path: A new or empty folder, or that of a run. A new one is removed again if the block stores no rows in it.
        mesh: All its processes make the same calls, and see the same folder.

    Yields:
        The folder.
    """
    with contextlib.ExitStack() as stack:
        with processes.writing(mesh) as is_writer:
            if is_writer:
                stack.enter_context(_made_if_needed(path))
                stack.enter_context(locked(path))
        yield RunFolder(path, mesh)


@contextlib.contextmanager
def _made_if_needed(path: Path) -> Iterator[None]:
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is a file: give --out a new or empty folder")
    holds_files = any(not entry.name.startswith(".") for entry in path.glob("*"))
    if holds_files and not (path / "run.json").exists():
        raise ValueError(f"{path} holds other files and no run: give --out a new or empty folder")
    new_folders = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        if new_folders and not (path / "run.json").exists():
            with contextlib.suppress(OSError):  # Something else has been put there.
                (path / ".lock").unlink(missing_ok=True)
                for folder in new_folders:
                    folder.rmdir()


class RunFolder:
    """A run's folder, from `open_run_folder`.

    Attributes:
        path: The folder.
        model_path: Where the model is exported.
        adapters_path: Where adapters are exported.
        start_path: What the module `start` stores.
        rows_path: The file of its dataset.
        record: That of the run if it is started, and otherwise None.
    """

    def __init__(self, path: Path, mesh: jax.sharding.Mesh | None) -> None:
        self.path = path
        self.model_path = path / extension.MODEL
        self.adapters_path = path / lora.FILE_IN_RUN_FOLDER
        self.start_path = path / start.FOLDER
        self.rows_path = self.start_path / start.ROWS
        self._record_path = path / "run.json"
        self._log_path = path / log.FILE
        self._log: log.RunLog | None = None  # The process that writes has it, from `resume` on.
        self._mesh = mesh
        self._checkpoints = Checkpoints(path / "checkpoints", mesh)

        record = _read_record(self._record_path) if self._record_path.exists() else None
        self.record = record if self._checkpoints.steps() else None
        for result in (self.model_path, self.adapters_path):
            if self.record is None and result.exists():
                raise ValueError(f"{result} is the result of a run whose checkpoints are gone: give --out a new folder")

    def check_settings(self, given: Settings) -> None:
        """Refuses settings, of which `given` may have only some, that differ from those of a started run.

        More `steps` are not refused, since they extend the run.
        """
        if self.record is None:
            return
        steps = self.record.settings["steps"]
        if changed := difference(self.record.settings, given | {"steps": steps}):
            self.refuse(changed)
        if given.get("steps", steps) < steps:
            raise ValueError(f"the run in {self.path} has {steps} steps, and --steps can only extend it")

    def refuse(self, original: str) -> NoReturn:
        """Raises the error for a command that is not the run's. `original` is what the run had instead."""
        raise ValueError(f"the run in {self.path} was started with {original}: give --out a new folder")

    def store_rows(self, record: RunRecord, write: Callable[[Path], None]) -> None:
        """Has the first process write the dataset of a new run, or of one that is migrated.

        Args:
            record: As much of run.json as is known. It marks a new folder as a run's, even if the process is killed.
            write: Takes the file to write.
        """

        def write_or_leave_nothing() -> None:
            atomic.remove_leftovers(self.rows_path)
            is_new = not self._record_path.exists()
            if is_new:
                _write_record(self._record_path, record)
            try:
                write(self.rows_path)
            except BaseException:
                with contextlib.suppress(OSError):  # It is not empty, or not there.
                    self.start_path.rmdir()
                if is_new and not self.start_path.exists():
                    self._record_path.unlink()
                raise

        self._write(self.rows_path, write_or_leave_nothing)

    def store_start(self, record: RunRecord, model: Model) -> None:
        """Stores what a new run, or a migrated one, needs to resume besides its rows and its checkpoints.

        Args:
            record: For run.json. It is written last, since a migration counts only once it is whole.
            model: As it is before the first step. What it has drawn and will not train is stored too.
        """
        with naming_failures(self.start_path):
            start.write_untrained(self.start_path, model)
        self._write(self._record_path, lambda: _write_record(self._record_path, record))
        if self.record is not None:
            self.record = record

    def resume(self, state: TrainState, say: Callable[[str], None]) -> TrainState:
        """Takes the run back to its latest whole checkpoint, and removes what it wrote or left unfinished since.

        Args:
            state: The state before the first step. If there is a checkpoint, its optimizer is given up for that.
            say: Is told of checkpoints that cannot be read, and of the schedule of a run that is extended.

        Returns:
            The state to go on from.
        """
        if self.record is not None:
            shapes = stored_state.give_up_optimizer(state)
            state = stored_state.from_tree(state, self._checkpoints.restore_latest(shapes, say))
        step = int(state.step)
        self._write(self.path, self._remove_leftovers)

        def open_log() -> None:
            if step == state.recipe.steps:
                log.rewind(self._log_path, step, with_results=False)
            self._log = log.RunLog(self.path, resume_after=step)

        self._write(self._log_path, open_log)
        if self.record and self.record.settings["steps"] < state.recipe.steps:
            say(extension.describe_schedule(state.recipe, self.record.settings["steps"], step))
        return state

    def save(self, state: TrainState) -> None:
        """Writes a checkpoint. It waits for the write, since the next step overwrites the arrays."""
        if self.record and self.record.settings["steps"] < state.recipe.steps:
            self._extend(self.record, state.recipe.steps)
        with _progress.task("Saving a checkpoint"):
            self._checkpoints.save(int(state.step), stored_state.to_tree(state))

    def log(self, kind: str, step: int, values: dict[str, Any]) -> None:
        """Adds an entry to log.jsonl and to the curves."""

        def write() -> None:
            assert self._log is not None
            self._log.write(kind, step, values)

        self._write(self._log_path, write)

    def _extend(self, record: RunRecord, steps: int) -> None:
        """Binds the run to more steps. Until it saves one of them, its old command and its result still hold."""
        old_steps = record.settings["steps"]
        self._write(self.path, lambda: extension.set_results_aside(self.path, old_steps))
        extended = dataclasses.replace(
            record, settings=record.settings | {"steps": steps}, earlier_steps=(*record.earlier_steps, old_steps)
        )
        self._write(self._record_path, lambda: _write_record(self._record_path, extended))
        self.record = extended

    def _remove_leftovers(self) -> None:
        self._checkpoints.remove_leftovers()
        stored_at_start = list(self.start_path.rglob("[!.]*"))
        for target in (self.model_path, self.adapters_path, self._record_path, self._log_path, *stored_at_start):
            atomic.remove_leftovers(target)

    def _write(self, target: Path, write: Callable[[], None]) -> None:
        """Calls `write` in the first process. The others wait, and fail if it does."""
        with processes.writing(self._mesh) as is_writer, naming_failures(target):
            if is_writer:
                write()


@contextlib.contextmanager
def naming_failures(target: Path) -> Iterator[None]:
    """Names `target` if the block fails to write. The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(f"{target} could not be written: {error.strerror}") from None


def _write_record(file: Path, record: RunRecord) -> None:
    with atomic.replacing(file) as new:
        new.write_text(json.dumps(dataclasses.asdict(record), indent=2) + "\n")


def _read_record(file: Path) -> RunRecord:
    content = _checks.json_object(file)
    version = content.get("format")
    settings = content.get("settings")
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{file} has format {version}: upgrade dsv4-jax")
    if version not in (1, FORMAT) or not isinstance(settings, dict) or not {"config", "steps"} <= set(settings):
        raise ValueError(f"{file} was not written by dsv4 train: give --out a new or empty folder")
    if version == 1:
        # It knew its base by the path alone, and held its config as a string.
        settings = settings | {"config": json.loads(settings["config"])} | _ABSENT_IN_FORMAT_1
        return RunRecord(1, settings, base=settings.get("model"), started_in_format=1)
    started_in_format = content.get("started_in_format", FORMAT)
    return RunRecord(FORMAT, settings, content.get("base"), started_in_format, tuple(content.get("earlier_steps", ())))
