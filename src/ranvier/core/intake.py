"""The one way in for data: whatever a user passes becomes a NumPy array here, or is refused.

Each function takes `where`, the words by which its errors call the value, such as "input 'x'".
"""

import functools
import numbers
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType, NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes, lazy
from ranvier.core.columns import Cells, Columns, Table, TableTracer, positions
from ranvier.core.dtypes import DType
from ranvier.core.errors import AllocationError, ArgumentError, DTypeError, Error, ShapeError
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

_PLAIN = (np.ndarray, Tensor, Spec, list, tuple, dict, range, np.generic, NoneType)
_PLAIN += (*dtypes.DEFAULTS, str)  # type: ignore[assignment]
_FRAME_LIBRARIES = ("pandas", "polars", "pyarrow")


def read(
    value: Any, where: str = "the data", dtype: DType | None = None, *, finite: bool = False
) -> NDArray[Any]:
    """`value` as an array of a tensor's dtype, which may share its memory and have any layout.

    Python's numbers get `dtype`, or else 64 bits, and everything else keeps its own. With `finite`,
    a frame or series may hold no NaN or infinity. It may never hold a null.
    """
    if type(value) is np.ndarray:
        array = value
    elif is_frame(value):
        array = _frames().to_array(value, where, finite)
    elif is_list_of_frames(value):
        array = _converted([read(item, where, finite=finite) for item in value], where, dtype)
    else:
        array = _converted(value, where, dtype)
    if dtypes.is_supported(array.dtype):
        return array
    if array.dtype.isnative or not dtypes.is_supported(array.dtype.newbyteorder("=")):
        raise _not_numbers(array, where)
    return array  # Its bytes are swapped when it is copied, which a memory map must not be here.


def borrow(value: Any) -> NDArray[Any]:
    """A view of the memory of `value`. It is a `ValueError` if only a copy could be a tensor."""
    if is_frame(value):
        raise ValueError("The columns of a frame must be checked and joined.")
    return _numpy(value, copy=False).view()


def contiguous(array: NDArray[Any], *, copy: bool = False) -> NDArray[Any]:
    """`array` in the layout that tensors have: C order, and this machine's order of bytes."""
    if not copy and array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    try:
        return np.array(array, dtype, order="C")
    except MemoryError as error:
        raise _no_memory(error) from None


def is_frame(value: object) -> bool:
    """Whether `value` is a frame or a series, of pandas, Polars or Arrow."""
    return _may_be_frame(value) and (_frames().is_table(value) or _frames().is_series(value))


def is_list_of_frames(value: object) -> bool:
    """Whether `value` is a list of frames, or of the series that their rows are."""
    return type(value) is list and bool(value) and is_frame(value[0])


def is_lazy(value: object) -> bool:
    """Whether `value` is a query that has yet to give a frame, which `read` refuses."""
    return _may_be_frame(value) and bool(_frames().is_lazy(value))


def refuse_lazy(value: object, where: str) -> None:
    """Raise if `value` is such a query."""
    if is_lazy(value):
        raise DTypeError(f"There are no rows yet in {where}, a lazy frame. Call its collect().")


def columns_of(value: object) -> Columns | None:
    """The names of the columns of a frame, or of a tensor that was made of one."""
    if isinstance(value, Table | TableTracer):
        return value.columns
    if _may_be_frame(value) and _frames().is_table(value):
        return _frames().columns_of(value)  # type: ignore[no-any-return]
    return None


def shared_columns(examples: Sequence[Any]) -> Columns | None:
    """The names of the columns of the first of some examples that are frames, or rows of one.

    The labels of a pandas series are names if they are text, and the same in every example.
    """
    if (columns := columns_of(examples[0])) is not None:
        return columns
    index = _index_of(examples[0])
    if index is None or not len(index) or not all(type(label) is str for label in index):
        return None
    others = (own for own in map(_index_of, examples) if own is not None and own is not index)
    return tuple(index) if all(set(own) == set(index) for own in others) else None


def cells_of(value: Any) -> list[Cells]:
    """Each column of a frame, or the one of a series, whatever it holds."""
    return _frames().cells_of(value)  # type: ignore[no-any-return]


def snapshot(frame: Any) -> Any:
    """`frame` as it is now, whatever columns its owner goes on to add, drop or assign."""
    return _frames().take_columns(frame, list(range(len(_frames().columns_of(frame)))))


def select(value: Any, wanted: Columns, where: str) -> Any:
    """The `wanted` columns of `value`, in that order and still unread, if its columns have names.

    The others are left out, whatever they hold.
    """
    if is_list_of_frames(value):
        return [select(item, wanted, where) for item in value]
    given = columns_of(value)
    if given is None:
        index = _index_of(value)
        # One row of a pandas frame is a series, whose index has the names of the columns.
        if index is None or not any(type(label) is str and label in wanted for label in index):
            return value
        given = tuple(map(str, index.tolist()))
        return value if given == wanted else value.iloc[positions(given, wanted, where)]
    places = positions(given, wanted, where)
    if places == list(range(len(given))):
        return value
    if isinstance(value, Tensor):
        return value[..., np.array(places)]
    return _frames().take_columns(value, places)


def require_paired_rows(parts: Mapping[str, object]) -> None:
    """Refuse pandas data whose indexes say that its rows, which pair by position, do not pair."""
    if len(parts) < 2:
        return
    indexes = [(where, i) for where, part in parts.items() if (i := _index_of(part)) is not None]
    for count, (where, index) in enumerate(indexes):
        for earlier, other in indexes[:count]:
            if len(index) != len(other) or index.nlevels != other.nlevels or index.equals(other):
                continue
            if _is_reordered(index, other):
                raise ArgumentError(
                    f"The indexes of {earlier} and {where} hold the same labels in another order, "
                    "and rows pair by position. Put them in one order, as with y.loc[x.index]. If "
                    "the positions are right, call .reset_index(drop=True) on both."
                )


def _is_reordered(index: Any, other: Any) -> bool:
    """Whether two unequal pandas indexes of one length have labels in common, in another order."""
    shared, theirs = index[index.isin(other)], other[other.isin(index)]
    if len(shared) == len(index) and len(theirs) == len(other):
        return True
    # Numbers from 0 mean that the rows have no labels. A shift, as for a forecast, keeps the order.
    if any(np.array_equal(each, np.arange(len(each))) for each in (index, other)):
        return False
    return index.is_unique and other.is_unique and not shared.equals(theirs)


def _may_be_frame(value: object) -> bool:
    return not isinstance(value, _PLAIN) and any(map(sys.modules.get, _FRAME_LIBRARIES))


@functools.cache
def _frames() -> ModuleType:
    with lazy.importing():
        from ranvier.core import frames  # Narwhals takes longer to import than all of Ranvier.

    return frames


def _index_of(value: object) -> Any:
    return _frames().index_of(value) if _may_be_frame(value) else None


def _converted(value: Any, where: str, dtype: DType | None) -> NDArray[Any]:
    # Only someone who has imported numpy.ma, which is slow to import, can hold a masked array.
    if (masked := sys.modules.get("numpy.ma")) and masked.is_masked(value):
        raise DTypeError(
            f"There are masked values in {where}, and a tensor has no mask. Fill them in first, "
            "with .filled()."
        )
    refuse_lazy(value, where)
    try:
        with np.errstate(over="ignore"):
            array = _numpy(value, copy=None)
            # Given a dtype at once, NumPy would parse text and make NaN of None.
            is_python = isinstance(value, list | tuple | range | int | float | complex)
            if is_python and dtype is not None and _holds_numbers(array):
                return np.asarray(value, dtype)
            return array
    except MemoryError as error:
        raise _no_memory(error) from None
    except OverflowError as error:
        raise ArgumentError(f"{error}. Choose a wider dtype.") from None
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        if "inhomogeneous" not in str(error):
            raise DTypeError(f"Cannot make a tensor of {where}: {error}") from None
        raise ShapeError(
            f"The nested lists in {where} are ragged: their rows differ in shape, and a tensor has "
            f"rows of one length. Pad them. {error}"
        ) from None


def _numpy(value: Any, copy: bool | None) -> NDArray[Any]:
    torch = sys.modules.get("torch")
    if torch and getattr(value, "dtype", None) is torch.bfloat16:  # NumPy gets only its bits.
        return np.asarray(value.view(torch.int16)).view(dtypes.as_dtype("bfloat16"))
    return np.asarray(value, copy=copy)


def _holds_numbers(array: NDArray[Any]) -> bool:
    if array.dtype.hasobject:  # As integers of more than 64 bits are held.
        return all(isinstance(item, numbers.Number) for item in array.flat)
    return array.dtype.kind not in "SUmM"


def _not_numbers(array: NDArray[Any], where: str) -> DTypeError:
    held = "text" if array.dtype.kind in "SUT" else f"values of dtype {array.dtype}"
    example = f", such as {str(array.flat[0])[:60]!r}" if array.size else ""
    return DTypeError(
        f"Cannot make a tensor: {where} holds {held}{example}. Tensors hold only booleans and "
        "numbers of up to 64 bits, so convert or drop text, None and other objects: "
        ".astype('float32') converts numbers, np.unique(labels, return_inverse=True) numbers text "
        "labels, and data.batches and predict take sequences of unequal length as a list."
    )


def _no_memory(error: MemoryError) -> AllocationError:
    return AllocationError(f"There is not enough memory to copy the data: {error}")
