"""Frames and series of pandas, Polars and Arrow, read through narwhals.

Only `intake` imports this, and only once the program has imported one of those libraries.
"""

import decimal
import numbers
import sys
from typing import Any

import narwhals as nw
import numpy as np
from narwhals import dependencies
from numpy.typing import NDArray

from ranvier.core import dtypes
from ranvier.core.columns import Columns
from ranvier.core.errors import ArgumentError, DTypeError

_Array = NDArray[Any]

_MISSING = "missing values (NaN or null)"
_EXACT_IN_FLOAT64 = 2**53


def is_table(value: object) -> bool:
    """Whether `value` is a frame."""
    return dependencies.is_into_dataframe(value) or _is_arrow(value, "RecordBatch")


def is_series(value: object) -> bool:
    """Whether `value` is one column."""
    return dependencies.is_into_series(value) or _is_arrow(value, "Array")


def is_lazy(value: object) -> bool:
    """Whether `value` is a query that has yet to give a frame."""
    return dependencies.is_polars_lazyframe(value) or dependencies.is_narwhals_lazyframe(value)


def columns_of(table: Any) -> Columns:
    """The names of a frame's columns, as text: a CSV file gives the label 2020 back as "2020"."""
    table = _native(table)
    return tuple(map(str, table.column_names if _is_arrow(table, "Table") else list(table.columns)))


def take_columns(table: Any, places: list[int]) -> Any:
    """The frame of the columns at `places`. The others may share names, which narwhals refuses."""
    table = _native(table)
    if _is_arrow(table, "Table"):
        return table.select(places)
    return table.iloc[:, places] if index_of(table) is not None else table[:, places]


def index_of(value: object) -> Any:
    """The labels of the rows of a pandas frame or series. Anything else has None."""
    value = _native(value)
    has_index = dependencies.is_pandas_like_dataframe, dependencies.is_pandas_like_series
    return value.index if any(test(value) for test in has_index) else None


def to_array(value: Any, where: str, finite: bool) -> _Array:
    """A frame as `(rows, columns)` in its columns' common dtype, or a series as `(rows,)`."""
    value = _native(value)
    if is_series(value):
        series = nw.from_native(value, series_only=True)
        is_named = series.name not in (None, "")
        return _column(series, _named(series.name, where) if is_named else where, finite)
    names = columns_of(value)
    if not names:
        raise ArgumentError(f"The frame in {where} has no columns.")
    if (whole := _at_once(value)) is not None:
        return whole
    arrays = [
        _column(series, _named(name, where), finite)
        for name, series in zip(names, _each_column(value), strict=True)
    ]
    for name, array in zip(names, arrays, strict=True):
        if array.ndim > 1:
            raise DTypeError(f"The column {name!r} of {where} holds arrays. Pass it on its own.")
    whole = np.stack(arrays, axis=1)
    for name, array in zip(names, arrays, strict=True):
        if array.dtype.kind in "iu" and whole.dtype.kind in "fc":
            _require_exact(array, _named(name, where))
    return whole


def _native(value: Any) -> Any:
    """`value` as its own library has it. Narwhals takes Arrow's data only in chunked form."""
    if _is_arrow(value, "RecordBatch"):
        return sys.modules["pyarrow"].Table.from_batches([value])
    if _is_arrow(value, "Array"):
        return sys.modules["pyarrow"].chunked_array([value])
    return nw.to_native(value, pass_through=True)


def _is_arrow(value: object, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("pyarrow"), kind, ()))


def _named(name: object, where: str) -> str:
    return f"the column {name!r} of {where}"


def _at_once(table: Any) -> _Array | None:
    """A pandas frame of plain numbers that needs no complaint. Each column would take 0.1 ms."""
    if index_of(table) is None:
        return None
    kinds = set(table.dtypes.tolist())
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in kinds):
        return None
    whole: _Array = table.to_numpy(np.result_type(*kinds))
    if whole.dtype.kind != "f" or not whole.size:
        return whole
    bound = _EXACT_IN_FLOAT64 if any(dtype.kind in "iu" for dtype in kinds) else np.inf
    return whole if -bound < float(whole.min()) and float(whole.max()) < bound else None


def _each_column(table: Any) -> list[nw.Series[Any]]:
    if index_of(table) is None:
        columns = table.columns if _is_arrow(table, "Table") else table.get_columns()
    else:
        columns = [column for _, column in table.items()]
    return [nw.from_native(column, series_only=True) for column in columns]


def _column(series: nw.Series[Any], name: str, finite: bool) -> _Array:
    if not len(series):  # It may have no dtype yet, which is not the trouble.
        array = series.to_numpy()
        return array if dtypes.is_supported(array.dtype) else np.empty(0)
    # In a column of NumPy's floats, pandas calls a NaN null.
    own = getattr(series.to_native(), "dtype", None)
    if not (isinstance(own, np.dtype) and own.kind in "fc") and series.null_count():
        _refuse_rows(series.is_null().to_numpy(), _MISSING, name)
    array = series.to_numpy()
    if array.dtype.hasobject:
        array = _unboxed(array)
    if array.dtype.kind not in "biufc":
        raise _not_numbers(array, str(series.dtype if own is None else own), name)
    if finite and array.dtype.kind in "fc":
        _refuse_rows(np.isnan(array), _MISSING, name)
        _refuse_rows(np.isinf(array), "infinite values", name)
    return array


def _unboxed(array: _Array) -> _Array:
    """An array of Python's objects as one of numbers, if that is what they all are."""
    kinds = set(map(type, array.flat))
    if not all(issubclass(kind, numbers.Number | np.bool_) for kind in kinds):
        return array
    return array.astype(np.float64) if decimal.Decimal in kinds else np.array(array.tolist())


def _require_exact(integers: _Array, name: str) -> None:
    """Refuse ids that the other columns would make into floats with other values."""
    for row in np.flatnonzero(np.abs(integers.astype(np.float64)) >= _EXACT_IN_FLOAT64):
        if (number := integers[row].item()) != float(number):
            raise DTypeError(
                f"No float holds {number}, at position {row} in {name}, and the other columns "
                "make the frame one of floats. Pass that column on its own, or convert it to "
                "float64 if it may be rounded."
            )


def _refuse_rows(bad: NDArray[np.bool_], what: str, name: str) -> None:
    if bad.any():
        rows = np.unique(np.nonzero(bad)[0])
        raise ArgumentError(
            f"There are {what} in {name}: in {len(rows):,} of {len(bad):,} rows, the first at "
            f"position {rows[0]}. Fill them in or drop those rows."
        )


def _not_numbers(array: _Array, dtype: str, name: str) -> DTypeError:
    # In a column of numbers that was read as text, show the entry that spoiled it.
    row = next((row for row, value in enumerate(array) if not _reads_as_number(value)), 0)
    example = f", such as {str(array[row])[:60]!r} at position {row}"
    return DTypeError(
        f"Tensors hold only numbers, but {name} holds {dtype}{example}. Convert it to numbers "
        "(for categories, their codes or one-hot columns) or leave it out."
    )


def _reads_as_number(value: object) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True
