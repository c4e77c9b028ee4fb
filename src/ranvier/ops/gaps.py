"""Tensors in which NaN stands for a missing value."""

import math

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.dtypes import DTypeLike
from ranvier.core.operators import where
from ranvier.core.promotion import to_inexact, widened
from ranvier.core.tensor import Tensor
from ranvier.ops import reductions
from ranvier.ops.arguments import AxisLike
from ranvier.ops.data_types import finfo
from ranvier.ops.elementwise import imag, isnan, real


def nan_to_num(
    x: TensorLike,
    /,
    *,
    nan: TensorLike = 0.0,
    posinf: TensorLike | None = None,
    neginf: TensorLike | None = None,
) -> Tensor:
    """`x` with these numbers for NaN and the infinities, which default to its dtype's extremes.

    >>> rv.nan_to_num([1.0, rv.nan, rv.inf], posinf=9).tolist()
    [1.0, 0.0, 9.0]
    """
    x = to_tensor(x)
    if dtypes.is_complex(x.dtype):
        parts = (
            nan_to_num(part(x), nan=nan, posinf=posinf, neginf=neginf) for part in (real, imag)
        )
        return p.complex_(*parts)
    if not dtypes.is_floating(x.dtype):
        return x
    info, result = finfo(x.dtype), x
    for is_odd, number in (
        (isnan(x), nan),
        (x == math.inf, info.max if posinf is None else posinf),
        (x == -math.inf, info.min if neginf is None else neginf),
    ):
        result = where(is_odd, to_tensor(number, x.dtype), result)
    return result


def nansum(
    x: TensorLike,
    /,
    axis: AxisLike = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    """As `sum`, with 0 for each NaN.

    >>> rv.nansum([1.0, rv.nan, 2.0]).item()
    3.0
    """
    x = to_tensor(x)
    return reductions.sum(where(isnan(x), False, x), axis, dtype=dtype, keepdims=keepdims)


def nanmean(x: TensorLike, /, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    """The mean of the elements along `axis` that are not NaN, or NaN if there are none.

    >>> rv.nanmean([1.0, rv.nan, 2.0]).item()
    1.5
    """
    x = to_inexact(x)
    total = nansum(widened(x), axis, keepdims=keepdims)
    return p.cast(total / reductions.sum(~isnan(x), axis, keepdims=keepdims), x.dtype)
