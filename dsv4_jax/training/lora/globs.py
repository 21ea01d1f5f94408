"""Chooses tensors by globs on their names in a checkpoint."""

import difflib
import fnmatch
import itertools
from collections.abc import Collection, Iterable

type Globs = str | Iterable[str]
"""One glob or several. `*` matches dots too, and a glob that matches a module chooses all that is in it."""


def listed(argument: str, globs: Globs) -> list[str]:
    """Returns `globs` as a list. `argument` is what an error calls them."""
    as_list = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    for glob in as_list:
        if not isinstance(glob, str):
            raise ValueError(f"{argument} must be globs on names, such as ['*.attn.wq_?'], got {glob!r:.80}")
    return as_list


def choose(argument: str, globs: Globs, tensor_names: Collection[str], kind: str) -> set[str]:
    """The names that any of the globs matches. Raises for a glob that matches none.

    Args:
        argument: what an error calls the globs.
        globs: what to choose.
        tensor_names: what there is to choose from.
        kind: what an error calls one of those.

    Returns:
        Some of `tensor_names`.
    """
    globs = listed(argument, globs)
    if not globs:
        return set()
    tensors_in: dict[str, list[str]] = {}
    for name in tensor_names:
        for module in itertools.accumulate(name.split("."), "{}.{}".format):
            tensors_in.setdefault(module, []).append(name)

    chosen = set()
    for glob in globs:
        matches = [module for module in tensors_in if fnmatch.fnmatchcase(module, glob)]
        if not matches:
            raise ValueError(f"{argument}: {glob!r} matches no {kind}{_hint(glob, tensors_in)}")
        chosen.update(name for module in matches for name in tensors_in[module])
    return chosen


def _hint(glob: str, modules: Collection[str]) -> str:
    if any(fnmatch.fnmatchcase(module, f"*.{glob}") for module in modules):
        return f": a glob matches a whole name, so write '*.{glob}'"
    nearest = difflib.get_close_matches(glob, [name for name in modules if ".experts." not in name], n=1, cutoff=0)
    return f": the nearest name is {nearest[0]}" if nearest else ""
