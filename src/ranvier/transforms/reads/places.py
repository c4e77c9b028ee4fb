"""Places that hold values, the ways to look at each kind, and whether what is there has changed."""

import itertools
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_SAMPLES = 1021
#: What a place holds if it does not exist.
ABSENT = object()
SCALARS = (type(None), bool, int, float, complex, str, bytes, range, np.number, np.bool_)


class Place(NamedTuple):
    """Somewhere that held `seen`, which `look(key, ABSENT)` gives for as long as it does."""

    look: Callable[[Any, Any], Any]
    key: Any
    seen: Any
    name: str

    def has_changed(self) -> bool:
        """Whether it holds something else now."""
        return not is_same(self.look(self.key, ABSENT), self.seen)


def attribute_of(owner: object, attribute: str, absent: object) -> object:
    """An attribute, or `absent` if reading it fails."""
    try:
        return getattr(owner, attribute)
    except Exception:  # A `__getattr__` may raise anything, in a branch that never runs.
        return absent


def cell_contents(cell: types.CellType, absent: object) -> object:
    """What a closure's cell holds, or `absent` if it is empty."""
    try:
        return cell.cell_contents
    except ValueError:
        return absent


def first_items(container: Any, most: int) -> tuple[object, ...]:
    """Its first items, or keys and values. Each is read at once, whatever other threads do."""
    values = dict.values(container) if isinstance(container, dict) else ()
    return *itertools.islice(container, most), *itertools.islice(values, most)


def container_contents(most: int, container: Any, absent: object) -> tuple[object, ...]:
    """Its length, and then its first items."""
    return len(container), *first_items(container, most)


class ArrayCopy:
    """The elements that an array has now: all of them, or some that are evenly spaced."""

    def __init__(self, array: NDArray[Any], is_whole: bool) -> None:
        self._is_whole = is_whole
        self._type, self._bytes = (array.shape, array.dtype), self._elements(array).tobytes()

    def matches(self, array: NDArray[Any], absent: object) -> bool:
        """Whether `array` still has them."""
        if (array.shape, array.dtype) != self._type:
            return False
        # Unlike `==`, this compares with an array's memory where it lies.
        return self._bytes.startswith(self._elements(array))  # type: ignore[arg-type]

    def _elements(self, array: NDArray[Any]) -> NDArray[Any]:
        array = np.asarray(array)
        if self._is_whole:
            return array.ravel("K")
        return array.flat[:: array.size // _SAMPLES | 1]


def is_same(now: Any, seen: Any) -> bool:
    """Whether they are one object, or equal values that a trace cannot tell apart."""
    kind = type(now)
    if now is seen or kind is not type(seen):
        return now is seen
    if kind is tuple:
        return len(now) == len(seen) and (
            all(map(operator.is_, now, seen)) or all(map(is_same, now, seen))
        )
    # Unlike `==`, `repr` tells 0.0 from -0.0, and finds NaN equal to itself.
    if issubclass(kind, float | complex | np.inexact):
        return repr(now) == repr(seen)
    return issubclass(kind, SCALARS) and bool(now == seen)
