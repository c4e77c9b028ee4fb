"""The type of a tensor: its shape and dtype."""

import math
import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn, SupportsIndex, TypeAlias

from ranvier.core.dtypes import NAMES, DType, DTypeLike, as_dtype
from ranvier.core.errors import AllocationError, DTypeError, ShapeError

Shape: TypeAlias = tuple[int, ...]

_MAX_BYTES = 1 << 62
_MAX_AXES = 64  # NumPy's limit.


class Spec:
    """A shape and a dtype, which stand in for a tensor wherever only its type is needed.

    Equal specs are one object, so comparing and hashing them costs nothing.

    >>> rv.Spec((2, 3), rv.float32)
    float32[2,3]
    """

    __slots__ = ("__weakref__", "dtype", "nbytes", "ndim", "shape", "size")

    shape: Shape
    dtype: DType
    ndim: int
    size: int
    nbytes: int

    def __new__(cls, shape: SupportsIndex | Iterable[SupportsIndex], dtype: DTypeLike) -> "Spec":
        try:
            return _interned[shape, dtype]  # type: ignore[index]
        except (KeyError, TypeError):
            return _intern(as_shape(shape), as_dtype(dtype))

    def with_shape(self, shape: Iterable[int]) -> "Spec":
        """This dtype with another shape."""
        return Spec(tuple(shape), self.dtype)

    def with_dtype(self, dtype: DTypeLike) -> "Spec":
        """This shape with another dtype."""
        return Spec(self.shape, dtype)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A Spec is immutable. Make another with rv.Spec(shape, dtype).")

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.shape, NAMES[self.dtype])

    def __repr__(self) -> str:
        return f"{NAMES[self.dtype]}[{','.join(map(str, self.shape))}]"


_interned: weakref.WeakValueDictionary[tuple[Shape, DType], Spec] = weakref.WeakValueDictionary()
_intern_lock = threading.RLock()


def as_shape(shape: SupportsIndex | Iterable[SupportsIndex]) -> Shape:
    """A tuple of sizes from an integer or a sequence of them."""
    try:
        is_single = not isinstance(shape, Iterable) or getattr(shape, "ndim", None) == 0
        given = (shape,) if is_single else shape
        sizes = tuple(map(operator.index, given))  # type: ignore[arg-type]
    except TypeError as error:
        raise DTypeError(f"A shape is a tuple of integers, not {shape!r}. {error}") from None
    if any(size < 0 for size in sizes):
        raise ShapeError(f"The shape {sizes} has a negative size.")
    return sizes


def _intern(shape: Shape, dtype: DType) -> Spec:
    if math.prod(filter(None, shape)) * dtype.itemsize > _MAX_BYTES:
        raise AllocationError(f"No machine can hold a {dtype} tensor of shape {shape}.")
    if len(shape) > _MAX_AXES:
        raise ShapeError(f"A tensor has at most {_MAX_AXES} axes, not {len(shape)}.")
    size = math.prod(shape)
    fields = {
        "shape": shape,
        "dtype": dtype,
        "ndim": len(shape),
        "size": size,
        "nbytes": size * dtype.itemsize,
    }
    spec = object.__new__(Spec)
    for name, value in fields.items():
        object.__setattr__(spec, name, value)
    with _intern_lock:
        return _interned.setdefault((shape, dtype), spec)
