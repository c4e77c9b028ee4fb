"""The element types, which are NumPy's dtype objects, and how they combine."""

import contextlib
import functools
from typing import Any, Literal, TypeAlias, cast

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

ALL = (
    *(bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
    *(bfloat16, float16, float32, float64, complex64, complex128),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}

# NumPy's own `dtype.kind` calls bfloat16 "V", so ask this table instead.
KINDS = {dtype: cast("Kind", "f" if dtype == bfloat16 else dtype.kind) for dtype in ALL}
NAMES = {dtype: dtype.name for dtype in ALL}  # `dtype.name` takes microseconds.

# What `asarray` makes of a Python scalar, and the type that holds one without loss.
DEFAULTS: dict[type, DType] = {bool: bool_, int: int64, float: float32, complex: complex64}
WIDEST: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}

# A float32 sum of this many terms, one after another, may be wrong in its fourth digit.
_LONG_SUM = 1 << 14

_RANK = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}
_CANONICAL = {dtype: dtype for dtype in ALL}
_HALVES = frozenset([bfloat16, float16])
_KIND_NAMES = {
    "b": "bool",
    "i": "signed integer",
    "u": "unsigned integer",
    "f": "floating",
    "c": "complex",
}


def as_dtype(dtype: object) -> DType:
    """The dtype for a dtype, a NumPy or Python scalar type, or a name. `float` is float64."""
    if isinstance(dtype, type) and dtype in WIDEST:
        return WIDEST[dtype]
    if dtype is not None:
        with contextlib.suppress(TypeError, ValueError, KeyError):
            return _CANONICAL[np.dtype(dtype)]  # type: ignore[call-overload]
    names = ", ".join(BY_NAME)
    raise DTypeError(f"{dtype!r} is not a dtype that tensors can have. Use one of: {names}.")


def is_supported(dtype: DType) -> bool:
    """Whether tensors can have this dtype of NumPy's as it is."""
    return dtype in KINDS


def is_half(dtype: DType) -> bool:
    """Whether `dtype` is float16 or bfloat16."""
    return dtype in _HALVES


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


def at_least_float32(dtype: DType) -> DType:
    """The dtype in which values of `dtype` add up. In a half type, small steps are lost."""
    return float32 if is_half(dtype) else dtype


def doubled(dtype: DType) -> DType:
    """The type in which a long sum loses nothing: double precision, unless `dtype` is exact."""
    return {"f": float64, "c": complex128}.get(KINDS[dtype], dtype)


def for_sum(dtype: DType, terms: int) -> DType:
    """The type in which to add up this many `terms`, one after another."""
    if terms > _LONG_SUM:
        return doubled(dtype)
    return at_least_float32(dtype)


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
        return float32 if is_half(low) and is_half(high) else max(low, high, key=_item_size)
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
