"""Reductions and matrix products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.primitives.reductions import identity
from ranvier.export.tracing.sizes import Shape
from ranvier.export.writing.builder import Builder, Declared, Value, integers
from ranvier.export.writing.rules.elementwise import RULES as ELEMENTWISE
from ranvier.export.writing.rules.formula import common_shape
from ranvier.export.writing.rules.layout import along, fixed, padded, reshaped
from ranvier.export.writing.rules.sorting import top

_REDUCERS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


def _reduce(
    b: Builder, _shape: Shape, x: Value, *, op: str, axes: tuple[int, ...], first: bool = False
) -> str:
    if dtypes.is_integer(x.dtype):
        name, shape = b.dense(x), x.shape
        for axis in reversed(axes):
            name = _reduce_integers(b, name, shape, op, axis)
            shape = shape[:axis] + shape[axis + 1 :]
        return b.narrowed(name, x.dtype)
    options = {"keepdims": 0, "noop_with_empty_axes": 1}
    if x.dtype == dtypes.bool_:
        # Counted, since ONNX Runtime's least of no integers is 0.
        counted = b.cast(b.dense(x) if op == "max" else b.op("Not", b.dense(x)), dtypes.int64)
        count = b.op("ReduceSum", counted, integers(axes), **options)
        return b.op("Greater" if op == "max" else "Equal", count, integers(0))
    name = b.op(_REDUCERS[op], b.dense(x), integers(axes), **options)
    if op in ("max", "min"):
        # Runtimes may skip a NaN. A sum of sizes is NaN only if it meets one.
        total = b.op("ReduceSum", b.op("Abs", b.dense(x)), integers(axes), **options)
        return b.op("Where", b.op("IsNaN", total), total, name)
    return name


def _reduce_integers(b: Builder, name: str, shape: Shape, op: str, axis: int) -> str:
    """ONNX Runtime's own sums and products go through doubles, and its extremes miscompare."""
    if op == "mul":
        return _product(b, name, shape, axis)
    # With the identity in front, an empty axis is no special case.
    fill = b.number(identity(op, dtypes.int64), dtypes.int64)
    name = padded(b, name, along(len(shape), axis, 1, 0), fill)
    if op == "add":
        name = b.op("CumSum", name, integers(axis))
    else:
        name = top(b, name, shape, axis, 1, largest=op == "max")[0]
    return b.op("Gather", name, integers(-1), axis=axis)


def _product(b: Builder, name: str, shape: Shape, axis: int) -> str:
    rest = shape[:axis] + shape[axis + 1 :]
    index: Declared = (b.fresh("index"), dtypes.int64, ())
    goes_on: Declared = (b.fresh("goes_on"), dtypes.bool_, ())
    total: Declared = (b.fresh("product"), dtypes.int64, rest)

    def multiply() -> list[Declared]:
        following = b.op("Mul", total[0], b.op("Gather", name, index[0], axis=axis))
        return [(b.output(goes_on[0]), *goes_on[1:]), (b.output(following), *total[1:])]

    count, ones = b.number(shape[axis], dtypes.int64), b.op("Expand", integers(1), b.vector(rest))
    return b.op(
        "Loop", count, np.array(True), ones, body=b.graph([index, goes_on, total], multiply)
    )


def _cumulative(b: Builder, shape: Shape, x: Value, *, op: str, axis: int) -> str | Value:
    if op == "add":
        return b.wrapped(b.op("CumSum", b.dense(x), integers(axis)), x.dtype)
    # ONNX has no other running totals. Each round doubles the reach (Hillis and Steele).
    (length,) = fixed(f"a cumulative {op}", [shape[axis]])
    fill = b.number(identity(op, x.dtype), x.dtype)
    for doubling in range(max(length - 1, 0).bit_length()):
        kept = b.op("Slice", b.dense(x), *map(integers, ([0], [-(2**doubling)], [axis])))
        earlier = padded(b, kept, along(len(shape), axis, 2**doubling, 0), fill)
        x = ELEMENTWISE[op](b, shape, x, Value(earlier, x.dtype, shape, shape))
    return x


def dot(b: Builder, shape: Shape, x: Value, y: Value) -> Value:
    """The matrix product."""
    # MatMul broadcasts the leading axes itself.
    x, y = (
        v if v.stored[-2:] == v.shape[-2:] else Value(b.dense(v), v.dtype, v.shape, v.shape)
        for v in (x, y)
    )
    stored = common_shape(x.stored[:-2], y.stored[:-2]) + shape[-2:]
    if x.dtype != dtypes.float64:
        return Value(b.wrapped(b.op("MatMul", x.name, y.name), x.dtype), x.dtype, shape, stored)
    # ONNX Runtime 1.22 folds a Transpose into a MatMul beside it, and then has no kernel for
    # float64. It cannot move one past a Reshape that adds an axis.
    product = b.op("MatMul", *[reshaped(b, v.name, (1, *v.stored)) for v in (x, y)])
    return Value(reshaped(b, product, stored), x.dtype, shape, stored)


RULES: dict[str, Callable[..., Any]] = {"reduce": _reduce, "cumulative": _cumulative, "dot": dot}
