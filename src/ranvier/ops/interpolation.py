"""Linear interpolation in a table."""

import math

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.arguments import finite
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.errors import ArgumentError, ShapeError
from ranvier.core.operators import where
from ranvier.core.promotion import promote
from ranvier.core.tensor import Tensor
from ranvier.ops import reductions
from ranvier.ops.elementwise import clip, isnan
from ranvier.ops.manipulation import concat
from ranvier.ops.ranks import between
from ranvier.ops.sorting import argsort, searchsorted


def interp(
    x: TensorLike,
    xp: TensorLike,
    fp: TensorLike,
    left: TensorLike | None = None,
    right: TensorLike | None = None,
    period: float | None = None,
) -> Tensor:
    """At each `x`, the height of the straight lines through the points of the vectors `xp`, `fp`.

    Beyond the ends it is `left` and `right`, or else the first and last of `fp`. With a `period`,
    the axis is a circle. Without one `xp` must not decrease, which unlike in NumPy is checked.

    >>> rv.interp([0.5, 1.5, 9], [0, 1, 2], [0, 10, 30]).tolist()
    [5.0, 20.0, 30.0]
    """
    dtype = promote(x, xp, fp, inexact=True)[0].dtype
    dtypes.require("The x or xp of interp", promote(x, xp)[0].dtype, "biuf")
    if dtypes.real_dtype(dtype) != dtypes.float64:
        x, xp = _as_compared(x, xp), _as_compared(xp, x)
    wide = dtypes.promote(dtype, dtypes.float64)
    x, xp, fp = to_tensor(x, dtypes.float64), to_tensor(xp, dtypes.float64), to_tensor(fp, wide)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(
            f"interp takes xp and fp as vectors of one length, at least 1, not shapes {xp.shape} "
            f"and {fp.shape}. For several tables, use rv.vmap."
        )
    if period is not None:
        if not (period := abs(finite("period", period))):
            raise ArgumentError("The period must not be 0.")
        x, xp, left, right = x % period, xp % period, None, None
        order = argsort(xp)
        xp, fp = xp[order], fp[order]
        xp, fp = concat([xp[-1:] - period, xp, xp[:1] + period]), concat([fp[-1:], fp, fp[:1]])
    message = "The xp of interp must not decrease or hold NaN. Order xp and fp by rv.argsort(xp)."
    xp = p.provided(reductions.all(xp[1:] >= xp[:-1]), xp, message)

    is_before, is_after = x < xp[0], x > xp[-1]
    after = clip(searchsorted(xp, x, side="right"), min(1, xp.size - 1), xp.size - 1)
    before = clip(after - 1, 0)
    start, stop = p.gather(xp, before), p.gather(xp, after)
    is_still = is_before | is_after | (start == stop)
    share = where(is_still, 1, (where(is_still, 0, x) - start) / where(is_still, 1, stop - start))
    inside = between(p.gather(fp, before), p.gather(fp, after), share)
    first, last = (
        fp[i] if end is None else to_tensor(end, wide) for i, end in [(0, left), (-1, right)]
    )
    outside = where(is_before, first, where(is_after, last, inside))
    return p.cast(where(isnan(x), math.nan, outside), dtype)


def _as_compared(value: TensorLike, other: TensorLike) -> TensorLike:
    """Python's numbers are rounded as a floating `other` was, so that 0.1 meets its knot.

    Nothing else is: float32 cannot tell apart times in seconds that integers or Python hold.
    """
    if hasattr(value, "dtype") or not hasattr(other, "dtype"):
        return value
    dtype = to_tensor(other).dtype
    return to_tensor(value, dtype) if dtypes.is_floating(dtype) else value
