"""The layout of floating-point numbers, and small steps that every function takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ranvier.backends.native.compiler.ir import Operand, Value, bitcast, fma, rint, select
from ranvier.core import dtypes
from ranvier.core.dtypes import DType


class Format(NamedTuple):
    """An IEEE 754 binary format."""

    dtype: DType
    unsigned: DType
    fraction_bits: int
    bias: int

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, and leaves it in the lowest bits."""
        return float(3 << (self.fraction_bits - 1))

    @property
    def tiny(self) -> float:
        """The square of a number below this vanishes beside 1."""
        return two_to(-(self.fraction_bits // 2 + 2))

    def bits(self, value: float) -> int:
        """The encoding of `value`."""
        return int(np.array(value, self.dtype).view(self.unsigned))


FORMATS = {
    dtypes.float32: Format(dtypes.float32, dtypes.uint32, 23, 127),
    dtypes.float64: Format(dtypes.float64, dtypes.uint64, 52, 1023),
}


def two_to(exponent: int) -> float:
    """`2 ** exponent`, without the host's `pow`."""
    return math.ldexp(1, exponent)


def bits_of(x: Value) -> Value:
    """The encoding of `x`, as an unsigned integer."""
    return bitcast(x, FORMATS[x.dtype].unsigned)


def is_sign_set(x: Value) -> Value:
    """Whether `x` is negative or -0."""
    return bits_of(x) >= FORMATS[x.dtype].bits(-0.0)


def times_sign(y: Value, x: Value) -> Value:
    """`y`, negated where `x` is negative or -0."""
    return bitcast(bits_of(y) ^ (bits_of(x) & FORMATS[x.dtype].bits(-0.0)), y.dtype)


def at_least(x: Value, low: Operand) -> Value:
    """The greater, in one instruction. An `x` that is NaN stays so."""
    return select(x < low, low, x)


def at_most(x: Value, high: Operand) -> Value:
    """The lesser, in one instruction. An `x` that is NaN stays so."""
    return select(x > high, high, x)


def clamp(x: Value, low: float, high: float) -> Value:
    """`x` brought between `low` and `high`. NaN stays NaN."""
    return at_most(at_least(x, low), high)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def power_of_two(n: Value) -> Value:
    """`2 ** n`, for a whole number `n` that makes it a normal number."""
    form = FORMATS[n.dtype]
    return bitcast(bits_of(n + (form.rounder + form.bias)) << form.fraction_bits, n.dtype)


def scale(x: Value, n: Value) -> Value:
    """`x * 2 ** n`. Two steps reach the subnormals and infinity, which one factor cannot."""
    half = rint(n * 0.5)
    return x * power_of_two(half) * power_of_two(n - half)


def decompose(x: Value) -> tuple[Value, Value]:
    """`m` between `sqrt(1 / 2)` and `sqrt(2)`, and `n`, with `x == m * 2 ** n`, for `x > 0`."""
    form = FORMATS[x.dtype]
    is_subnormal = x < two_to(1 - form.bias)
    whole = two_to(form.fraction_bits)
    least = form.bits(math.sqrt(0.5))
    # The offset carries into the exponent exactly when the significand reaches sqrt(2).
    bits = bits_of(select(is_subnormal, x * whole, x)) + (form.bits(1) - least)
    significand = bitcast((bits & (int(whole) - 1)) + least, x.dtype)
    n = bitcast((bits >> form.fraction_bits) | form.bits(whole), x.dtype) - (whole + form.bias)
    return significand, select(is_subnormal, n - form.fraction_bits, n)


def unless_tiny(x: Value, y: Value) -> Value:
    """`y`, the value of a function `x + O(x ** 3)`, or `x` where that is all that is left of it."""
    return select(abs(x) < FORMATS[x.dtype].tiny, x, y)


def with_log_edges(y: Value, x: Value, pole: float) -> Value:
    """`y`, a logarithm of `x - pole`, with its values at and below the pole, infinity and NaN."""
    y = select(x < math.inf, y, x)
    return select(x < pole, math.nan, select(x == pole, -math.inf, y))
