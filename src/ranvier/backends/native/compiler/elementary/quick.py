"""The float32 functions that training spends its time in.

Each gives up an ULP or two for fewer instructions. None branches, and none makes a subnormal on
its way to a normal result, since those cost a hundred cycles on some CPUs.
"""

import math

from ranvier.backends.native.compiler.elementary import coefficients
from ranvier.backends.native.compiler.elementary.floats import (
    FORMATS,
    at_most,
    bits_of,
    clamp,
    polynomial,
    two_to,
    with_log_edges,
)
from ranvier.backends.native.compiler.ir import Value, bitcast, cast, copysign, fma, select
from ranvier.core.dtypes import float32, int32

_FORMAT = FORMATS[float32]
_SHIFT = _FORMAT.fraction_bits
_LN_2, _LN_2_REST = coefficients.LN_2[float32]
_LOG2_E = coefficients.LOG2_E[float32][0]

# The least and greatest arguments whose exponentials are normal numbers.
_EXP_LOW, _EXP_HIGH = -87.33654022216797, 88.72283172607422


def exp(x: Value) -> Value:
    """`e ** x`, but zero in place of a subnormal."""
    significand, exponent = _exp_parts(x, 0)
    y = bitcast(bits_of(significand) + exponent, float32)
    return select(x <= _EXP_HIGH, select(x < _EXP_LOW, 0, y), x + math.inf)


def sigmoid(x: Value) -> Value:
    """`e ** x / (e ** x + 1)`, with both sides scaled so that only the quotient can underflow."""
    significand, exponent = _exp_parts(clamp(x, -110, 20), _FORMAT.bias + 64)
    growth = significand * bitcast(exponent, float32)
    return growth / (growth + two_to(64))


def tanh(x: Value) -> Value:
    """`h / (h + 1)` for `h = expm1(2 * x) / 2`, in which nothing cancels."""
    size = at_most(abs(x), 10)
    n, exponent = _nearest_multiple(size, 2 * _LOG2_E, _FORMAT.bias)
    r = fma(n, -_LN_2 / 2, size)  # The result flattens faster than this constant's error grows.
    near = fma(r * polynomial(r, coefficients.QUICK_TANH[float32]), r, r)
    factor = bitcast(exponent, float32)
    h = fma(factor, near, fma(factor, 0.5, -0.5))
    return copysign(h / (h + 1), x)


def log(x: Value) -> Value:
    """The natural logarithm."""
    is_subnormal = x < two_to(1 - _FORMAT.bias)
    bits = bitcast(select(is_subnormal, x * two_to(_SHIFT), x), int32)
    shift = _shift_toward_one(bits)
    f = bitcast(bits + shift, float32) - 1
    y = _log_from_parts(f, select(is_subnormal, shift + (_SHIFT << _SHIFT), shift))
    return with_log_edges(y, x, 0)


def log1p(x: Value) -> Value:
    """`log(1 + x)`. The rounded sum only chooses a power of two, which scales its terms apart."""
    shift = _shift_toward_one(bitcast(x + 1, int32))
    scaled = bitcast(bitcast(x, int32) + shift, float32)
    four_times_factor = bitcast(shift + _FORMAT.bits(4), float32)  # The factor may be subnormal.
    f = scaled - fma(four_times_factor, -0.25, 1)
    return with_log_edges(_log_from_parts(f, shift), x, -1)


def erf(x: Value) -> Value:
    """`w / (w + 1)` for `w = erf(x) / erfc(x)`, which needs less accuracy the larger it gets.

    `w + 1` grows too fast for a short polynomial, but its fourth root does not.
    """
    size = at_most(abs(x), 5)
    u = fma(size, polynomial(size, coefficients.QUICK_ERF[float32]), size)
    odds = fma(u * polynomial(u, (3 / 8, 1 / 16, 1 / 256)), u, u)  # (1 + u / 4) ** 4 - 1
    return copysign(odds / (odds + 1), x)


def _nearest_multiple(x: Value, factor: float, bias: int) -> tuple[Value, Value]:
    """The whole number `n` nearest to `x * factor`, and `n + bias` in an exponent's bits."""
    rounder = _FORMAT.rounder + bias
    rounded = fma(x, factor, rounder)
    return rounded - rounder, bits_of(rounded) << _SHIFT


def _exp_parts(x: Value, bias: int) -> tuple[Value, Value]:
    """`e ** x / 2 ** n`, which is near 1, and `n + bias` in an exponent's bits."""
    n, exponent = _nearest_multiple(x, _LOG2_E, bias)
    r = fma(n, -_LN_2_REST, fma(n, -_LN_2, x))
    return polynomial(r, (1, *coefficients.QUICK_EXP[float32])), exponent


def _shift_toward_one(bits: Value) -> Value:
    """What to add to the exponent's bits for a number between `sqrt(1 / 2)` and `sqrt(2)`."""
    return (_FORMAT.bits(math.sqrt(2)) - bits) & -(1 << _SHIFT)


def _log_from_parts(f: Value, shift: Value) -> Value:
    near = fma(f * polynomial(f, coefficients.QUICK_LOG[float32]), f, f)
    return fma(cast(shift, float32), -_LN_2 * two_to(-_SHIFT), near)
