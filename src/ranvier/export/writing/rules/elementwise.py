"""Elementwise primitives that are exact."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.export.tracing.sizes import Shape, Size
from ranvier.export.writing.builder import Builder, Value, carrier, integers
from ranvier.export.writing.rules.formula import Formula, as_rule, is_negative, operator


def _comparison(kind: str) -> Callable[..., Value]:
    def formula(f: Formula, *operands: str) -> str:
        if f.dtype == dtypes.bool_:
            operands = tuple(f.builder.cast(x, dtypes.int64) for x in operands)
        return f(kind, *operands)

    return as_rule(formula, result=dtypes.bool_)


def _select(f: Formula, condition: str, x: str, y: str) -> str:
    if f.dtype == dtypes.bool_:
        return f("Or", f("And", condition, x), f("And", f("Not", condition), y))
    return f("Where", condition, x, y)


def _convert(f: Formula, x: str, *, dtype: DType) -> str:
    b = f.builder
    if not (dtypes.is_floating(f.dtype) and dtypes.is_integer(dtype)):
        wide = x if carrier(dtype) == carrier(f.dtype) else b.cast(x, carrier(dtype))
        return b.narrowed(wide, dtype)
    # ONNX leaves NaN and values out of range undefined.
    info = np.iinfo(dtype)
    too_large = f("GreaterOrEqual", x, float(info.max + 1))
    inside = f("Where", f("Or", too_large, f("IsNaN", x)), 0, f("Max", x, float(info.min)))
    return b.op("Where", too_large, integers(info.max), b.cast(inside, carrier(dtype)))


def _divide(f: Formula, x: str, y: str) -> str:
    if dtypes.is_floating(f.dtype):
        return f("Div", x, y)
    # A zero divisor, and the least integer over -1, would stop the runtime.
    is_awkward = f("Or", f("Equal", y, 0), f("Equal", y, -1))
    return f("Where", is_awkward, f("Mul", x, y), f("Div", x, f("Where", is_awkward, 1, y)))


def _remainder(f: Formula, x: str, y: str) -> str:
    if dtypes.is_floating(f.dtype):
        return f("Mod", x, y, fmod=1)
    return f("Where", f("Equal", y, 0), 0, f("Sub", x, f("Mul", _divide(f, x, y), y)))


def _shift(f: Formula, x: str, y: str, direction: str) -> str:
    """A logical shift, which gives zero for a distance outside the width."""
    b = f.builder
    unsigned = [b.cast(operand, dtypes.uint64) for operand in (x, f("BitwiseAnd", y, 63))]
    shifted = b.cast(b.op("BitShift", *unsigned, direction=direction), dtypes.int64)
    return f("Where", f("Or", f("Less", y, 0), f("Greater", y, 63)), 0, shifted)


def _shift_right(f: Formula, x: str, y: str) -> str:
    sign = f("Where", f("Less", x, 0), -1, 0)
    return f("BitwiseXor", _shift(f, f("BitwiseXor", x, sign), y, "RIGHT"), sign)


def _extreme(f: Formula, x: str, y: str, *, kind: str) -> str:
    if dtypes.is_integer(f.dtype):
        # Before 1.32, ONNX Runtime's Max and Min compare the low half of an int64 as signed.
        return f("Where", f("Greater" if kind == "Max" else "Less", x, y), x, y)
    return operator(kind, "Or" if kind == "Max" else "And")(f, x, y)


def _power(f: Formula, x: str, y: str) -> str:
    if dtypes.is_floating(f.dtype):
        return f("Pow", x, y)
    # ONNX Runtime's Pow goes through doubles, so square and multiply, a bit of `y` at a time.
    is_lost = f("And", f("Less", y, 0), f("Not", f("Equal", f("Abs", x), 1)))
    total = f("Where", is_lost, 0, 1)
    for bit in range(int(np.iinfo(f.dtype).max).bit_length()):
        total = f("Where", f("Equal", f("BitwiseAnd", y, 2**bit), 0), total, f("Mul", total, x))
        x = f("Mul", x, x)
    return total


def signbit(b: Builder, x: Value) -> str:
    """Whether the sign bit is set. That of a NaN is unspecified."""
    return is_negative(Formula(b, x.dtype), b.dense(x))


def _check_index(
    b: Builder, _shape: Shape, index: Value, *, size: Size, wrap: bool, what: str
) -> str:
    """The indices, looked up in `range(size)`: that makes the runtime refuse those outside it."""
    count, name = b.number(size, dtypes.int64), b.dense(index)
    if not wrap:
        name = b.op("Where", b.op("Less", name, integers(0)), count, name)
    return b.op("Gather", b.range(size), name)


RULES: dict[str, Callable[..., Any]] = {
    **{name: as_rule(operator(name.title())) for name in ("floor", "round", "sqrt")},
    **{
        name: as_rule(operator(name.title()), wraps=True)
        for name in ("neg", "abs", "add", "sub", "mul")
    },
    **{
        name: as_rule(operator(f"Bitwise{name.title()}", name.title()), wraps=name == "not")
        for name in ("not", "and", "or", "xor")
    },
    "max": as_rule(partial(_extreme, kind="Max")),
    "min": as_rule(partial(_extreme, kind="Min")),
    "pow": as_rule(_power, wraps=True),
    "div": as_rule(_divide, wraps=True),
    "rem": as_rule(_remainder),
    "shift_left": as_rule(lambda f, x, y: _shift(f, x, y, "LEFT"), wraps=True),
    "shift_right": as_rule(_shift_right),
    "eq": _comparison("Equal"),
    "lt": _comparison("Less"),
    "le": _comparison("LessOrEqual"),
    "select": as_rule(_select),
    "convert": as_rule(_convert),
    "stop_gradient": lambda _b, _shape, x: x,
    "check_index": _check_index,
}
