"""Data frames and series of pandas and Polars become arrays. Neither library is imported."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core.errors import ArgumentError, DTypeError


def library_of(value: object) -> str | None:
    """The name of the library of which `value` is a frame or series, if it is one."""
    for name in ("pandas", "polars"):
        module = sys.modules.get(name)
        if module is not None and isinstance(value, module.DataFrame | module.Series):
            return name
    return None


def to_array(frame: Any, where: str) -> NDArray[Any]:
    """A frame as `(rows, columns)` in its columns' common dtype, or a series as `(rows,)`."""
    if not len(frame):  # Its columns may have no dtype yet, which is not the trouble.
        return np.empty(0)
    is_pandas = library_of(frame) == "pandas"
    if not hasattr(frame, "get_columns") and not (is_pandas and frame.ndim == 2):
        return _column(frame, is_pandas, where)
    columns = [column for _, column in frame.items()] if is_pandas else frame.get_columns()
    if not columns:
        raise ArgumentError(f"The frame in {where} has no columns.")
    arrays = [_column(column, is_pandas, where) for column in columns]
    for column, array in zip(columns, arrays, strict=True):
        if array.ndim > 1:
            raise DTypeError(
                f"The column {column.name!r} of {where} holds arrays. Pass it on its own."
            )
    return np.stack(arrays, axis=1)


def _column(series: Any, is_pandas: bool, where: str) -> NDArray[Any]:
    name = where if series.name in (None, "") else f"the column {series.name!r} of {where}"
    missing = series.isna() if is_pandas else series.is_null()
    _refuse_rows(np.asarray(missing.to_numpy()), "missing values (NaN or null)", name)
    array: NDArray[Any] = (series.infer_objects() if is_pandas else series).to_numpy()
    if array.dtype.kind not in "biufc":
        raise _not_numbers(array, str(series.dtype), name)
    if array.dtype.kind in "fc":
        _refuse_rows(np.isnan(array), "missing values (NaN or null)", name)
        _refuse_rows(np.isinf(array), "infinite values", name)
    return array


def _refuse_rows(bad: NDArray[np.bool_], what: str, name: str) -> None:
    if bad.any():
        rows = np.unique(np.nonzero(bad)[0])
        raise ArgumentError(
            f"There are {what} in {name}: in {len(rows):,} of {len(bad):,} rows, the first at "
            f"position {rows[0]}. Fill them in or drop those rows."
        )


def _not_numbers(array: NDArray[Any], dtype: str, name: str) -> DTypeError:
    # In a column of numbers that was read as text, show the entry that spoiled it.
    row = next((row for row, value in enumerate(array) if not _reads_as_number(value)), 0)
    example = f", such as {str(array[row])[:60]!r} at position {row}"
    return DTypeError(
        f"Batches need numbers, but {name} holds {dtype}{example}. Convert it to numbers (for "
        "categories, their codes or one-hot columns) or leave it out."
    )


def _reads_as_number(value: object) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True
