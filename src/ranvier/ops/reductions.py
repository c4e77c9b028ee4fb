"""Reductions and running totals.

`axis` is an axis, several, or None for all. With `keepdims` the reduced axes stay, with size 1.
"""

import builtins
import math

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.arguments import whole_number
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.dtypes import DTypeLike
from ranvier.core.errors import ShapeError
from ranvier.core.operators import where
from ranvier.core.promotion import promote, to_inexact, widened
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import AxisLike, as_axes, as_axis, only_axis
from ranvier.ops.elementwise import isclose, isfinite
from ranvier.ops.manipulation import concat
from ranvier.ops.padding import padded
from ranvier.ops.transcendental import guarded_sqrt


def sum(
    x: TensorLike,
    /,
    axis: AxisLike = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    """The sum along `axis`. Booleans and narrow integers are added as 64-bit integers.

    >>> rv.sum([[1, 2], [3, 4]], axis=0).tolist()
    [4, 6]
    """
    return _reduced(summable(x, dtype), "add", axis, keepdims)


def prod(
    x: TensorLike,
    /,
    axis: AxisLike = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> Tensor:
    """The product along `axis`. Booleans and narrow integers are multiplied as 64-bit integers.

    >>> rv.prod([2, 3, 4]).item()
    24
    """
    return _reduced(summable(x, dtype), "mul", axis, keepdims)


def max(x: TensorLike, /, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    """The greatest element along `axis`, or NaN if there is one. Equals share the gradient.

    >>> rv.max([[1, 5], [3, 2]], axis=1).tolist()
    [5, 3]
    """
    return _reduced(_nonempty("max", x, axis), "max", axis, keepdims)


def min(x: TensorLike, /, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    """The least element along `axis`, or NaN if there is one. Equals share the gradient.

    >>> rv.min([[1, 5], [3, 2]], axis=1).tolist()
    [1, 2]
    """
    return _reduced(_nonempty("min", x, axis), "min", axis, keepdims)


def argmax(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first greatest element, or NaN, along `axis` or in the flat tensor.

    >>> rv.argmax([[1, 5], [3, 3]], axis=1).tolist()
    [1, 0]
    """
    return _position(_nonempty("argmax", x, axis), "max", axis, keepdims)


def argmin(x: TensorLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first least element, or NaN, along `axis` or in the flat tensor.

    >>> rv.argmin([[4, 5], [3, 3]]).item()
    2
    """
    return _position(_nonempty("argmin", x, axis), "min", axis, keepdims)


def all(x: TensorLike, /, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis` is true or nonzero.

    >>> rv.all([[1, 0], [2, 3]], axis=1).tolist()
    [False, True]
    """
    return _reduced(to_tensor(x, dtypes.bool_), "min", axis, keepdims)


def any(x: TensorLike, /, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element along `axis` is true or nonzero.

    >>> rv.any([[1, 0], [0, 0]], axis=1).tolist()
    [True, False]
    """
    return _reduced(to_tensor(x, dtypes.bool_), "max", axis, keepdims)


def allclose(
    a: TensorLike,
    b: TensorLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    """Whether `isclose` holds everywhere. It gives a tensor, so that it works under `jit`.

    >>> bool(rv.allclose([1.0, 2.0], [1.000001, 2.0]))
    True
    """
    return all(isclose(a, b, rtol, atol, equal_nan))


def count_nonzero(x: TensorLike, /, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    """How many elements along `axis` are true or nonzero.

    >>> rv.count_nonzero([1.5, 0.0, -2.0]).item()
    2
    """
    return sum(to_tensor(x, dtypes.bool_), axis, keepdims=keepdims)


def logsumexp(x: TensorLike, /, axis: AxisLike = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `axis`, without overflow. Where it is -inf, its gradient is zero.

    >>> print(f"{rv.logsumexp([1000.0, 1000.0]):.2f}")
    1000.69
    """
    x = to_inexact(x)
    wide = widened(x)
    top = _reduced(p.stop_gradient(wide), "max", axis, keepdims=True)
    shift = where(isfinite(top), top, 0)
    total = _reduced(p.exp(wide - shift), "add", axis, keepdims)
    is_void = total == 0
    result = p.log(where(is_void, 1, total)) + p.reshape_to(shift, total.shape)
    return p.cast(where(is_void, -math.inf, result), x.dtype)


def cumulative_sum(
    x: TensorLike,
    /,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running sum along `axis`, in the dtype of `sum`. `include_initial` starts it with 0.

    Unlike NumPy's, the total is carried in double precision, so that it does not drift.

    >>> rv.cumulative_sum([1, 2, 3]).tolist()
    [1, 3, 6]
    """
    return _running(summable(x, dtype), "add", axis, include_initial)


def cumulative_prod(
    x: TensorLike,
    /,
    axis: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running product along `axis`, in the dtype of `prod`. `include_initial` starts it with 1.

    >>> rv.cumulative_prod([2, 3, 4], include_initial=True).tolist()
    [1, 2, 6, 24]
    """
    return _running(summable(x, dtype), "mul", axis, include_initial)


def cumulative_max(x: TensorLike, /, axis: int | None = None) -> Tensor:
    """The greatest element so far along `axis`, which only a vector may leave out.

    >>> rv.cumulative_max([1, 3, 2, 5]).tolist()
    [1, 3, 3, 5]
    """
    return _running(to_tensor(x), "max", axis, include_initial=False)


def cumulative_min(x: TensorLike, /, axis: int | None = None) -> Tensor:
    """The least element so far along `axis`, which only a vector may leave out.

    >>> rv.cumulative_min([4, 2, 3, 1]).tolist()
    [4, 2, 2, 1]
    """
    return _running(to_tensor(x), "min", axis, include_initial=False)


def diff(
    x: TensorLike,
    /,
    n: int = 1,
    axis: int = -1,
    *,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """Each element less the one before it along `axis`, `n` times over.

    `prepend` and `append` are first joined to the ends of `x`. Booleans give `!=`.

    >>> rv.diff([1, 4, 9], prepend=0).tolist()
    [1, 3, 5]
    """
    x = to_tensor(x)
    axis = as_axis(axis, x.ndim)
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = promote(*[part for part in (prepend, x, append) if part is not None])
    x = concat([part if part.ndim else p.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(builtins.min(whole_number("order n", n, least=0), x.shape[axis])):
        later, earlier = (p.slice_axis(x, axis, start, x.shape[axis] - 1) for start in (1, 0))
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x


def summable(x: TensorLike, dtype: DTypeLike | None) -> Tensor:
    """`x` as `dtype`, or else in the dtype that the standard gives to its sums."""
    if dtype is not None:
        return to_tensor(x, dtypes.as_dtype(dtype))
    x = to_tensor(x)
    if dtypes.is_inexact(x.dtype):
        return x
    return p.cast(x, dtypes.uint64 if dtypes.KINDS[x.dtype] == "u" else dtypes.int64)


def length(x: Tensor, axes: tuple[int, ...], divisor: Tensor | float = 1.0) -> Tensor:
    """`sqrt(sum(abs(x) ** 2) / divisor)` over `axes` as float64, with a gradient of zero at zero.

    No square overflows or vanishes: that of a narrower type cannot in float64, and the rest are
    scaled by a power of two if they need it, which is exact.
    """
    wide = p.cast(x, dtypes.doubled(x.dtype))
    unit: Tensor | None = None
    if wide.dtype == x.dtype and x.size:
        top = _reduced(p.abs_(p.stop_gradient(x)), "max", axes, keepdims=True)
        unit = where(top < 2.0**-400, 2.0**-600, p.filled(1, top.spec))
        unit = where((top > 2.0**400) & isfinite(top), 2.0**600, unit)
        wide = wide / unit
    squares = p.cast(wide * p.conjugate(wide), dtypes.float64)
    root = guarded_sqrt(_reduced(squares, "add", axes, keepdims=False) / divisor)
    return root if unit is None else root * p.reshape_to(unit, root.shape)


def restored(result: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """The reduction `result` of `x`, with its `axes` put back if `keepdims`."""
    if not keepdims:
        return result
    return p.reshape_to(result, tuple(1 if a in axes else size for a, size in enumerate(x.shape)))


def _reduced(x: Tensor, op: str, axis: AxisLike, keepdims: bool) -> Tensor:
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    return restored(p.reduce(x, op=op, axes=axes), x, axes, keepdims) if axes else x


def _nonempty(name: str, value: TensorLike, axis: AxisLike) -> Tensor:
    x = to_tensor(value)
    dtypes.require(name, x.dtype, "biuf")
    if not x.size and 0 in [x.shape[a] for a in as_axes(axis, x.ndim)]:
        raise ShapeError(f"There is no {name} along an empty axis of shape {x.shape}.")
    return x


def _position(x: Tensor, op: str, axis: int | None, keepdims: bool) -> Tensor:
    axes = as_axes(None if axis is None else as_axis(axis, x.ndim), x.ndim)
    first = p.first_position(x, _reduced(x, op, axes, keepdims=False), axes)
    return restored(p.cast(first, dtypes.int64), x, axes, keepdims)


def _running(x: Tensor, op: str, axis: int | None, include_initial: bool) -> Tensor:
    axis = only_axis(axis, x)
    widths = tuple((int(include_initial and a == axis), 0) for a in range(x.ndim))
    wide = p.cast(x, dtypes.doubled(x.dtype)) if op in ("add", "mul") else x
    return padded(p.cast(p.cumulative(wide, op=op, axis=axis), x.dtype), widths, int(op == "mul"))
