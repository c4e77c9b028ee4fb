"""Logarithms, and the inverse hyperbolic functions, which are logarithms of algebraic ones."""

import math

from ranvier.backends.native.compiler.elementary import coefficients
from ranvier.backends.native.compiler.elementary.floats import (
    FORMATS,
    at_most,
    decompose,
    polynomial,
    power_of_two,
    unless_tiny,
    with_log_edges,
)
from ranvier.backends.native.compiler.elementary.pairs import (
    Pair,
    choose,
    exact_product,
    exact_sum,
    ordered_sum,
)
from ranvier.backends.native.compiler.ir import Value, copysign, fma, select


def log(x: Value) -> Value:
    """The natural logarithm."""
    return with_log_edges(_natural(x).rounded(), x, 0)


def log2(x: Value) -> Value:
    """The logarithm to base 2."""
    s, n = _parts(x)
    y = _series(s) * Pair.constant(coefficients.LOG2_E[x.dtype], x) + n
    return with_log_edges(y.high, x, 0)


def log10(x: Value) -> Value:
    """The logarithm to base 10."""
    y = _natural(x) * Pair.constant(coefficients.LOG10_E[x.dtype], x)
    return with_log_edges(y.rounded(), x, 0)


def log1p(x: Value) -> Value:
    """`log(1 + x)`."""
    return with_log_edges(copysign(log_of_pair(exact_sum(x, 1)), x), x, -1)


def asinh(x: Value) -> Value:
    """`log(x + sqrt(x * x + 1))`."""
    return unless_tiny(x, copysign(_log_with_root(abs(x), 1), x))


def acosh(x: Value) -> Value:
    """`log(x + sqrt(x * x - 1))`."""
    return select(x < 1, math.nan, _log_with_root(x, -1))


def atanh(x: Value) -> Value:
    """`log((1 + x) / (1 - x)) / 2`."""
    size = abs(x)
    y = log_of_pair(exact_sum(size, 1) / exact_sum(-size, 1)) * 0.5
    y = select(size < 1, y, select(size == 1, x.like(math.inf), math.nan))
    return unless_tiny(x, copysign(y, x))


def log_of_pair(x: Pair, doublings: Value | None = None) -> Value:
    """The logarithm of `x * 2 ** doublings`, for a positive, finite and normal `x`."""
    significand, n = decompose(x.high)
    factor = power_of_two(-at_most(n, FORMATS[n.dtype].bias - 1))
    f = exact_sum(significand - 1, x.low * factor)
    near = _series(f / (f.scaled(0.5) + 1))
    return _plus_doublings(near, n if doublings is None else n + doublings).rounded()


def long_log(x: Value) -> Pair:
    """The logarithm of a positive, finite `x`, with the dozen more bits that a power uses up."""
    s, n = _parts(x)
    square = s * s
    tail = square.high * polynomial(square.high, coefficients.LONG_LOG[x.dtype])
    inner = Pair.constant(coefficients.EIGHTIETH[x.dtype], x) + tail
    outer = Pair.constant(coefficients.TWELFTH[x.dtype], x) + square * inner
    return _plus_doublings(s + s * square * outer, n)


def _natural(x: Value) -> Pair:
    s, n = _parts(x)
    return _plus_doublings(_series(s), n)


def _parts(x: Value) -> tuple[Pair, Value]:
    """A small `s` and a whole number `n`, with `x == (2 + s) / (2 - s) * 2 ** n`."""
    significand, n = decompose(x)
    f = significand - 1
    return Pair.of(f) / ordered_sum(x.like(1), f * 0.5), n


def _series(s: Pair) -> Pair:
    """`log((2 + s) / (2 - s))`."""
    square = s.high * s.high
    tail = fma(s.high * square, polynomial(square, coefficients.LOG[square.dtype]), s.low)
    return ordered_sum(s.high, tail)


def _plus_doublings(near: Pair, n: Value) -> Pair:
    whole = Pair.constant(coefficients.LN_2[n.dtype], n) * n
    total = ordered_sum(whole.high, near.high)
    return Pair(total.high, total.low + (whole.low + near.low))


def _log_with_root(x: Value, addend: int) -> Value:
    """`log(x + sqrt(x * x + addend))`, which is `log(2 * x)` long before the square overflows."""
    is_large = x > 1 / FORMATS[x.dtype].tiny
    total = choose(is_large, Pair.of(x), (exact_product(x, x) + addend).sqrt() + x)
    return select(x < math.inf, log_of_pair(total, select(is_large, x.like(1), 0)), x)
