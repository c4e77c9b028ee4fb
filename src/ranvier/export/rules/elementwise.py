"""Elementwise primitives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.export.builder import Builder, Operand, Value, carrier, integers
from ranvier.export.sizes import Shape, Size

# ONNX Runtime has these for float32 alone.
_SINGLE_ONLY = frozenset(
    ["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Erf"]
)


class _Formula:
    """Writes operators on operands of one dtype, among which Python's numbers may stand."""

    def __init__(self, builder: Builder, dtype: DType) -> None:
        self.builder = builder
        self.dtype = dtype

    def __call__(self, kind: str, *operands: Operand | float, **attributes: Any) -> str:
        wide = carrier(self.dtype)
        named = [np.array(x, wide) if isinstance(x, int | float) else x for x in operands]
        if wide == dtypes.float64 and kind in _SINGLE_ONLY:
            single = self.builder.cast(named[0], dtypes.float32)
            return self.builder.cast(self.builder.op(kind, single), wide)
        return self.builder.op(kind, *named, **attributes)


def _rule(
    formula: Callable[..., str], *, result: DType | None = None, wraps: bool = False
) -> Callable[..., Value]:
    """A rule that works on operands as they are stored, and puts off the rest of a broadcast."""

    def rule(b: Builder, shape: Shape, *operands: Value, **params: Any) -> Value:
        dtype = operands[-1].dtype
        name = formula(_Formula(b, dtype), *[operand.name for operand in operands], **params)
        if wraps and dtypes.is_integer(dtype):
            name = b.narrowed(name, dtype)
        stored = common_shape(*[operand.stored for operand in operands])
        return Value(name, params.get("dtype", result or dtype), shape, stored)

    return rule


def common_shape(*shapes: Shape) -> Shape:
    """The shape to which ONNX broadcasts `shapes`."""
    rank = max(map(len, shapes))
    padded: list[tuple[Size, ...]] = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((s for s in sizes if s != 1), 1) for sizes in zip(*padded, strict=True))


def _operator(kind: str, for_booleans: str = "") -> Callable[..., str]:
    def formula(f: _Formula, *operands: str) -> str:
        return f(for_booleans if f.dtype == dtypes.bool_ else kind, *operands)

    return formula


def _comparison(kind: str) -> Callable[..., Value]:
    def formula(f: _Formula, *operands: str) -> str:
        if f.dtype == dtypes.bool_:
            operands = tuple(f.builder.cast(x, dtypes.int64) for x in operands)
        return f(kind, *operands)

    return _rule(formula, result=dtypes.bool_)


def _select(f: _Formula, condition: str, x: str, y: str) -> str:
    if f.dtype == dtypes.bool_:
        return f("Or", f("And", condition, x), f("And", f("Not", condition), y))
    return f("Where", condition, x, y)


def _convert(f: _Formula, x: str, *, dtype: DType) -> str:
    b = f.builder
    if not (dtypes.is_floating(f.dtype) and dtypes.is_integer(dtype)):
        wide = x if carrier(dtype) == carrier(f.dtype) else b.cast(x, carrier(dtype))
        return b.narrowed(wide, dtype)
    # ONNX leaves NaN and values out of range undefined.
    info = np.iinfo(dtype)
    too_large = f("GreaterOrEqual", x, float(info.max + 1))
    inside = f("Where", f("Or", too_large, f("IsNaN", x)), 0, f("Max", x, float(info.min)))
    return b.op("Where", too_large, integers(info.max), b.cast(inside, carrier(dtype)))


def _divide(f: _Formula, x: str, y: str) -> str:
    if dtypes.is_floating(f.dtype):
        return f("Div", x, y)
    # A zero divisor, and the least integer over -1, would stop the runtime.
    is_awkward = f("Or", f("Equal", y, 0), f("Equal", y, -1))
    return f("Where", is_awkward, f("Mul", x, y), f("Div", x, f("Where", is_awkward, 1, y)))


def _remainder(f: _Formula, x: str, y: str) -> str:
    if dtypes.is_floating(f.dtype):
        return f("Mod", x, y, fmod=1)
    return f("Where", f("Equal", y, 0), 0, f("Sub", x, f("Mul", _divide(f, x, y), y)))


def _shift(f: _Formula, x: str, y: str, direction: str) -> str:
    """A logical shift, which gives zero for a distance outside the width."""
    b = f.builder
    unsigned = [b.cast(operand, dtypes.uint64) for operand in (x, f("BitwiseAnd", y, 63))]
    shifted = b.cast(b.op("BitShift", *unsigned, direction=direction), dtypes.int64)
    return f("Where", f("Or", f("Less", y, 0), f("Greater", y, 63)), 0, shifted)


def _shift_right(f: _Formula, x: str, y: str) -> str:
    sign = f("Where", f("Less", x, 0), -1, 0)
    return f("BitwiseXor", _shift(f, f("BitwiseXor", x, sign), y, "RIGHT"), sign)


def _log1p(f: _Formula, x: str) -> str:
    """Kahan's correction for the rounding of `1 + x`."""
    total = f("Add", x, 1)
    rounded = f("Sub", total, 1)
    corrected = f("Mul", f("Log", total), f("Div", x, rounded))
    return f("Where", f("Or", f("Equal", rounded, 0), f("Equal", x, math.inf)), x, corrected)


def _expm1(f: _Formula, x: str) -> str:
    near_zero = f("Mul", f("Tanh", f("Mul", x, 0.5)), f("Add", f("Exp", x), 1))
    return f("Where", f("Less", f("Abs", x), 0.5), near_zero, f("Sub", f("Exp", x), 1))


def _is_negative(f: _Formula, x: str) -> str:
    return f("Or", f("Less", x, 0), f("Less", f("Div", 1, x), 0))


def signbit(b: Builder, x: Value) -> str:
    """Whether the sign bit is set. That of a NaN is unspecified."""
    return _is_negative(_Formula(b, x.dtype), b.dense(x))


def _atan2(f: _Formula, y: str, x: str) -> str:
    rise, run = f("Abs", y), f("Abs", x)
    slope = f("Where", f("Equal", rise, run), f("Sign", rise), f("Div", rise, run))
    angle = f("Atan", slope)
    angle = f("Where", _is_negative(f, x), f("Sub", math.pi, angle), angle)
    return f("Where", _is_negative(f, y), f("Neg", angle), angle)


def _check_index(
    b: Builder, _shape: Shape, index: Value, *, size: Size, wrap: bool, what: str
) -> str:
    """The indices, looked up in `range(size)`: that makes the runtime refuse those outside it."""
    count, name = b.number(size, dtypes.int64), b.dense(index)
    if not wrap:
        name = b.op("Where", b.op("Less", name, integers(0)), count, name)
    return b.op("Gather", b.op("Range", integers(0), count, integers(1)), name)


_SAME_NAME = (
    *("floor", "round", "sqrt", "exp", "log", "sigmoid", "erf"),
    *(
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    ),
)

RULES: dict[str, Callable[..., Any]] = {
    **{name: _rule(_operator(name.title())) for name in _SAME_NAME},
    **{
        name: _rule(_operator(name.title()), wraps=True)
        for name in ("neg", "abs", "add", "sub", "mul", "pow")
    },
    **{
        name: _rule(_operator(f"Bitwise{name.title()}", name.title()), wraps=name == "not")
        for name in ("not", "and", "or", "xor")
    },
    "max": _rule(_operator("Max", "Or")),
    "min": _rule(_operator("Min", "And")),
    "div": _rule(_divide, wraps=True),
    "rem": _rule(_remainder),
    "shift_left": _rule(lambda f, x, y: _shift(f, x, y, "LEFT"), wraps=True),
    "shift_right": _rule(_shift_right),
    "eq": _comparison("Equal"),
    "lt": _comparison("Less"),
    "le": _comparison("LessOrEqual"),
    "select": _rule(_select),
    "convert": _rule(_convert),
    "stop_gradient": lambda _b, _shape, x: x,
    "log1p": _rule(_log1p),
    "expm1": _rule(_expm1),
    "log2": _rule(lambda f, x: f("Div", f("Log", x), math.log(2))),
    "log10": _rule(lambda f, x: f("Div", f("Log", x), math.log(10))),
    "erfc": _rule(lambda f, x: f("Sub", 1, f("Erf", x))),
    "cbrt": _rule(lambda f, x: f("Mul", f("Sign", x), f("Pow", f("Abs", x), 1 / 3))),
    "atan2": _rule(_atan2),
    "check_index": _check_index,
}
