"""Roots, exponentials, logarithms, and circular, hyperbolic and error functions.

Each works on every element. Integers and booleans give float32, where NumPy gives float64.
"""

import math

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike
from ranvier.core.operators import where
from ranvier.core.promotion import align, to_inexact, widened
from ranvier.core.tensor import Tensor
from ranvier.ops.data_types import finfo, unsigned_like
from ranvier.ops.elementwise import clip, imag, isfinite, isinf, real


def sqrt(x: TensorLike, /) -> Tensor:
    """The square root.

    >>> print(f"{rv.sqrt(2):.4g}")
    1.414
    """
    return p.sqrt(to_inexact(x))


def cbrt(x: TensorLike, /) -> Tensor:
    """The real cube root.

    >>> print(f"{rv.cbrt(-27):.4g}")
    -3
    """
    return p.cbrt(to_inexact(x))


def exp(x: TensorLike, /) -> Tensor:
    """The exponential.

    >>> print(f"{rv.exp(1):.4g}")
    2.718
    """
    return p.exp(to_inexact(x))


def expm1(x: TensorLike, /) -> Tensor:
    """`exp(x) - 1`, accurate near zero.

    >>> print(f"{rv.expm1(1e-10):.4g}")
    1e-10
    """
    x = to_inexact(x)
    if dtypes.is_complex(x.dtype):
        # Only the complex `exp` has the standard's results for zeros, infinities and NaN.
        return p.select(isfinite(x) & (x != 0), p.expm1(x), p.exp(x) - 1)
    return p.expm1(x)


def log(x: TensorLike, /) -> Tensor:
    """The natural logarithm.

    >>> print(f"{rv.log(2):.4g}")
    0.6931
    """
    return p.log(to_inexact(x))


def log1p(x: TensorLike, /) -> Tensor:
    """`log(1 + x)`, accurate near zero.

    >>> print(f"{rv.log1p(1e-10):.4g}")
    1e-10
    """
    return p.log1p(to_inexact(x))


def log2(x: TensorLike, /) -> Tensor:
    """The logarithm to base 2.

    >>> print(f"{rv.log2(8):.4g}")
    3
    """
    return p.log2(to_inexact(x))


def log10(x: TensorLike, /) -> Tensor:
    """The logarithm to base 10.

    >>> print(f"{rv.log10(100):.4g}")
    2
    """
    return p.log10(to_inexact(x))


def sin(x: TensorLike, /) -> Tensor:
    """The sine, of radians.

    >>> print(f"{rv.sin(0.5):.4g}")
    0.4794
    """
    return p.sin(to_inexact(x))


def cos(x: TensorLike, /) -> Tensor:
    """The cosine, of radians.

    >>> print(f"{rv.cos(0.5):.4g}")
    0.8776
    """
    return p.cos(to_inexact(x))


def tan(x: TensorLike, /) -> Tensor:
    """The tangent, of radians.

    >>> print(f"{rv.tan(0.5):.4g}")
    0.5463
    """
    return p.tan(to_inexact(x))


def asin(x: TensorLike, /) -> Tensor:
    """The inverse sine, in radians.

    >>> print(f"{rv.asin(0.5):.4g}")
    0.5236
    """
    return p.asin(to_inexact(x))


def acos(x: TensorLike, /) -> Tensor:
    """The inverse cosine, in radians.

    >>> print(f"{rv.acos(0.5):.4g}")
    1.047
    """
    return p.acos(to_inexact(x))


def atan(x: TensorLike, /) -> Tensor:
    """The inverse tangent, in radians.

    >>> print(f"{rv.atan(0.5):.4g}")
    0.4636
    """
    return p.atan(to_inexact(x))


def sinh(x: TensorLike, /) -> Tensor:
    """The hyperbolic sine.

    >>> print(f"{rv.sinh(0.5):.4g}")
    0.5211
    """
    return p.sinh(to_inexact(x))


def cosh(x: TensorLike, /) -> Tensor:
    """The hyperbolic cosine.

    >>> print(f"{rv.cosh(0.5):.4g}")
    1.128
    """
    return p.cosh(to_inexact(x))


def tanh(x: TensorLike, /) -> Tensor:
    """The hyperbolic tangent.

    >>> print(f"{rv.tanh(0.5):.4g}")
    0.4621
    """
    return p.tanh(to_inexact(x))


def asinh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic sine.

    >>> print(f"{rv.asinh(0.5):.4g}")
    0.4812
    """
    return p.asinh(to_inexact(x))


def acosh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic cosine.

    >>> print(f"{rv.acosh(2):.4g}")
    1.317
    """
    return p.acosh(to_inexact(x))


def atanh(x: TensorLike, /) -> Tensor:
    """The inverse hyperbolic tangent.

    >>> print(f"{rv.atanh(0.5):.4g}")
    0.5493
    """
    return p.atanh(to_inexact(x))


def sigmoid(x: TensorLike, /) -> Tensor:
    """`1 / (1 + exp(-x))`, without overflow.

    >>> print(f"{rv.sigmoid(0.5):.4g}")
    0.6225
    """
    return p.sigmoid(to_inexact(x))


def erf(x: TensorLike, /) -> Tensor:
    """The error function.

    >>> print(f"{rv.erf(0.5):.4g}")
    0.5205
    """
    return p.erf(to_inexact(x))


def erfc(x: TensorLike, /) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`.

    >>> print(f"{rv.erfc(5):.4g}")
    1.537e-12
    """
    return p.erfc(to_inexact(x))


def erfinv(x: TensorLike, /) -> Tensor:
    """The inverse of `erf`, from -1 to 1.

    >>> print(f"{rv.erfinv(0.5):.4g}")
    0.4769
    """
    return p.erfinv(to_inexact(x))


def rsqrt(x: TensorLike, /) -> Tensor:
    """`1 / sqrt(x)`.

    >>> rv.rsqrt([4, 16]).tolist()
    [0.5, 0.25]
    """
    x = to_inexact(x)
    return p.cast(1 / p.sqrt(widened(x)), x.dtype)


def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The angle of the point with height `x1` and width `x2`, from -π to π.

    >>> print(f"{rv.atan2(1, -1):.4g}")
    2.356
    """
    return p.atan2(*align(x1, x2, inexact=True))


def angle(z: TensorLike, /, deg: bool = False) -> Tensor:
    """The angle of each complex number from the positive reals, from -π to π, or in degrees.

    >>> print(f"{rv.angle(1 + 1j, deg=True):.4g}")
    45
    """
    z = to_inexact(z)
    wide = widened(z)
    radians = p.atan2(imag(wide), real(wide))
    return p.cast(radians * (180 / math.pi) if deg else radians, dtypes.real_dtype(z.dtype))


def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow. Its gradient at the origin is zero.

    >>> rv.hypot([3, 5], [4, 12]).tolist()
    [5.0, 13.0]
    """
    first, second = align(x1, x2, inexact=True)
    dtypes.require("hypot", first.dtype, "f")
    x, y = widened(first), widened(second)
    info = finfo(x.dtype)
    # Keeping only the exponent's bits gives a power of two, by which scaling is exact.
    larger = clip(p.max_(abs(x), abs(y)), info.smallest_normal, 1 / info.smallest_normal)
    exponent_bits = p.bitcast(p.filled(math.inf, x.spec), dtype=unsigned_like(x.dtype))
    scale = p.bitcast(p.bitcast(larger, dtype=exponent_bits.dtype) & exponent_bits, dtype=x.dtype)
    length = scale * guarded_sqrt((x / scale) ** 2 + (y / scale) ** 2)
    return p.cast(where(isinf(x) | isinf(y), math.inf, length), first.dtype)


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow.

    >>> print(f"{rv.logaddexp(1000, 1000):.2f}")
    1000.69
    """
    first, second = align(x1, x2, inexact=True)
    x, y = widened(first), widened(second)
    # Unlike `maximum` and `abs`, selecting keeps the second derivative right where x equals y.
    is_first = x > y
    high, low = p.select(is_first, x, y), p.select(is_first, y, x)
    gap = where(isinf(high) & (high == low), 0, low - high)
    return p.cast(high + p.log1p(p.exp(gap)), first.dtype)


def guarded_sqrt(x: Tensor) -> Tensor:
    """`sqrt`, whose gradient at zero is zero and not infinite."""
    is_zero = x == 0
    return where(is_zero, 0, p.sqrt(where(is_zero, 1, x)))
