"""Writes a file or a checkpoint whole or not at all, whatever interrupts it.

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
from collections.abc import Iterator
from pathlib import Path

from dsv4_jax.checkpoint import files

_INNER_PREFIX = ".dsv4-saving-"
"""Of a work folder that lies inside its target."""


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `file` if the block raises nothing."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_outer_prefix(file), dir=file.parent) as work:
        yield Path(work, file.name)
        Path(work, file.name).replace(file)


@contextlib.contextmanager
def replacing_checkpoint(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files replace the checkpoint in `folder` if the block raises nothing.

    Files in `folder` that are no part of a checkpoint stay as they are.
    """
    if not folder.exists():
        with replacing(folder) as new:
            new.mkdir()
            yield new
        return
    work = Path(tempfile.mkdtemp(prefix=_INNER_PREFIX, dir=folder))
    try:
        (work / "new").mkdir()
        yield work / "new"
        (work / "old").mkdir()
        _finish(work)
    except BaseException:
        _finish(work)  # Also after Ctrl-C in the middle of the exchange.
        raise


def current_folders(folder: Path) -> list[Path]:
    """Where to look for the files of the checkpoint in `folder`, in order.

    That is `folder` alone, unless a save was killed while it exchanged the files.
    """
    for work in _inner_work_folders(folder):
        if (work / "ready").is_dir():
            return [work / "ready", folder]
        if (work / "old").is_dir() and (work / "new").is_dir():
            return [work / "new"]
    return [folder]


def remove_leftovers(target: Path) -> None:
    """Removes what a killed write of `target` left behind. Nothing may be writing `target` now.

    A checkpoint that was already whole takes its place first.

    Args:
        target: the folder that was given to `save`, or the file that was given to `save_lora` or `replacing`.
    """
    for work in _inner_work_folders(target):
        _finish(work)
    for work in target.parent.glob(glob.escape(_outer_prefix(target)) + "*"):
        if not (work / "old").exists():  # With that, it would hold the only copy of a checkpoint.
            shutil.rmtree(work)


def _outer_prefix(target: Path) -> str:
    """The start of the name of a work folder that lies beside its target."""
    return f".{target.name}.saving-"


def _inner_work_folders(folder: Path) -> list[Path]:
    return sorted(folder.glob(_INNER_PREFIX + "*"))


def _finish(work: Path) -> None:
    """Completes the exchange if the new files are whole, from wherever it stopped, and removes the work folder."""
    folder = work.parent
    new = work / "new"
    old = work / "old"
    ready = work / "ready"
    # The config leaves first and arrives last, so that other programs never take a mixture for a checkpoint.
    if old.is_dir() and new.is_dir():
        for file in sorted(folder.iterdir(), key=lambda file: file.name != files.CONFIG):
            if files.is_checkpoint_file(file.name):
                file.replace(old / file.name)
        new.rename(ready)
    if ready.is_dir():
        for file in sorted(ready.iterdir(), key=lambda file: file.name == files.CONFIG):
            file.replace(folder / file.name)
    if work.exists():
        shutil.rmtree(work)
