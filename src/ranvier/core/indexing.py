"""NumPy's basic and advanced indexing, for reading and for making changed copies.

An index first cuts a *region* out of the tensor with one slice. Index tensors, if there are any,
then pick from that region with one gather. A write through index tensors is one scatter into the
tensor as it lies, so that a backend can make it in place.
"""

import copy
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, common_dtype, to_tensor
from ranvier.core.errors import (
    ArgumentError,
    DTypeError,
    OutOfRangeError,
    ShapeError,
    TraceError,
    index_out_of_range,
)
from ranvier.core.primitives.indexed import Write
from ranvier.core.primitives.layout import widths_around
from ranvier.core.promotion import broadcast_shapes
from ranvier.core.spec import Shape
from ranvier.core.tensor import Tensor

_LONG_AXIS, _THINNESS = 16, 8

_VALID = "Index with integers, slices, None, `...`, and integer or boolean tensors."

_COMBINE: dict[Write, Callable[[Tensor, Tensor], Tensor]] = {
    "set": lambda _, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": p.max_,
    "min": p.min_,
}


class At:
    """What `tensor.at` gives. Index it, then call `set`, `add`, `multiply`, `max` or `min`."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, index: Any) -> "Place":
        return Place(self._tensor, index)


class Place:
    """Some elements of a tensor. Values broadcast to the shape of `tensor[index]`."""

    __slots__ = ("_index", "_tensor")

    def __init__(self, tensor: Tensor, index: Any) -> None:
        self._tensor = tensor
        self._index = index

    def set(self, values: TensorLike, /) -> Tensor:
        """A copy with `values` at these elements. Where an index repeats, the last one wins."""
        return _write(self._tensor, self._index, values, "set")

    def add(self, values: TensorLike, /) -> Tensor:
        """A copy with `values` added to these elements. Every repeat of an index counts."""
        return _write(self._tensor, self._index, values, "add")

    def multiply(self, values: TensorLike, /) -> Tensor:
        """A copy with these elements times `values`. Every repeat of an index counts."""
        return _write(self._tensor, self._index, values, "mul")

    def max(self, values: TensorLike, /) -> Tensor:
        """A copy with these elements raised to at least `values`. NaN wins."""
        return _write(self._tensor, self._index, values, "max")

    def min(self, values: TensorLike, /) -> Tensor:
        """A copy with these elements lowered to at most `values`. NaN wins."""
        return _write(self._tensor, self._index, values, "min")


def read(x: Tensor, index: Any) -> Tensor:
    """`x[index]`."""
    plan = _Plan(x.shape, _entries(index))
    region = plan.region(x)
    if not plan.picks:
        part = p.reshape_to(region, plan.kept)
        # Donating a slice must leave `x` valid, even a slice that happens to take all of it.
        return copy.copy(x) if part is x else part
    picked = p.gather(p.permute_to(region, plan.picked_first), *plan.picks.values())
    return p.permute_to(p.reshape_to(picked, plan.picks_shape + plan.kept), plan.result_axes)


def unstack(x: Tensor, axis: int) -> list[Tensor]:
    """The parts of `x` at each index of `axis`, which has at least one."""
    pieces = p.split.bind([x], {"sizes": (1,) * x.shape[axis], "axis": axis})
    return [p.reshape(piece, shape=x.shape[:axis] + x.shape[axis + 1 :]) for piece in pieces]


def _write(x: Tensor, index: Any, values: TensorLike, op: Write) -> Tensor:
    updates, entries = as_updates(values, x.dtype), _entries(index)
    mask: Any = entries[0] if len(entries) == 1 else None
    if _is_mask(mask) and mask.shape == x.shape[: mask.ndim] and updates.ndim + mask.ndim <= x.ndim:
        # Every chosen element gets the same values, so their number need not be known.
        chosen = p.reshape_to(mask, mask.shape + (1,) * (x.ndim - mask.ndim))
        updates = p.broadcast_to(_fitted(updates, x.shape[mask.ndim :]), x.shape)
        return p.select(p.broadcast_to(chosen, x.shape), _COMBINE[op](x, updates), x)
    plan = _Plan(x.shape, entries)
    updates = _fitted(updates, plan.result_shape)
    if plan.picks or (plan.is_sliver and tracing.state.adapts_to_sizes):
        at = plan.coordinates()
        rows = p.reshape_to(updates, at[0].shape + plan.shape[len(at) :])
        operands = p.reshape_to(x, plan.shape), rows, *at
        changed = p.scatter_add(*operands) if op == "add" else p.scatter(*operands, op=op)
        return p.reshape_to(changed, x.shape)
    if not updates.size:
        return x
    region = p.reshape_to(updates, plan.counts)
    return plan.with_region(x, _COMBINE[op](plan.region(x), region))


class _Plan:
    """An index, resolved against a shape."""

    def __init__(self, shape: Shape, entries: list[Any]) -> None:
        # The tensor's shape, with a new axis for each boolean scalar, and the region's part of it.
        self.shape: Shape = ()
        self.starts: Shape = ()
        self.steps: Shape = ()
        self.counts: Shape = ()
        self.kept: Shape = ()  # The result's axes that come from slices and None.
        self.picks: dict[int, Tensor] = {}

        picking: list[tuple[int, int]] = []  # Each such entry's place in the index and the result.
        axis = 0
        for place, entry in _expanded(entries, shape):
            if entry is None:
                self.kept += (1,)
            elif isinstance(entry, slice):
                self._add_axis(shape[axis], _span(entry, shape[axis]))
                self.kept += self.counts[-1:]
            else:
                picking.append((place, len(self.kept)))
                self._add_pick(entry, shape, axis)
            axis += _rank(entry)

        self.picks_shape = _common_shape([pick.shape for pick in self.picks.values()])
        self.picks = {a: p.broadcast_to(pick, self.picks_shape) for a, pick in self.picks.items()}
        self.picked_first = [
            *self.picks,
            *[a for a in range(len(self.shape)) if a not in self.picks],
        ]
        # NumPy's rule: picked axes stay in place if their entries are neighbours, else go first.
        together = picking and picking[-1][0] - picking[0][0] == len(picking) - 1
        rank, sizes = len(self.picks_shape), self.picks_shape + self.kept
        position = rank + (picking[0][1] if together else 0)
        self.result_axes = [*range(rank, position), *range(rank), *range(position, len(sizes))]
        self.result_shape = tuple(sizes[a] for a in self.result_axes)
        self._axes_before_picks = min(self.picks, default=0) if together else 0

    def _add_axis(self, size: int, span: range) -> None:
        self.shape += (size,)
        self.starts += (span.start if span else 0,)
        self.steps += (span.step if len(span) > 1 else 1,)
        self.counts += (len(span),)

    def _add_pick(self, entry: int | Tensor, shape: Shape, axis: int) -> None:
        if isinstance(entry, int):
            size = shape[axis]
            if not -size <= entry < size:
                raise index_out_of_range("index", entry, size, wrap=True)
            self._add_axis(size, range(entry % size, entry % size + 1))
            return
        if _is_mask(entry):
            _check_mask(entry, shape, axis)
            mask = np.atleast_1d(entry._host_array("a boolean index, whose result's size varies"))
            sizes = shape[axis : axis + entry.ndim] or (1,)
            picks = zip(sizes, map(to_tensor, mask.nonzero()), strict=True)
        else:
            checked = p.check_index(entry, size=shape[axis], wrap=True, what="index")
            picks = zip([shape[axis]], [checked], strict=True)
        for size, pick in picks:
            self.picks[len(self.shape)] = pick
            self._add_axis(size, range(size))

    @property
    def is_sliver(self) -> bool:
        """Whether the region is so thin that writing it in place beats a pass over the tensor."""
        axes = zip(self.shape, self.counts, strict=True)
        return all(self.counts) and any(
            n >= max(_LONG_AXIS, _THINNESS * count) for n, count in axes
        )

    def coordinates(self) -> list[Tensor]:
        """An index tensor for each axis, up to the last that is not taken whole.

        Their elements come in the order of the result's.
        """
        axes = enumerate(zip(self.shape, self.counts, self.steps, strict=True))
        last = max(a for a, (n, count, step) in axes if a in self.picks or (count, step) != (n, 1))
        sliced = [axis for axis in range(last + 1) if axis not in self.picks]
        sizes, before = tuple(self.counts[axis] for axis in sliced), self._axes_before_picks
        shape = sizes[:before] + self.picks_shape + sizes[before:]
        # Each index, and the number of axes that follow its own.
        indices = {axis: (pick, len(sizes) - before) for axis, pick in self.picks.items()}
        for place, axis in enumerate(sliced):
            following = len(sizes) - 1 - place + (len(self.picks_shape) if place < before else 0)
            indices[axis] = self._positions(axis), following
        return [
            p.broadcast_to(p.reshape_to(index, index.shape + (1,) * following), shape)
            for index, following in map(indices.__getitem__, range(last + 1))
        ]

    def _positions(self, axis: int) -> Tensor:
        """The indices of the region along `axis`."""
        whole = p.count_to(self.shape[axis])
        start, step, count = self.starts[axis], self.steps[axis], self.counts[axis]
        if (count, step) == (self.shape[axis], 1):
            return whole
        return p.slice_(whole, start=(start,), step=(step,), shape=(count,))

    def region(self, x: Tensor) -> Tensor:
        """The part of `x` that the integers and slices select."""
        x = p.reshape_to(x, self.shape)
        if self.counts == self.shape and -1 not in self.steps:
            return x
        return p.slice_(x, start=self.starts, step=self.steps, shape=self.counts)

    def with_region(self, x: Tensor, region: Tensor) -> Tensor:
        """`x` with `region` in place of its own, which is not empty."""
        region = p.flip(region, [axis for axis, step in enumerate(self.steps) if step < 0])
        if self.counts == self.shape:
            return p.reshape_to(region, x.shape)
        widths = widths_around(self.shape, self.starts, self.steps, self.counts)
        everywhere = p.filled(True, region.spec.with_dtype(dtypes.bool_))
        inside = p.pad(everywhere, widths=widths, value=0)
        placed = p.pad(region, widths=widths, value=0)
        return p.reshape_to(p.select(inside, placed, p.reshape_to(x, self.shape)), x.shape)


def _entries(index: Any) -> list[Any]:
    """The parts of an index: None, `...`, slices, Python integers and tensors."""
    return [_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]


def _entry(entry: Any) -> Any:
    if entry is None or entry is ... or type(entry) in (int, slice):
        return entry
    if isinstance(entry, list | tuple | range) and not entry:
        return to_tensor(entry, dtypes.int64)
    if isinstance(entry, Tensor | np.ndarray | list | tuple | range | bool | np.bool_):
        # Arrays stay concrete while a function is traced, and a boolean's value decides a shape.
        tensor = to_tensor(np.asarray(entry) if isinstance(entry, bool | np.bool_) else entry)
        if dtypes.is_inexact(tensor.dtype):
            raise OutOfRangeError(f"Cannot index with a {tensor.dtype} tensor. {_VALID}")
        return tensor
    try:
        return operator.index(entry)
    except TypeError:
        raise OutOfRangeError(f"Cannot index with {entry!r}. {_VALID}") from None


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == dtypes.bool_


def _rank(entry: Any) -> int:
    """How many axes of the tensor `entry` uses."""
    return 0 if entry is None or entry is ... else entry.ndim if _is_mask(entry) else 1


def _expanded(entries: list[Any], shape: Shape) -> list[tuple[int, Any]]:
    """Each entry with its place in the index, and whole slices for the axes left unnamed."""
    used = sum(map(_rank, entries))
    if used > len(shape):
        raise OutOfRangeError(f"The index names {used} axes, but the tensor has shape {shape}.")
    gaps = [place for place, entry in enumerate(entries) if entry is ...]
    if len(gaps) > 1:
        raise OutOfRangeError("An index can have only one `...`.")
    gap = gaps[0] if gaps else len(entries)
    placed = list(enumerate(entries))
    return placed[:gap] + [(gap, slice(None))] * (len(shape) - used) + placed[gap + 1 :]


def _span(entry: slice, size: int) -> range:
    try:
        return range(size)[entry]
    except TraceError:
        raise TraceError(
            "A slice's bounds decide the result's shape, so they cannot be traced. For a fixed "
            "size at a traced start, use rv.dynamic_slice or rv.dynamic_update_slice."
        ) from None
    except TypeError:
        raise DTypeError(f"The bounds of {entry} must be integers or None.") from None
    except ValueError:
        raise ArgumentError("A slice's step cannot be zero.") from None


def _check_mask(mask: Tensor, shape: Shape, axis: int) -> None:
    # The standard lets an empty axis of a mask match any size.
    if any(given not in (0, size) for given, size in zip(mask.shape, shape[axis:], strict=False)):
        raise OutOfRangeError(
            f"A boolean index of shape {mask.shape} does not match shape {shape} from axis {axis}."
        )


def _common_shape(shapes: list[Shape]) -> Shape:
    try:
        return broadcast_shapes(*shapes)
    except ShapeError as error:
        raise OutOfRangeError(f"The index tensors do not fit together. {error}") from None


def as_updates(values: TensorLike, dtype: dtypes.DType) -> Tensor:
    """`values` as `dtype`, which may round them but not drop a fraction or an imaginary part."""
    given = common_dtype([values])
    if dtypes.is_inexact(given) and not dtypes.is_inexact(dtype):
        raise DTypeError(
            f"Cannot put {given} values in a tensor of {dtype}. Convert one with rv.astype."
        )
    return to_tensor(values, dtype)


def _fitted(updates: Tensor, shape: Shape) -> Tensor:
    extra = max(updates.ndim - len(shape), 0)
    sizes = zip(reversed(updates.shape), [*reversed(shape), *[1] * extra], strict=False)
    if any(given not in (1, wanted) for given, wanted in sizes):
        raise ShapeError(f"Cannot put values of shape {updates.shape} in a selection of {shape}.")
    return p.broadcast_to(p.reshape_to(updates, updates.shape[extra:]), shape)
