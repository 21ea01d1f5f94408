"""Writes a file, or a set of files such as a checkpoint, whole or not at all, whatever interrupts it.

Everything is first written to a hidden work folder. A file, or a checkpoint whose folder is new, then takes its place
by one rename. An existing folder is never renamed, since it may be a mount point or someone's working directory. Its
work folder lies inside it, and shows how far the exchange of files has come:

    new/              The new files are being written. The folder holds the old checkpoint.
    new/ and old/     The new files are whole, and now count. The old ones are moving to old/.
    ready/ and old/   The old files are gone. The new ones are moving out of ready/.

So at any moment `current_folders` finds one whole checkpoint, and `remove_leftovers` can finish the exchange.
"""

import contextlib
import glob
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from dsv4_jax.checkpoint import files


class FileSet(NamedTuple):
    """A kind of files in one folder that make sense only together."""

    includes: Callable[[str], bool]
    """Whether a file of this name is of the set."""
    config: str
    """The file by which programs know the set."""
    work_prefix: str
    """Of the name of a work folder that lies inside its target."""


CHECKPOINT = FileSet(files.is_checkpoint_file, files.CONFIG, ".dsv4-saving-")


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `file` if the block raises nothing."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_outer_prefix(file), dir=file.parent) as work:
        yield Path(work, file.name)
        Path(work, file.name).replace(file)


@contextlib.contextmanager
def replacing_checkpoint(folder: Path, kind: FileSet = CHECKPOINT) -> Iterator[Path]:
    """Gives an empty folder, whose files replace the checkpoint in `folder` if the block raises nothing.

    Files in `folder` that are not of this `kind` stay as they are.
    """
    if not folder.exists():
        with replacing(folder) as new:
            new.mkdir()
            yield new
        return
    work = Path(tempfile.mkdtemp(prefix=kind.work_prefix, dir=folder))
    try:
        (work / "new").mkdir()
        yield work / "new"
        (work / "old").mkdir()
        _finish(work, kind)
    except BaseException:
        _finish(work, kind)  # Also after Ctrl-C in the middle of the exchange.
        raise


def current_folders(folder: Path, kind: FileSet = CHECKPOINT) -> list[Path]:
    """Where to look for the files of the checkpoint in `folder`, in order.

    That is `folder` alone, unless a save was killed while it exchanged the files.
    """
    for work in _inner_work_folders(folder, kind):
        if (work / "ready").is_dir():
            return [work / "ready", folder]
        if (work / "old").is_dir() and (work / "new").is_dir():
            return [work / "new"]
    return [folder]


def current_file(folder: Path, name: str, kind: FileSet = CHECKPOINT) -> Path | None:
    """The file of this name in the first of the `current_folders` that has one."""
    return next((place / name for place in current_folders(folder, kind) if (place / name).is_file()), None)


def remove_leftovers(target: Path, kind: FileSet = CHECKPOINT) -> None:
    """Removes what a killed write of `target` left behind. Nothing may be writing `target` now.

    A checkpoint that was already whole takes its place first.

    Args:
        target: the folder that was given to `save`, or the file that was given to `save_lora` or `replacing`.
        kind: what was written to a folder.
    """
    for work in _inner_work_folders(target, kind):
        _finish(work, kind)
    for work in target.parent.glob(glob.escape(_outer_prefix(target)) + "*"):
        if not (work / "old").exists():  # With that, it would hold the only copy of a checkpoint.
            shutil.rmtree(work)


def _outer_prefix(target: Path) -> str:
    """The start of the name of a work folder that lies beside its target."""
    return f".{target.name}.saving-"


def _inner_work_folders(folder: Path, kind: FileSet) -> list[Path]:
    return sorted(folder.glob(kind.work_prefix + "*"))


def _finish(work: Path, kind: FileSet) -> None:
    """Completes the exchange if the new files are whole, from wherever it stopped, and removes the work folder."""
    folder = work.parent
    new = work / "new"
    old = work / "old"
    ready = work / "ready"
    # The config leaves first and arrives last, so that other programs never take a mixture for a checkpoint.
    if old.is_dir() and new.is_dir():
        for file in sorted(folder.iterdir(), key=lambda file: file.name != kind.config):
            if kind.includes(file.name):
                file.replace(old / file.name)
        new.rename(ready)
    if ready.is_dir():
        for file in sorted(ready.iterdir(), key=lambda file: file.name == kind.config):
            file.replace(folder / file.name)
    if work.exists():
        shutil.rmtree(work)
