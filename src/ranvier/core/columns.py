"""The names of columns: tensors that keep them, and finding wanted columns among given ones."""

import collections
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from numpy.typing import NDArray

from ranvier.core.errors import ArgumentError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.core.tracing import Tracer

Columns: TypeAlias = tuple[str, ...]

#: How dates were given: with no time zone, in UTC, or in another zone.
Clock: TypeAlias = Literal["local", "utc", "zoned"]

_MOST_LISTED = 8


class Cells(NamedTuple):
    """The values of one column in any dtype of NumPy's, and what that dtype cannot say."""

    values: NDArray[Any]
    is_categorical: bool = False
    #: Of `datetime64` values, which are in UTC unless it is "local".
    clock: Clock = "local"


class Table(Tensor):
    """Rows of a frame, which keep their `columns` for a model to match. No result keeps them."""

    __slots__ = ("columns",)

    def __init__(self, rows: Tensor, columns: Columns) -> None:
        super().__init__(rows.spec, rows._buffer, rows._placement)
        self.columns = columns


class TableTracer(Tracer):
    """A frame or `Table` that a traced function was given."""

    __slots__ = ("columns",)

    def __init__(self, rows: Tracer, columns: Columns) -> None:
        super().__init__(rows.trace, rows.variable)
        self.columns = columns


class TableType(NamedTuple):
    """What a trace knows of a frame or `Table`."""

    spec: Spec
    columns: Columns

    def __str__(self) -> str:
        return f"{self.spec} with the columns {listed(self.columns)}"


def positions(given: Columns, wanted: Columns, where: str) -> list[int]:
    """The place in `given` of each wanted column. One that is missing or there twice is an error.

    Columns that are only numbered from 0, as pandas numbers an array's, have no names to go by.
    """
    places = {name: place for place, name in enumerate(given)}
    missing = [name for name in wanted if name not in places]
    if not missing:
        require_distinct(given, wanted, where)
        return [places[name] for name in wanted]
    is_nameless = is_numbered(given) or (is_numbered(wanted) and len(missing) == len(wanted))
    if is_nameless and len(given) == len(wanted):
        return list(range(len(given)))
    others = sorted(places.keys() - wanted, key=places.__getitem__)
    raise ArgumentError(
        f"There is no column {listed(missing)} in {where}"
        + (f", which has {listed(others)} instead or besides" if others else "")
        + ". Columns are matched by name to those that the model was first given. Add or rename "
        "them; to use weights on other columns, pass weights.without_names()."
    )


def require_distinct(given: Columns, wanted: Columns, where: str) -> None:
    """Raise if one of `wanted` is in `given` more than once."""
    if len(set(given)) < len(given):
        counts = collections.Counter(given)
        if repeated := [name for name in dict.fromkeys(wanted) if counts[name] > 1]:
            raise ArgumentError(
                f"There is more than one column {listed(repeated)} in {where}, and columns are "
                "matched by name. Drop or rename the others."
            )


def listed(names: Iterable[str]) -> str:
    """The first few of `names`, as messages show them."""
    shown = list(map(repr, names))
    rest = len(shown) - _MOST_LISTED
    return ", ".join(shown[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def is_numbered(columns: Iterable[str]) -> bool:
    """Whether the names only count from 0, as pandas's for an array do."""
    return all(name == str(place) for place, name in enumerate(columns))
