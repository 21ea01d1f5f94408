"""Finds the files that the user means, each of them once."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dsv4_jax.checkpoint.files import user_path
from dsv4_jax.training.data import saved_datasets
from dsv4_jax.training.data.patterns import Patterns
from dsv4_jax.training.data.report import Report


def find_files(
    paths: Sequence[Path],
    report: Report,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    run_folder: Path | None = None,
) -> list[Path]:
    """Finds files, pipes, and the files in folders.

    Args:
        paths: What the user named.
        report: Is told what was skipped, and which patterns matched nothing.
        include: If there are any, only the files in folders that match one of these `Patterns` are read.
        exclude: Files and subfolders that match one of these are not read.
        run_folder: Where the run writes, which is no data even if it lies in a data folder.

    Returns:
        The files, in the order of `paths`, and by name within a folder.
    """
    return _Finder([user_path(path) for path in paths], report, include, exclude, run_folder).find()


class _Finder:
    """One walk over the paths that the user named. The arguments are those of `find_files`."""

    def __init__(
        self,
        paths: Sequence[Path],
        report: Report,
        include: Sequence[str],
        exclude: Sequence[str],
        run_folder: Path | None,
    ) -> None:
        folders = [path for path in paths if path.is_dir()]
        self._paths = paths
        self._report = report
        self._include = Patterns(include, folders) if include else None
        self._exclude = Patterns(exclude, folders)
        self._run_folder = run_folder.resolve() if run_folder else None
        self._seen: set[Path] = set()

    def find(self) -> list[Path]:
        found = []
        for path in self._paths:
            if not path.exists():
                raise FileNotFoundError(f"there is no file or folder {path}")
            if path.is_dir():
                found.extend(self._walk(path, path))
            elif self._is_first_visit(path):
                found.append(path)
        for flag, patterns in (("--include", self._include), ("--exclude", self._exclude)):
            for pattern in patterns.unmatched if patterns else ():
                self._report.add(f"Nothing in a folder matches {flag}", pattern)
        return found

    def _walk(self, top: Path, folder: Path) -> Iterator[Path]:
        """The chosen files in `folder`, which is the data folder `top` or lies in it."""
        if not self._is_first_visit(folder):
            return
        try:
            entries = {entry: entry.is_dir() for entry in saved_datasets.data_entries(folder)}
        except PermissionError:
            raise PermissionError(f"the folder {folder} may not be read: allow that, or --exclude it") from None

        entries = {
            entry: is_folder for entry, is_folder in entries.items() if not self._exclude.match(top, entry, is_folder)
        }
        saved_datasets.check_one_split(folder, list(entries))

        for entry, is_folder in entries.items():
            if not is_folder and self._include and not self._include.match(top, entry, is_folder):
                continue
            if entry.name.startswith("."):
                self._report.add("Skipped, as hidden", str(entry))
            elif is_folder and self._is_run_folder(entry):
                self._report.add("Skipped, as a run's folder", str(entry))
            elif is_folder:
                yield from self._walk(top, entry)
            elif not entry.exists():
                raise FileNotFoundError(f"{entry} is a link that leads nowhere: mend it, or --exclude it")
            elif not entry.is_file():
                self._report.add("Skipped, as pipes or devices inside a folder", str(entry))
            elif self._is_first_visit(entry):
                yield entry

    def _is_run_folder(self, folder: Path) -> bool:
        """Whether this run or another writes to `folder`."""
        if folder.resolve() == self._run_folder:
            return True
        return os.path.isfile(folder / "run.json") and any(
            os.path.exists(folder / name) for name in ("log.jsonl", "start")
        )

    def _is_first_visit(self, path: Path) -> bool:
        """Whether no other path or link has led to the same file or folder. This also ends a cycle of links."""
        target = path.resolve()
        if target in self._seen:
            self._report.add("Skipped, as already read by another path", str(path))
            return False
        self._seen.add(target)
        return True
