"""Elementwise functions that have no operator: rounding, signs, tests and logic."""

import builtins
import math
from collections.abc import Callable

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, scalar_type, to_tensor
from ranvier.core.operators import apply, where
from ranvier.core.promotion import align, promote, to_inexact, widened
from ranvier.core.tensor import Tensor
from ranvier.ops.data_types import unsigned_like


def square(x: TensorLike, /) -> Tensor:
    """`x * x`.

    >>> rv.square([2, -3]).tolist()
    [4, 9]
    """
    x = to_tensor(x)
    return x * x


def reciprocal(x: TensorLike, /) -> Tensor:
    """`1 / x`. Unlike in NumPy, integers give floats.

    >>> rv.reciprocal([2, 4]).tolist()
    [0.5, 0.25]
    """
    return 1 / to_inexact(x)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The greater of each pair, or NaN if either is. Equal values share the gradient.

    >>> rv.maximum([1, 5], 3).tolist()
    [3, 5]
    """
    return p.max_(*align(x1, x2))


def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The lesser of each pair, or NaN if either is. Equal values share the gradient.

    >>> rv.minimum([1, 5], 3).tolist()
    [1, 3]
    """
    return p.min_(*align(x1, x2))


def clip(x: TensorLike, /, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """`x` kept between `min` and `max`, either of which may be None.

    The result has the dtype of `x`, unless `x` holds integers and a bound is a float.

    >>> rv.clip([-5, 0, 5], -1, 2).tolist()
    [-1, 0, 2]
    """
    result = x = to_tensor(x)
    least, greatest = (limit.real for limit in dtypes.limits(x.dtype))
    if min is not None and not (type(min) is int and min <= least):
        result = maximum(result, _fitting(min, x, maximum, least))
    if max is not None and not (type(max) is int and max >= greatest):
        result = minimum(result, _fitting(max, x, minimum, builtins.min(greatest, 2**63 - 1)))
    if result.dtype == x.dtype or dtypes.is_inexact(x.dtype):
        return p.cast(result, x.dtype)
    if dtypes.is_inexact(result.dtype):
        return result
    # Wider integer bounds may lie outside what `x` can hold, and converting would wrap.
    return p.cast(minimum(maximum(result, least), greatest), x.dtype)


def _fitting(
    bound: TensorLike, x: Tensor, inner: Callable[..., Tensor], limit: float
) -> TensorLike:
    """`bound`, or `limit` in place of a traced Python integer that lies beyond what `x` holds."""
    if isinstance(bound, Tensor) and scalar_type(bound) is int and dtypes.is_integer(x.dtype):
        return apply(inner, bound, limit)
    return bound


def floor(x: TensorLike, /) -> Tensor:
    """Each element rounded down. The dtype stays.

    >>> rv.floor([1.5, -1.5]).tolist()
    [1.0, -2.0]
    """
    x = to_tensor(x)
    return p.floor(x) if dtypes.is_inexact(x.dtype) else x


def ceil(x: TensorLike, /) -> Tensor:
    """Each element rounded up. The dtype stays.

    >>> rv.ceil([1.5, -1.5]).tolist()
    [2.0, -1.0]
    """
    x = to_tensor(x)
    return -p.floor(-x) if dtypes.is_inexact(x.dtype) else x


def trunc(x: TensorLike, /) -> Tensor:
    """Each element rounded toward zero. The dtype stays.

    >>> rv.trunc([1.5, -1.5]).tolist()
    [1.0, -1.0]
    """
    x = to_tensor(x)
    return p.select(x < 0, ceil(x), floor(x)) if dtypes.is_inexact(x.dtype) else x


def round(x: TensorLike, /) -> Tensor:
    """Each element rounded to the nearest whole number, and halves to the even one.

    >>> rv.round([0.5, 1.5, 2.6]).tolist()
    [0.0, 2.0, 3.0]
    """
    x = to_tensor(x)
    if dtypes.is_complex(x.dtype):
        return p.complex_(p.round_(real(x)), p.round_(imag(x)))
    return p.round_(x) if dtypes.is_floating(x.dtype) else x


def sign(x: TensorLike, /) -> Tensor:
    """-1, 0 or 1, and NaN for NaN. For a complex number it is `x / abs(x)`.

    >>> rv.sign([-2.5, 0.0, 7.0]).tolist()
    [-1.0, 0.0, 1.0]
    """
    x = to_tensor(x)
    dtypes.require("sign", x.dtype, "iufc")
    if dtypes.is_complex(x.dtype):
        size = where(x == 0, 1, abs(x))
        return where(x == 0, 0, p.complex_(real(x) / size, imag(x) / size))
    signs = p.cast(x > 0, x.dtype) - p.cast(x < 0, x.dtype)
    return where(isnan(x), math.nan, signs) if dtypes.is_floating(x.dtype) else signs


def signbit(x: TensorLike, /) -> Tensor:
    """Whether the sign bit is set, as it is for -0.0.

    >>> rv.signbit([-0.0, 0.0, -1.0]).tolist()
    [True, False, True]
    """
    x = to_tensor(x)
    if dtypes.is_floating(x.dtype):
        x = p.bitcast(x, dtype=dtypes.as_dtype(f"i{x.dtype.itemsize}"))
    return x < 0


def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`.

    >>> rv.copysign([1.0, -2.0], -0.0).tolist()
    [-1.0, -2.0]
    """
    x, y = align(x1, x2, inexact=True)
    return p.select(signbit(x) ^ signbit(y), -x, x)


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`. It has no gradient.

    >>> rv.nextafter(1.0, 2.0).item() == 1 + rv.finfo(rv.float32).eps
    True
    """
    x, y = (p.stop_gradient(value) for value in align(x1, x2, inexact=True))
    dtypes.require("nextafter", x.dtype, "f")
    source, target = (p.bitcast(value, dtype=unsigned_like(x.dtype)) for value in (x, y))
    sign_bit = 1 << (8 * x.dtype.itemsize - 1)
    # Floats of one sign are ordered as their bits are. Bits also serve where subnormals flush.
    is_outward = ((source ^ target) < sign_bit) & (target > source)
    moved = p.select(is_outward, source + 1, source - 1)
    moved = p.select(source << 1 == 0, (target & sign_bit) | 1, moved)
    has_arrived = (source == target) | ((source | target) << 1 == 0)
    result = p.bitcast(p.select(has_arrived, target, moved), dtype=x.dtype)
    return where(isnan(x) | isnan(y), math.nan, result)


def real(x: TensorLike, /) -> Tensor:
    """The real part.

    >>> rv.real([1 + 2j]).tolist()
    [1.0]
    """
    return p.real_part(to_tensor(x))


def imag(x: TensorLike, /) -> Tensor:
    """The imaginary part, which for a real tensor is zeros.

    >>> rv.imag([1 + 2j]).tolist()
    [2.0]
    """
    x = to_tensor(x)
    return p.imag(x) if dtypes.is_complex(x.dtype) else p.filled(0, x.spec)


def conj(x: TensorLike, /) -> Tensor:
    """The complex conjugate.

    >>> rv.conj([1 + 2j]).tolist()
    [(1-2j)]
    """
    return p.conjugate(to_tensor(x))


def isnan(x: TensorLike, /) -> Tensor:
    """Whether each element is NaN, or has a part that is.

    >>> rv.isnan([1.0, rv.nan, rv.inf]).tolist()
    [False, True, False]
    """
    x = to_tensor(x)
    return x != x


def isinf(x: TensorLike, /) -> Tensor:
    """Whether each element is infinite, or has a part that is.

    >>> rv.isinf([1.0, rv.nan, -rv.inf]).tolist()
    [False, False, True]
    """
    x = to_inexact(x)
    return isinf(real(x)) | isinf(imag(x)) if dtypes.is_complex(x.dtype) else abs(x) == math.inf


def isfinite(x: TensorLike, /) -> Tensor:
    """Whether each element is neither infinite nor NaN.

    >>> rv.isfinite([1.0, rv.nan, rv.inf]).tolist()
    [True, False, False]
    """
    x = to_inexact(x)
    if dtypes.is_complex(x.dtype):
        return isfinite(real(x)) & isfinite(imag(x))
    return abs(x) < math.inf


def isclose(
    a: TensorLike,
    b: TensorLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself.

    >>> rv.isclose([1.0, 1.1], 1.000001).tolist()
    [True, False]
    """
    x, y = map(widened, promote(a, b))
    if not dtypes.is_inexact(x.dtype):
        x, y = p.cast(x, dtypes.float64), p.cast(y, dtypes.float64)
    close = ((abs(x - y) <= atol + rtol * abs(y)) & isfinite(y)) | (x == y)
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def logical_not(x: TensorLike, /) -> Tensor:
    """Whether each element is false or zero.

    >>> rv.logical_not([True, False]).tolist()
    [False, True]
    """
    return ~to_tensor(x, dtypes.bool_)


def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether both are true or nonzero.

    >>> rv.logical_and([True, False], True).tolist()
    [True, False]
    """
    return to_tensor(x1, dtypes.bool_) & to_tensor(x2, dtypes.bool_)


def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether either is true or nonzero.

    >>> rv.logical_or([True, False], False).tolist()
    [True, False]
    """
    return to_tensor(x1, dtypes.bool_) | to_tensor(x2, dtypes.bool_)


def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Whether exactly one is true or nonzero.

    >>> rv.logical_xor([True, False], True).tolist()
    [False, True]
    """
    return to_tensor(x1, dtypes.bool_) ^ to_tensor(x2, dtypes.bool_)
