"""Reductions and matrix products."""

from collections.abc import Callable
from typing import Any

from ranvier.core import dtypes
from ranvier.core.primitives.reductions import identity
from ranvier.export.builder import Builder, Value, integers
from ranvier.export.rules.elementwise import common_shape
from ranvier.export.rules.layout import fixed
from ranvier.export.sizes import Shape

_REDUCERS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


def _as_numbers(b: Builder, x: Value) -> str:
    return b.cast(b.dense(x), dtypes.int64) if x.dtype == dtypes.bool_ else b.dense(x)


def _restored(b: Builder, name: str, x: Value) -> str:
    if x.dtype == dtypes.bool_:
        return b.op("Greater", name, integers(0))
    return b.narrowed(name, x.dtype) if dtypes.is_integer(x.dtype) else name


def _reduce(
    b: Builder, _shape: Shape, x: Value, *, op: str, axes: tuple[int, ...], first: bool = False
) -> str:
    if op == "add" and x.dtype == dtypes.int64:
        # ONNX Runtime's ReduceSum goes through doubles and loses low bits. Its CumSum does not.
        name = b.dense(x)
        for axis in reversed(axes):
            padded = b.op("Pad", name, integers([1, 0]), "", integers([axis]))
            name = b.op("Gather", b.op("CumSum", padded, integers(axis)), integers(-1), axis=axis)
        return name
    options = {"keepdims": 0, "noop_with_empty_axes": 1}
    return _restored(b, b.op(_REDUCERS[op], _as_numbers(b, x), integers(axes), **options), x)


def _cumulative(b: Builder, shape: Shape, x: Value, *, op: str, axis: int) -> str:
    name = _as_numbers(b, x)
    if op == "add":
        return _restored(b, b.op("CumSum", name, integers(axis)), x)
    # ONNX has no other running totals. Each round doubles the reach (Hillis and Steele).
    (length,) = fixed(f"a cumulative {op}", [shape[axis]])
    dtype = dtypes.int64 if x.dtype == dtypes.bool_ else x.dtype
    fill, axes = b.number(identity(op, dtype), dtype), integers([axis])
    for doubling in range(max(length - 1, 0).bit_length()):
        earlier = b.op("Slice", name, integers([0]), integers([-(2**doubling)]), axes)
        name = b.op(op.title(), name, b.op("Pad", earlier, integers([2**doubling, 0]), fill, axes))
    return _restored(b, name, x)


def _dot(b: Builder, shape: Shape, x: Value, y: Value) -> Value:
    # MatMul broadcasts the leading axes itself.
    x, y = (
        v if v.stored[-2:] == v.shape[-2:] else Value(b.dense(v), v.dtype, v.shape, v.shape)
        for v in (x, y)
    )
    stored = common_shape(x.stored[:-2], y.stored[:-2]) + shape[-2:]
    return Value(_restored(b, b.op("MatMul", x.name, y.name), x), x.dtype, shape, stored)


RULES: dict[str, Callable[..., Any]] = {"reduce": _reduce, "cumulative": _cumulative, "dot": _dot}
