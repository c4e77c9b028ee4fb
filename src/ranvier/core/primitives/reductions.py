"""Primitives that combine the elements along some axes."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from ranvier.core import dtypes
from ranvier.core.dtypes import DType, Scalar
from ranvier.core.errors import ShapeError
from ranvier.core.primitive import Primitive, Tangents
from ranvier.core.primitives import layout
from ranvier.core.primitives.elementwise import cast, select
from ranvier.core.primitives.indexed import take_along
from ranvier.core.primitives.layout import (
    Axes,
    count_to,
    delayed,
    filled,
    iota,
    reshape_to,
)
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

# Each is the name of the elementwise primitive that combines two elements.
Combiner: TypeAlias = Literal["add", "mul", "max", "min"]


def identity(op: str, dtype: DType) -> Scalar:
    """The value that `op` leaves others unchanged with, and gives for no elements."""
    if op in ("add", "mul"):
        return int(op == "mul")
    return dtypes.limits(dtype)[op == "min"]


class Reduce(Primitive):
    """The elements along `axes`, which are sorted and disappear, combined with `op`.

    On booleans, "max" is any and "min" is all. Extremes that tie share the derivative equally,
    unless `first` gives it all to the first.
    """

    def infer(self, x: Spec, *, op: Combiner, axes: Axes, first: bool = False) -> Spec:
        _require(op, x.dtype)
        if list(axes) != sorted(set(axes) & set(range(x.ndim))):
            raise ShapeError(f"Cannot reduce the axes {axes} of shape {x.shape}.")
        return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in axes)

    def tangent(
        self,
        tangents: Sequence[Tensor],
        out: Tensor,
        x: Tensor,
        *,
        op: Combiner,
        axes: Axes,
        first: bool = False,
    ) -> Tensor:
        (t,) = tangents
        if op == "add":
            return self(t, op="add", axes=axes)
        if op == "mul":
            return self(t * _product_of_others(x, axes), op="add", axes=axes)
        if first:
            chosen = _positions(x, axes) == _restore(first_position(x, out, axes), x, axes)
            return self(select(chosen, t, filled(0, t.spec)), op="add", axes=axes)
        wide = dtypes.at_least_float32(x.dtype)  # float16 cannot count far.
        ties = cast(x == _restore(out, x, axes), wide)
        total = self(cast(t, wide) * ties, op="add", axes=axes)
        return cast(total / self(ties, op="add", axes=axes), x.dtype)

    def transpose(self, cotangent: Tensor, x: Spec, *, op: Combiner, axes: Axes) -> Tangents:
        return [_restore(cotangent, x, axes)]

    def stacked(self, x: Tensor, *, axes: Axes, **params: object) -> Tensor:
        return self(x, axes=tuple(axis + 1 for axis in axes), **params)


class Cumulative(Primitive):
    """Each element combined by `op` with all those before it along `axis`."""

    def infer(self, x: Spec, *, op: Combiner, axis: int) -> Spec:
        _require(op, x.dtype)
        return x

    def tangent(
        self, tangents: Sequence[Tensor], out: Tensor, x: Tensor, *, op: Combiner, axis: int
    ) -> Tensor:
        (t,) = tangents
        if op == "add":
            return self(t, op="add", axis=axis)
        if op == "mul":
            # Doubling the reach of each product needs no division, so zeros are no special case.
            reach = 1
            while reach < x.shape[axis]:
                earlier = delayed(x, axis, reach, 1)
                x, t = x * earlier, t * earlier + delayed(t, axis, reach, 0) * x
                reach *= 2
            return t
        index = iota(spec=x.spec.with_dtype(dtypes.int64), axis=axis)
        source = self(select(x == out, index, filled(0, index.spec)), op="max", axis=axis)
        return take_along(t, source, axis)

    def transpose(self, cotangent: Tensor, x: Spec, *, op: Combiner, axis: int) -> Tangents:
        return [layout.flip(self(layout.flip(cotangent, [axis]), op="add", axis=axis), [axis])]

    def stacked(self, x: Tensor, *, op: Combiner, axis: int) -> Tensor:
        return self(x, op=op, axis=axis + 1)


reduce = Reduce("reduce")
cumulative = Cumulative("cumulative")


def _positions(x: Tensor, axes: Axes) -> Tensor:
    """For each element of `x`, its place in row-major order among those it is reduced with."""
    kept = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    count = math.prod(kept)
    dtype = dtypes.int32 if count < 2**31 else dtypes.int64
    return layout.broadcast_to(reshape_to(count_to(count, dtype), kept), x.shape)


def first_position(x: Tensor, extreme: Tensor, axes: Axes) -> Tensor:
    """The first place, in row-major order along `axes`, where `x` has its `extreme` or is NaN."""
    found = x == _restore(extreme, x, axes)
    if dtypes.is_floating(x.dtype):
        found = found | (x != x)
    index = _positions(x, axes)
    never = filled(identity("min", index.dtype), index.spec)
    return reduce(select(found, index, never), op="min", axes=axes)


def _require(op: Combiner, dtype: DType) -> None:
    dtypes.require(f"A reduction by {op}", dtype, "iufc" if op in ("add", "mul") else "biuf")


def _restore(reduced: Tensor, x: Tensor | Spec, axes: Axes) -> Tensor:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return layout.broadcast_to(reshape_to(reduced, kept), x.shape)


def _product_of_others(x: Tensor, axes: Axes) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
    moved = layout.permute_to(x, order)
    last = x.ndim - len(axes)
    rows = reshape_to(moved, (*moved.shape[:last], math.prod(moved.shape[last:])))

    def before(values: Tensor) -> Tensor:
        return cumulative(delayed(values, last, 1, 1), op="mul", axis=last)

    others = before(rows) * layout.flip(before(layout.flip(rows, [last])), [last])
    return layout.permute_to(reshape_to(others, moved.shape), [*map(order.index, range(x.ndim))])
