"""A bounded cache that threads can share, and the files of the caches on disk."""

import collections
import contextlib
import glob
import os
from collections.abc import Hashable
from typing import Generic, TypeVar

from ranvier.system.files import delete_unless_open, user_caches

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


def cache_folder(*names: str) -> str:
    """Where compiled code is kept, or a path in there. Each backend has a folder of its own name.

    Every start comes here, and pathlib and platformdirs would add 5% to that of a small model.
    """
    if chosen := os.environ.get("RANVIER_CACHE_DIR"):
        return os.path.join(os.path.expanduser(chosen), *names)
    return os.path.join(user_caches(), "ranvier", *names)


def cached_files(backend: str) -> dict[str, os.stat_result]:
    """The files of compiled code that `backend` keeps."""
    files, folder = {}, cache_folder(backend)
    for path in glob.iglob(os.path.join(glob.escape(folder), FILE_PATTERNS[backend])):
        with contextlib.suppress(FileNotFoundError):  # Another process has renamed or evicted it.
            files[path] = os.stat(path)
    return files


def trim(backend: str, most_bytes: int = 1 << 30) -> None:
    """Remove the files of `backend` that were used longest ago, until the rest fit."""
    files = cached_files(backend)
    for path in sorted(files, key=lambda path: -max(files[path].st_atime, files[path].st_mtime)):
        most_bytes -= files[path].st_size
        if most_bytes < 0:
            delete_unless_open(path)
