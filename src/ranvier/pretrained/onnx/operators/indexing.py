"""Reading and writing at indices."""

from typing import Any, Literal, TypeAlias

import numpy as np

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.tensor import Tensor
from ranvier.pretrained.onnx.rules import Known, Wished, from_start, operator

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min"]


@operator("Gather")
def gather(x: Tensor, indices: Wished, /, *, axis: int = 0) -> Tensor:
    is_number = isinstance(indices, np.ndarray) and not indices.ndim
    index = indices.item() if is_number else indices
    return x[(slice(None),) * from_start(axis, x.ndim) + (index,)]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, /, *, axis: int = 0) -> Tensor:
    return x[_along(indices, axis)]


@operator("GatherND")
def gather_coordinates(x: Tensor, indices: Tensor, /, *, batch_dims: int = 0) -> Tensor:
    rows = [_counting(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return x[(*rows, *ops.unstack(indices, -1))]


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, /, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return _written(x, _along(indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_coordinates(
    x: Tensor, indices: Tensor, updates: Tensor, /, *, reduction: Reduction = "none"
) -> Tensor:
    return _written(x, tuple(ops.unstack(indices, -1)), updates, reduction)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Known, values: Tensor, /, *, axis: int = -1) -> Tensor:
    """An index out of range is all off."""
    count, labels = int(np.asarray(depth).item()), ops.astype(indices, dtypes.int64)
    is_on = ops.where(labels < 0, labels + count, labels)[..., None] == ops.arange(count)
    return ops.moveaxis(ops.where(is_on, values[1], values[0]), -1, axis)


@operator("Trilu")
def triangle(x: Tensor, k: Any = 0, /, *, upper: int = 1) -> Tensor:
    above = ops.arange(x.shape[-1]) - ops.arange(x.shape[-2])[:, None]
    return ops.where(above >= k if upper else above <= k, x, ops.zeros((), x.dtype))


@operator("NonZero")
def nonzero(x: Known, /) -> Any:
    return np.array(np.nonzero(np.atleast_1d(x)), np.int64)


@operator("Compress")
def compress(x: Tensor, condition: Known, /, *, axis: int | None = None) -> Tensor:
    return ops.take(x.flatten() if axis is None else x, np.flatnonzero(condition), axis or 0)


@operator("ReverseSequence")
def reverse_sequences(
    x: Tensor, lengths: Tensor, /, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    steps, ends = _counting(x.shape[:2], time_axis), ops.expand_dims(lengths, 1 - batch_axis)
    return x[_along(ops.where(steps < ends, ends - 1 - steps, steps), time_axis)]


def _counting(shape: tuple[int, ...], axis: int) -> Tensor:
    """The positions along one axis of `shape`, which broadcast along the others."""
    return ops.arange(shape[axis]).reshape((shape[axis],) + (1,) * (len(shape) - axis - 1))


def _along(indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """The index that is `indices` along `axis`, and each one's own position along the others."""
    axis = from_start(axis, indices.ndim)
    return tuple(indices if a == axis else _counting(indices.shape, a) for a in range(indices.ndim))


def _written(x: Tensor, index: tuple[Tensor, ...], updates: Tensor, how: Reduction) -> Tensor:
    at = x.at[index]
    writes = {"none": at.set, "add": at.add, "mul": at.multiply, "max": at.max, "min": at.min}
    return writes[how](updates)
