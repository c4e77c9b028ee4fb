"""Converting between dtypes, and asking about them and about the namespace."""

import functools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ranvier.core import devices, dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, scalar_type, to_tensor
from ranvier.core.dtypes import DType, DTypeLike
from ranvier.core.errors import ArgumentError, DTypeError, unknown_name
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import placed

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class FloatInfo(NamedTuple):
    """The limits of a floating type."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    """The limits of an integer type."""

    bits: int
    max: int
    min: int
    dtype: DType


def astype(
    x: TensorLike, /, dtype: DTypeLike, *, copy: bool = True, device: str | None = None
) -> Tensor:
    """`x` as `dtype`. With `copy`, the result stays valid if `x` is donated.

    Floats are truncated on their way to integers; unlike in NumPy they saturate, and NaN gives 0.

    >>> rv.astype([1.9, -1.9, 1e9], rv.int8).tolist()
    [1, -1, 127]
    """
    dtype = dtypes.as_dtype(dtype)
    kind = scalar_type(x)
    tensor = to_tensor(x, dtypes.WIDEST[kind] if kind else None)
    result = placed(to_tensor(tensor, dtype), device)
    return result.__copy__() if copy and result is x else result


def bitcast(x: TensorLike, /, dtype: DTypeLike) -> Tensor:
    """The bits of `x` read as `dtype`, an integer or real type of the same width.

    >>> hex(rv.bitcast(1.0, rv.uint32))
    '0x3f800000'
    """
    x, dtype = to_tensor(x), dtypes.as_dtype(dtype)
    return x if x.dtype == dtype else p.bitcast(x, dtype=dtype)


def result_type(*arrays_and_dtypes: TensorLike | DTypeLike) -> DType:
    """The dtype of arithmetic on tensors, dtypes and Python scalars.

    Unlike in NumPy, an integer with a float gives that float.

    >>> rv.result_type(rv.int64, rv.float16, 1.0)
    dtype('float16')
    """
    if not arrays_and_dtypes:
        raise ArgumentError("result_type needs at least one tensor or dtype.")
    strong = [_dtype_of(value) for value in arrays_and_dtypes if not scalar_type(value)]
    common = functools.reduce(dtypes.promote, strong, dtypes.bool_)
    scalars = filter(None, map(scalar_type, arrays_and_dtypes))
    return functools.reduce(dtypes.promote_scalar, scalars, common)


def can_cast(from_: TensorLike | DTypeLike, to: DTypeLike, /) -> bool:
    """Whether arithmetic on `from_` and `to` gives `to`.

    >>> rv.can_cast(rv.uint8, rv.int16), rv.can_cast(rv.float64, rv.float32)
    (True, False)
    """
    source, target = _dtype_of(from_), dtypes.as_dtype(to)
    try:
        return dtypes.promote(source, target) == target
    except DTypeError:
        return False


def isdtype(dtype: DTypeLike, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "real floating", or a tuple of them.

    >>> rv.isdtype(rv.bfloat16, "real floating")
    True
    """
    dtype = dtypes.as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return dtype == dtypes.as_dtype(kind)
    if kind not in _KINDS:
        raise unknown_name("kind of dtype", kind, _KINDS)
    return dtypes.KINDS[dtype] in _KINDS[kind]


def finfo(type: TensorLike | DTypeLike, /) -> FloatInfo:
    """The limits of a floating dtype, or of the parts of a complex one, as Python numbers.

    >>> rv.finfo(rv.float16).max
    65504.0
    """
    dtype = dtypes.real_dtype(_dtype_of(type))
    dtypes.require("finfo", dtype, "fc")
    info: np.finfo[Any] = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo._make((info.bits, *limits, dtype))


def iinfo(type: TensorLike | DTypeLike, /) -> IntegerInfo:
    """The limits of an integer dtype.

    >>> rv.iinfo(rv.int8).min
    -128
    """
    dtype = _dtype_of(type)
    dtypes.require("iinfo", dtype, "iu")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def unsigned_like(dtype: DType) -> DType:
    """The unsigned integer type as wide as `dtype`."""
    return dtypes.as_dtype(f"u{dtype.itemsize}")


def _dtype_of(value: Any) -> DType:
    return dtypes.as_dtype(value if isinstance(value, type) else getattr(value, "dtype", value))


class NamespaceInfo:
    """What the array API standard lets a program ask about this namespace."""

    def capabilities(self) -> dict[str, bool | int]:
        """The optional features. Those whose shapes depend on the data work only un-jitted."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        """The device that runs operations on tensors that nobody has placed."""
        return devices.default_device()

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """The dtype that each kind of Python number gets, on every device."""
        return {
            "real floating": dtypes.float32,
            "complex floating": dtypes.complex64,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(
        self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes of `kind`, by name. It does not list the half types."""
        standard = [dtype for dtype in dtypes.ALL if not dtypes.is_half(dtype)]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}

    def devices(self) -> list[str]:
        """The host's devices, and those of the default backend."""
        current = devices.backend_of(devices.default_device()).devices()
        return list(dict.fromkeys([*current, "native", "numpy"]))


def __array_namespace_info__() -> NamespaceInfo:
    """The standard's inspection interface.

    >>> rv.__array_namespace_info__().default_dtypes()["real floating"]
    dtype('float32')
    """
    return NamespaceInfo()
