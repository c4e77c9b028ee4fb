"""Primitives that make or move elements."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.export.tracing.program import advice
from ranvier.export.tracing.sizes import BATCH, Polynomial, Power, Shape, Size
from ranvier.export.writing.builder import Builder, Inexpressible, Operand, Value, carrier, integers

_BEFORE_THE_START = -(2**63) + 1


def fixed(what: str, sizes: Sequence[Size]) -> list[int]:
    """`sizes` as numbers, for an operator that takes them as attributes."""
    numbers = [size for size in sizes if isinstance(size, int)]
    if axes := {axis for size in sizes if isinstance(size, Polynomial) for axis in size.axes}:
        along = "the batch axis" if axes == {BATCH} else "a dynamic length"
        raise Inexpressible(f"it has {what} along {along}. {advice(axes)}")
    return numbers


def reshaped(b: Builder, name: str, shape: Sequence[Size]) -> str:
    return b.op("Reshape", name, b.vector(shape), allowzero=1)


def permuted(b: Builder, name: str, axes: Sequence[int]) -> str:
    return name if list(axes) == sorted(axes) else b.op("Transpose", name, perm=list(axes))


def flipped(b: Builder, name: str) -> str:
    """The first axis reversed."""
    return b.op("Slice", name, *map(integers, ([-1], [_BEFORE_THE_START], [0], [-1])))


def padded(b: Builder, name: str, widths: Sequence[tuple[Size, Size]], fill: Operand) -> str:
    """`name` with `fill` before and after each of its axes."""
    edges = [pair[side] for side in (0, 1) for pair in widths]
    # ONNX Runtime takes a Pad that lists no axes for a pooling's own padding, which is not zero,
    # and moves a Transpose past one that lists only some as if it listed all.
    axes = integers(range(len(widths)))
    return b.op("Pad", name, b.vector(edges), fill, axes) if any(edges) else name


def along(rank: int, axis: int, before: int, after: int) -> list[tuple[Size, Size]]:
    """The widths that pad one axis."""
    return [(before, after) if each == axis else (0, 0) for each in range(rank)]


def _full(b: Builder, shape: Shape, *, value: Any, dtype: DType) -> Value:
    if isinstance(value, Polynomial | Power):
        return Value(b.name(b.number(value, dtype)), dtype, shape, ())
    with np.errstate(over="ignore"):
        return b.known(np.full((), value, dtype)).broadcast_to(shape)


def _iota(b: Builder, shape: Shape, *, axis: int, dtype: DType) -> Value:
    stored = (shape[axis], *[1] * (len(shape) - axis - 1))
    return Value(b.narrowed(reshaped(b, b.range(shape[axis]), stored), dtype), dtype, shape, stored)


def _slice(
    b: Builder, _shape: Shape, x: Value, *, start: Shape, step: Shape, shape: Shape
) -> Operand:
    starts, steps = b.vector(start), b.vector(step)
    ends = b.op("Add", starts, b.op("Mul", steps, b.vector(shape)))
    if any(stride < 0 for stride in fixed("a step", step)):  # A negative end would wrap round.
        ends = b.op("Where", b.op("Less", ends, integers(0)), integers(_BEFORE_THE_START), ends)
    return b.op("Slice", b.dense(x), starts, ends, integers(range(len(shape))), steps)


def _pad(b: Builder, _shape: Shape, x: Value, *, widths: tuple[Shape, ...], value: Any) -> str:
    name, fill, rank = b.dense(x), b.number(value, x.dtype), len(widths)
    sizes = list(x.shape)
    for axis, (_, _, between) in enumerate(widths):
        if between == 0 or sizes[axis] in (0, 1):
            continue
        # Give each element its gap along a new axis, merge that in, and cut off the last gap.
        size, (gap,) = sizes[axis], fixed("padding between elements", [between])
        apart = b.op("Unsqueeze", name, integers([axis + 1]))
        apart = padded(b, apart, along(rank + 1, axis + 1, 0, gap), fill)
        sizes[axis] = size * (gap + 1)
        name = b.op("Slice", reshaped(b, apart, sizes), *map(integers, ([0], [-gap], [axis])))
        sizes[axis] = size * (gap + 1) + -gap
    return padded(b, name, [(before, after) for before, after, _ in widths], fill)


def _split(b: Builder, _shape: Shape, x: Value, *, sizes: Shape, axis: int) -> list[str]:
    return b.ops("Split", [b.dense(x), b.vector(sizes)], len(sizes), axis=axis)


def _gather(b: Builder, _shape: Shape, x: Value, *indices: Value) -> str:
    if len(indices) == 1:
        return b.op("Gather", b.dense(x), b.dense(indices[0]))
    columns = [b.op("Unsqueeze", b.dense(index), integers([-1])) for index in indices]
    return b.op("GatherND", b.dense(x), b.op("Concat", *columns, axis=-1))


def scattered(b: Builder, matrix: str, places: str, updates: str, rank: int, op: str) -> str:
    """`matrix` with `updates` written by `op` in the rows at `places`, which has `rank` axes."""
    # ONNX Runtime's ScatterND shares the places among threads, which race where one repeats.
    rows, column = (b.op("Flatten", name, axis=rank) for name in (updates, places))
    if op == "set":
        rows = b.op("Gather", rows, _last_writers(b, matrix, reshaped(b, places, [-1])))
    spread = b.op("Expand", column, b.op("Shape", rows))
    return b.op("ScatterElements", matrix, spread, rows, reduction="none" if op == "set" else op)


def _last_writers(b: Builder, matrix: str, places: str) -> str:
    """For each of `places`, the last that equals it. ONNX lets any of them win."""
    order = b.op("Range", integers(0), b.op("Size", places), integers(1))
    zeros = b.op("Expand", integers(0), b.op("Shape", matrix, end=1))
    return b.op("Gather", b.op("ScatterElements", zeros, places, order, reduction="max"), places)


def _scatter(b: Builder, shape: Shape, x: Value, updates: Value, *indices: Value, op: str) -> str:
    places = b.dense(indices[0])
    for size, index in zip(shape[1:], indices[1:], strict=False):
        places = b.op("Add", b.op("Mul", places, b.number(size, dtypes.int64)), b.dense(index))
    matrix, rows = b.op("Flatten", b.dense(x), axis=len(indices)), b.dense(updates)

    def combined(matrix: str, rows: str, dtype: DType | None = None, op: str = op) -> str:
        if dtype is not None:
            matrix, rows = b.cast(matrix, dtype), b.cast(rows, dtype)
        return reshaped(b, scattered(b, matrix, places, rows, len(indices[0].shape), op), shape)

    if op == "set":
        return combined(matrix, rows)
    if x.dtype == dtypes.bool_:
        return b.cast(combined(matrix, rows, dtypes.int64), dtypes.bool_)
    if dtypes.is_integer(x.dtype):
        return b.narrowed(combined(matrix, rows), x.dtype)
    if op in ("max", "min"):  # Runtimes may skip a NaN.
        nans = combined(b.op("IsNaN", matrix), b.op("IsNaN", rows), dtypes.int64, "max")
        is_nan = b.cast(nans, dtypes.bool_)
        return b.op("Where", is_nan, b.number(np.nan, x.dtype), combined(matrix, rows))
    if op == "add" and carrier(x.dtype) == dtypes.float32:  # A long sum would drift.
        return b.cast(combined(matrix, rows, dtypes.float64), dtypes.float32)
    return combined(matrix, rows)


RULES: dict[str, Callable[..., Any]] = {
    "full": _full,
    "iota": _iota,
    "broadcast": lambda _b, _shape, x, shape: x.broadcast_to(shape),
    "reshape": lambda b, _shape, x, shape: reshaped(b, b.dense(x), shape),
    "permute": lambda b, _shape, x, axes: permuted(b, b.dense(x), axes),
    "concatenate": lambda b, _shape, *xs, axis: b.op("Concat", *map(b.dense, xs), axis=axis),
    "slice": _slice,
    "pad": _pad,
    "split": _split,
    "gather": _gather,
    "scatter": _scatter,
}
