"""Frames and series of pandas, Polars and Arrow, read through narwhals.

Only `intake` imports this, and only once the program has imported one of those libraries.
"""

import decimal
import numbers
import sys
import weakref
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from narwhals import dependencies
from numpy.typing import NDArray

from ranvier.core import dtypes
from ranvier.core.columns import Cells, Columns
from ranvier.core.errors import ArgumentError, DTypeError

_Array = NDArray[Any]

_MISSING = "missing values (NaN or null)"
_EXACT_IN_FLOAT64 = 2**53
_FEW_ROWS = 16
_UTC = ("UTC", "Etc/UTC", "+00:00")
_NUMPY_HAS = (nw.Boolean, nw.Datetime, nw.Duration, nw.Int8, nw.Int16, nw.Int32, nw.Int64)
_NUMPY_HAS += (nw.UInt8, nw.UInt16, nw.UInt32, nw.UInt64)  # type: ignore[assignment]


class _Kind(NamedTuple):
    is_table: bool
    is_series: bool
    has_index: bool


# By type: asking narwhals each time would take longer than a small model's prediction.
_kinds: weakref.WeakKeyDictionary[type, _Kind] = weakref.WeakKeyDictionary()


def _kind_of(value: object) -> _Kind:
    kind = _kinds.get(type(value))
    if kind is None:
        kind = _kinds[type(value)] = _Kind(
            dependencies.is_into_dataframe(value) or _is_arrow(value, "RecordBatch"),
            dependencies.is_into_series(value) or _is_arrow(value, "Array"),
            dependencies.is_pandas_like_dataframe(value)
            or dependencies.is_pandas_like_series(value),
        )
    return kind


def is_table(value: object) -> bool:
    """Whether `value` is a frame."""
    return _kind_of(value).is_table


def is_series(value: object) -> bool:
    """Whether `value` is one column."""
    return _kind_of(value).is_series


def is_lazy(value: object) -> bool:
    """Whether `value` is a query that has yet to give a frame."""
    return dependencies.is_polars_lazyframe(value) or dependencies.is_narwhals_lazyframe(value)


def columns_of(table: Any) -> Columns:
    """The names of a frame's columns, as text: a CSV file gives the label 2020 back as "2020"."""
    table = _native(table)
    if _kind_of(table).has_index:
        return tuple(map(str, table.columns.tolist()))
    return tuple(table.column_names if _is_arrow(table, "Table") else table.columns)


def take_columns(table: Any, places: list[int]) -> Any:
    """The frame of the columns at `places`. The others may share names, which narwhals refuses."""
    table = _native(table)
    if _is_arrow(table, "Table"):
        return table.select(places)
    return table.take(places, axis=1) if _kind_of(table).has_index else table[:, places]


def index_of(value: Any) -> Any:
    """The labels of the rows of a pandas frame or series. Anything else has None."""
    value = _native(value)
    return value.index if _kind_of(value).has_index else None


def to_array(value: Any, where: str, finite: bool) -> _Array:
    """A frame as `(rows, columns)` in its columns' common dtype, or a series as `(rows,)`."""
    value = _native(value)
    if is_series(value):
        series = nw.from_native(value, series_only=True)
        is_named = series.name not in (None, "")
        return _column(series, _named(series.name, where) if is_named else where, finite)
    if not value.shape[1]:
        raise ArgumentError(f"The frame in {where} has no columns.")
    if (whole := _at_once(value)) is not None:
        return whole
    names = columns_of(value)
    arrays = [
        _column(nw.from_native(column, series_only=True), _named(name, where), finite)
        for name, column in zip(names, _each_column(value), strict=True)
    ]
    for name, array in zip(names, arrays, strict=True):
        if array.ndim > 1:
            raise DTypeError(f"The column {name!r} of {where} holds arrays. Pass it on its own.")
    whole = np.stack(arrays, axis=1)
    for name, array in zip(names, arrays, strict=True):
        if array.dtype.kind in "iu" and whole.dtype.kind in "fc":
            _require_exact(array, _named(name, where))
    return whole


def cells_of(value: Any) -> list[Cells]:
    """Each column of a frame, or the one of a series. A null is a NaN, a NaT or an object."""
    value = _native(value)
    return list(map(_cells, [value] if is_series(value) else _each_column(value)))


def _cells(column: Any) -> Cells:
    if isinstance(getattr(column, "dtype", None), np.dtype):
        return Cells(column.to_numpy())
    series = nw.from_native(column, series_only=True)
    dtype = series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        moments = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        # As Python's objects, they would lose the mark that they are in UTC.
        if moments.dtype.kind == "M":
            return Cells(moments, clock="utc" if dtype.time_zone in _UTC else "zoned")
    # Beside a null, integers would become floats, and large ones would change.
    elif dtype.is_float() or (dtype in _NUMPY_HAS and not series.null_count()):
        return Cells(series.to_numpy())
    values = np.fromiter(series.to_list(), object, len(series))
    return Cells(values, is_categorical=dtype in (nw.Categorical, nw.Enum))


def _native(value: Any) -> Any:
    """`value` as its own library has it. Narwhals takes Arrow's data only in chunked form."""
    if _is_arrow(value, "RecordBatch"):
        return sys.modules["pyarrow"].Table.from_batches([value])
    if _is_arrow(value, "Array"):
        return sys.modules["pyarrow"].chunked_array([value])
    return value.to_native() if isinstance(value, nw.DataFrame | nw.Series) else value


def _is_arrow(value: object, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("pyarrow"), kind, ()))


def _named(name: object, where: str) -> str:
    return f"the column {name!r} of {where}"


def _at_once(table: Any) -> _Array | None:
    """A pandas frame of plain numbers that needs no complaint. Each column would take 0.1 ms."""
    if not _kind_of(table).has_index:
        return None
    # Asking for the dtypes is most of the time of a few rows, and spares boxing a million.
    whole: _Array | None = table.to_numpy() if len(table) <= _FEW_ROWS else None
    if whole is None or whole.dtype.kind not in "biuf":
        kinds = set(table.dtypes.tolist())
        if not all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in kinds):
            return None
        whole = table.to_numpy(np.result_type(*kinds))
    if whole.dtype.kind != "f" or not whole.size:
        return whole
    # A NaN fails this too.
    is_exact = float(whole.min()) > -_EXACT_IN_FLOAT64 and float(whole.max()) < _EXACT_IN_FLOAT64
    return whole if is_exact else None


def _each_column(table: Any) -> list[Any]:
    if _kind_of(table).has_index:
        return [column for _, column in table.items()]
    return list(table.columns if _is_arrow(table, "Table") else table.get_columns())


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
            f"position {rows[0]}. Fill them in or drop those rows. In a model's input, "
            "nn.Features.from_frame(frame) fills gaps."
        )


def _not_numbers(array: _Array, dtype: str, name: str) -> DTypeError:
    # In a column of numbers that was read as text, show the entry that spoiled it.
    row = next((row for row, value in enumerate(array) if not _reads_as_number(value)), 0)
    example = f", such as {str(array[row])[:60]!r} at position {row}"
    return DTypeError(
        f"Tensors hold only numbers, but {name} holds {dtype}{example}. Convert it to numbers "
        "(for categories, their codes or one-hot columns), leave it out, or start the model with "
        "nn.Features.from_frame(frame)."
    )


def _reads_as_number(value: object) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True
