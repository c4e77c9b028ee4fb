"""Numbers that depend on the batch size, recovered from their values at several batch sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

_DEGREE = 2  # A batch-by-batch matrix, flattened.
SAMPLES = _DEGREE + 2  # One more than a fit needs, to check it.


@dataclass(frozen=True)
class Polynomial:
    """A whole number that varies with the batch size. The constant term comes first."""

    coefficients: tuple[int, ...]


@dataclass(frozen=True)
class Power:
    """A real number `scale * batch ** exponent`, such as the factor of a mean."""

    scale: float
    exponent: float


Size: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Size, ...]

BATCH = Polynomial((0, 1))


def value_at(number: Any, batch: int) -> Any:
    """What `number`, which may depend on the batch size, is for this one."""
    if isinstance(number, Polynomial):
        return sum(term * batch**power for power, term in enumerate(number.coefficients))
    return number.scale * batch**number.exponent if isinstance(number, Power) else number


def fit(batches: Sequence[int], values: Sequence[float]) -> Polynomial | Power | None:
    """The rule by which `values` follow from `batches`, or None if there is no simple one."""
    if not all(map(math.isfinite, values)):
        return None
    polynomial = _polynomial(batches, values)
    if polynomial is None and all(isinstance(value, float) for value in values):
        return _power(batches, values)
    return polynomial


def _polynomial(batches: Sequence[int], values: Sequence[float]) -> Polynomial | None:
    """Newton's divided differences, multiplied out."""
    differences = list(map(Fraction, values))
    for order in range(1, len(batches)):
        for at in reversed(range(order, len(batches))):
            step = batches[at] - batches[at - order]
            differences[at] = (differences[at] - differences[at - 1]) / step
    terms: list[Fraction] = []
    for batch, difference in zip(reversed(batches), reversed(differences), strict=True):
        pairs = zip([difference, *terms], [*terms, Fraction()], strict=True)
        terms = [shifted - batch * term for shifted, term in pairs]
    while not terms[-1]:
        terms.pop()
    if len(terms) > _DEGREE + 1 or any(term.denominator != 1 for term in terms):
        return None
    return Polynomial(tuple(map(int, terms)))


def _power(batches: Sequence[int], values: Sequence[float]) -> Power | None:
    for exponent in (-2, -1, -0.5, 0.5, 1, 2):
        scales = [value / batch**exponent for batch, value in zip(batches, values, strict=True)]
        # A literal may already have been rounded to float32.
        if all(math.isclose(scale, scales[0], rel_tol=1e-6) for scale in scales):
            return Power(scales[0], exponent)
    return None
