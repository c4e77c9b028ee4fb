"""Averages and spreads. Integers give float32, and half types are computed in float32."""

import math
from typing import Any

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.errors import ShapeError
from ranvier.core.operators import apply, where
from ranvier.core.promotion import promote, to_inexact, widened
from ranvier.core.tensor import Tensor
from ranvier.ops import reductions
from ranvier.ops.arguments import AxisLike, as_axes
from ranvier.ops.elementwise import conj, real


def mean(x: TensorLike, /, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    """The mean along `axis`, or NaN if it is empty.

    >>> rv.mean([[1, 2], [3, 5]], axis=1).tolist()
    [1.5, 4.0]
    """
    x = to_inexact(x)
    total = reductions.sum(widened(x), axis, keepdims=keepdims)
    return p.cast(total / _count(x, axis), x.dtype)


def var(
    x: TensorLike, /, axis: AxisLike = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The variance along `axis`: squared deviations over `count - correction` (NumPy's `ddof`).

    >>> rv.var([1, 3, 5], correction=1).item()
    4.0
    """
    x = to_inexact(x)
    deviations = _deviations(x, axis)
    total = reductions.sum(real(deviations * conj(deviations)), axis, keepdims=keepdims)
    return p.cast(total / _freedom(_count(x, axis), correction), dtypes.real_dtype(x.dtype))


def std(
    x: TensorLike, /, axis: AxisLike = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The square root of `var`. Where all elements are equal, its gradient is zero.

    >>> rv.std([1, 3, 5], correction=1).item()
    2.0
    """
    x = to_inexact(x)
    axes = as_axes(axis, x.ndim)
    spread = reductions.length(_deviations(x, axes), axes, _freedom(_count(x, axes), correction))
    return reductions.restored(p.cast(spread, dtypes.real_dtype(x.dtype)), x, axes, keepdims)


def average(
    x: TensorLike,
    /,
    axis: AxisLike = None,
    weights: TensorLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted mean along `axis`. With `returned`, the pair of that and the weights' sum.

    `weights` has the shape of `x`, or the sizes of the axes named. Weights that add up to 0 give
    NaN or an infinity, where NumPy raises.

    >>> rv.average([1, 2, 4], weights=[2, 0, 2]).item()
    2.5
    """
    if weights is None:
        x = to_inexact(x)
        result = mean(x, axis, keepdims=keepdims)
        return (result, p.filled(_count(x, axis), result.spec)) if returned else result
    dtype = promote(x, weights, inexact=True)[0].dtype
    x, weights = (to_tensor(each, dtypes.promote(dtype, dtypes.float32)) for each in (x, weights))
    axes = as_axes(axis, x.ndim)
    if weights.shape != x.shape:
        if weights.shape != tuple(x.shape[a] for a in axes):
            raise ShapeError(
                f"Weights of shape {weights.shape} fit neither the shape {x.shape} nor its sizes "
                f"along axis={axis}. Give one for each element, or name the axis they lie along."
            )
        ordered = p.permute_to(weights, [axes.index(a) for a in sorted(axes)])
        weights = p.reshape_to(ordered, tuple(n if a in axes else 1 for a, n in enumerate(x.shape)))
    total = reductions.sum(weights, axes, keepdims=keepdims)
    result = p.cast(reductions.sum(x * weights, axes, keepdims=keepdims) / total, dtype)
    return (result, p.broadcast_to(p.cast(total, dtype), result.shape)) if returned else result


def cov(x: TensorLike, /, *, rowvar: bool = True, correction: float = 1.0) -> Tensor:
    """The covariance matrix of `(..., variables, observations)`, or the variance of a vector.

    With `rowvar=False` the variables are the columns. Unlike in NumPy, leading axes are a batch,
    and a matrix of one variable gives shape `(1, 1)`.

    >>> rv.cov([[1, 2, 3], [6, 4, 2]]).tolist()
    [[1.0, -2.0], [-2.0, 4.0]]
    """
    x = to_inexact(x)
    if not x.ndim:
        raise ShapeError("A covariance needs a vector or a matrix of observations, not a scalar.")
    if x.ndim == 1:
        return var(x, correction=correction)
    rows = widened(x if rowvar else x.mT)
    deviations = rows - mean(rows, -1, keepdims=True)
    products = deviations @ conj(deviations).mT
    return p.cast(products / _freedom(rows.shape[-1], correction), x.dtype)


def _deviations(x: Tensor, axis: AxisLike) -> Tensor:
    """`x` less its mean, in double precision, where no narrower type's sum or square overflows."""
    wide = p.cast(x, dtypes.doubled(x.dtype))
    return wide - mean(wide, axis, keepdims=True)


def _count(x: Tensor, axis: AxisLike) -> int:
    return math.prod(x.shape[a] for a in as_axes(axis, x.ndim))


def _freedom(count: int, correction: Tensor | float) -> Tensor | float:
    if isinstance(correction, Tensor):
        return apply(lambda left: where(left > 0, left, math.nan), count - 1.0 * correction)
    return float(count - correction) if count > correction else math.nan
