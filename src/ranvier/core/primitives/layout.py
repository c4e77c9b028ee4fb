"""Primitives that make constants or move elements, and do no arithmetic."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.dtypes import DType, Scalar
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.primitive import PRIMITIVES, Linear, Primitive, Tangents
from ranvier.core.spec import Shape, Spec
from ranvier.core.tensor import Tensor

Axes = tuple[int, ...]


class Full(Primitive):
    """A tensor of `spec` in which every element is `value`."""

    def infer(self, *, value: Scalar, spec: Spec) -> Spec:
        return spec


class Iota(Primitive):
    """A tensor of `spec` in which each element is its own index along `axis`."""

    def infer(self, *, spec: Spec, axis: int) -> Spec:
        dtypes.require(self.name, spec.dtype, "iu")
        return spec


class Broadcast(Linear):
    """`x` repeated to fill `shape`, by NumPy's rule."""

    def infer(self, x: Spec, *, shape: Shape) -> Spec:
        pairs = zip(reversed(x.shape), reversed(shape), strict=False)
        if x.ndim > len(shape) or any(old not in (1, new) for old, new in pairs):
            raise ShapeError(
                f"Cannot broadcast shape {x.shape} to {shape}: counted from the right, each size "
                "must be 1 or already right."
            )
        return x.with_shape(shape)

    def transpose(self, cotangent: Tensor, x: Spec, *, shape: Shape) -> Tangents:
        padded = (1,) * (len(shape) - x.ndim) + x.shape
        axes = tuple(axis for axis, size in enumerate(shape) if size != padded[axis])
        total = PRIMITIVES["reduce"](cotangent, op="add", axes=axes) if axes else cotangent
        return [reshape_to(total, x.shape)]

    def stacked(self, x: Tensor, *, shape: Shape) -> Tensor:
        size, *rest = x.shape
        aligned = reshape_to(x, (size, *(1,) * (len(shape) - len(rest)), *rest))
        return broadcast_to(aligned, (size, *shape))


class Reshape(Linear):
    """The elements of `x`, in row-major order, with another `shape`."""

    def infer(self, x: Spec, *, shape: Shape) -> Spec:
        if math.prod(shape) != x.size:
            raise ShapeError(
                f"Cannot reshape {x.shape}, which has {x.size} elements, to {shape}, "
                f"which has {math.prod(shape)}."
            )
        return x.with_shape(shape)

    def transpose(self, cotangent: Tensor, x: Spec, *, shape: Shape) -> Tangents:
        return [reshape_to(cotangent, x.shape)]

    def stacked(self, x: Tensor, *, shape: Shape) -> Tensor:
        return reshape_to(x, (x.shape[0], *shape))


class Permute(Linear):
    """`x` with its axes in the order `axes`."""

    def infer(self, x: Spec, *, axes: Axes) -> Spec:
        if sorted(axes) != list(range(x.ndim)):
            raise ShapeError(f"The axes {axes} must name each axis of shape {x.shape} once.")
        return x.with_shape(x.shape[axis] for axis in axes)

    def transpose(self, cotangent: Tensor, x: Spec, *, axes: Axes) -> Tangents:
        return [permute_to(cotangent, [axes.index(axis) for axis in range(x.ndim)])]

    def stacked(self, x: Tensor, *, axes: Axes) -> Tensor:
        return permute_to(x, (0, *[axis + 1 for axis in axes]))


class Slice(Linear):
    """Along each axis, `shape` elements from `start` in steps of `step`, which may be negative."""

    def infer(self, x: Spec, *, start: Axes, step: Axes, shape: Shape) -> Spec:
        for size, first, stride, count in zip(x.shape, start, step, shape, strict=True):
            last = first + stride * (count - 1)
            if not stride or (count and not (0 <= first < size and 0 <= last < size)):
                raise ShapeError(f"{shape} elements from {start} by {step} lie outside {x.shape}.")
        return x.with_shape(shape)

    def transpose(
        self, cotangent: Tensor, x: Spec, *, start: Axes, step: Axes, shape: Shape
    ) -> Tangents:
        if not cotangent.size:
            return [None]
        forward = flip(cotangent, [axis for axis, stride in enumerate(step) if stride < 0])
        return [pad(forward, widths=widths_around(x.shape, start, step, shape), value=0)]

    def stacked(self, x: Tensor, *, start: Axes, step: Axes, shape: Shape) -> Tensor:
        return self(x, start=(0, *start), step=(1, *step), shape=(x.shape[0], *shape))


class Pad(Primitive):
    """`x` surrounded by `value`. `widths` has (before, after, between elements) for each axis."""

    def infer(self, x: Spec, *, widths: tuple[Axes, ...], value: Scalar) -> Spec:
        if len(widths) != x.ndim or any(width < 0 for axis in widths for width in axis):
            raise ShapeError(f"Padding {x.shape} takes widths of 0 or more per axis, not {widths}.")
        return x.with_shape(
            low + size + max(size - 1, 0) * gap + high
            for size, (low, high, gap) in zip(x.shape, widths, strict=True)
        )

    def tangent(
        self, tangents: Sequence[Tensor], _out: Tensor, _x: Tensor, **params: Any
    ) -> Tensor:
        return self(tangents[0], widths=params["widths"], value=0)

    def transpose(
        self, cotangent: Tensor, x: Spec, *, widths: tuple[Axes, ...], value: Scalar
    ) -> Tangents:
        start = tuple(low for low, _, _ in widths)
        step = tuple(gap + 1 for _, _, gap in widths)
        return [slice_(cotangent, start=start, step=step, shape=x.shape)]

    def stacked(self, x: Tensor, *, widths: tuple[Axes, ...], value: Scalar) -> Tensor:
        return self(x, widths=((0, 0, 0), *widths), value=value)


class Concatenate(Primitive):
    """The operands joined along `axis`."""

    def infer(self, *parts: Spec, axis: int) -> Spec:
        first = parts[0]
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for part in set(parts):
            if part.dtype != first.dtype:
                raise DTypeError(f"Cannot concatenate {first.dtype} with {part.dtype}.")
            others = part.shape[:axis], part.shape[axis + 1 :]
            if part.ndim != first.ndim or others != (before, after):
                raise ShapeError(
                    f"Cannot join shapes {first.shape} and {part.shape} along axis {axis}: "
                    "their other axes must be equal."
                )
        return first.with_shape((*before, sum([part.shape[axis] for part in parts]), *after))

    def tangent(self, tangents: Tangents, _out: Tensor, *parts: Tensor, axis: int) -> Tensor:
        return self(*map(or_zeros, tangents, [part.spec for part in parts]), axis=axis)

    def transpose(self, cotangent: Tensor, *parts: Tensor | Spec, axis: int) -> Tangents:
        sizes = tuple(part.shape[axis] for part in parts)
        pieces = split.bind([cotangent], {"sizes": sizes, "axis": axis})
        return [p if isinstance(x, Spec) else None for p, x in zip(pieces, parts, strict=True)]

    def stacked(self, *parts: Tensor, axis: int) -> Tensor:
        return self(*parts, axis=axis + 1)


class Split(Primitive):
    """`x` cut along `axis` into pieces of `sizes`. Unlike slices, it transposes to one write."""

    has_many_results = True

    def infer(self, x: Spec, *, sizes: Shape, axis: int) -> list[Spec]:
        if sum(sizes) != x.shape[axis]:
            raise ShapeError(f"The sizes {sizes} do not add up to axis {axis} of shape {x.shape}.")
        return [x.with_shape(replaced(x.shape, axis, size)) for size in sizes]

    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Any
    ) -> tuple[Sequence[Tensor], Tangents]:
        tangent = or_zeros(tangents[0], primals[0].spec)
        return self.bind(primals, params), self.bind([tangent], params)

    def transpose(self, cotangents: Tangents, x: Spec, *, sizes: Shape, axis: int) -> Tangents:
        specs = self.infer(x, sizes=sizes, axis=axis)
        return [concatenate(*map(or_zeros, cotangents, specs), axis=axis)]

    def stacked(self, x: Tensor, *, sizes: Shape, axis: int) -> list[Tensor]:
        return self.bind([x], {"sizes": sizes, "axis": axis + 1})


full = Full("full")
iota = Iota("iota")
broadcast = Broadcast("broadcast")
reshape = Reshape("reshape")
permute = Permute("permute")
slice_ = Slice("slice")
pad = Pad("pad")
concatenate = Concatenate("concatenate")
split = Split("split")


def replaced(values: Axes, axis: int, value: int) -> Axes:
    """`values` with another entry for `axis`."""
    return (*values[:axis], value, *values[axis + 1 :])


def offsets(sizes: Sequence[int]) -> list[int]:
    """Where each of several pieces starts when they lie end to end."""
    return list(itertools.accumulate(sizes, initial=0))[:-1]


def filled(value: Scalar, spec: Spec) -> Tensor:
    """A tensor of `value`, which is first rounded to the dtype, so that equal constants match."""
    with np.errstate(all="ignore"):
        return full(value=np.asarray(value, dtype=spec.dtype).item(), spec=spec)


def or_zeros(tangent: Tensor | None, spec: Spec) -> Tensor:
    """`tangent`, or the zeros that None stands for."""
    return filled(0, spec) if tangent is None else tangent


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """`broadcast`, unless there is nothing to do."""
    return x if x.shape == shape else broadcast(x, shape=shape)


def reshape_to(x: Tensor, shape: Shape) -> Tensor:
    """`reshape`, unless there is nothing to do."""
    return x if x.shape == shape else reshape(x, shape=shape)


def permute_to(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`permute`, unless there is nothing to do."""
    return x if list(axes) == list(range(x.ndim)) else permute(x, axes=tuple(axes))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    """`x` with the axis `source` moved to `destination`. Both count from the left."""
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return permute_to(x, axes)


def slice_axis(x: Tensor, axis: int, start: int, count: int) -> Tensor:
    """`count` neighbouring elements from `start` along `axis`."""
    if count == x.shape[axis]:
        return x
    first = replaced((0,) * x.ndim, axis, start)
    return slice_(x, start=first, step=(1,) * x.ndim, shape=replaced(x.shape, axis, count))


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` reversed along `axes`."""
    if not axes or not x.size:
        return x
    start = tuple(size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape))
    step = tuple(-1 if axis in axes else 1 for axis in range(x.ndim))
    return slice_(x, start=start, step=step, shape=x.shape)


def add_batch_axis(x: Tensor, size: int) -> Tensor:
    """`size` copies of `x` along a new first axis."""
    return broadcast(x, shape=(size, *x.shape))


def count_to(stop: int, dtype: DType = dtypes.int64) -> Tensor:
    """The vector of `range(stop)`."""
    return iota(spec=Spec((stop,), dtype), axis=0)


def pad_axis(x: Tensor, axis: int, before: int, after: int, value: Scalar = 0) -> Tensor:
    """`x` with so many elements of `value` at the two ends of `axis`."""
    widths = tuple((before, after, 0) if a == axis else (0, 0, 0) for a in range(x.ndim))
    return pad(x, widths=widths, value=value)


def delayed(x: Tensor, axis: int, distance: int, value: Scalar) -> Tensor:
    """`x` moved `distance` places along `axis`, with `value` in the places left open."""
    return slice_axis(pad_axis(x, axis, distance, 0, value), axis, 0, x.shape[axis])


def widths_around(whole: Shape, start: Axes, step: Axes, shape: Shape) -> tuple[Axes, ...]:
    """The widths that pad a slice, once it runs forwards, to its place in the shape `whole`."""
    widths = []
    for size, first, stride, count in zip(whole, start, step, shape, strict=True):
        low, high = sorted((first, first + stride * (count - 1)))
        widths.append((low, size - 1 - high, abs(stride) - 1))
    return tuple(widths)


def row_of(stacked: Tensor) -> Spec:
    """The type of one row along the first axis."""
    return stacked.spec.with_shape(stacked.shape[1:])
