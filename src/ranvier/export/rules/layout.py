"""Primitives that make or move elements."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.export.builder import Builder, Inexpressible, Operand, Value, integers
from ranvier.export.program import FIXED_BATCH_ADVICE
from ranvier.export.sizes import Polynomial, Power, Shape, Size

_BEFORE_THE_START = -(2**63) + 1


def fixed(what: str, sizes: Sequence[Size]) -> list[int]:
    """`sizes` as numbers, for an operator that takes them as attributes."""
    numbers = [size for size in sizes if isinstance(size, int)]
    if len(numbers) < len(sizes):
        raise Inexpressible(f"it has {what} along the batch axis. {FIXED_BATCH_ADVICE}")
    return numbers


def reshaped(b: Builder, name: str, shape: Sequence[Size]) -> str:
    return b.op("Reshape", name, b.vector(shape), allowzero=1)


def permuted(b: Builder, name: str, axes: Sequence[int]) -> str:
    return name if list(axes) == sorted(axes) else b.op("Transpose", name, perm=list(axes))


def flipped(b: Builder, name: str) -> str:
    """The first axis reversed."""
    return b.op("Slice", name, *map(integers, ([-1], [_BEFORE_THE_START], [0], [-1])))


def _range(b: Builder, count: Size) -> str:
    return b.op("Range", integers(0), b.number(count, dtypes.int64), integers(1))


def _full(b: Builder, shape: Shape, *, value: Any, dtype: DType) -> Value:
    if isinstance(value, Polynomial | Power):
        return Value(b.name(b.number(value, dtype)), dtype, shape, ())
    with np.errstate(over="ignore"):
        return b.known(np.full((), value, dtype)).broadcast_to(shape)


def _iota(b: Builder, shape: Shape, *, axis: int, dtype: DType) -> Value:
    stored = (shape[axis], *[1] * (len(shape) - axis - 1))
    return Value(
        b.narrowed(reshaped(b, _range(b, shape[axis]), stored), dtype), dtype, shape, stored
    )


def _slice(
    b: Builder, _shape: Shape, x: Value, *, start: Shape, step: Shape, shape: Shape
) -> Operand:
    if 0 in shape:
        return b.op("Expand", b.number(0, x.dtype), b.vector(shape))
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
        size, gap = fixed("padding between elements", [sizes[axis], between])
        apart = b.op("Unsqueeze", name, integers([axis + 1]))
        apart = b.op("Pad", apart, integers([0, gap]), fill, integers([axis + 1]))
        sizes[axis] = size * (gap + 1)
        name = b.op("Slice", reshaped(b, apart, sizes), *map(integers, ([0], [-gap], [axis])))
        sizes[axis] = size * (gap + 1) - gap
    edges = [widths[axis][side] for side in (0, 1) for axis in range(rank)]
    return b.op("Pad", name, b.vector(edges), fill) if any(edges) else name


def _split(b: Builder, _shape: Shape, x: Value, *, sizes: Shape, axis: int) -> list[str]:
    return b.ops("Split", [b.dense(x), b.vector(sizes)], len(sizes), axis=axis)


def _gather(b: Builder, _shape: Shape, x: Value, *indices: Value) -> str:
    if len(indices) == 1:
        return b.op("Gather", b.dense(x), b.dense(indices[0]))
    columns = [b.op("Unsqueeze", b.dense(index), integers([-1])) for index in indices]
    return b.op("GatherND", b.dense(x), b.op("Concat", *columns, axis=-1))


def scattered(b: Builder, matrix: str, places: str, updates: str, rank: int, op: str) -> str:
    """`matrix` with `updates` set in or added to the rows at `places`, which has `rank` axes."""
    # ONNX Runtime's ScatterND shares the places among threads, which race where one repeats.
    rows, column = (b.op("Flatten", name, axis=rank) for name in (updates, places))
    spread = b.op("Expand", column, b.op("Shape", rows))
    return b.op("ScatterElements", matrix, spread, rows, reduction="none" if op == "set" else op)


def _scatter(b: Builder, shape: Shape, x: Value, updates: Value, *indices: Value, op: str) -> str:
    places = b.dense(indices[0])
    for size, index in zip(shape[1:], indices[1:], strict=False):
        places = b.op("Add", b.op("Mul", places, b.number(size, dtypes.int64)), b.dense(index))
    matrix = b.op("Flatten", b.dense(x), axis=len(indices))
    matrix = scattered(b, matrix, places, b.dense(updates), len(indices[0].shape), op)
    total = reshaped(b, matrix, shape)
    return b.narrowed(total, x.dtype) if op == "add" and dtypes.is_integer(x.dtype) else total


def _argsort(b: Builder, shape: Shape, x: Value) -> str:
    def order(keys: str) -> str:
        return b.ops("TopK", [keys, b.vector(shape[-1:])], 2, largest=0)[1]

    keys = b.dense(x)
    if not dtypes.is_floating(x.dtype):
        return order(b.cast(keys, dtypes.int64))
    # TopK is stable but has no place for NaN, so a second sort moves those to the end.
    is_nan = b.op("IsNaN", keys)
    first = order(b.op("Where", is_nan, b.number(0, x.dtype), keys))
    second = order(b.op("GatherElements", b.cast(is_nan, dtypes.int64), first, axis=-1))
    return b.op("GatherElements", first, second, axis=-1)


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
    "argsort": _argsort,
}
