"""Arithmetic on unrounded sums of two floats, which have nearly twice the precision of one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ranvier.backends.native.compiler.ir import Operand, Value, fma, select, sqrt


@dataclass(frozen=True, eq=False)
class Pair:
    """The number `high + low`, where `low` is no more than a few rounding errors of `high`.

    Operators take another pair, a value, or a Python number that the dtype holds exactly.
    """

    high: Value
    low: Value

    @classmethod
    def of(cls, x: Value) -> Pair:
        """`x` itself."""
        return cls(x, x.like(0))

    @classmethod
    def constant(cls, parts: Sequence[float], like: Value) -> Pair:
        """The sum of the first two of `parts`, with the type of `like`."""
        return cls(like.like(parts[0]), like.like(parts[1]))

    def rounded(self) -> Value:
        """The nearest float."""
        return self.high + self.low

    def scaled(self, factor: Operand) -> Pair:
        """The product with a power of two, which needs no rounding."""
        return Pair(self.high * factor, self.low * factor)

    def sqrt(self) -> Pair:
        """The square root."""
        root = sqrt(self.high)
        correction = (fma(-root, root, self.high) + self.low) / (root + root)
        return Pair(root, select(root == 0, 0, correction))

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def __add__(self, other: Pair | Operand) -> Pair:
        if isinstance(other, Pair):
            total, lows = exact_sum(self.high, other.high), self.low + other.low
        else:
            total, lows = exact_sum(self.high, other), self.low
        # The high parts may have cancelled, and left the low ones as large.
        return ordered_sum(total.high, total.low + lows)

    def __sub__(self, other: Pair | Operand) -> Pair:
        return self + -other

    def __mul__(self, other: Pair | Operand) -> Pair:
        high = other.high if isinstance(other, Pair) else other
        product = exact_product(self.high, high)
        low = fma(self.low, high, product.low)
        return Pair(
            product.high, fma(self.high, other.low, low) if isinstance(other, Pair) else low
        )

    def __truediv__(self, other: Pair) -> Pair:
        quotient = self.high / other.high
        left = fma(-quotient, other.low, fma(-quotient, other.high, self.high) + self.low)
        return Pair(quotient, left / other.high)


def exact_sum(a: Value, b: Operand) -> Pair:
    """`a + b` and its rounding error (Knuth)."""
    total = a + b
    from_b = total - a
    return Pair(total, (a - (total - from_b)) + (b - from_b))


def ordered_sum(larger: Value, smaller: Value) -> Pair:
    """`exact_sum` in half the steps (Dekker), if `larger` is zero or no smaller in size."""
    total = larger + smaller
    return Pair(total, smaller - (total - larger))


def exact_product(a: Value, b: Operand) -> Pair:
    """`a * b` and its rounding error."""
    product = a * b
    return Pair(product, fma(a, b, -product))


def choose(condition: Value, if_true: Pair, if_false: Pair) -> Pair:
    """`select` for pairs."""
    return Pair(
        select(condition, if_true.high, if_false.high), select(condition, if_true.low, if_false.low)
    )
