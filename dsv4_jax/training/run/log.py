"""A run's log.jsonl: one JSON object a line, each with a `kind`, a `step` and a `time`."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from dsv4_jax import _checks
from dsv4_jax.checkpoint.atomic import replacing
from dsv4_jax.checkpoint.files import user_path
from dsv4_jax.training.run import curves

FILE = "log.jsonl"
_OWN_KEYS = ("kind", "step", "time")


class RunLog:
    """Writes metrics to log.jsonl, and to an event file beside it for TensorBoard, as `dsv4 train` does.

    Args:
        folder: It is made if it does not exist.
        resume_after: The step after which a run goes on. Later entries are removed, so that no step is there twice.
            Without it, a folder that already has a log is refused.

    Example:
        log = RunLog("run")
        state, metrics = state.advance(tokens)
        log.write("training", state.step, metrics)
    """

    def __init__(self, folder: str | os.PathLike[str], resume_after: int | jax.Array | None = None) -> None:
        self._file = user_path(folder) / FILE
        if resume_after is None and self._file.exists() and self._file.stat().st_size:
            raise ValueError(f"{self._file} exists: give resume_after=STEP to go on from a step, or 0 to start again")
        step = 0 if resume_after is None else _checks.integer("resume_after", _to_json(resume_after), 0)
        self._event_file = curves.start(self._file.parent, rewind(self._file, step))

    def write(self, kind: str, step: int | jax.Array, metrics: Mapping[str, Any]) -> None:
        """Adds an entry. Both files hold it when this returns.

        Args:
            kind: The group of its curves, such as "training" or "validation".
            step: The number of steps that have been taken, as in `state.step`.
            metrics: Numbers, arrays and strings, by name. Each number is a point of the curve `kind/name`.
        """
        if not isinstance(kind, str) or not isinstance(metrics, Mapping):
            raise ValueError("write takes a kind such as 'training', a step, and a dict of metrics")
        for key in _OWN_KEYS:
            if key in metrics:
                raise ValueError(f"the log has its own {key!r}: give that metric another name")
        step = _checks.integer("step", _to_json(step), 0)
        entry = {"kind": kind, "step": step, "time": round(time.time(), 3)}
        entry |= {name: _to_json(value) for name, value in metrics.items()}
        with self._file.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(entry) + "\n")
        curves.append(self._event_file, entry)


def _to_json(value: Any) -> Any:
    """Arrays become numbers and lists. JSON has no NaN, so what is not finite becomes null."""
    plain = jax.tree.map(lambda x: x.tolist() if hasattr(x, "tolist") else x, value)
    return jax.tree.map(lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, plain)


def rewind(file: Path, step: int, with_results: bool = True) -> list[dict[str, Any]]:
    """Removes the entries that a run which resumes after `step` writes again.

    Blank lines go too, and so does a last line that a killed run left unfinished. Any other line stays as it is.

    Args:
        file: The log, which need not exist.
        step: The last step whose entries stay.
        with_results: Whether the results of that step stay too. A finished run writes them again.

    Returns:
        The entries that stay.
    """
    text = file.read_text(encoding="utf-8-sig", errors="surrogateescape") if file.exists() else ""
    lines = text.split("\n")
    if _parse_entry(lines[-1]) is None:
        lines.pop()

    def is_written_again(entry: dict[str, Any]) -> bool:
        if entry["step"] == step and entry.get("kind") == "result":
            return not with_results
        return entry["step"] > step or step == 0

    kept_lines = []
    kept_entries = []
    for line in lines:
        entry = _parse_entry(line)
        if not line.strip() or (entry and is_written_again(entry)):
            continue
        kept_lines.append(line + "\n")
        if entry:
            kept_entries.append(entry)
    with replacing(file) as new:
        new.write_text("".join(kept_lines), encoding="utf-8", errors="surrogateescape")
    return kept_entries


def _parse_entry(line: str) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and isinstance(entry.get("step"), int) else None
