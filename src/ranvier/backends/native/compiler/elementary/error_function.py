"""The error function, its complement and its inverse."""

import math

from ranvier.backends.native.compiler.elementary import coefficients
from ranvier.backends.native.compiler.elementary.exponential import exp_parts
from ranvier.backends.native.compiler.elementary.floats import at_most, polynomial, scale
from ranvier.backends.native.compiler.elementary.logarithm import log_of_pair
from ranvier.backends.native.compiler.elementary.pairs import exact_product, exact_sum, ordered_sum
from ranvier.backends.native.compiler.ir import Value, copysign, fma, select, sqrt
from ranvier.core.dtypes import float32, float64

_SERIES_END = 0.5

# The polynomial for the tail of erfinv, and the point that it is centred on.
_TAILS = {
    float32: (coefficients.ERFINV_TAIL_32[float32], 3),
    float64: (coefficients.ERFINV_TAIL_64[float64], 4),
}


def erf(x: Value) -> Value:
    """The error function."""
    size = abs(x)
    near = fma(x, _series(x), x)
    return select(size < _SERIES_END, near, copysign(1 - _tail(at_most(size, 6)), x))


def erfc(x: Value) -> Value:
    """`1 - erf(x)`, with full precision where that is small."""
    size = abs(x)
    head = ordered_sum(x.like(1), -x)
    near = head.high + fma(-x, _series(x), head.low)
    tail = _tail(at_most(size, 28))
    return select(size < _SERIES_END, near, select(x < 0, 2 - tail, tail))


def erfinv(x: Value) -> Value:
    """The inverse of `erf`. Divided by `x`, it is smooth in `-log(1 - x * x)` (Giles)."""
    size = abs(x)
    w = -log_of_pair(exact_product(x, -x) + 1)
    tail, centre = _TAILS[x.dtype]
    middle = polynomial(w - 2, coefficients.ERFINV[x.dtype])
    ratio = select(w < 4, middle, polynomial(sqrt(w) - centre, tail))
    return x * select(size < 1, ratio, select(size == 1, x.like(math.inf), math.nan))


def _series(x: Value) -> Value:
    """`erf(x) / x - 1` for a small `x`."""
    return polynomial(x * x, coefficients.ERF[x.dtype])


def _tail(a: Value) -> Value:
    """`erfc(a)` from 0.5 to 28, as `e ** -(a * a) / (1 + 2 * a)` times a factor near 1."""
    square = exact_product(a, -a)
    near, n = exp_parts(square.high, square.low)
    excess = polynomial((a - 3) / (a + 3), coefficients.ERFC[a.dtype])
    return scale((near * ordered_sum(a.like(1), excess) / exact_sum(a + a, 1)).rounded(), n)
