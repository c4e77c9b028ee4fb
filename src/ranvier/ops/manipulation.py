"""Changing shapes, reordering axes, and joining, splitting and repeating tensors."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ranvier.core import dtypes, indexing, tracing
from ranvier.core import primitives as p
from ranvier.core.arguments import whole_number
from ranvier.core.contents import host_values
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError
from ranvier.core.promotion import broadcast_together, promote
from ranvier.core.spec import as_shape
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import AxisLike, as_axes, as_axis, as_ints, is_many


def reshape(x: TensorLike, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """The elements of `x`, in row-major order, with another shape. One size may be -1.

    >>> rv.reshape(rv.arange(6), (2, -1)).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    x, sizes = to_tensor(x), as_ints("size of an axis", shape, least=-1)
    if -1 in sizes:
        known = -math.prod(sizes)
        if sizes.count(-1) > 1 or not known or x.size % known:
            raise ShapeError(
                f"Cannot reshape {x.shape}, which has {x.size} elements, to {sizes}: "
                "there must be one -1, and exactly one size that fits it."
            )
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    return p.reshape_to(x, sizes)


def flattened(x: Tensor) -> Tensor:
    """`x` as a vector."""
    return p.reshape_to(x, (x.size,))


def expand_dims(x: TensorLike, /, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with new axes of size 1, which have the places `axis` in the result.

    >>> rv.expand_dims(rv.ones((2, 3)), axis=-1).shape
    (2, 3, 1)
    """
    x, given = to_tensor(x), as_ints("axis", axis)
    ndim = x.ndim + len(given)
    axes, sizes = as_axes(given, ndim), iter(x.shape)
    return p.reshape_to(x, tuple(1 if a in axes else next(sizes) for a in range(ndim)))


def squeeze(x: TensorLike, /, axis: AxisLike = None) -> Tensor:
    """`x` without the axes `axis`, which have size 1. By default, without all such axes.

    >>> rv.squeeze(rv.ones((1, 3, 1)), axis=0).shape
    (3, 1)
    """
    x = to_tensor(x)
    ones = [a for a, size in enumerate(x.shape) if size == 1]
    axes = ones if axis is None else as_axes(axis, x.ndim)
    if not set(axes) <= set(ones):
        raise ShapeError(f"Cannot squeeze axis {axis} of shape {x.shape}: its size must be 1.")
    return p.reshape_to(x, tuple(size for a, size in enumerate(x.shape) if a not in axes))


def permute_dims(x: TensorLike, /, axes: Sequence[int]) -> Tensor:
    """`x` with its axes in the order `axes`.

    >>> rv.permute_dims(rv.ones((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    x = to_tensor(x)
    return p.permute_to(x, as_axes(axes, x.ndim))


def moveaxis(
    x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int], /
) -> Tensor:
    """`x` with the axes `source` moved to `destination`. The others keep their order.

    >>> rv.moveaxis(rv.ones((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    x = to_tensor(x)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ArgumentError(f"Cannot move the axes {source} to {destination}: their counts differ.")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return p.permute_to(x, [moved[a] if a in moved else next(others) for a in range(x.ndim)])


def broadcast_to(x: TensorLike, /, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated to fill `shape`.

    >>> rv.broadcast_to([1, 2], (2, 2)).tolist()
    [[1, 2], [1, 2]]
    """
    return p.broadcast_to(to_tensor(x), as_shape(shape))


def broadcast_arrays(*arrays: TensorLike) -> list[Tensor]:
    """`arrays` broadcast to their common shape.

    >>> [t.shape for t in rv.broadcast_arrays(rv.ones((2, 1)), rv.ones(3))]
    [(2, 3), (2, 3)]
    """
    return broadcast_together([to_tensor(array) for array in arrays])


def concat(arrays: Iterable[TensorLike], /, axis: int | None = 0) -> Tensor:
    """`arrays` joined along an existing axis. With `axis=None` they are flattened first.

    >>> rv.concat([[1, 2], [3]]).tolist()
    [1, 2, 3]
    """
    parts = _parts("concat", arrays)
    if axis is None:
        parts, axis = [flattened(part) for part in parts], 0
    return _joined(parts, as_axis(axis, parts[0].ndim))


def stack(arrays: Iterable[TensorLike], /, axis: int = 0) -> Tensor:
    """`arrays`, which have one shape, joined along a new axis.

    >>> rv.stack([[1, 2], [3, 4]], axis=1).tolist()
    [[1, 3], [2, 4]]
    """
    parts = _parts("stack", arrays)
    shape = parts[0].shape
    for place, part in enumerate(parts):
        if part.spec is not parts[0].spec:
            raise ShapeError(
                f"Cannot stack tensors of different shapes: the first has {shape}, and the one at "
                f"index {place} has {part.shape}."
            )
    axis = as_axis(axis, len(shape) + 1)
    if not shape:
        return _joined([flattened(part) for part in parts], 0)
    # Joining along an existing axis and splitting it costs the same for any number of parts.
    along = min(axis, len(shape) - 1)
    stacked = p.reshape(_joined(parts, along), shape=(*shape[:along], len(parts), *shape[along:]))
    return stacked if along == axis else p.move_axis(stacked, along, axis)


def _parts(name: str, arrays: Iterable[TensorLike]) -> list[Tensor]:
    if not isinstance(arrays, Iterable):
        raise DTypeError(f"{name} takes a sequence of tensors, not {arrays!r}.")
    values = list(arrays)
    if not values:
        raise ArgumentError(f"{name} needs at least one tensor.")
    return promote(*values)


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else p.concatenate(*parts, axis=axis)


def unstack(x: TensorLike, /, axis: int = 0) -> tuple[Tensor, ...]:
    """The parts of `x` at each index of `axis`: the inverse of `stack`.

    >>> [t.tolist() for t in rv.unstack([[1, 2], [3, 4]], axis=1)]
    [[1, 3], [2, 4]]
    """
    x = to_tensor(x)
    axis = as_axis(axis, x.ndim)
    return tuple(indexing.unstack(x, axis)) if x.shape[axis] else ()


def split(
    x: TensorLike, indices_or_sections: int | Sequence[int], /, axis: int = 0
) -> list[Tensor]:
    """`x` cut along `axis` into so many equal pieces, or before each of some rising indices.

    >>> [t.tolist() for t in rv.split(rv.arange(5), [1, 3])]
    [[0], [1, 2], [3, 4]]
    """
    x = to_tensor(x)
    axis = as_axis(axis, x.ndim)
    size = x.shape[axis]
    if is_many(indices_or_sections):
        cuts = [len(range(size)[:cut]) for cut in as_ints("index", indices_or_sections)]
        sizes = tuple(high - low for low, high in itertools.pairwise([0, *cuts, size]))
        if min(sizes) < 0:
            raise ArgumentError(f"The indices at which to split must rise: {indices_or_sections}.")
    else:
        count = whole_number("number of pieces", indices_or_sections, least=1)
        if size % count:
            raise ShapeError(f"Axis {axis} of shape {x.shape} has no {count} equal pieces.")
        sizes = (size // count,) * count
    return [x] if len(sizes) == 1 else p.split.bind([x], {"sizes": sizes, "axis": axis})


def flip(x: TensorLike, /, axis: AxisLike = None) -> Tensor:
    """`x` reversed along `axis`, or along every axis.

    >>> rv.flip([1, 2, 3]).tolist()
    [3, 2, 1]
    """
    x = to_tensor(x)
    return p.flip(x, as_axes(axis, x.ndim))


def roll(x: TensorLike, /, shift: TensorLike, axis: AxisLike = None) -> Tensor:
    """`x` moved `shift` places along `axis`, wrapping round. By default it moves as if flat.

    `shift` is one integer or one for each of several axes, and may be traced.

    >>> rv.roll([1, 2, 3], 1).tolist()
    [3, 1, 2]
    """
    x = to_tensor(x)
    if axis is None:
        return p.reshape_to(roll(flattened(x), shift, 0), x.shape)
    shifts = [*shift] if is_many(shift) else [shift]  # type: ignore[misc]
    axes = [as_axis(a, x.ndim) for a in as_ints("axis", axis)]
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    if len(shifts) != len(axes):
        raise ArgumentError(f"Give one shift, or one for each of the axes {axis}, not {shift}.")
    for distance, along in zip(shifts, axes, strict=True):
        x = _rolled(x, distance, along) if x.size else x
    return x


def _rolled(x: Tensor, distance: object, axis: int) -> Tensor:
    size = x.shape[axis]
    if not isinstance(distance, tracing.Tracer):
        cut = -whole_number("shift", distance) % size
        return p.concatenate(*reversed(split(x, [cut], axis)), axis=axis) if cut else x
    dtypes.require("The shift of roll", distance.dtype, "iu")
    places = p.count_to(size)
    wide = dtypes.uint64 if distance.dtype == dtypes.uint64 else dtypes.int64
    steps = p.cast(p.reshape_to(distance, ()), wide) % size
    sources = (places - p.cast(steps, dtypes.int64)) % size
    return p.move_axis(p.gather(p.move_axis(x, axis, 0), sources), 0, axis)


def tile(x: TensorLike, repetitions: int | Sequence[int], /) -> Tensor:
    """Whole copies of `x` side by side. `repetitions` counts them along the last axes.

    >>> rv.tile([1, 2], (2, 2)).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    x, counts = to_tensor(x), as_ints("number of repetitions", repetitions, least=0)
    x = p.reshape_to(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _repeated(x, axis, count, whole=True)
    return x


def repeat(x: TensorLike, repeats: TensorLike, /, axis: int | None = None) -> Tensor:
    """Each element along `axis`, or of the flat tensor, `repeats` times in a row.

    There may be one count for each element. Counts decide the shape, so they cannot be traced.

    >>> rv.repeat([1, 2], [3, 1]).tolist()
    [1, 1, 1, 2]
    """
    x = to_tensor(x)
    if axis is None:
        x, axis = flattened(x), 0
    axis = as_axis(axis, x.ndim)
    if isinstance(repeats, int | np.integer):
        return _repeated(x, axis, whole_number("number of repeats", repeats, least=0), whole=False)
    counts = host_values(to_tensor(repeats), "the shape that repeat gives")
    dtypes.require("The count of repeat", counts.dtype, "iu")
    if counts.shape not in ((), (1,), (x.shape[axis],)) or (counts < 0).any():
        raise ShapeError(
            f"Repeating axis {axis} of shape {x.shape} takes one count of 0 or more, or one for "
            f"each element, not {counts}."
        )
    sources = np.repeat(np.arange(x.shape[axis]), counts.astype(np.int64))
    return x[(slice(None),) * axis + (sources,)]


def _repeated(x: Tensor, axis: int, count: int, whole: bool) -> Tensor:
    """`count` copies of the whole of `axis`, or of each of its elements."""
    if count == 1:
        return x
    cut = axis if whole else axis + 1
    before, after = x.shape[:cut], x.shape[cut:]
    copies = p.broadcast(p.reshape(x, shape=(*before, 1, *after)), shape=(*before, count, *after))
    return p.reshape(copies, shape=(*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :]))
