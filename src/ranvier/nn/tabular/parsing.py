"""One column as numbers, moments or text, whatever dtype its library gave it.

Text is read only in spellings that have one meaning. Each distinct value is read once.
"""

import datetime
import decimal
import functools
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ranvier.core.cells import distinct
from ranvier.core.columns import Cells, Clock
from ranvier.core.errors import ArgumentError, DTypeError

Floats = NDArray[np.float64]

#: What people and programs write where a value is missing, in lower case.
GAPS = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "?", ".", "\\n"}
    | {"na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null"}
)
TRUTHS = {"false": 0.0, "true": 1.0}

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.I | re.A)
_DURATION = re.compile(r"(?:(-?\d{1,9}) days?,? \+?)?(\d{1,9}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_YEAR_FIRST = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)([T ].+?)?( UTC)?")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_EXACT_IN_FLOAT64 = 2**53


class Column:
    """The cells of a column, which errors call `where`."""

    def __init__(self, cells: Cells, where: str) -> None:
        self.cells = cells
        self.where = where

    @functools.cached_property
    def distinct(self) -> tuple[list[Any], NDArray[np.int64]]:
        """Each value once, and the place of each row's among them."""
        values, codes = distinct(self.cells.values, self.where)
        for place, value in enumerate(values):
            if isinstance(value, bytes | complex | tuple | frozenset):
                raise DTypeError(
                    f"There is a value of type {type(value).__name__} in {self.where}, at position "
                    f"{np.argmax(codes == place)}. Convert it to text or real numbers, or leave "
                    "the column out."
                )
        return values, codes

    def numbers(self) -> Floats:
        """Finite numbers, with NaN for gaps. A duration or a time of day is in seconds."""
        values = self.cells.values
        if values.dtype.kind in "biuf":
            found = values.astype(np.float64)
        elif values.dtype.kind == "m":
            found = _seconds(values)
        else:
            found = np.array(self._each(as_number, "a number such as -1234.5"), np.float64)
            found = found[self.distinct[1]]
        if (infinite := np.isinf(found)).any():
            raise ArgumentError(
                f"There are infinite values in {self.where}: in {infinite.sum():,} of "
                f"{len(found):,} rows, the first at position {infinite.argmax()}. Replace them, "
                "with NaN if they are to count as gaps."
            )
        return found

    def moments(self) -> tuple[Floats, Clock | None]:
        """Seconds since 1970 in UTC, with NaN for gaps, and their clock if there are any."""
        if self.cells.values.dtype.kind == "M":
            seconds = _seconds(self.cells.values)
            return seconds, None if np.isnan(seconds).all() else self.cells.clock
        found = self._each(as_moment, "a date such as 2024-01-31 or 2024-01-31T09:30:00")
        clocks = {_clock(each) for each in found if isinstance(each, datetime.datetime)}
        if {"local", "zoned"} <= clocks:
            raise ArgumentError(
                f"Some dates in {self.where} have a time zone and others have none. Give all one."
            )
        seconds = np.array(list(map(_since_epoch, found)), np.float64)
        ranked: list[Clock] = ["zoned", "local", "utc"]
        return seconds[self.distinct[1]], next((c for c in ranked if c in clocks), None)

    def texts(self) -> tuple[list[str], NDArray[np.int64]]:
        """`distinct` as text, in which a gap is empty and 7.0 is spelt as 7 is."""
        values, codes = self.distinct
        for place, value in enumerate(values):
            if isinstance(value, float) and _EXACT_IN_FLOAT64 <= abs(value) < math.inf:
                self.refuse(place, "a float that has lost its last digits. Read the column as text")
        return list(map(_as_text, values)), codes

    def refuse(self, place: int, why: str) -> NoReturn:
        """Raise for the distinct value at `place`."""
        values, codes = self.distinct
        raise ArgumentError(
            f"There is {str(values[place])[:60]!r} in {self.where}, at position "
            f"{np.argmax(codes == place)}, which is {why}."
        )

    def _each(self, read: Callable[[Any], Any], wanted: str) -> list[Any]:
        found = [math.nan if is_gap(value) else read(value) for value in self.distinct[0]]
        if None in found:
            self.refuse(found.index(None), f"not {wanted}. Convert it, or make it a gap (None)")
        return found


def is_gap(value: object) -> bool:
    """Whether a value among numbers or dates stands for a missing one."""
    return value is None or (isinstance(value, str) and value.lower() in GAPS)


def as_number(value: object) -> float | None:
    """The number that `value` is or spells, if any."""
    if isinstance(value, str):
        if _NUMBER.fullmatch(value):
            return float(value)
        if parts := _DURATION.fullmatch(value):
            days, hours, minutes, seconds = (float(part or 0) for part in parts.groups())
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        return TRUTHS.get(value.lower())
    if isinstance(value, datetime.time):
        return as_number(value.replace(tzinfo=None).isoformat())
    if isinstance(value, datetime.timedelta):
        return float(value // _MICROSECOND) / 1e6
    if isinstance(value, numbers.Real | decimal.Decimal):
        try:
            return float(value)
        except OverflowError:
            return math.inf
    return None


def as_moment(value: object) -> datetime.datetime | None:
    """The date and time that `value` is, or spells with the year first, if any."""
    if isinstance(value, str) and (parts := _YEAR_FIRST.fullmatch(value)):
        year, month, day, time, utc = parts.groups("")
        try:
            return datetime.datetime.fromisoformat(
                f"{year}-{month:0>2}-{day:0>2}{time}{utc and 'Z'}"
            )
        except ValueError:
            return None
    if isinstance(value, datetime.datetime):
        return value
    if isinstance(value, datetime.date):
        return datetime.datetime(value.year, value.month, value.day)
    return None


def _clock(moment: datetime.datetime) -> Clock:
    offset = moment.utcoffset()
    return "local" if offset is None else "zoned" if offset else "utc"


def _since_epoch(moment: datetime.datetime | float) -> float:
    if isinstance(moment, float):
        return moment
    epoch = _EPOCH.replace(tzinfo=None) if moment.utcoffset() is None else _EPOCH
    return float((moment - epoch) // _MICROSECOND) / 1e6


def _seconds(values: NDArray[Any]) -> Floats:
    """By way of whole microseconds, as Python's own types go, so that no unit changes a bit."""
    micros = values.astype(f"{values.dtype.kind}8[us]")
    return np.where(np.isnat(micros), np.nan, micros.view(np.int64) / 1e6)


def _as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)
