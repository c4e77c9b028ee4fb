"""Statistics of the sorted elements: the median, quantiles and the mode."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.errors import ShapeError, unknown_name
from ranvier.core.operators import where
from ranvier.core.promotion import to_inexact, widened
from ranvier.core.tensor import Tensor
from ranvier.ops import reductions
from ranvier.ops.arguments import AxisLike, as_axes
from ranvier.ops.elementwise import ceil, isfinite, isnan
from ranvier.ops.manipulation import concat
from ranvier.ops.sorting import sort


class Mode(NamedTuple):
    """The commonest element, and how often it occurs."""

    mode: Tensor
    count: Tensor  # type: ignore[assignment]


def _continuous(alpha: float, beta: float) -> Callable[[int, Tensor], Tensor]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _midpoint(place: Tensor) -> Tensor:
    return (p.floor(place) + ceil(place)) / 2


# Where among `n` sorted elements, counted from 0, the quantile `q` lies. The first nine are
# Hyndman and Fan's (1996).
_PLACES: dict[str, Callable[[int, Tensor], Tensor]] = {
    "inverted_cdf": lambda n, q: ceil(n * q - 1),
    "averaged_inverted_cdf": lambda n, q: _midpoint(n * q) - 0.5,
    "closest_observation": lambda n, q: p.round_(n * q) - 1,
    "interpolated_inverted_cdf": _continuous(0, 1),
    "hazen": _continuous(0.5, 0.5),
    "weibull": _continuous(0, 0),
    "linear": lambda n, q: (n - 1) * q,
    "median_unbiased": _continuous(1 / 3, 1 / 3),
    "normal_unbiased": _continuous(3 / 8, 3 / 8),
    "lower": lambda n, q: p.floor((n - 1) * q),
    "higher": lambda n, q: ceil((n - 1) * q),
    "midpoint": lambda n, q: _midpoint((n - 1) * q),
    "nearest": lambda n, q: p.round_((n - 1) * q),
}


def median(x: TensorLike, /, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    """The middle element along `axis`, or the mean of the middle two. NaN anywhere gives NaN.

    >>> rv.median([5, 1, 2, 100]).item()
    3.5
    """
    x = to_inexact(x)
    axes = as_axes(axis, x.ndim)
    ordered = _sorted_rows("median", x, axes)
    count = ordered.shape[-1]
    middle = ordered[..., count // 2]
    if count % 2 == 0:
        middle = p.cast(widened(ordered[..., count // 2 - 1]) / 2 + widened(middle) / 2, x.dtype)
    result = where(isnan(ordered[..., -1]), math.nan, middle)
    return reductions.restored(result, x, axes, keepdims)


def quantile(
    x: TensorLike,
    /,
    q: TensorLike,
    axis: AxisLike = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
) -> Tensor:
    """The value below which the share `q` of the elements along `axis` lie. NaN gives NaN.

    The axes of `q` come first in the result. `method` is any of NumPy's. Next to an infinite
    element the result is the limit, where NumPy gives NaN.

    >>> rv.quantile([4, 1, 3, 2, 5], [0.25, 0.625]).tolist()
    [2.0, 3.5]
    """
    x, q = to_inexact(x), _as_written(q)
    if method not in _PLACES:
        raise unknown_name("quantile method", method, _PLACES)
    axes = as_axes(axis, x.ndim)
    ordered = _sorted_rows("quantile", x, axes)
    ordered, last = p.move_axis(ordered, ordered.ndim - 1, 0), ordered.shape[-1] - 1
    is_valid = reductions.all((q >= 0) & (q <= 1))
    q = p.provided(is_valid, q, "Quantiles must lie between 0 and 1. Divide percentages by 100.")
    place = _PLACES[method](last + 1, q)
    place = where(place < 0, 0, where(place > last, last, place))
    below = p.floor(place)
    low, high = (
        p.cast(p.gather(ordered, p.cast(at, dtypes.int64)), dtypes.float64)
        for at in (below, where(below < last, below + 1, below))
    )
    share = p.reshape_to(place - below, q.shape + (1,) * (ordered.ndim - 1))
    result = where(isnan(ordered[-1]), math.nan, between(low, high, share))
    if keepdims:
        kept = [1 if a in axes else size for a, size in enumerate(x.shape)]
        result = p.reshape_to(result, (*q.shape, *kept))
    return p.cast(result, x.dtype)


def _as_written(q: TensorLike) -> Tensor:
    """`q` as float64, in which a float32 0.1 is 0.1 again. Its excess would move a rank."""
    wide = to_tensor(q, dtypes.float64)
    if getattr(q, "dtype", None) != dtypes.float32:
        return wide
    # XLA would multiply by a constant's reciprocal, which is not exact.
    scale = where(wide < 0.1, p.filled(1e8, wide.spec), 1e7)
    decimal = p.round_(wide * scale) / scale
    is_same = p.cast(decimal, dtypes.float32) == to_tensor(q)
    return wide + p.stop_gradient(where(is_same, decimal - wide, 0))


def between(low: Tensor, high: Tensor, share: Tensor) -> Tensor:
    """The point at `share` of the way from `low` to `high`, which is exact at both ends."""
    is_plain = isfinite(high - low)
    gap = where(is_plain, high - low, 0)
    plain = where(share < 0.5, low + share * gap, high - (1 - share) * gap)
    parts = [
        where(is_plain | (weight == 0), 0, end) * weight
        for end, weight in ((low, 1 - share), (high, share))
    ]
    return where(is_plain, plain, parts[0] + parts[1])


def mode(x: TensorLike, /, axis: AxisLike = 0, *, keepdims: bool = False) -> Mode:
    """The commonest element along `axis`, or the least of several, and its count.

    As in SciPy, the default axis is 0, NaN counts as one value, and an empty axis gives NaN and 0.

    >>> [part.item() for part in rv.mode([3, 1, 3, 1, 2])]
    [1, 2]
    """
    x = to_tensor(x)
    axes = as_axes(axis, x.ndim)
    if 0 in [x.shape[a] for a in axes]:
        nothing = reductions.sum(to_inexact(x), axes, keepdims=keepdims)
        return Mode(nothing + math.nan, p.cast(nothing, dtypes.int64))
    ordered = _sorted_rows("mode", x, axes)
    last = ordered.ndim - 1
    earlier = concat([ordered[..., :1], ordered[..., :-1]], last)
    places = p.iota(spec=ordered.spec.with_dtype(dtypes.int64), axis=last)
    starts = where((ordered == earlier) | isnan(earlier), 0, places)
    runs = places + 1 - reductions.cumulative_max(starts, last)
    longest = reductions.argmax(runs, last, keepdims=True)
    found = (p.take_along(each, longest, last)[..., 0] for each in (ordered, runs))
    return Mode(*[reductions.restored(each, x, axes, keepdims) for each in found])


def _sorted_rows(name: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`x` with `axes` merged into its last one, and sorted along that."""
    dtypes.require(name, x.dtype, "biuf")
    count = math.prod(x.shape[a] for a in axes)
    if not count:
        raise ShapeError(f"There is no {name} along an empty axis of shape {x.shape}.")
    kept = [a for a in range(x.ndim) if a not in axes]
    return sort(p.reshape_to(p.permute_to(x, [*kept, *axes]), (*[x.shape[a] for a in kept], count)))
