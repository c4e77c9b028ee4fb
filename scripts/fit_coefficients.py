"""Derive the polynomials and constants of the native backend's elementary functions.

    python scripts/fit_coefficients.py \\
        > src/ranvier/backends/native/compiler/elementary/coefficients.py

Each polynomial is the shortest that meets its tolerance. Its coefficients are rounded one at a
time, and the rest fitted again, so that they make up for each other's rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.prec = 300

POINTS = 400
F32, F64 = np.float32, np.float64


class Problem(NamedTuple):
    """Approximate `target` on `[low, high]`, where an error counts `weight` times.

    `tolerances` are for the weighted error, in units of half the format's epsilon.
    """

    formula: str
    target: Callable
    weight: Callable
    low: float
    high: float
    tolerances: dict


def both(tolerance):
    return {F32: tolerance, F64: tolerance}


def atanh_ratio(z):
    """log((2 + s) / (2 - s)) / s, where z = s * s."""
    return 2 * mp.atanh(mp.sqrt(z) / 2) / mp.sqrt(z)


def erfc_factor(t):
    a = 3 * (1 + t) / (1 - t)
    return (1 + 2 * a) * mp.exp(a * a) * mp.erfc(a)


def erfinv_ratio(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def of_root(function):
    return lambda z: function(mp.sqrt(z))


def relative(formula, target, low, high, tolerances):
    return Problem(formula, target, lambda x: 1 / target(x), low, high, tolerances)


def erfinv_tail(centre, high, dtype):
    return relative(
        f"erfinv(x) / x = P(sqrt(w) - {centre}), for w >= 4",
        lambda v: erfinv_ratio((v + centre) ** 2),
        2 - centre,
        high - centre,
        {dtype: 0.4},
    )


HALF_LN_2 = 0.3467
LOG_RANGE = 0.1178  # (2 * (sqrt(2) - 1) / (sqrt(2) + 1)) ** 2
QUARTER_TURN = 0.8**2  # A little over pi / 4, since the nearest quadrant is only estimated.

PROBLEMS = {
    "QUICK_EXP": Problem(
        "exp(r) = 1 + r P(r)",
        lambda r: mp.expm1(r) / r,
        lambda r: r / mp.exp(r),
        *(-HALF_LN_2, HALF_LN_2, {F32: 2}),
    ),
    "QUICK_TANH": Problem(
        "expm1(2 r) / 2 = r + r^2 P(r)",
        lambda r: (mp.expm1(2 * r) / 2 - r) / r**2,
        lambda r: r**2 / (mp.expm1(2 * r) / 2),
        *(-HALF_LN_2 / 2, HALF_LN_2 / 2, {F32: 0.5}),
    ),
    "QUICK_LOG": Problem(
        "log(1 + f) = f + f^2 P(f)",
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / mp.log1p(f),
        *(-0.2929, 0.4143, {F32: 1}),
    ),
    "QUICK_ERF": Problem(
        "1 / erfc(a) = (1 + (a + a P(a)) / 4)^4",
        lambda a: 4 * (mp.erfc(a) ** -0.25 - 1) / a - 1,
        lambda a: a * mp.erfc(a) ** 1.25 / mp.erf(a),
        *(0, 3.92, {F32: 0.5}),
    ),
    "EXP": Problem(
        "exp(r) = 1 + r + r^2 / 2 + r^3 P(r)",
        lambda r: (mp.expm1(r) - r - r**2 / 2) / r**3,
        lambda r: r**3 / mp.expm1(r),
        *(-HALF_LN_2, HALF_LN_2, both(0.05)),
    ),
    "LOG": Problem(
        "log((2 + s) / (2 - s)) = s + s^3 P(s^2)",
        lambda z: (atanh_ratio(z) - 1) / z,
        lambda z: z,
        *(0, LOG_RANGE, both(0.05)),
    ),
    "LONG_LOG": Problem(
        "log((2 + s) / (2 - s)) = s + s^3 / 12 + s^5 / 80 + s^7 P(s^2)",
        lambda z: (atanh_ratio(z) - 1 - z / 12 - z**2 / 80) / z**3,
        lambda z: z**3,
        *(0, LOG_RANGE, {F32: 0.05 / 104, F64: 0.05 / 745}),
    ),
    "CBRT": relative(
        "cbrt(1 + f) = P(f), roughly", lambda f: mp.cbrt(1 + f), -0.2929, 0.4143, {F32: 400}
    ),
    "SIN": Problem(
        "sin(r) = r + r^3 P(r^2)",
        of_root(lambda r: (mp.sin(r) - r) / r**3),
        of_root(lambda r: r**3 / mp.sin(r)),
        *(0, QUARTER_TURN, both(0.1)),
    ),
    "COS": Problem(
        "cos(r) = 1 - r^2 / 2 + r^4 P(r^2)",
        of_root(lambda r: (mp.cos(r) - 1 + r**2 / 2) / r**4),
        of_root(lambda r: r**4 / mp.cos(r)),
        *(0, QUARTER_TURN, both(0.1)),
    ),
    "ATAN": Problem(
        "atan(t) = t + t^3 P(t^2)",
        of_root(lambda t: (mp.atan(t) - t) / t**3),
        of_root(lambda t: t**3 / mp.atan(t)),
        *(0, 0.4143**2, both(0.1)),
    ),
    "ERF": Problem(
        "erf(x) = x + x P(x^2)",
        of_root(lambda x: mp.erf(x) / x - 1),
        of_root(lambda x: x / mp.erf(x)),
        *(0, 0.25, both(0.1)),
    ),
    "ERFC": Problem(
        "(1 + 2 a) exp(a^2) erfc(a) = 1 + P((a - 3) / (a + 3))",
        lambda t: erfc_factor(t) - 1,
        lambda t: 1 / erfc_factor(t),
        *(-0.7143, 0.8065, both(0.1)),
    ),
    "ERFINV": relative(
        "erfinv(x) / x = P(w - 2), for w = -log(1 - x^2) < 4",
        lambda v: erfinv_ratio(v + 2),
        *(-2, 2, both(0.4)),
    ),
    "ERFINV_TAIL_32": erfinv_tail(3, 4, F32),
    "ERFINV_TAIL_64": erfinv_tail(4, 6.01, F64),
}

CONSTANTS = {
    "LN_2": (mp.log(2), 2),
    "LOG2_E": (1 / mp.log(2), 2),
    "LOG10_E": (1 / mp.log(10), 2),
    "TWELFTH": (mp.mpf(1) / 12, 2),
    "EIGHTIETH": (mp.mpf(1) / 80, 2),
    "HALF_PI": (mp.pi / 2, 3),
}


class Fit:
    """A problem sampled at Chebyshev points."""

    def __init__(self, problem):
        middle, radius = (problem.high + problem.low) / 2, (problem.high - problem.low) / 2
        self.points = [middle + radius * mp.cospi((i + 0.5) / POINTS) for i in range(POINTS)]
        self.targets = [problem.target(x) for x in self.points]
        self.weights = np.array([float(abs(problem.weight(x))) for x in self.points])

    def errors(self, coefficients):
        pairs = zip(self.points, self.targets, strict=True)
        exact = [target - mp.polyval(coefficients[::-1], x) for x, target in pairs]
        return np.array(exact, float) * self.weights

    def improve(self, coefficients, fixed):
        """Lower the worst error by Lawson's reweighting, keeping the first `fixed` coefficients.

        Only the correction is found in float64, so repeating this reaches any precision.
        """
        powers = np.vander(np.array(self.points, float), len(coefficients), increasing=True)
        basis, triangle = np.linalg.qr(powers[:, fixed:] * self.weights[:, None])
        errors, emphasis = self.errors(coefficients), np.ones(POINTS)
        for _ in range(100):
            weighted = basis.T * emphasis
            step = np.linalg.solve(weighted @ basis, weighted @ errors)
            emphasis *= np.abs(errors - basis @ step)
            emphasis = emphasis / emphasis.max() + 1e-9
        changes = [0] * fixed + list(np.linalg.solve(triangle, step))
        return [mp.mpf(old) + change for old, change in zip(coefficients, changes, strict=True)]

    def shortest(self, dtype, tolerance):
        """The coefficients from the constant term up, and their error in the tolerance's units."""
        unit = float(np.finfo(dtype).eps) / 2
        coefficients = []
        while not coefficients or np.abs(self.errors(coefficients)).max() > tolerance * unit:
            coefficients = self.improve([*coefficients, 0], 0)
        for index in range(len(coefficients)):
            coefficients = self.improve(coefficients, index)
            coefficients[index] = float(dtype(float(coefficients[index])))
        return [float(c) for c in coefficients], np.abs(self.errors(coefficients)).max() / unit


def split(value, count, dtype):
    """`count` numbers of `dtype`, each the nearest to what those before it leave of `value`."""
    parts = []
    for _ in range(count):
        parts.append(float(dtype(float(value - mp.fsum(parts)))))
    return parts


def two_over_pi(words=22, scale=200):
    with mp.workprec(53 * words + 64):
        bits = int(mp.ldexp(2 / mp.pi, 53 * words))
    digits = [(bits >> 53 * (words - 1 - i)) % 2**53 for i in range(words)]
    return [float(mp.ldexp(digit, scale - 53 * (i + 1))) for i, digit in enumerate(digits)]


def rows(values, indent):
    texts = [f"{value!r}," for value in values]
    return "\n".join(indent + " ".join(texts[i : i + 3]) for i in range(0, len(texts), 3))


def print_table(name, entries):
    print(f"{name}: Table = {{")
    for dtype, (values, remark) in entries.items():
        print(f"    {dtype.__name__}: ({remark}\n{rows(values, ' ' * 8)}\n    ),")
    print("}")


def main():
    print('"""Polynomials and constants, written by scripts/fit_coefficients.py. Do not edit.\n')
    print("Polynomials start with the constant term. An error is relative, and counted in halves")
    print('of the format\'s epsilon. A constant is the sum of its parts.\n"""\n')
    print("from typing import TypeAlias\n")
    print("from ranvier.core.dtypes import DType, float32, float64\n")
    print("Table: TypeAlias = dict[DType, tuple[float, ...]]\n\n# fmt: off")
    for name, problem in PROBLEMS.items():
        fit, entries = Fit(problem), {}
        for dtype, tolerance in problem.tolerances.items():
            coefficients, error = fit.shortest(dtype, tolerance)
            entries[dtype] = coefficients, f"  # Error {error:.2g}."
        print(f"\n# {problem.formula}")
        print_table(name, entries)
    for name, (value, count) in CONSTANTS.items():
        print()
        print_table(name, {dtype: (split(value, count, dtype), "") for dtype in (F32, F64)})
    print("\n# 2^200 * 2 / pi, 53 bits at a time.")
    print(f"TWO_OVER_PI = (\n{rows(two_over_pi(), ' ' * 4)}\n)")


if __name__ == "__main__":
    main()
