"""The patterns of `--include` and `--exclude`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pathspec


class Patterns:
    """Patterns that match as in .gitignore, in upper or lower case. It remembers which of them have matched.

    A pattern with a slash before its end is a path. That path may start inside a data folder, or with the folder
    itself: for the folder `d`, all of `test/`, `./test` and `d/test` match its subfolder `test`.

    Args:
        patterns: As the user typed them.
        folders: The data folders, as the user named them.
    """

    def __init__(self, patterns: Sequence[str], folders: Sequence[Path]) -> None:
        self.unmatched = list(dict.fromkeys(patterns))
        self._specs = {folder: {pattern: _compile(pattern, folder) for pattern in patterns} for folder in folders}

    def match(self, folder: Path, entry: Path, is_folder: bool) -> bool:
        """Whether any pattern matches `entry`, which is a file or a subfolder in the data folder `folder`."""
        relative = entry.relative_to(folder).as_posix().lower()
        if is_folder:
            relative += "/"
        matching = [pattern for pattern, spec in self._specs[folder].items() if spec.match_file(relative)]
        self.unmatched = [pattern for pattern in self.unmatched if pattern not in matching]
        return bool(matching)


def _compile(pattern: str, folder: Path) -> "pathspec.PathSpec":
    """The pattern, with each way to read it as a path from `folder`."""
    import pathspec  # Nothing else needs it.

    pattern = pattern.lower()
    if pattern.startswith("./"):
        lines = [pattern.removeprefix(".")]  # A leading slash ties it to the top of the folder.
    elif pattern.startswith(("#", "!")):
        lines = ["\\" + pattern]  # In .gitignore, these would start a comment and an exception.
    else:
        lines = [pattern]

    for spelling in (folder, folder.resolve()):
        prefix = spelling.as_posix().lower() + "/"
        path = pattern.removeprefix("./")
        if path.startswith(prefix):
            lines.append("/" + path.removeprefix(prefix))
    return pathspec.GitIgnoreSpec.from_lines(lines)
