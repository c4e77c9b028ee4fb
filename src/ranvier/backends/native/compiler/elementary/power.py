"""Powers and cube roots. A result that the format holds exactly comes out exactly."""

import math

from ranvier.backends.native.compiler.elementary import coefficients
from ranvier.backends.native.compiler.elementary.exponential import exp_parts
from ranvier.backends.native.compiler.elementary.floats import (
    FORMATS,
    clamp,
    decompose,
    polynomial,
    power_of_two,
    scale,
    times_sign,
    two_to,
)
from ranvier.backends.native.compiler.elementary.logarithm import long_log
from ranvier.backends.native.compiler.elementary.pairs import exact_product
from ranvier.backends.native.compiler.ir import Value, copysign, fma, rint, select
from ranvier.core.dtypes import float32

_CBRT_2 = 1.2599210498948732

# The binomial series of ((1 - d) ** (-1 / 3) - 1) / d.
_CORRECTION = (1 / 3, 2 / 9, 14 / 81, 35 / 243)


def pow_(x: Value, y: Value) -> Value:
    """`x ** y`, with the special cases of C99."""
    x, y = y.like(x), x.like(y)
    size = abs(x)
    # Any larger exponent is even, and overflows or underflows every base but 1.
    limit = two_to(FORMATS[x.dtype].fraction_bits + 12)
    exponent = long_log(size) * clamp(y, -limit, limit)
    near, n = exp_parts(exponent.high, exponent.low)
    result = scale(near.high, n)

    is_extreme = (size == 0) | (size == math.inf)
    result = select(is_extreme, select(y < 0, 1 / size, size), result)
    is_whole = rint(y) == y
    result = select(is_whole & (rint(y * 0.5) * 2 != y), times_sign(result, x), result)
    is_undefined = (x != x) | (y != y) | ((x < 0) & ~is_extreme & ~is_whole)
    return select((x == 1) | (y == 0), 1, select(is_undefined, math.nan, result))


def cbrt(x: Value) -> Value:
    """The real cube root: a guess of 15 bits, corrected by its exact residual."""
    size = abs(x)
    significand, n = decompose(size)
    third = rint(n * (1 / 3))
    left = fma(third, -3, n)
    guess = polynomial(significand - 1, coefficients.CBRT[float32])
    guess = guess * select(left == 0, 1, select(left > 0, x.like(_CBRT_2), 1 / _CBRT_2))
    cube, target = exact_product(guess, guess) * guess, significand * power_of_two(left)
    d = ((target - cube.high) - cube.low) / target
    root = fma(guess * d, polynomial(d, _CORRECTION[: x.dtype.itemsize // 2]), guess)
    return select((size > 0) & (size < math.inf), copysign(root * power_of_two(third), x), x)
