"""A bounded cache that threads can share, and the folder of the caches on disk."""

import collections
import contextlib
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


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
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("ranvier")
