"""What is learnt of each column, and the numbers or ids that its cells then become.

The arithmetic is IEEE's basic operations in a fixed order, so no bit depends on the machine.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier.core.cells import read_table
from ranvier.core.columns import listed
from ranvier.core.errors import ArgumentError, DTypeError, unknown_name
from ranvier.nn.tabular.kinds import KINDS, kind_of, words_of
from ranvier.nn.tabular.parsing import GAPS, Column, Floats, as_number

#: In seconds: a day, a week and a year.
_PERIODS = (86_400.0, 604_800.0, 31_556_952.0)
# Values that occur once are kept only if they are few. Many of them are ids, names or typos.
_MOST_SINGLES = 32
_MOST_WORDS = 20_000
_SHORT_TEXT, _LONG_TEXT = 32, 128
# In deviations. Beyond it a value tells a model nothing more, and float16 would soon overflow.
_FARTHEST = 1e4


class Field(NamedTuple):
    """What is known of one column. A model's file has it as a plain tuple."""

    name: str
    kind: str
    #: Of numbers and dates. With a deviation of 0 the column taught nothing, and gives zeros.
    mean: float = 0.0
    deviation: float = 0.0
    has_gaps: bool = False
    #: Of dates: their `Clock`, and the periods in which they went round.
    clock: str | None = None
    periods: tuple[float, ...] = ()
    #: The known categories or words, the commonest first, and how many of them a row can have.
    vocabulary: tuple[str, ...] = ()
    slots: int = 0
    #: Whether no category was a number. One that is must then be a code for some name.
    is_wordy: bool = False


class RowFormat(NamedTuple):
    """All that compiled code knows of a table: an encoded row is its numbers and then its ids."""

    numbers: int
    #: How many ids each embedded column has. The id 0 is nothing that is known.
    slots: tuple[int, ...]
    #: The rows of the one table that all ids point into.
    rows: int

    @property
    def cells(self) -> int:
        """The length of an encoded row."""
        return self.numbers + sum(self.slots)


def fields_of(table: Any, where: str, kinds: Mapping[str, str] | None) -> list[Field]:
    """A field for each column of `table`, of the kind that it seems unless `kinds` has one."""
    columns = read_table(table, where)
    if not columns or not len(next(iter(columns.values())).values):
        raise ArgumentError(f"There are no {'rows' if columns else 'columns'} in {where}.")
    if not isinstance(kinds, Mapping | None):
        raise DTypeError(f"kinds is a dict such as {{'zip': 'category'}}, not {kinds!r}.")
    chosen = {str(name): kind for name, kind in (kinds or {}).items()}
    for name, kind in chosen.items():
        if name not in columns:
            raise unknown_name("column", name, columns)
        if kind not in KINDS:
            raise unknown_name("kind of column", kind, KINDS)
    fields = []
    for name, cells in columns.items():
        column = Column(cells, f"the column {name!r} of {where}")
        fields.append(_learnt(Field(name, chosen.get(name) or kind_of(column, name)), column))
    return fields


class Encoder:
    """Turns tables into rows of float64, by `fields`."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.columns = tuple(field.name for field in fields)
        self._scaled = [field for field in fields if not field.slots]
        self._embedded: list[_Vocabulary] = []
        count = 1
        for field in (field for field in fields if field.slots):
            self._embedded.append(_Vocabulary(field, count))
            count += len(field.vocabulary)
        # All have a flag or none has, so that samples of one table give models of one shape.
        self._has_flags = any(field.has_gaps for field in self._scaled)
        waves = 2 * len(_PERIODS) * sum(field.kind == "date" for field in fields)
        numbers = len(self._scaled) * (1 + self._has_flags) + waves
        self.row_format = RowFormat(
            numbers, tuple(field.slots for field in fields if field.slots), count
        )

    def encode(self, table: Any, where: str) -> Floats:
        """`table` as `(rows, numbers + ids)`."""
        columns = {
            name: Column(cells, f"the column {name!r} of {where}")
            for name, cells in read_table(table, where, self.columns).items()
        }
        parts: list[NDArray[Any]] = []
        for field in self._scaled:
            values = _values(field, columns[field.name])
            gaps = np.isnan(values)
            parts.append(_standardized(field, values, gaps))
            if self._has_flags:  # A flag that training never raised has weights that mean nothing.
                parts.append(gaps & field.has_gaps)
            if field.kind == "date":
                parts += _waves(field, values, gaps)
        for vocabulary in self._embedded:
            parts.append(vocabulary.ids(columns[vocabulary.field.name]))
        return np.column_stack(parts).astype(np.float64, copy=False)


def mean_and_deviation(values: Floats) -> tuple[float, float]:
    """The mean and deviation of finite `values`. One that is only rounding noise is 0."""
    # In units of a power of two no square overflows, and from the first value a constant is exact.
    exponent = math.frexp(np.abs(values).max())[1]
    small = np.ldexp(values, -exponent)
    mean = small[0] + _mean(small - small[0])
    deviation = math.sqrt(_mean((small - mean) * (small - mean)))
    is_noise = deviation <= 2.0**-50 * abs(mean)
    return math.ldexp(mean, exponent), 0.0 if is_noise else math.ldexp(deviation, exponent)


def _mean(values: Floats) -> float:
    return float(values.cumsum()[-1]) / len(values)  # Unlike `sum`, it has one order by definition.


def _learnt(field: Field, column: Column) -> Field:
    if field.kind == "empty":
        return field
    if field.kind in ("category", "text"):
        return _with_vocabulary(field, column)
    values, clock = column.moments() if field.kind == "date" else (column.numbers(), None)
    present = ~np.isnan(values)
    if not present.any():
        return field
    has_gaps, values = not present.all(), values[present]
    mean, deviation = mean_and_deviation(values)
    periods = [
        period
        for period in (_PERIODS if field.kind == "date" else ())
        if np.ptp(values) >= period / 2 and np.ptp(values % period)
    ]
    return Field(field.name, field.kind, mean, deviation, has_gaps, clock, tuple(periods))


def _with_vocabulary(field: Field, column: Column) -> Field:
    texts, codes = column.texts()
    bags = [words_of(text) if field.kind == "text" else {text} for text in texts]
    rows: collections.Counter[str] = collections.Counter()
    for bag, count in zip(bags, np.bincount(codes).tolist(), strict=True):
        rows.update(dict.fromkeys(bag, count))
    least = 2 if sum(count == 1 for count in rows.values()) > _MOST_SINGLES else 1
    known = sorted((key for key in rows if rows[key] >= least), key=lambda key: (-rows[key], key))
    if field.kind == "category":
        is_wordy = any(known) and all(as_number(text) is None for text in texts)
        return field._replace(vocabulary=tuple(known), slots=1, is_wordy=is_wordy)
    slots = _SHORT_TEXT if max(map(len, bags)) <= _SHORT_TEXT else _LONG_TEXT
    return field._replace(vocabulary=tuple(known[:_MOST_WORDS]), slots=slots)


def _values(field: Field, column: Column) -> Floats:
    if field.kind == "empty":
        return np.zeros(len(column.cells.values))
    if field.kind != "date":
        return column.numbers()
    seconds, clock = column.moments()
    if {clock, field.clock} == {"local", "zoned"}:
        has, had, fix = ("a", "none", "Remove") if clock == "zoned" else ("no", "one", "Add")
        raise ArgumentError(
            f"The dates in {column.where} have {has} time zone, but those that the model was made "
            f"from had {had}. {fix} it, as with .dt.tz_localize(...)."
        )
    return seconds


def _standardized(field: Field, values: Floats, gaps: NDArray[np.bool_]) -> Floats:
    if not field.deviation:
        return np.zeros(len(values))
    with np.errstate(over="ignore"):
        scaled = (values - field.mean) / field.deviation
    scaled[gaps] = 0
    return np.minimum(np.maximum(scaled, -_FARTHEST), _FARTHEST)


def _waves(field: Field, seconds: Floats, gaps: NDArray[np.bool_]) -> list[Floats]:
    """A point near the unit circle for each period: of parabolas, as libraries' sines differ."""
    waves = []
    for period in _PERIODS:
        for shift in (0, period / 4):
            phase = (np.where(gaps, 0, seconds) + shift) % period / period - 0.5
            is_known = ~gaps & (period in field.periods)
            waves.append(np.where(is_known, 8 * phase * (2 * np.abs(phase) - 1), 0))
    return waves


class _Vocabulary:
    """The ids of one column's categories or words, which count from `first`."""

    def __init__(self, field: Field, first: int) -> None:
        self.field = field
        self._ids = {key: place for place, key in enumerate(field.vocabulary, first)}
        # Where several have one loose form, it stands for the commonest.
        known = reversed(self._ids.items()) if field.kind == "category" else ()
        self._loose = {_loosely(key): place for key, place in known}

    def ids(self, column: Column) -> NDArray[np.int32]:
        """`(rows, slots)`, with zeros for all that is not known."""
        texts, codes = column.texts()
        ids = np.zeros((len(texts), self.field.slots), np.int32)
        for place, text in enumerate(texts):
            if self.field.kind == "text":
                known = sorted(self._ids[word] for word in words_of(text) if word in self._ids)
                rarest = known[-self.field.slots :]
                ids[place, : len(rarest)] = rarest
            else:
                ids[place] = self._ids.get(text) or self._loose.get(_loosely(text), 0)
                if self.field.is_wordy and isinstance(column.distinct[0][place], int | float):
                    wanted = listed(self.field.vocabulary[:3])
                    column.refuse(place, f"a number. Give the category by name, as in {wanted}")
        return ids[codes]


def _loosely(text: str) -> str | float:
    """What is left of a category once a reader of files has had its way: 7 of "007", say."""
    folded, number = " ".join(text.casefold().split()), as_number(text)
    if number is not None and abs(number) < 2**53:
        return number
    return int(text) if text.isdecimal() and len(text) < 99 else "" if folded in GAPS else folded
