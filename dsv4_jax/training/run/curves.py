"""The entries of a run's log as an event file, from which TensorBoard draws curves.

The log is the record, and the event file only shows it. So the file is written anew whenever a run starts or resumes.
"""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # pyright: ignore[reportAttributeAccessIssue]
from tensorboard.compat.proto.summary_pb2 import Summary  # pyright: ignore[reportAttributeAccessIssue]
from tensorboard.summary.writer.record_writer import RecordWriter

_FILE_NAME = "events.out.tfevents.{}.dsv4"
_FILE_VERSION = "brain.Event:2"
_NOT_CURVES = ("kind", "step", "time", "of")


def start(folder: Path, entries: Iterable[dict[str, Any]]) -> Path:
    """Replaces the event file in `folder` by one that holds `entries`, and returns it."""
    # A TensorBoard that is running stalls if the file that it is reading disappears. From an emptied one it goes on
    # to the file with the next name, whose START makes it forget what it has read.
    for old in folder.glob(_FILE_NAME.format("*")):
        if old.stat().st_size:
            old.write_bytes(b"")
        else:
            old.unlink()
    now = time.time()
    file = folder / _FILE_NAME.format(f"{now:.6f}")
    restart = Event(wall_time=now, step=0, session_log=SessionLog(status=SessionLog.START))
    _write(file, [Event(wall_time=now, file_version=_FILE_VERSION), restart])
    _write(file, map(_to_event, entries))
    return file


def append(file: Path, entry: dict[str, Any]) -> None:
    """Adds an entry of the log to the file that `start` returned."""
    _write(file, [_to_event(entry)])


def _write(file: Path, events: Iterable[Event]) -> None:
    with file.open("ab") as stream:
        records = RecordWriter(stream)
        for event in events:
            records.write(event.SerializeToString())


def _to_event(entry: dict[str, Any]) -> Event:
    """Its curves have tags such as "training/loss" and "result/merged/cross_entropy"."""
    group = "/".join(str(entry[key]) for key in ("kind", "of") if key in entry)
    values = [Summary.Value(tag=f"{group}/{name}", simple_value=number) for name, number in _numbers(entry)]
    wall_time = entry.get("time", time.time())  # A log of format 1 has no times.
    return Event(wall_time=wall_time, step=entry["step"], summary=Summary(value=values))


def _numbers(entry: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """The values that can be drawn. A list, which has a number for each layer, gives its largest."""
    for name, value in entry.items():
        if name in _NOT_CURVES:
            continue
        if value is None:
            yield name, float("nan")
        elif isinstance(value, int | float):
            yield name, value
        elif isinstance(value, list) and value and all(isinstance(element, int | float) for element in value):
            yield f"{name}_max", max(value)
