"""The Poisson distribution."""

from ranvier import transforms
from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.dtypes import DTypeLike
from ranvier.core.operators import where
from ranvier.core.tensor import Tensor
from ranvier.ops import reductions
from ranvier.ops.creation import ShapeLike
from ranvier.ops.data_types import iinfo
from ranvier.ops.elementwise import maximum
from ranvier.ops.random import portable
from ranvier.ops.random.continuous import open_unit, sample_shape
from ranvier.ops.random.keys import split
from ranvier.ops.random.rejection import first_accepted
from ranvier.ops.special import HALF_LOG_TWO_PI, polynomial, stirling_remainder

# The least mean for which the method of rejection holds.
_LARGE = 10


def poisson(
    key: TensorLike,
    lam: TensorLike,
    shape: ShapeLike | None = None,
    dtype: DTypeLike = dtypes.int64,
) -> Tensor:
    """Counts of events that happen `lam` times on average.

    A mean that is negative, NaN, or within ten standard deviations of the limit of `dtype` is an
    error.

    >>> print(f"{rv.random.poisson(rv.random.key(0), 4.0, (10_000,)).mean():.1f}")
    4.0
    """
    dtype, lam = dtypes.as_dtype(dtype), p.stop_gradient(to_tensor(lam, dtypes.float64))
    dtypes.require("random.poisson", dtype, "iu")
    is_valid = (lam >= 0) & (lam + 10 * p.sqrt(lam) <= float(iinfo(dtype).max))
    message = f"The mean lam must be 0 or more, and small enough for its counts to fit {dtype}."
    # A device may report the error only after the loops, which must therefore end.
    lam = p.provided(reductions.all(is_valid), where(is_valid, lam, 0), message)
    lam = p.broadcast_to(lam, sample_shape(shape, lam.shape))
    is_large, (first, second) = lam >= _LARGE, split(key)
    small = _by_inversion(first, where(is_large, 0, lam))
    return p.cast(where(is_large, _by_rejection(second, lam, is_large), small), dtype)


def _by_inversion(key: Tensor, lam: Tensor) -> Tensor:
    """How many of the probabilities of 0, 1, 2 and so on fit into a uniform number."""

    def is_short(carry: tuple[Tensor, ...]) -> Tensor:
        _, chance, rest = carry
        return (rest > chance) & (chance > 1e-18)  # Rounding may leave a rest that nothing fills.

    def count_one(carry: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        count, chance, rest = carry
        after = count + 1, chance * lam / (count + 1), rest - chance
        goes_on = is_short(carry)
        return tuple(where(goes_on, new, old) for new, old in zip(after, carry, strict=True))

    start = p.filled(0, lam.spec), portable.exp(-lam), open_unit(key, lam.shape, dtypes.float64)
    last = transforms.while_loop(lambda carry: reductions.any(is_short(carry)), count_one, start)
    count: Tensor = last[0]
    return count


def _by_rejection(key: Tensor, lam: Tensor, is_wanted: Tensor) -> Tensor:
    """Hörmann's transformed rejection (1993), with the constants of his algorithm PTRS."""
    lam = maximum(lam, _LARGE)
    b = 0.931 + 2.53 * p.sqrt(lam)
    a = -0.059 + 0.02483 * b
    height = 1.1239 + 1.1328 / (b - 3.4)

    def propose(key: Tensor) -> tuple[Tensor, Tensor]:
        u, v = (open_unit(each, lam.shape, dtypes.float64) for each in split(key))
        u = u - 0.5
        margin = 0.5 - abs(u)
        count = p.floor((2 * a / margin + b) * u + lam + 0.43)
        level = portable.log(v * height / (a / (margin * margin) + b))
        passes = (count >= 0) & (level <= _log_chance(maximum(count, 0), lam))
        return count, passes | ~is_wanted

    return first_accepted(key, propose, lam.spec)


def _log_chance(count: Tensor, lam: Tensor) -> Tensor:
    """The logarithm of a count's probability, in a form in which large terms do not cancel."""
    m = count + 1
    s, log_ratio = (m - lam) / (m + lam), portable.log(m / lam)
    series = s * (m - lam + 2 * m * s * s * polynomial([1 / 7, 1 / 5, 1 / 3], s * s))
    deviance = where(abs(s) < 0.01, series, m * log_ratio + lam - m)
    scale = (log_ratio - portable.log(lam)) / 2 - HALF_LOG_TWO_PI
    return where(count == 0, -lam, scale - deviance - stirling_remainder(m, terms=6))
