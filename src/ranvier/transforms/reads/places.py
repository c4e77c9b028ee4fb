"""Places that hold values, the ways to look at each kind, and whether what is there has changed."""

import ctypes
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

#: What a place holds if it does not exist.
ABSENT = object()
SCALARS = (type(None), bool, int, float, complex, str, bytes, range, np.number, np.bool_)
#: The `cost` of a place, and of each item if it is a container.
PLACE_COST, ITEM_COST = 1024, 64
_FEW_ITEMS = 64


class Place(NamedTuple):
    """Somewhere that held `seen`, which `look(key, ABSENT)` gives for as long as it does."""

    look: Callable[[Any, Any], Any]
    key: Any
    seen: Any
    name: str
    #: Equal for one place, whichever search found it.
    where: Hashable
    #: Looking at it takes as long as comparing so many bytes.
    cost: int

    def has_changed(self) -> bool:
        """Whether it holds something else now."""
        return not is_same(self.look(self.key, ABSENT), self.seen)


class Reads:
    """The places that a trace depends on. Make it around the trace, with `watching`."""

    def __init__(self) -> None:
        #: Empty for most functions, whose callers then have nothing to check.
        self.places: list[Place] = []

    def changed(self) -> str | None:
        """The name of a place that holds something else than it did, if there is one."""
        for look, key, seen, name, _, _ in self.places:
            if (now := look(key, ABSENT)) is not seen and not is_same(now, seen):
                return name
        return None

    def include(self, other: "Reads") -> None:
        """Also watch the places of a later trace that belongs with this one."""
        self.places = list({place.where: place for place in other.places + self.places}.values())

    def settle(self) -> None:
        """Stop watching what the function's own code has just changed, such as a log."""
        self.places = [place for place in self.places if not place.has_changed()]


def attribute_of(owner: object, attribute: str, absent: object) -> object:
    """An attribute, or `absent` if reading it fails."""
    try:
        return getattr(owner, attribute)
    except Exception:  # A `__getattr__` may raise anything, in a branch that never runs.
        return absent


def item_of(sequence: Sequence[object], index: int, absent: object) -> object:
    """An item, or `absent` if there are too few."""
    try:
        return sequence[index]
    except IndexError:
        return absent


def length_of(value: Any, absent: object) -> object:
    """Its length, or `absent` if it has none."""
    try:
        return len(value)
    except Exception:
        return absent


def cell_contents(cell: types.CellType, absent: object) -> object:
    """What a closure's cell holds, or `absent` if it is empty."""
    try:
        return cell.cell_contents
    except ValueError:
        return absent


def items_of(container: Any, absent: object = ABSENT) -> tuple[object, ...]:
    """Its items, or keys and values. Each is read at once, whatever other threads do."""
    if isinstance(container, dict):
        return (*container, *dict.values(container))
    return tuple(container)


def items_of_all(
    dicts: Sequence[dict[Any, Any]], containers: Sequence[Any], absent: object
) -> tuple[object, ...]:
    """The lengths and items of many `containers`, and the values of those that are `dicts`."""
    parts = itertools.chain(containers, map(dict.values, dicts))
    lengths = np.fromiter(map(len, containers), np.intp, len(containers)).tobytes()
    return lengths, tuple(itertools.chain.from_iterable(parts))


def is_same(now: Any, seen: Any) -> bool:
    """Whether they are one object, or equal values that a trace cannot tell apart."""
    kind = type(now)
    if now is seen or kind is not type(seen):
        return now is seen
    if kind is tuple:
        return len(now) == len(seen) and (_are_identical(now, seen) or all(map(is_same, now, seen)))
    # Unlike `==`, `repr` tells 0.0 from -0.0, and finds NaN equal to itself.
    if issubclass(kind, float | complex | np.inexact):
        return repr(now) == repr(seen)
    return issubclass(kind, SCALARS) and bool(now == seen)


def _are_identical(one: tuple[object, ...], other: tuple[object, ...]) -> bool:
    if len(one) <= _FEW_ITEMS:
        return all(map(operator.is_, one, other))
    # A tuple's header is followed by the addresses of its items.
    header, size = tuple.__basicsize__, len(one) * tuple.__itemsize__
    return ctypes.string_at(id(one) + header, size) == ctypes.string_at(id(other) + header, size)
