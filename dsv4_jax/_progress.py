"""One line on standard error that says what a wait is for, on a terminal or in a notebook.

It appears once a wait has lasted a second, and is gone when the wait ends. Piped output gets none of it.
"""

import contextlib
import dataclasses
import functools
import shutil
import sys
import threading
import time
from collections.abc import Iterator

import jax
from rich.filesize import decimal

_DELAY_SECONDS = 1.0
_REDRAW_SECONDS = 0.25
_PAUSE_SECONDS = 0.5
"""Tasks that follow each other more closely are one wait, as when a model outside `jit` compiles many programs."""
_JAX_STAGES = {
    "/jax/core/compile/jaxpr_trace_duration": "Tracing",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "Lowering",
    "/jax/core/compile/backend_compile_duration": "Compiling",
}


@dataclasses.dataclass(eq=False)
class Task:
    """Something that the user waits for. Its owner updates the fields as it goes."""

    description: str
    total: int | None = None
    unit: str = ""
    """What `total` counts, such as "steps" or "bytes"."""
    done: int = 0
    _first_advance: tuple[float, int] | None = None
    """When that was, and `done` after it. The time left is estimated from there on, as the first unit may compile."""

    def advance(self, amount: int = 1) -> None:
        with _line.lock:
            self.done += amount
            self._first_advance = self._first_advance or (time.monotonic(), self.done)

    def __str__(self) -> str:
        if self.total is None:
            return self.description
        if self.unit == "bytes":
            text = f"{self.description}: {decimal(self.done)} of {decimal(self.total)}"
        else:
            text = f"{self.description}: {self.done:,} of {self.total:,} {self.unit}"
        if self._first_advance is None or self.done == self._first_advance[1]:
            return text
        start, done_at_start = self._first_advance
        seconds_left = (self.total - self.done) * (time.monotonic() - start) / (self.done - done_at_start)
        return f"{text}, {_clock(seconds_left)} left"


@contextlib.contextmanager
def task(description: str, total: int | None = None, unit: str = "", done: int = 0) -> Iterator[Task]:
    """Shows a `Task` for as long as the block lasts."""
    started = Task(description, total, unit, done)
    _line.add(started)
    try:
        yield started
    finally:
        _line.remove(started)


def say(message: str) -> None:
    """Prints a line to standard error, which stays. Use it while a task may be showing."""
    with _line.lock:
        _line.draw("")
        print(message, file=sys.stderr, flush=True)


@functools.cache
def show_compilations() -> None:
    """Makes a task of each program that JAX traces, lowers or compiles, in any thread."""
    jax.monitoring.register_scalar_listener(_stage_started)
    jax.monitoring.register_event_duration_secs_listener(_stage_ended)


class _Stages(threading.local):
    """Tracing one function traces many others, and only the outermost is shown."""

    depth = 0
    task: Task | None = None


_stages = _Stages()


def _stage_started(event: str, value: float, **details: str | int) -> None:
    if event not in _JAX_STAGES:
        return
    _stages.depth += 1
    if _stages.depth == 1:
        name = str(details.get("fun_name", "")).removeprefix("jit(").removesuffix(")")
        _stages.task = Task(f"{_JAX_STAGES[event]} {name}")
        _line.add(_stages.task)


def _stage_ended(event: str, duration_secs: float, **details: str | int) -> None:
    if event not in _JAX_STAGES or _stages.task is None:
        return
    _stages.depth -= 1
    if _stages.depth == 0:
        _line.remove(_stages.task)
        _stages.task = None


class _StatusLine:
    """The running tasks, and the thread that draws them. That thread lives only while there is a wait."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._tasks: list[Task] = []
        self._wait_started = 0.0
        self._last_ended = -_PAUSE_SECONDS
        self._is_drawing = False
        self._width = 0
        """That of the text that is showing."""

    def add(self, task: Task) -> None:
        with self.lock:
            now = time.monotonic()
            if not self._tasks and now - self._last_ended > _PAUSE_SECONDS:
                self._wait_started = now
            self._tasks.append(task)
            if not self._is_drawing and _is_watched():
                self._is_drawing = True
                threading.Thread(target=self._keep_drawing, name="dsv4 progress", daemon=True).start()

    def remove(self, task: Task) -> None:
        with self.lock:
            self._tasks.remove(task)
            self._last_ended = time.monotonic()
            if not self._tasks:
                self.draw("")  # At once, since the caller may print next.

    def draw(self, text: str) -> None:
        """Overwrites the line, and leaves the cursor at its start."""
        if text or self._width:
            sys.stderr.write(f"\r{text:{self._width}}\r")
            sys.stderr.flush()
            self._width = len(text)

    def _keep_drawing(self) -> None:
        while True:
            time.sleep(_REDRAW_SECONDS)
            with self.lock:
                now = time.monotonic()
                if not self._tasks and now - self._last_ended > _PAUSE_SECONDS:
                    self._is_drawing = False
                    return
                if self._tasks and now - self._wait_started >= _DELAY_SECONDS:
                    tasks = " | ".join(dict.fromkeys(map(str, self._tasks)))
                    self.draw(f"[{_clock(now - self._wait_started)}] {tasks}"[: shutil.get_terminal_size().columns - 1])


_line = _StatusLine()


def _is_watched() -> bool:
    """Whether standard error is a terminal, or a notebook's stream."""
    return sys.stderr is not None and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))


def _clock(seconds: float) -> str:
    """Such as 0:07, or 2:05:30."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
