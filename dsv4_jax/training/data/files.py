"""Opens data files, tells what kind each is, and knows each by a digest of its content."""

import collections
import gzip
import hashlib
import io
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dsv4_jax.text.files import decode_blocks
from dsv4_jax.training.data import json_values, rows_file
from dsv4_jax.training.data.records import Layout
from dsv4_jax.training.data.report import Report

_BLOCK_BYTES = 1 << 20
_HEAD_BLOCKS = 4
"""Whether a file starts with a record is told from so many blocks."""
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_TABLE_SUFFIXES = {".parquet": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
_TABLE_STARTS = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_GZIP_START = b"\x1f\x8b"
_OTHER_COMPRESSIONS = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2", b"PK\x03\x04": "zip"}
_LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"


class FileDigest(NamedTuple):
    """A file that went into a dataset."""

    name: str
    sha256: str
    """Of a table's bytes, or of any other file's text, which neither gzip nor the line ends change."""


class TableFile(NamedTuple):
    """A Parquet or Arrow file."""

    path: Path
    kind: str

    def digest(self) -> FileDigest:
        """Reads all of the file."""
        with self.path.open("rb") as stream:
            return FileDigest(str(self.path), hashlib.file_digest(stream, "sha256").hexdigest())


class TextFile:
    """An open file or pipe of text, which can be read once.

    Attributes:
        path: The file.
        blocks: Its text.
        holds_records: Whether it is read as JSON records. If not, it is one text.
    """

    def __init__(self, path: Path, blocks: Iterator[str], holds_records: bool) -> None:
        self.path = path
        self.blocks = map(self._hashed, blocks)
        self.holds_records = holds_records
        self._sha256 = hashlib.sha256()

    def digest(self) -> FileDigest:
        """Reads what is left of the file."""
        for _ in self.blocks:
            pass
        return FileDigest(str(self.path), self._sha256.hexdigest())

    def _hashed(self, block: str) -> str:
        self._sha256.update(block.encode())
        return block


def open_files(paths: Sequence[Path], layout: Layout, report: Report) -> Iterator[TableFile | TextFile]:
    """Opens each file in turn, and closes it when the next is asked for. `report` is told of those that are skipped."""
    for path in paths:
        try:
            stream = path.open("rb")
        except PermissionError:
            raise PermissionError(f"{path} may not be read: allow that, or leave it out") from None
        with stream:
            if file := _open(path, stream, layout, report):
                yield file


def changed_file(stored: Sequence[FileDigest], given: Sequence[FileDigest]) -> str | None:
    """How the `given` files differ from the `stored` ones, or None. Their names and order do not count."""
    unseen = collections.Counter(file.sha256 for file in stored)
    for file in given:
        unseen[file.sha256] -= 1
        if unseen[file.sha256] < 0:
            return f"{file.name} is new or has changed"
    return next((f"{file.name} is missing" for file in stored if unseen[file.sha256]), None)


def content_suffix(path: Path) -> str:
    """The suffix in lower case, and for a name such as a.json.gz that of what is compressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open(path: Path, stream: io.BufferedReader, layout: Layout, report: Report) -> TableFile | TextFile | None:
    start = stream.peek(len(_LFS_POINTER_START))
    suffix = content_suffix(path)
    is_pipe = not path.is_file()
    if start.startswith(_LFS_POINTER_START):
        report.add("Skipped, as Git LFS pointers (`git lfs pull` fetches the files)", str(path))
        return None
    if start.startswith(rows_file.START):
        report.add("Skipped, as files of rows", str(path))
        return None
    if compression := _by_start(_OTHER_COMPRESSIONS, start):
        raise ValueError(f"{path} is compressed with {compression}, and only gzip is read: unpack it")
    if kind := _by_start(_TABLE_STARTS, start) or _TABLE_SUFFIXES.get(suffix):
        if is_pipe or start.startswith(_GZIP_START):
            raise ValueError(f"{path} holds {kind}, which cannot be read through a pipe or gzip: give the file itself")
        return TableFile(path, kind)

    blocks = decode_blocks(_byte_blocks(path, stream, is_gzip=start.startswith(_GZIP_START)), str(path))
    if suffix in _JSON_LINES_SUFFIXES:
        return TextFile(path, blocks, holds_records=True)
    head = "".join(itertools.islice(blocks, _HEAD_BLOCKS))
    may_hold_records = suffix == ".json" or is_pipe or (not suffix and start.startswith(_GZIP_START))
    holds_records = json_values.starts_with_record(head, layout.field_names, after_comments=may_hold_records)
    if holds_records and not may_hold_records:
        # Such a file is mostly a backup, whose held-out records would be trained on.
        report.add("Skipped, as records in a file that is not .jsonl, .ndjson or .json", str(path))
        return None
    return TextFile(path, itertools.chain([head], blocks), holds_records)


def _by_start(names: dict[bytes, str], start: bytes) -> str | None:
    return next((name for magic, name in names.items() if start.startswith(magic)), None)


def _byte_blocks(path: Path, stream: io.BufferedReader, is_gzip: bool) -> Iterator[bytes]:
    source = gzip.GzipFile(fileobj=stream) if is_gzip else stream
    try:
        while block := source.read(_BLOCK_BYTES):
            yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a gzip file that is cut short or damaged: {error}") from None
