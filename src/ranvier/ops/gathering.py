"""Reading and writing at indices known only at run time. One out of range is an `IndexError`."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ranvier.core import dtypes, indexing
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.errors import ShapeError, index_out_of_range, unknown_name
from ranvier.core.promotion import broadcast_together
from ranvier.core.spec import Shape, Spec, as_shape
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import as_axis, is_many, only_axis
from ranvier.ops.manipulation import unstack


def take(x: TensorLike, indices: TensorLike, /, axis: int | None = None) -> Tensor:
    """The parts of `x` at `indices` along `axis`, which only a vector may leave out.

    The axes of `indices` take the place of `axis`. Negative indices count from the end.

    >>> rv.take([[1, 2, 3], [4, 5, 6]], [2, 0], axis=1).tolist()
    [[3, 1], [6, 4]]
    """
    x = to_tensor(x)
    return x[(slice(None),) * only_axis(axis, x) + (as_indices(indices),)]


def take_along_axis(x: TensorLike, indices: TensorLike, /, axis: int = -1) -> Tensor:
    """From each line of `x` along `axis`, the elements at the same line of `indices`.

    The two have the same rank, and their other axes broadcast.

    >>> rv.take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1).tolist()
    [[2], [3]]
    """
    x, indices = to_tensor(x), as_indices(indices)
    axis = as_axis(axis, x.ndim)
    sizes = enumerate(zip(x.shape, indices.shape, strict=False))
    if x.ndim != indices.ndim or any(a != axis and len({m, n, 1}) > 2 for a, (m, n) in sizes):
        raise ShapeError(
            f"Indices of shape {indices.shape} do not fit shape {x.shape}: they need as many "
            f"axes, and all but axis {axis} must broadcast."
        )
    checked = p.check_index(indices, size=x.shape[axis], wrap=True, what="index")
    along = [checked if a == axis else _counting(x.shape[a], a, x.ndim) for a in range(x.ndim)]
    return p.gather(x, *broadcast_together(along))


def gather(x: TensorLike, indices: TensorLike, /) -> Tensor:
    """The parts of `x` at the coordinates in the last axis of `indices`.

    Indices of shape `(*batch, k)` address the first `k` axes, and give `(*batch, *x.shape[k:])`.

    >>> rv.gather([[1, 2], [3, 4]], [[1, 0], [0, 1]]).tolist()
    [3, 2]
    """
    return to_tensor(x)[_coordinates(indices)]


def scatter(
    x: TensorLike, indices: TensorLike, updates: TensorLike, /, *, op: Literal["set", "add"] = "set"
) -> Tensor:
    """`x` with `updates` set or added where `gather(x, indices)` reads, in the order of `indices`.

    >>> rv.scatter([0, 0, 0], [[2], [0], [2]], [1, 10, 100], op="add").tolist()
    [10, 0, 101]
    """
    if op not in ("set", "add"):
        raise unknown_name("scatter operation", op, ("set", "add"))
    place = to_tensor(x).at[_coordinates(indices)]
    return place.set(updates) if op == "set" else place.add(updates)


def dynamic_slice(x: TensorLike, starts: TensorLike, sizes: Sequence[int], /) -> Tensor:
    """The block of shape `sizes` at `starts`, which has an integer, traced or not, for each axis.

    Unlike in JAX, a block that does not lie inside `x` is an `IndexError`.

    >>> rv.jit(lambda i: rv.dynamic_slice(rv.arange(10), [i], [3]))(4).tolist()
    [4, 5, 6]
    """
    x = to_tensor(x)
    order, index = _block(x.shape, starts, as_shape(sizes))
    return p.permute_to(x[index], [*map(order.index, range(x.ndim))])


def dynamic_update_slice(x: TensorLike, update: TensorLike, starts: TensorLike, /) -> Tensor:
    """`x` with the block at `starts` replaced by `update`, which must lie inside it.

    >>> rv.dynamic_update_slice([0, 0, 0, 0], [7, 8], [1]).tolist()
    [0, 7, 8, 0]
    """
    x = to_tensor(x)
    update = indexing.as_updates(update, x.dtype)
    order, index = _block(x.shape, starts, update.shape)
    return x.at[index].set(p.permute_to(update, order))


def _block(shape: Shape, starts: Any, sizes: Shape) -> tuple[list[int], tuple[Any, ...]]:
    """The order in which the block's index gives its axes, and that index."""
    starts = starts.tolist() if isinstance(starts, np.ndarray) else starts
    is_inside = len(sizes) == len(shape) and all(map(int.__le__, sizes, shape))
    if not is_inside or not is_many(starts) or len(starts) != len(shape):
        raise ShapeError(
            f"A block of shape {shape} needs a start and a size that fits for each axis, not the "
            f"starts {starts} and sizes {sizes}."
        )
    starts = list(starts)
    moving = [axis for axis, start in enumerate(starts) if type(start) is not int]
    order = moving + [axis for axis in range(len(shape)) if axis not in moving]
    if moving and moving[-1] - moving[0] < len(moving):  # Neighbouring index tensors stay in place.
        order.sort()
    index: list[Any] = []
    for axis in range(len(shape)):
        start, choices = starts[axis], shape[axis] - sizes[axis] + 1
        what = f"start of a block of size {sizes[axis]} on axis {axis},"
        if axis in moving:
            first = p.reshape_to(as_indices(start), ())
            first = p.check_index(first, size=choices, wrap=False, what=what)
            index.append(first + _counting(sizes[axis], moving.index(axis), len(moving)))
        elif 0 <= start < choices:
            index.append(slice(start, start + sizes[axis]))
        else:
            raise index_out_of_range(what, start, choices, wrap=False)
    return order, tuple(index)


def _counting(size: int, axis: int, ndim: int) -> Tensor:
    """`range(size)`, shaped to broadcast along `axis` of `ndim`."""
    return p.iota(spec=Spec((size,) + (1,) * (ndim - 1 - axis), dtypes.int64), axis=0)


def as_indices(indices: TensorLike) -> Tensor:
    """`indices` as a tensor, which must be of integers."""
    tensor = to_tensor(indices, dtypes.int64 if isinstance(indices, list) and not indices else None)
    dtypes.require("Selecting by index", tensor.dtype, "iu")
    return tensor


def _coordinates(indices: TensorLike) -> tuple[Tensor, ...]:
    tensor = as_indices(indices)
    if not tensor.ndim or not tensor.shape[-1]:
        raise ShapeError(f"The last axis of the indices holds coordinates, but got {tensor.shape}.")
    return unstack(tensor, axis=-1)
