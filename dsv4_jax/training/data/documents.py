"""Reads training texts from files, folders and JSONL."""

import fnmatch
import json
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dsv4_jax import _checks
from dsv4_jax.text import chat

_MOST_BYTES = 1 << 30


class Document(NamedTuple):
    name: str
    """Its file, from the given folder on, and for a record also its line."""
    text: str
    prompt: str | None = None
    """What comes before the text, and is not predicted."""
    pieces: tuple[chat.Piece, ...] = ()
    """If it is a chat, then `text` is what the assistant says and `prompt` the rest, without the markers."""


def read(paths: Sequence[Path], include: Sequence[str] = (), exclude: Sequence[str] = ()) -> list[Document]:
    """In folders, the patterns choose by name or by path from the folder. Hidden entries are left out."""
    files = dict(pair for path in paths for pair in _files(path.expanduser(), include, exclude))
    if (size := sum(file.stat().st_size for file in files)) > _MOST_BYTES:
        raise ValueError(f"the data has {size / 2**30:.1f} GiB, and is held in memory up to 1 GiB: use train_step")
    documents = []
    for file, name in files.items():
        text = _checks.text_file(file)
        documents += _records(file, name, text) if file.suffix.lower() == ".jsonl" else [Document(name, text)]
    if not (documents := [document for document in documents if document.text]):
        raise ValueError(f"there is no text in {', '.join(map(str, paths))}")
    return documents


def _files(path: Path, include: Sequence[str], exclude: Sequence[str]) -> Iterator[tuple[Path, str]]:
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if not path.is_dir():
        yield path, path.name

    def matches(entry: Path, patterns: Sequence[str]) -> bool:
        return any(
            fnmatch.fnmatch(name, p) for p in patterns for name in (entry.name, entry.relative_to(path).as_posix())
        )

    for parent, folders, files in os.walk(path):
        folders[:] = sorted(name for name in folders if not matches(Path(parent, name), [".*", *exclude]))
        for file in (Path(parent, name) for name in sorted(files)):
            if matches(file, include or ["*"]) and not matches(file, [".*", *exclude]):
                yield file, file.relative_to(path).as_posix()


def _records(file: Path, name: str, text: str) -> Iterator[Document]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            yield _document(f"{name}:{number}", json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"{file}:{number} is not valid JSON: {error.msg} at column {error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}:{number}: {error}") from None


def _document(name: str, record: Any) -> Document:
    keys = [key for key in ("text", "completion", "prompt") if isinstance(record, dict) and key in record]
    if isinstance(record, dict) and "messages" in record and keys in ([], ["prompt"]):  # Some sets repeat the prompt.
        pieces = tuple(chat.pieces(record["messages"], False, ends_with="assistant"))
        said = ("".join(p.text for p in pieces if not p.marker and p.spoken == spoken) for spoken in (True, False))
        return Document(name, next(said), next(said), pieces)
    if keys not in (["text"], ["completion", "prompt"]):
        raise ValueError('a record has either "text", or "prompt" and "completion", or "messages"')
    for key in keys:
        if not isinstance(record[key], str):
            raise ValueError(f'"{key}" must be a string')
        record[key].encode()  # Names a lone surrogate.
    return Document(name, *(record[key] for key in keys))


def split(documents: Sequence[Document], share: float) -> tuple[list[Document], list[Document]]:
    """For training and for validation, by a hash of their names. A lone text gives its end."""
    if len(documents) == 1 and documents[0].prompt is None and share:
        (name, text, *_), cut = documents[0], max(1, int(len(documents[0].text) * (1 - share)))
        return [Document(name, text[:cut])], [Document(name, text[cut:])] if text[cut:] else []
    ranked = sorted(documents, key=lambda document: zlib.crc32(os.fsencode(document.name)))
    held = min(math.ceil(share * len(ranked)), len(ranked) - 1)
    return ranked[held:], ranked[:held]
