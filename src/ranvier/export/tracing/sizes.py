"""Numbers that depend on the sizes of dynamic axes, recovered from their values at several."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

_DEGREE = 2  # In any one axis: a batch-by-batch matrix, flattened.
SAMPLES = _DEGREE + 2  # Of each axis: one more than a fit needs, to check it.

#: A size for each dynamic axis, by name.
Point: TypeAlias = Mapping[str, int]
#: The names of the axes that are multiplied, in order.
Factors: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Polynomial:
    """A whole number that varies with the dynamic axes: a sum of multiples of their products."""

    terms: tuple[tuple[Factors, int], ...]

    @classmethod
    def of(cls, *axes: str) -> Polynomial:
        """The product of the sizes of these axes."""
        return cls(((tuple(sorted(axes)), 1),))

    @property
    def axes(self) -> set[str]:
        return {axis for factors, _ in self.terms for axis in factors}

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        pairs = itertools.product(self.terms, _terms(other))
        return _sum((tuple(sorted(ours + theirs)), a * b) for (ours, a), (theirs, b) in pairs)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True)
class Power:
    """A real number `scale * base ** exponent`, such as the factor of a mean."""

    scale: float
    base: Polynomial
    exponent: float


Size: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Size, ...]

BATCH = "batch"


def value_at(number: Any, point: Point) -> Any:
    """What `number`, which may depend on the dynamic axes, is at these sizes."""
    if isinstance(number, Polynomial):
        return sum(n * math.prod(point[axis] for axis in factors) for factors, n in number.terms)
    if isinstance(number, Power):
        return number.scale * value_at(number.base, point) ** number.exponent
    return number


def product(sizes: Iterable[Size]) -> Size:
    """The number of elements in a shape."""
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


class Grid:
    """The `points` at which to trace, from `SAMPLES` sizes of each axis.

    There is one for each product of up to three axes, such as `batch * length * length`.
    """

    def __init__(self, samples: Mapping[str, Sequence[int]]) -> None:
        self.axes = list(samples)
        self._products = [
            factors
            for degree in range(SAMPLES)
            for factors in itertools.combinations_with_replacement(samples, degree)
        ]
        self.points: list[Point] = [
            {axis: sizes[factors.count(axis)] for axis, sizes in samples.items()}
            for factors in self._products
        ]
        # Newton's basis, in which each is zero at all the points before its own.
        self._basis = [
            product(
                Polynomial.of(axis) + -size
                for axis, sizes in samples.items()
                for size in sizes[: factors.count(axis)]
            )
            for factors in self._products
        ]

    def fit(self, values: Sequence[float]) -> Size | Power | None:
        """The rule by which `values` follow from the points, or None if there is no simple one."""
        if not all(map(math.isfinite, values)):
            return None
        polynomial = self._polynomial(values)
        if polynomial is None and all(isinstance(value, float) for value in values):
            return self._power(values)
        return polynomial

    def _polynomial(self, values: Sequence[float]) -> Size | None:
        total: Size = 0
        for point, basis, value in zip(self.points, self._basis, values, strict=True):
            times, rest = divmod(int(value) - value_at(total, point), value_at(basis, point))
            if rest or value != int(value):
                return None
            total = total + basis * times
        degrees = [factors.count(axis) for factors, _ in _terms(total) for axis in factors]
        return total if max(degrees, default=0) <= _DEGREE else None

    def _power(self, values: Sequence[float]) -> Power | None:
        for factors, exponent in itertools.product(self._products[1:], (-2, -1, -0.5, 0.5, 1, 2)):
            unit = Power(1, Polynomial.of(*factors), exponent)
            scales = [x / value_at(unit, at) for at, x in zip(self.points, values, strict=True)]
            # A literal may already have been rounded to float32.
            if all(math.isclose(scale, scales[0], rel_tol=1e-6) for scale in scales):
                return Power(scales[0], unit.base, exponent)
        return None


def _terms(size: Size) -> Sequence[tuple[Factors, int]]:
    return size.terms if isinstance(size, Polynomial) else [((), size)]


def _sum(terms: Iterable[tuple[Factors, int]]) -> Size:
    totals: collections.Counter[Factors] = collections.Counter()
    for factors, multiple in terms:
        totals[factors] += multiple
    kept = sorted(term for term in totals.items() if term[1])
    return Polynomial(tuple(kept)) if any(factors for factors, _ in kept) else totals[()]
