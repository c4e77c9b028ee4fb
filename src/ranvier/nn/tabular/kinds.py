"""What kind of thing a column holds, judged by its values more than by its dtype.

No value tells an id from a count, so for whole numbers the column's name decides.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ranvier.nn.tabular.parsing import TRUTHS, Column, as_moment, as_number, is_gap

KINDS = ("number", "boolean", "date", "category", "text", "empty")

# Patterns are left for `re` to compile when they are used: these would add 2% to every start.
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+"
_SPACED = rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+"
_CODE = re.compile(r"0\d+")

# These match a name as lower-case words with single spaces. pandas reads a saved index as
# "Unnamed: 0", and Polars with no name.
_OWNERS = (
    "account|card|customer|client|user|member|patient|employee|student|passenger|item|product|movie"
    "|store|shop|order|invoice|ticket|policy|session|device|transaction|row|phone|serial"
)
_LABELS = "id|uid|uuid|guid|identifier|code|zip|zipcode|postcode|postalcode|fips|sku|isbn|upc|ean"
_ID_NAME = (
    rf"(.* )?({_LABELS}|({_OWNERS}) ?(id|code|key|no|nr|num|number))( \d+)?"
    r"|id .*|phone|unnamed \d+"
)
_COUNT_NAME = r"(n|num|count|total) .*|.* (of|per|by|in) .*|.* (count|length)"

_SIGNS = "[-+\u2212()%$\u20ac\xa3\xa5\u20b9'\\s]{0,4}"
_DIGITS = "(\\d{1,3}([,.'\u2019\\s]\\d\\d\\d?)+|\\d*)([.,]\\d+)?(?<=\\d)(e[-+]?\\d+)?"
_UNIT = r"(\s[^\W\d]{1,3})?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAYS = (
    r"\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)",
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    rf"\d\d?[a-z.]{{0,2}}[-/ ]{_MONTH},?[-/ ]\d{{2,4}}",
    rf"{_MONTH} \d\d?[a-z]{{0,2}},? \d{{4}}",
)

# With this share of its distinct values looking like numbers or dates, a column is meant as such.
# Whole numbers need more, since categories such as 1, 2 and "3+" are common.
_MOST, _MOST_IF_WHOLE = 0.6, 0.9


class _Notation(NamedTuple):
    kind: str
    read: Callable[[Any], object]
    #: Text that a person would take for this kind, in any country's habits.
    looks: str
    advice: str


_NOTATIONS = (
    _Notation(
        "date",
        as_moment,
        rf"([a-z]{{3,9}},? )?({'|'.join(_DAYS)})(,?[T ]\d\d?:.{{2,30}})?",
        "not a date spelt as 2024-01-31. Parse the column, as with pd.to_datetime(..., format=...)",
    ),
    _Notation(
        "number",
        as_number,
        _SIGNS + _DIGITS + _UNIT + _SIGNS,
        "not a number spelt as -1234.5. Convert the column, as with read_csv's decimal=, "
        "thousands= and na_values=",
    ),
)


def kind_of(column: Column, name: str) -> str:
    """The kind of `column`. It is an error if it seems meant as numbers or dates, but is not."""
    kind = _kind_of_values(column, name)
    return "category" if kind == "number" and _holds_ids(column, name) else kind


def _holds_ids(column: Column, name: str) -> bool:
    """Whether a column of numbers is named as ids or codes are, and has only whole ones."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    words = " ".join(re.findall(r"[^\W\d_]+|\d+", parted.lower()))
    if (name and not re.fullmatch(_ID_NAME, words)) or re.fullmatch(_COUNT_NAME, words):
        return False
    return column.cells.values.dtype.kind != "m" and not (column.numbers() % 1 > 0).any()


def _kind_of_values(column: Column, name: str) -> str:
    values = column.cells.values
    if values.dtype.kind in "biufmM":
        if values.dtype.kind in "fmM" and np.isnan(values).all():
            return "empty"
        return {"b": "boolean", "M": "date"}.get(values.dtype.kind, "number")
    present = {place: x for place, x in enumerate(column.distinct[0]) if not is_gap(x)}
    if not present:
        return "empty"
    if column.cells.is_categorical:
        return "category"
    if all(str(value).lower() in TRUTHS for value in present.values()):
        return "boolean"
    # A zero in front, as in a postcode, says that the digits are no quantity.
    if any(isinstance(value, str) and _CODE.fullmatch(value) for value in present.values()):
        return "category"
    for kind, read, looks, advice in _NOTATIONS:
        unread = [place for place, value in present.items() if read(value) is None]
        if not unread:
            return kind
        pattern = re.compile(looks, re.I)
        unlike = sum(not pattern.fullmatch(str(present[place])[:80]) for place in unread)
        is_whole = kind == "number" and not any("." in str(x) for x in present.values())
        if len(present) - unlike >= (_MOST_IF_WHOLE if is_whole else _MOST) * len(present):
            column.refuse(unread[0], f"{advice}, or else pass kinds={{{name!r}: 'category'}}")
    spaced = re.compile(_SPACED)
    length = sum(len(spaced.findall(str(value))) for value in present.values()) / len(present)
    seldom_repeats = len(present) > max(len(values) / 4, 20)
    return "text" if length >= (1.5 if seldom_repeats else 3) else "category"


def words_of(text: str) -> set[str]:
    """The words in `text`, whatever their case and order."""
    return set(re.findall(_WORD, text.casefold()))
