"""The gamma distribution, and the beta and Dirichlet distributions that are made of it.

All are drawn as float64 logarithms, which tiny parameters do not round to zero. A sample has a
derivative by its parameters: how it must move for its quantile to stay (Figurnov and others, 2018).
"""

import math
from typing import Any

from ranvier import transforms
from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, scalar_type, to_tensor
from ranvier.core.dtypes import DTypeLike
from ranvier.core.errors import ShapeError
from ranvier.core.operators import where
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor
from ranvier.ops import reductions
from ranvier.ops.creation import ShapeLike
from ranvier.ops.elementwise import isfinite, maximum
from ranvier.ops.padding import padded
from ranvier.ops.random import portable
from ranvier.ops.random.continuous import floating, normal, open_unit, sample_shape
from ranvier.ops.random.keys import split
from ranvier.ops.random.rejection import first_accepted
from ranvier.ops.special import digamma, polynomial

# Above this parameter, the derivative comes from an expansion and not from a long series.
_LARGE = 256


def gamma(
    key: TensorLike,
    a: TensorLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = dtypes.float32,
) -> Tensor:
    """Positive numbers with density in proportion to `x ** (a - 1) * exp(-x)`.

    Divide them by a rate, or multiply by a scale. Where a tensor `a` is not positive they are NaN.

    >>> print(f"{rv.random.gamma(rv.random.key(0), 3.0, (10_000,)).mean():.1f}")
    3.0
    """
    dtype, a = floating("gamma", dtype), _parameter("a", a)
    logs = _log_gamma(key, a, sample_shape(shape, a.shape))
    return p.cast(where(logs == math.inf, math.inf, _exp(logs)), dtype)


def beta(
    key: TensorLike,
    a: TensorLike,
    b: TensorLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = dtypes.float32,
) -> Tensor:
    """Numbers from 0 to 1 with density in proportion to `x ** (a - 1) * (1 - x) ** (b - 1)`.

    >>> print(f"{rv.random.beta(rv.random.key(0), 1.0, 3.0, (10_000,)).mean():.2f}")
    0.25
    """
    dtype, a, b = floating("beta", dtype), _parameter("a", a), _parameter("b", b)
    shape = sample_shape(shape, a.shape, b.shape)
    pairs = p.concatenate(*[p.broadcast_to(x, shape)[..., None] for x in (a, b)], axis=len(shape))
    return p.cast(_shares(_log_gamma(key, pairs, pairs.shape))[..., 0], dtype)


def dirichlet(
    key: TensorLike,
    alpha: TensorLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = dtypes.float32,
) -> Tensor:
    """Vectors `(*shape, n)` that add up to 1, for positive concentrations `alpha` of `(..., n)`.

    >>> rv.random.dirichlet(rv.random.key(0), [1.0, 2.0, 5.0], (4,)).shape
    (4, 3)
    """
    dtype, alpha = floating("dirichlet", dtype), _parameter("alpha", alpha)
    if not alpha.ndim:
        raise ShapeError("alpha needs a last axis, with a concentration for each part.")
    shape = (*sample_shape(shape, alpha.shape[:-1]), alpha.shape[-1])
    logs = _log_gamma(key, alpha, shape)
    return p.cast(_shares(logs) if logs.size else logs, dtype)


def _parameter(name: str, value: Any) -> Tensor:
    tensor = to_tensor(value, dtypes.float64)
    return (
        p.provided(value > 0, tensor, f"{name} must be above 0.") if scalar_type(value) else tensor
    )


def _exp(x: Tensor) -> Tensor:
    return where(x < portable.LEAST_EXPONENT, 0, portable.exp(x))


def _shares(logs: Tensor) -> Tensor:
    """The softmax of the last axis. Adding halves gives its sum one order on every backend."""
    total = parts = _exp(logs - reductions.max(p.stop_gradient(logs), -1, keepdims=True))
    while (size := total.shape[-1]) > 1:
        total = padded(total, ((0, 0),) * (total.ndim - 1) + ((0, size % 2),), 0)
        total = total[..., : (size + 1) // 2] + total[..., (size + 1) // 2 :]
    return parts / total


def _log_gamma(key: TensorLike, a: Tensor, shape: Shape) -> Tensor:
    a = p.broadcast_to(a, shape)
    is_valid = (a > 0) & isfinite(a)
    usable = where(is_valid, a, 1)
    logs = _moving_with(usable, _drawn(key, p.stop_gradient(usable)))
    return where(is_valid, logs, where(a > 0, a, math.nan))


def _drawn(key: TensorLike, a: Tensor) -> Tensor:
    """Marsaglia and Tsang (2000). Below 1, it draws for `a + 1` and scales by `u ** (1 / a)`."""
    d = where(a < 1, a + 1, a) - 1 / 3
    c = 1 / (3 * p.sqrt(d))

    def propose(key: Tensor) -> tuple[Tensor, Tensor]:
        first, second = split(key)
        z = normal(first, a.shape, dtypes.float64)
        root = 1 + c * z
        log_cube = 3 * portable.log(where(root > 0, root, 1))
        bound = z * z / 2 + d * (1 - root * root * root + log_cube)
        passes = portable.log(open_unit(second, a.shape, dtypes.float64)) < bound
        # For a huge `d` the bound is all rounding error, and under one in 1e10 would fail it.
        return log_cube, (root > 0) & (passes | (d > 1e9))

    rounds, boost = split(key)
    unit = open_unit(boost, a.shape, dtypes.float64)
    lowered = where(a < 1, maximum(portable.log(unit) / a, -1e308), 0)
    return portable.log(d) + first_accepted(rounds, propose, a.spec) + lowered


@transforms.custom_jvp
def _moving_with(a: Tensor, logs: Tensor) -> Tensor:
    return logs


@_moving_with.defjvp
def _(primals: tuple[Tensor, Tensor], tangents: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    a, logs = primals
    is_large = a > _LARGE
    small = _slope_by_series(where(is_large, 1, a), where(is_large, 0, logs))
    large = _slope_by_expansion(where(is_large, a, 1), where(is_large, logs, 0))
    return _moving_with(a, logs), tangents[0] * (where(is_large, large, small) / a)


def _slope_by_series(a: Tensor, logs: Tensor) -> Tensor:
    """`a` times the derivative of `logs`, from the series of the incomplete gamma function."""
    x, one = _exp(logs), p.filled(1, a.spec)

    def goes_on(carry: tuple[Tensor, ...]) -> Tensor:
        return reductions.any(carry[1] > 1e-17)

    def add_term(carry: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        n, term, factor, total = carry
        # Finished elements add zeros, so that none depends on how long the others take.
        term, factor = where(term > 1e-17, term * x / (a + n), 0), factor + 1 / (a + n)
        return n + 1, term, factor, total + term * factor

    first = digamma(a + 1) - logs
    start = to_tensor(1, dtypes.float64), one, first, first
    total: Tensor = transforms.while_loop(goes_on, add_term, start)[-1]
    return total


def _slope_by_expansion(a: Tensor, logs: Tensor) -> Tensor:
    """The same, as a series in `1 / a` of series in `u = x / a - 1`.

    The density must flow with the samples. So the first is `log(1 + u) / u`, and each later one is
    `(1 + u) / u` times the derivative of the one before, less its pole.
    """
    u, row = portable.exp(logs - portable.log(a)) - 1, [(-1) ** n / (n + 1) for n in range(24)]
    rows = [row]
    for _ in range(3):
        row = [(n + 2) * row[n + 2] + (n + 1) * row[n + 1] for n in range(len(row) - 2)]
        rows.append(row)
    total = polynomial(rows[-1][::-1], u)
    for row in reversed(rows[:-1]):
        total = total / a + polynomial(row[::-1], u)
    return total
