"""Watching what is in containers, of any size, without a step in Python for each number or word."""

import collections
import gc
import types
from collections.abc import Mapping, MappingView, Sequence
from typing import Any

import numpy as np

from ranvier.core.backend import Backend, Bound, Executable
from ranvier.core.cache import BoundedCache
from ranvier.core.graph import Graph
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.transforms.reads.findings import Findings
from ranvier.transforms.reads.objects import fields_of
from ranvier.transforms.reads.places import SCALARS, Reads, items_of

#: Nothing in these can change what a trace gives.
OPAQUE = (*SCALARS, np.dtype, Tensor, Spec, Graph, BoundedCache, Reads, Backend, Executable, Bound)
DICTS = (dict, collections.defaultdict, collections.OrderedDict, collections.Counter)
MUTABLE = (list, set, collections.deque, *DICTS)
PLAIN = frozenset([tuple, frozenset, *MUTABLE])

_MANY_ITEMS = 1024


def watch_contents(found: Findings, value: Any, name: str, is_fixed: bool) -> Sequence[object]:
    """Watch the items of `value`, if it has any, and give those that must be searched in turn."""
    kind = type(value)
    items: Sequence[object] = ()
    if issubclass(kind, tuple | frozenset) or (is_fixed and issubclass(kind, MUTABLE)):
        items = items_of(value) if is_fixed or not found.skips(len(value)) else ()
    elif issubclass(kind, MUTABLE):
        items = found.watch_items(value, name)
    elif issubclass(kind, np.ndarray):
        items = value.ravel().tolist() if value.dtype.hasobject else ()
    elif issubclass(kind, types.MappingProxyType | MappingView):
        items = gc.get_referents(value)
    elif issubclass(kind, Mapping | Sequence) and not is_fixed:
        items = list(fields_of(value).values())
    return items if len(items) <= _MANY_ITEMS else _watch_many(found, items, name, is_fixed)


def is_dict_key(key: object) -> bool:
    """Whether an index that the code uses could be looked up in a dict."""
    return all(map(is_dict_key, key)) if type(key) is tuple else issubclass(type(key), SCALARS)


def _watch_many(found: Findings, items: Sequence[Any], name: str, is_fixed: bool) -> list[object]:
    """Go down a level at a time, with one place for all the containers of each."""
    # The first few numbers are given all the same, for `reachable` to list.
    rest = [item for item in items[:_MANY_ITEMS] if issubclass(type(item), SCALARS)]
    seen: set[int] = set()
    while kinds := {kind for kind in set(map(type, items)) if not issubclass(kind, OPAQUE)}:
        level = {id(item): item for item in items if type(item) in kinds}
        new = [item for address, item in level.items() if address not in seen]
        seen.update(level)
        rest += [item for item in new if type(item) not in PLAIN]
        mutable = [item for item in new if type(item) in MUTABLE]
        items = [inner for item in new if type(item) in (tuple, frozenset) for inner in item]
        if is_fixed or len(mutable) <= _MANY_ITEMS:
            rest += mutable
        else:
            items += found.watch_all(mutable, name)
    return rest
