"""The element types, which are NumPy's dtype objects, and how they combine."""

import functools
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from ranvier.core.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = DType | type | str
Scalar: TypeAlias = bool | int | float | complex
Kind: TypeAlias = Literal["b", "i", "u", "f", "c"]

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")

# NumPy's own `dtype.kind` calls bfloat16 "V", so ask this table instead.
KINDS: dict[DType, Kind] = {
    bool_: "b",
    **dict.fromkeys((int8, int16, int32, int64), "i"),
    **dict.fromkeys((uint8, uint16, uint32, uint64), "u"),
    **dict.fromkeys((bfloat16, float16, float32, float64), "f"),
    **dict.fromkeys((complex64, complex128), "c"),
}
ALL = tuple(KINDS)
HALVES = (bfloat16, float16)
NAMES = {dtype: dtype.name for dtype in ALL}  # `dtype.name` takes microseconds.

# What `asarray` makes of a Python scalar, and the type that holds one without loss.
DEFAULTS: dict[type, DType] = {bool: bool_, int: int64, float: float32, complex: complex64}
WIDEST: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}

_RANK = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_CANONICAL = {dtype: dtype for dtype in ALL}
_KIND_NAMES = {
    "b": "bool",
    "i": "signed integer",
    "u": "unsigned integer",
    "f": "floating",
    "c": "complex",
}


def as_dtype(dtype: object) -> DType:
    """The dtype for a dtype, a NumPy or Python scalar type, or a name."""
    if isinstance(dtype, type) and dtype in DEFAULTS:
        return DEFAULTS[dtype]
    try:
        found = None if dtype is None else _CANONICAL.get(np.dtype(dtype))  # type: ignore[call-overload]
    except (TypeError, ValueError):
        found = None
    if found is None:
        names = ", ".join(known.name for known in ALL)
        raise DTypeError(f"{dtype!r} is not a dtype that tensors can have. Use one of: {names}.")
    return found


def is_floating(dtype: DType) -> bool:
    """Whether `dtype` is a real floating type."""
    return KINDS[dtype] == "f"


def is_complex(dtype: DType) -> bool:
    """Whether `dtype` is a complex type."""
    return KINDS[dtype] == "c"


def is_inexact(dtype: DType) -> bool:
    """Whether `dtype` is floating or complex, and so has derivatives."""
    return KINDS[dtype] in "fc"


def is_integer(dtype: DType) -> bool:
    """Whether `dtype` is a signed or unsigned integer type."""
    return KINDS[dtype] in "iu"


def real_dtype(dtype: DType) -> DType:
    """The type of the real part of `dtype`."""
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def complex_dtype(dtype: DType) -> DType:
    """The narrowest complex type with the precision of `dtype`."""
    return complex128 if dtype in (float64, complex128) else complex64


def limits(dtype: DType) -> tuple[Scalar, Scalar]:
    """The least and greatest value of a real dtype, infinities included."""
    if dtype == bool_:
        return False, True
    if is_integer(dtype):
        info = np.iinfo(dtype)
        return info.min, info.max
    return float("-inf"), float("inf")


def require(operation: str, dtype: DType, kinds: str) -> None:
    """Raise unless `dtype` is of one of `kinds`, such as "iu" for the integers."""
    if KINDS[dtype] not in kinds:
        wanted = " or ".join(_KIND_NAMES[kind] for kind in kinds)
        raise DTypeError(
            f"{operation} takes {wanted} tensors, not {dtype}. Convert with rv.astype(x, dtype)."
        )


@functools.cache
def promote(first: DType, second: DType) -> DType:
    """The type of an operation on two tensors. An integer with a float gives that float."""
    if first == second:
        return first
    low, high = sorted((first, second), key=lambda dtype: _RANK[KINDS[dtype]])
    if KINDS[high] == "c" and KINDS[low] == "f":
        return promote(complex_dtype(low), high)
    if _RANK[KINDS[low]] < _RANK[KINDS[high]]:
        return high
    if is_inexact(high):
        return float32 if low in HALVES and high in HALVES else max(low, high, key=_item_size)
    common = as_dtype(np.promote_types(first, second))
    if not is_integer(common):
        raise DTypeError(
            f"No integer type holds both {first} and {second}. "
            "Convert one of them with rv.astype(x, dtype)."
        )
    return common


def promote_scalar(dtype: DType, scalar: type) -> DType:
    """The type of an operation on a tensor and a Python scalar of type `scalar`."""
    default = DEFAULTS[scalar]
    return dtype if _RANK[KINDS[default]] <= _RANK[KINDS[dtype]] else promote(dtype, default)


def _item_size(dtype: DType) -> int:
    return dtype.itemsize
