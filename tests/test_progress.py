"""The line that says what a wait is for."""

import io
import sys
import time

import jax
import pytest

from dsv4_jax import _progress


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """The lines that a terminal would show."""
        lines = []
        for written in self.getvalue().split("\n"):
            line = ""
            for part in written.split("\r"):
                line = part + line[len(part) :]
            lines.append(line.rstrip())
        return lines

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text not in self.screen()[-1]:
            assert time.monotonic() < deadline, self.screen()
            time.sleep(0.01)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(_progress, "_line", _progress._StatusLine())
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(_progress, "_REDRAW_SECONDS", 0.01)


def test_a_terminal_shows_the_task_and_keeps_only_what_was_said(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with _progress.task("Training", 10, "steps", done=3):
        terminal.wait_for("Training: 3 of 10 steps")
        _progress.say("Hi")
        terminal.wait_for("Training")
    assert terminal.screen() == ["Hi", ""]


def test_jaxs_work_is_shown_under_the_outermost_name_even_if_it_fails(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    _progress.show_compilations()

    @jax.jit
    def inner(x):
        terminal.wait_for("Tracing outer")
        raise ZeroDivisionError

    @jax.jit
    def outer(x):
        return inner(x)

    with pytest.raises(ZeroDivisionError):
        outer(1)
    assert terminal.screen() == [""] and "inner" not in terminal.getvalue() and not _progress._line._tasks


@pytest.mark.parametrize(("stream", "delay"), [(io.StringIO, 0), (Terminal, 60)], ids=["piped", "short"])
def test_piped_output_and_short_waits_get_nothing(monkeypatch, stream, delay):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", delay)
    with _progress.task("Loading"):
        time.sleep(0.1)
    assert sys.stderr.getvalue() == ""


def test_the_time_left_leaves_out_the_first_step_which_compiles(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    task = _progress.Task("Training", 2003, "steps")
    for seconds in (200, 2, 2):
        now += seconds
        task.advance()
    assert str(task) == "Training: 3 of 2,003 steps, 1:06:40 left"
    task.advance(1997)
    now = 200 + 2 * 1999
    assert str(task).endswith(", 0:06 left")
