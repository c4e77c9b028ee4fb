"""What `functools.cache` and `lru_cache` keep, which only the garbage collector is shown."""

import functools
import gc
from typing import Any

from ranvier.core.exports import is_ours
from ranvier.transforms.reads.findings import Findings
from ranvier.transforms.reads.objects import module_of

CACHED_FUNCTION = type(functools.cache(len))

# `cache_clear` drops every entry, so the first few show it.
_MOST_KEYS = 64


def watch_results(found: Findings, cached: Any, name: str) -> tuple[object, ...]:
    """Watch a cached function for being cleared, and give the results that it keeps.

    New entries are no change, or each trace that adds one would outdate the others.
    """
    function, parts = cached.__wrapped__, gc.get_referents(cached)
    places = [place for place, part in enumerate(parts) if part is function]
    if is_ours(module_of(function)) or not places:
        return ()
    # The table comes just before the function. A bounded cache's keys and results precede it.
    *bounded, table = parts[: places[-1]]
    keys, limit = list(table), cached.cache_info().maxsize
    if len(keys) != limit or keys == [()]:  # A full cache drops entries by itself.
        for key in keys[:_MOST_KEYS]:
            found.watch(table, table.get, key, name)
    if limit is None:
        return tuple(table.values())
    addresses = set(map(id, keys))
    return tuple(part for part in bounded if id(part) not in addresses)
