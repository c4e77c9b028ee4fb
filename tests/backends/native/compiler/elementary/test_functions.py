"""The elementary functions, through `rv.jit`."""

import functools
import math

import mpmath as mp
import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native.compiler.elementary import FUNCTIONS
from tests.backends.native.compiler.elementary.accuracy import RANGES, arguments, errors, in_float64

DTYPES = [np.float32, np.float64]

# In ULP, for float32 and float64. Every other function is within 1.
BOUNDS = {
    "exp": (2.5, 1),
    "sigmoid": (3.5, 1),
    "tanh": (2.6, 1),
    "log": (1.5, 1),
    "log1p": (2, 1),
    "erf": (3.6, 1.2),
    "erfc": (1.5, 1.5),
    "erfinv": (3.5, 3.5),
}

LENGTH = 4096  # Every call is padded to pieces of this length, so each function compiles once.


@functools.cache
def compiled(name):
    return rv.jit(getattr(rv, name), backend="native")


def run(name, *operands):
    pieces = [np.pad(x, (0, -x.size % LENGTH)).reshape(-1, LENGTH) for x in operands]
    results = [np.asarray(compiled(name)(*piece)) for piece in zip(*pieces, strict=True)]
    return np.concatenate(results)[: operands[0].size]


def assert_accurate(name, *operands):
    error = errors(name, run(name, *operands), *operands)
    bound = BOUNDS.get(name, (1, 1))[DTYPES.index(operands[0].dtype)]
    assert error.max() <= bound, [x[error.argmax()] for x in operands]


def test_every_function_is_measured():
    assert set(RANGES) == set(FUNCTIONS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", RANGES)
def test_error_over_the_whole_range(name, dtype):
    assert_accurate(name, *arguments(name, dtype, 10_000 if dtype == np.float32 else 100))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", RANGES)
def test_special_values_and_their_neighbours(name, dtype):
    info = np.finfo(dtype)
    edges = [info.smallest_subnormal, info.tiny, info.max]
    ends = [abs(math.log(x)) for x in edges] + [math.log(info.max) + math.log(2)]
    sizes = np.array([0, 0.5, 1, 2, 3, 2 / info.eps, np.inf, np.nan, *edges, *ends], dtype)
    with np.errstate(all="ignore"):
        sizes = np.concatenate([sizes, np.nextafter(sizes, 0), np.nextafter(sizes, np.inf)])
    values = np.concatenate([sizes, -sizes])
    grid = np.meshgrid(*[values] * (2 if name in ("atan2", "pow") else 1))
    operands = [x.ravel() for x in grid]
    assert_accurate(name, *operands)

    # What C99 fixes is the result at zeros and infinities, and that is exact.
    is_fixed = np.any([(x == 0) | np.isinf(x) for x in operands], axis=0)
    expected = in_float64(name, *operands)[is_fixed].astype(dtype)
    np.testing.assert_array_equal(run(name, *operands)[is_fixed], expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_that_are_exact_stay_so(dtype):
    info = np.finfo(dtype)

    def check(name, expected, *operands):
        results = run(name, *[np.array(x, float).astype(dtype) for x in operands])
        np.testing.assert_array_equal(results, np.array(expected, float).astype(dtype), name)

    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    check("log2", exponents, np.ldexp(1.0, exponents))
    check("pow", np.ldexp(1.0, exponents), np.full(exponents.size, 2), exponents)
    tens = range(10 if dtype == np.float32 else 22)
    check("log10", tens, [10**n for n in tens])
    roots = np.arange(-255, 256) * np.ldexp(1.0, np.arange(511) % 70 - 40)
    check("cbrt", roots, roots * roots * roots)
    check("pow", abs(roots), roots * roots, np.full(511, 0.5))
    whole = [(x, y, x**y) for x in range(-300, 300) for y in range(40)]
    x, y, power = zip(*[row for row in whole if abs(row[2]) < 2 / float(info.eps)], strict=True)
    check("pow", power, x, y)
    (x,) = arguments("cbrt", dtype, 1000)
    x = x[np.isfinite(x)]
    check("pow", x, x, np.ones(x.size))
    for name in ("log", "log2", "log10", "acos", "acosh"):
        check(name, [0], [1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_the_numbers_nearest_to_multiples_of_a_right_angle(name, dtype):
    assert_accurate(name, nearly_right_angles(dtype))


@functools.cache
def nearly_right_angles(dtype):
    """For many exponents, the significand that cancels most, from a continued fraction."""
    info, found = np.finfo(dtype), []
    with mp.workprec(1400):
        for exponent in [*range(-info.nmant, 40), *range(40, info.maxexp - info.nmant, 7), 797]:
            rest, before, best = mp.frac(mp.ldexp(2 / mp.pi, exponent)), 0, 1
            while (following := int(1 / rest) * best + before) < 2 / float(info.eps):
                rest, before, best = mp.frac(1 / rest), best, following
            found.append(math.ldexp(best, exponent))
    return np.array([x for x in found if x <= float(info.max)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "low"), [("tanh", -1), ("erf", -1), ("sigmoid", 0)])
def test_saturating_functions_never_pass_their_limits(name, low, dtype):
    results = run(name, np.linspace(-800, 800, 200_001, dtype=dtype))
    assert (results[0], results.min(), results.max(), results[-1]) == (low, low, 1, 1)


def test_float32_exp_gives_zero_in_place_of_every_subnormal_and_nothing_else():
    x = np.float32(-87.3365) - np.arange(2**21, dtype=np.float32)[::3] * np.float32(2**-17)
    is_subnormal = np.exp(x.astype(float)) < np.finfo(np.float32).tiny
    np.testing.assert_array_equal(run("exp", x) == 0, is_subnormal)
