"""Raw tables and text labels: data that is not numbers yet, as a NumPy array a column."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ranvier.core import intake
from ranvier.core.columns import Cells, Columns, listed, positions, require_distinct
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.tensor import Tensor

_FRACTION = re.compile(r"[-+]?\d[\d.,]*[.,]\d+")


def read_table(table: Any, where: str, wanted: Columns | None = None) -> dict[str, Cells]:
    """The `wanted` columns of `table`, or all of them. The others are never looked at.

    A table is a frame, a dict of columns, a list of rows, one row with names, or a matrix. That
    has no names to go by, so it must be the wanted columns in their order.
    """
    intake.refuse_lazy(table, where)
    if intake.is_frame(table) and (given := intake.columns_of(table)) is not None:
        require_distinct(given, wanted or given, where)
        chosen = table if wanted is None else intake.select(table, wanted, where)
        return dict(zip(wanted or given, intake.cells_of(chosen), strict=True))
    given, parts = _columns(table, where, wanted)
    names = wanted or given
    columns = {
        name: _column(parts[place], f"the column {name!r} of {where}")
        for name, place in zip(names, positions(given, names, where), strict=True)
    }
    lengths = {len(cells.values): name for name, cells in columns.items()}
    if len(lengths) > 1:
        told = " and ".join(f"{name!r} has {length:,}" for length, name in lengths.items())
        raise ShapeError(f"The columns of {where} need one value a row, but {told}.")
    return columns


def distinct(values: NDArray[Any], where: str) -> tuple[list[Any], NDArray[np.int64]]:
    """Each of `values` once, in their order, and the place of each row's among them.

    Every library's missing value becomes None, and text loses the spaces around it.
    """
    items = list(values) if values.dtype.kind in "mM" else values.tolist()
    try:
        places = {item: place for place, item in enumerate(dict.fromkeys(items))}
    except TypeError as error:
        raise DTypeError(
            f"Each row of {where} must hold one value, such as a string or a number ({error}). "
            "Spread what it holds over several columns, or leave it out."
        ) from None
    codes = np.fromiter(map(places.__getitem__, items), np.int64, len(items))
    return list(map(_plain, places)), codes


class Labels(NamedTuple):
    """Targets that are text: the classes, and the place of each row's among them."""

    classes: Columns
    codes: NDArray[np.int64]

    def numbered_by(self, classes: Columns, where: str) -> NDArray[np.int64]:
        """The place of each row's label in `classes`."""
        places = {name: place for place, name in enumerate(classes)}
        if unknown := [name for name in self.classes if name not in places]:
            raise ArgumentError(
                f"There is the label {listed(unknown)} in {where}, but the classes that the model "
                f"is trained on are {listed(classes)}. Those are the labels of its first training "
                "data. Correct or leave out those rows; to train weights on other classes, pass "
                "weights.without_names(), to a model with an output for each."
            )
        return np.array([places[name] for name in self.classes], np.int64)[self.codes]


def text_labels(targets: Any, where: str) -> Labels | None:
    """The labels in `targets`, with their classes sorted, if it is one column of text.

    Numbers with fractions that a reader left as text are no labels, unless they are categorical.
    """
    is_categorical = False
    if intake.is_frame(targets) and len(intake.columns_of(targets) or "-") == 1:
        values, is_categorical, _ = intake.cells_of(targets)[0]
    elif type(targets) in (list, tuple) and targets and isinstance(targets[0], str):
        values = _objects(targets)
    elif isinstance(targets, np.ndarray) and targets.shape[1:] in ((), (1,)) and targets.ndim:
        values = targets.reshape(-1)
    else:
        return None
    if values.dtype.kind not in "OUT" or not any(isinstance(value, str) for value in values):
        return None
    names, codes = distinct(values, where)
    for place, name in enumerate(names):
        if not isinstance(name, str) or not name:
            what = "missing" if name in (None, "") else repr(name)
            raise ArgumentError(
                f"The labels in {where} are text, but the one at position "
                f"{np.argmax(codes == place)} is {what}. Give it a label or drop that row."
            )
    fractions = sum(bool(_FRACTION.fullmatch(name)) for name in names)
    wholes = sum(name.lstrip("-+").isdecimal() for name in names)
    if fractions and fractions + wholes > len(names) / 2 and not is_categorical:
        return None
    classes = tuple(sorted(set(names)))
    return Labels(classes, Labels(tuple(names), codes).numbered_by(classes, where))


def _columns(table: Any, where: str, wanted: Columns | None) -> tuple[Columns, Sequence[Any]]:
    """The names and the unread columns of a table that is no frame."""
    if intake.is_frame(table) and hasattr(table, "index") and hasattr(table, "items"):
        if not all(isinstance(label, str) for label in table.index):
            raise _not_a_table("one column", where)
        table = dict(table.items())  # One row of a pandas frame.
    if isinstance(table, Mapping):
        is_one_row = not any(map(_is_column, table.values()))
        return tuple(map(str, table)), [[x] if is_one_row else x for x in table.values()]
    if isinstance(table, list) and table and all(isinstance(row, Mapping) for row in table):
        keys = dict.fromkeys(key for row in table for key in row)
        return tuple(map(str, keys)), [[row.get(key) for row in table] for key in keys]
    if not isinstance(table, list | np.ndarray | Tensor):
        raise _not_a_table(f"a {type(table).__name__}", where)
    matrix = np.array(table, object) if isinstance(table, list) else np.asanyarray(table)
    if matrix.dtype.names and matrix.ndim == 1:
        return matrix.dtype.names, [matrix[name] for name in matrix.dtype.names]
    if matrix.ndim != 2:
        raise _not_a_table(f"of shape {matrix.shape}", where)
    names = intake.columns_of(table) or wanted or tuple(map(str, range(matrix.shape[1])))
    if len(names) != matrix.shape[1]:
        raise ShapeError(
            f"There are {matrix.shape[1]:,} columns with no names in {where}, but the model was "
            f"made from {len(names):,}: {listed(names)}. Pass just those, in that order."
        )
    return names, [matrix[:, place] for place in range(matrix.shape[1])]


def _not_a_table(what: str, where: str) -> DTypeError:
    return DTypeError(
        f"Expected a table in {where}, but it is {what}. Pass a frame, a dict of columns, a list "
        "of rows or an array of shape (rows, columns)."
    )


def _is_column(value: object) -> bool:
    is_array = getattr(value, "ndim", 0) > 0
    return is_array or isinstance(value, list | tuple | range) or intake.is_frame(value)


def _column(part: Any, where: str) -> Cells:
    if isinstance(part, Cells):
        return part
    if intake.is_frame(part) and intake.columns_of(part) is None:
        return intake.cells_of(part)[0]
    if isinstance(part, list | tuple | range) or hasattr(part, "mask"):
        return Cells(_objects(part if isinstance(part, Sequence) else part.tolist()))
    if getattr(part, "ndim", None) != 1:
        raise ShapeError(f"Expected a list or an array of one axis as {where}, with a value a row.")
    return Cells(np.asarray(part))


def _objects(values: Sequence[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object, len(values))


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    # By name, since pandas may not be installed. Only a NaN differs from itself.
    if type(value).__name__ in ("NAType", "NaTType") or value != value:
        return None
    return value.item() if isinstance(value, np.generic) else value
