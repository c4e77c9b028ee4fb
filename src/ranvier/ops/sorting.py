"""Sorting and searching. Equal elements keep their order, and NaN counts as the greatest."""

from typing import Literal, NamedTuple

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.arguments import whole_number
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.errors import ShapeError, unknown_name
from ranvier.core.promotion import promote
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import as_axis
from ranvier.ops.elementwise import isnan, minimum


class TopK(NamedTuple):
    """The greatest elements, and where they were."""

    values: Tensor
    indices: Tensor


def argsort(
    x: TensorLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort `x` along `axis`. The sort is always stable.

    >>> rv.argsort([30, 10, 30], descending=True).tolist()
    [0, 2, 1]
    """
    x = to_tensor(x)
    axis, last = as_axis(axis, x.ndim), x.ndim - 1
    rows = p.move_axis(x, axis, last)
    if descending:
        # Reversing twice leaves equal elements in their first order.
        order = (x.shape[axis] - 1) - p.flip(p.argsort(p.flip(rows, [last])), [last])
    else:
        order = p.argsort(rows)
    return p.move_axis(order, last, axis)


def sort(
    x: TensorLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """`x` in order along `axis`.

    >>> rv.sort([3, 1, 2]).tolist()
    [1, 2, 3]
    """
    x = to_tensor(x)
    return p.take_along(x, argsort(x, axis, descending=descending), as_axis(axis, x.ndim))


def top_k(x: TensorLike, /, k: int, *, axis: int = -1) -> TopK:
    """The `k` greatest elements along `axis`, the greatest first, and their indices.

    >>> values, indices = rv.top_k([1, 9, 4, 7], 2)
    >>> values.tolist(), indices.tolist()
    ([9, 7], [1, 3])
    """
    x = to_tensor(x)
    axis, k = as_axis(axis, x.ndim), whole_number("count k", k, least=0)
    if k > x.shape[axis]:
        raise ShapeError(f"Axis {axis} of shape {x.shape} has fewer than k={k} elements.")
    last = x.ndim - 1
    indices = p.move_axis(p.top_k(p.move_axis(x, axis, last), k=k), last, axis)
    return TopK(p.take_along(x, indices, axis), indices)


def searchsorted(
    x1: TensorLike,
    x2: TensorLike,
    /,
    side: Literal["left", "right"] = "left",
    sorter: TensorLike | None = None,
) -> Tensor:
    """Where each element of `x2` would go in the sorted vector `x1`, to the `side` of its equals.

    `sorter` holds the indices that sort `x1`, if it is not in order.

    >>> rv.searchsorted([10, 20, 30], [20, 25], side="right").tolist()
    [2, 2]
    """
    ordered, wanted = promote(x1, x2)
    if side not in ("left", "right"):
        raise unknown_name("side", side, ("left", "right"))
    if ordered.ndim != 1:
        raise ShapeError(f"searchsorted looks in a vector, not in shape {ordered.shape}.")
    if sorter is not None:
        ordered = ordered[to_tensor(sorter)]
    # A binary search that settles one bit of every answer at a time.
    count = p.filled(0, wanted.spec.with_dtype(dtypes.int64))
    for bit in reversed(range(ordered.size.bit_length())):
        trial = minimum(count + (1 << bit), ordered.size)
        probe = p.gather(ordered, trial - 1)
        passes = _precedes(probe, wanted) if side == "left" else ~_precedes(wanted, probe)
        count = p.select(passes, trial, count)
    return count


def _precedes(x: Tensor, y: Tensor) -> Tensor:
    return (x < y) | (isnan(y) & ~isnan(x)) if dtypes.is_floating(x.dtype) else x < y
