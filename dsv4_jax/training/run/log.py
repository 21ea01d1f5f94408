"""A run's log.jsonl: one JSON object a line, each with a `kind` and a `step`."""

import json
import math
from pathlib import Path
from typing import Any

import jax

from dsv4_jax.checkpoint.atomic import replacing


def append(file: Path, kind: str, step: int, values: dict[str, Any]) -> None:
    """Adds an entry. JSON has no NaN, so what is not finite becomes null."""
    values = jax.tree.map(lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, values)
    with file.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps({"kind": kind, "step": step, **values}) + "\n")


def rewind(file: Path, step: int) -> None:
    """Removes the entries that a run which resumes after `step` writes again.

    Blank lines go too, and so does a last line that a killed run left unfinished. Any other line stays as it is.
    """
    text = file.read_text(encoding="utf-8-sig", errors="surrogateescape") if file.exists() else ""
    lines = text.split("\n")
    if _parse_entry(lines[-1]) is None:
        lines.pop()

    kept = []
    for line in lines:
        entry = _parse_entry(line)
        is_written_again = entry is not None and (entry["step"] > step or entry.get("kind") == "result")
        if line.strip() and not is_written_again:
            kept.append(line + "\n")
    with replacing(file) as new:
        new.write_text("".join(kept), encoding="utf-8", errors="surrogateescape")


def _parse_entry(line: str) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and isinstance(entry.get("step"), int) else None
