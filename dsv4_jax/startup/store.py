"""The folder in which programs are kept between processes. Whatever goes wrong with it costs only time."""

import contextlib
import functools
import hashlib
import logging
import math
import os
import stat
import tempfile
from pathlib import Path

import jax

SIZE_VARIABLE = "DSV4_CACHE_GB"
_DEFAULT_GB = 10
_FOLDER = "programs-1"
"""The number is the version of the entries' format."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_logger = logging.getLogger("dsv4_jax")


class Store:
    """Bytes by key, in a file each. Several processes may share it without a lock.

    An entry is a SHA-256 of its key and its value, and then the value. It appears by a rename, so it is whole or
    absent. When the folder outgrows `max_bytes`, the entries that were used longest ago are deleted.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes

    def get(self, key: str) -> bytes | None:
        """The value, or None if there is none or it is damaged."""
        file = self._file(key)
        try:
            entry = file.read_bytes()
        except OSError:
            return None
        value = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] != _checksum(key, value):
            return None
        with contextlib.suppress(OSError):
            os.utime(file)
        return value

    def put(self, key: str, value: bytes) -> None:
        """Stores a value, in place of any that is there. On a full or read-only disk it does nothing."""
        entry = _checksum(key, value) + value
        if len(entry) > self.max_bytes:
            return
        try:
            self._make_room(len(entry))
            with tempfile.NamedTemporaryFile(dir=self.folder, delete_on_close=False) as partial:
                partial.write(entry)
                partial.close()
                os.replace(partial.name, self._file(key))
        except OSError as error:
            _logger.debug("A program was not cached: %s", error)

    def _file(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()

    def _make_room(self, needed: int) -> None:
        """A partial file that a killed process left counts as an entry, and so goes in its turn."""
        files = []
        for file in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):  # Another process has deleted it.
                files.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
        excess = sum(size for _, size, _ in files) + needed - self.max_bytes
        for _, size, path in sorted(files):
            if excess <= 0:
                return
            Path(path).unlink(missing_ok=True)
            excess -= size


def active_store() -> Store | None:
    """The user's store, or None if it is turned off, or the user has set up JAX's own cache or turned that off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return None
    # The processes of a mesh tune a program together, so one that found it cached would leave the others waiting.
    if jax.distributed.is_initialized():
        return None
    max_bytes = configured_bytes()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if not max_bytes or not caches.is_absolute():  # A user may have no home.
        return None
    return _open(caches / "dsv4-jax" / _FOLDER, max_bytes)


def configured_bytes() -> int:
    """The size that the environment allows the store. Raises if the setting is no size."""
    setting = os.environ.get(SIZE_VARIABLE, "").strip() or _DEFAULT_GB
    try:
        gigabytes = float(setting)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise ValueError(f"{SIZE_VARIABLE} must be a number of gigabytes, or 0 for no cache, got {setting!r}")
    return int(gigabytes * 1e9)


@functools.cache
def _open(folder: Path, max_bytes: int) -> Store | None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        _logger.debug("Programs are not cached: %s", error)
        return None
    # The entries are machine code, so whoever can write them can run code as the user.
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        _logger.warning("Programs are not cached, since others may write to %s.", folder)
        return None
    return Store(folder, max_bytes)


def _checksum(key: str, value: bytes) -> bytes:
    checksum = hashlib.sha256(key.encode())
    checksum.update(value)
    return checksum.digest()
