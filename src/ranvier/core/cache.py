"""A bounded cache that threads can share, and the files of the caches on disk."""

import collections
import contextlib
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")

#: The names of each backend's files. RANVIER_CACHE_DIR may hold others, which must be left alone.
FILE_PATTERNS = {"native": "[0-9a-f]" * 40 + "*.bin", "xla": "*-" + "[0-9a-f]" * 64 + "-cache"}


class BoundedCache(Generic[_Key, _Value]):
    """A mapping that forgets its least recently used entry when it is full.

    It takes no lock. Each step on the dict is atomic, and the worst that a race can do is to
    forget an entry early.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: collections.OrderedDict[_Key, _Value] = collections.OrderedDict()

    def get(self, key: _Key) -> _Value | None:
        """The value for `key`, or None."""
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def put(self, key: _Key, value: _Value) -> _Value:
        """Remember `value` under `key`, and return it."""
        self._entries[key] = value
        if len(self._entries) > self._capacity:
            with contextlib.suppress(KeyError):
                self._entries.popitem(last=False)
        return value

    def __len__(self) -> int:
        return len(self._entries)


def cache_folder() -> Path:
    """Where compiled code is kept. Each backend uses the subfolder with its own name."""
    if chosen := os.environ.get("RANVIER_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("ranvier")


def cached_files(backend: str) -> dict[Path, os.stat_result]:
    """The files of compiled code that `backend` keeps."""
    files = {}
    for path in (cache_folder() / backend).glob(FILE_PATTERNS[backend]):
        with contextlib.suppress(FileNotFoundError):  # Another process has renamed or evicted it.
            files[path] = path.stat()
    return files


def trim(backend: str, most_bytes: int = 1 << 30) -> None:
    """Remove the files of `backend` that were used longest ago, until the rest fit."""
    files = cached_files(backend)
    for path in sorted(files, key=lambda path: -max(files[path].st_atime, files[path].st_mtime)):
        most_bytes -= files[path].st_size
        if most_bytes < 0:
            path.unlink(missing_ok=True)
