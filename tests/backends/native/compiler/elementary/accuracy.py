"""Measuring the error of the elementary functions, for the tests and for the table in the docs."""

import mpmath as mp
import numpy as np
from scipy import special

# For each function, the intervals in which its approximations and their joins lie.
RANGES = {
    "exp": [(-1, 1), (-104, 89), (-746, 710)],
    "expm1": [(-1, 1), (-40, 89), (700, 710)],
    "sigmoid": [(-4, 4), (-105, 40), (-746, -700)],
    "tanh": [(-1, 1), (-20, 20)],
    "sinh": [(-1, 1), (-90, 90), (700, 711)],
    "cosh": [(-1, 1), (-90, 90), (700, 711)],
    "log": [(0.5, 2), (0, 100)],
    "log1p": [(-1, 1), (-1e-6, 1e-6), (0, 100)],
    "log2": [(0.5, 2), (0, 100)],
    "log10": [(0.5, 2), (0, 100)],
    "asinh": [(-1, 1), (-100, 100)],
    "acosh": [(1, 1.001), (1, 10)],
    "atanh": [(-1, 1), (0.999, 1)],
    "sin": [(-7, 7), (-3e5, 3e5), (0, 2e12)],
    "cos": [(-7, 7), (-3e5, 3e5), (0, 2e12)],
    "tan": [(-7, 7), (-3e5, 3e5), (0, 2e12)],
    "asin": [(-1, 1), (0.999, 1)],
    "acos": [(-1, 1), (0.999, 1)],
    "atan": [(-1, 1), (-10, 10)],
    "atan2": [(-1, 1), (-1e-39, 1e-39), (-1e-309, 1e-309)],
    "erf": [(-1, 1), (-7, 7)],
    "erfc": [(-1, 1), (-7, 11), (0, 28)],
    "erfinv": [(-1, 1), (0.98, 1)],
    "cbrt": [(-10, 10)],
    "pow": [(0, 4), (0, 30)],
}

_SCIPY = {
    "sigmoid": special.expit,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": lambda x: np.copysign(special.erfinv(x), x),
}
_MPMATH = {
    "sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
    "log2": lambda x: mp.log(x, 2),
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "pow": mp.power,
}


def in_float64(name, *operands):
    """What NumPy or SciPy computes in float64."""
    with np.errstate(all="ignore"):
        return (_SCIPY.get(name) or getattr(np, name))(*[x.astype(np.float64) for x in operands])


def arguments(name, dtype, count, seed=0):
    """`count` operands from each of: all bit patterns, sizes around 1, near 1, and each range."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)

    def draw():
        small = rng.choice([-1, 1], count) * np.exp2(rng.uniform(-info.nmant - 4, 0, count))
        inside = [rng.uniform(low, high, count) for low, high in RANGES[name]]
        ordinary = np.concatenate([small, 1 / small, 1 + small, *inside]).astype(dtype)
        return np.concatenate([np.frombuffer(rng.bytes(count * info.bits // 8), dtype), ordinary])

    if name not in ("atan2", "pow"):
        return [draw()]
    x, y = draw(), draw()
    if name == "pow":
        # Also pair each base with an exponent that spreads the results over the whole range.
        with np.errstate(all="ignore"):
            powers = rng.uniform(info.minexp - info.nmant, info.maxexp, x.size)
            spread = (powers / np.log2(np.abs(x))).astype(dtype)
            return [np.tile(x, 2), np.concatenate([y, np.where(x < 0, np.rint(spread), spread)])]
    return [x, y]


def errors(name, results, *operands):
    """The error of each result in ULP: against float64 for float32, and mpmath for float64.

    It is infinite where only one side is NaN, or they differ in sign.
    """
    info, reference = np.finfo(results.dtype), in_float64(name, *operands)
    with np.errstate(all="ignore"):
        if name == "exp" and results.dtype == np.float32:
            reference = np.where(reference < info.smallest_normal, 0, reference)
        rounded = reference.astype(results.dtype)
        ulp = np.ldexp(1.0, np.frexp(np.maximum(abs(reference), info.tiny))[1] - info.nmant - 1)
        error = np.abs(results - reference) / ulp
    error[np.isnan(error) | (np.signbit(results) != np.signbit(reference))] = np.inf
    error[(np.isinf(results) & (results == rounded)) | (np.isnan(results) & np.isnan(rounded))] = 0
    if results.dtype == np.float64:
        function = _MPMATH.get(name) or getattr(mp, name)
        # SciPy flushes some subnormal results, so ask mpmath wherever either side is not zero.
        is_number = np.isfinite(error) & np.isfinite(results) & ((results != 0) | (reference != 0))
        is_number &= np.isfinite(operands).all(axis=0) & (np.array(operands) != 0).all(axis=0)
        if name in ("erf", "erfc", "tanh", "sigmoid", "expm1", "exp"):
            is_number &= np.abs(operands[0]) < 1000  # Further out they are flat, and mpmath slow.
        with mp.workprec(100):
            for i in np.flatnonzero(is_number):
                exact = function(*[mp.mpf(x[i]) for x in operands])
                error[i] = abs(mp.mpf(results[i]) - exact) / ulp[i]
    return error
