"""Transcendental functions, each to the precision of its dtype.

ONNX Runtime 1.22 has only `Exp`, `Log`, `Sin`, `Tanh` and `Pow` in float64, so the other functions
are written in terms of those.
"""

import math
from collections.abc import Callable
from typing import Any

from ranvier.core import dtypes
from ranvier.export.writing.builder import Builder, Value
from ranvier.export.writing.rules.formula import Formula, as_rule, is_negative, operator

_Function = Callable[[Formula, str], str]


def _operator_in_float32(kind: str) -> Callable[[_Function], _Function]:
    """Keep the decorated formula for float64, and use the operator `kind` otherwise."""
    return lambda double: lambda f, x: double(f, x) if f.dtype == dtypes.float64 else f(kind, x)


def _log1p(f: Formula, x: str) -> str:
    """Kahan's correction for the rounding of `1 + x`."""
    total = f("Add", x, 1)
    rounded = f("Sub", total, 1)
    corrected = f("Mul", f("Log", total), f("Div", x, rounded))
    return f("Where", f("Or", f("Equal", rounded, 0), f("Equal", x, math.inf)), x, corrected)


def _expm1(f: Formula, x: str) -> str:
    near_zero = f("Mul", f("Tanh", f("Mul", x, 0.5)), f("Add", f("Exp", x), 1))
    return f("Where", f("Less", f("Abs", x), 0.5), near_zero, f("Sub", f("Exp", x), 1))


def _sigmoid(f: Formula, x: str) -> str:
    """ONNX Runtime's `Sigmoid` is 0 below -18, and in float64 is fused into a kernel it lacks."""
    return f("Reciprocal", f("Add", f("Exp", f("Neg", x)), 1))


@_operator_in_float32("Cos")
def _cos(f: Formula, x: str) -> str:
    half = f("Sin", f("Mul", x, 0.5))
    return f("Sub", 1, f("Mul", f("Mul", half, half), 2))


@_operator_in_float32("Tan")
def _tan(f: Formula, x: str) -> str:
    return f("Div", f("Sin", x), _cos(f, x))


@_operator_in_float32("Atan")
def _atan(f: Formula, x: str) -> str:
    """The float32 angle, plus the tangent of what it is short by."""
    b, x = f.builder, f("Min", f("Max", x, -1e30), 1e30)
    angle = b.cast(b.op("Atan", b.cast(x, dtypes.float32)), dtypes.float64)
    sine, cosine = f("Sin", angle), _cos(f, angle)
    rise, run = f("Sub", f("Mul", x, cosine), sine), f("Add", f("Mul", x, sine), cosine)
    return f("Add", angle, f("Div", rise, run))


@_operator_in_float32("Asin")
def _asin(f: Formula, x: str) -> str:
    return _atan(f, f("Div", x, f("Sqrt", f("Mul", f("Sub", 1, x), f("Add", 1, x)))))


@_operator_in_float32("Acos")
def _acos(f: Formula, x: str) -> str:
    return f("Mul", _atan(f, f("Sqrt", f("Div", f("Sub", 1, x), f("Add", 1, x)))), 2)


def _atan2(f: Formula, y: str, x: str) -> str:
    rise, run = f("Abs", y), f("Abs", x)
    slope = f("Where", f("Equal", rise, run), f("Sign", rise), f("Div", rise, run))
    angle = _atan(f, slope)
    angle = f("Where", is_negative(f, x), f("Sub", math.pi, angle), angle)
    return f("Where", is_negative(f, y), f("Neg", angle), angle)


@_operator_in_float32("Cosh")
def _cosh(f: Formula, x: str) -> str:
    root = f("Exp", f("Mul", f("Abs", x), 0.5))  # exp(x) overflows before its half does.
    half = f("Mul", f("Mul", root, 0.5), root)
    return f("Add", half, f("Div", 0.25, half))


@_operator_in_float32("Sinh")
def _sinh(f: Formula, x: str) -> str:
    return f("Mul", f("Tanh", x), _cosh(f, x))


def _log_of_twice_if_huge(f: Formula, x: str, otherwise: str) -> str:
    return f("Where", f("Greater", x, 1e100), f("Add", f("Log", x), math.log(2)), otherwise)


@_operator_in_float32("Asinh")
def _asinh(f: Formula, x: str) -> str:
    size, square = f("Abs", x), f("Mul", x, x)
    excess = f("Add", size, f("Div", square, f("Add", f("Sqrt", f("Add", square, 1)), 1)))
    return f("Mul", f("Sign", x), _log_of_twice_if_huge(f, size, _log1p(f, excess)))


@_operator_in_float32("Acosh")
def _acosh(f: Formula, x: str) -> str:
    less = f("Sub", x, 1)
    excess = f("Add", less, f("Mul", f("Sqrt", less), f("Sqrt", f("Add", x, 1))))
    return _log_of_twice_if_huge(f, x, _log1p(f, excess))


@_operator_in_float32("Atanh")
def _atanh(f: Formula, x: str) -> str:
    return f("Mul", f("Sub", _log1p(f, x), _log1p(f, f("Neg", x))), 0.5)


def _tail(f: Formula) -> tuple[float, int]:
    """Where the tail of `erfc` starts, and the depth at which its fraction has converged there."""
    return (2, 28) if f.dtype == dtypes.float64 else (1.5, 7)


def _erfc_in_tail(f: Formula, x: str) -> str:
    """The even part of Laplace's continued fraction."""
    x = f("Min", x, 30)  # The result has underflowed by then.
    square, depth = f("Mul", x, x), _tail(f)[1]
    fraction = f("Add", square, 2 * depth + 0.5)
    for n in range(depth, 0, -1):
        fraction = f("Sub", f("Add", square, 2 * n - 1.5), f("Div", n * (n - 0.5), fraction))
    scale = f("Div", x, f("Mul", fraction, math.sqrt(math.pi)))
    return f("Mul", f("Exp", f("Neg", square)), scale)


def _erf(f: Formula, x: str) -> str:
    if f.dtype != dtypes.float64:
        return f("Where", f("IsNaN", x), x, f("Erf", x))  # ONNX Runtime 1.22 makes a NaN 1.
    size, square = f("Abs", x), f("Mul", x, x)
    highest, *lower = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(32, -1, -1)]
    taylor: str | float = highest
    for coefficient in lower:
        taylor = f("Add", f("Mul", taylor, square), coefficient)
    near = f("Mul", f("Mul", x, 2 / math.sqrt(math.pi)), taylor)
    far = f("Mul", f("Sign", x), f("Sub", 1, _erfc_in_tail(f, size)))
    return f("Where", f("Greater", size, _tail(f)[0]), far, near)


def _erfc(f: Formula, x: str) -> str:
    is_tail = f("Greater", x, _tail(f)[0])
    return f("Where", is_tail, _erfc_in_tail(f, f("Abs", x)), f("Sub", 1, _erf(f, x)))


def gelu(b: Builder, value: Value) -> str:
    """GELU in the form that runtimes fuse into one kernel. Its left tail rounds to zero."""
    f, x = Formula(b, value.dtype), b.dense(value)
    return f("Mul", f("Mul", x, f("Add", f("Erf", f("Div", x, math.sqrt(2))), 1)), 0.5)


_FORMULAS: dict[str, Callable[..., str]] = {
    **{name: operator(name.title()) for name in ("exp", "log", "sin", "tanh")},
    "log1p": _log1p,
    "expm1": _expm1,
    "log2": lambda f, x: f("Div", f("Log", x), math.log(2)),
    "log10": lambda f, x: f("Div", f("Log", x), math.log(10)),
    "cbrt": lambda f, x: f("Mul", f("Sign", x), f("Pow", f("Abs", x), 1 / 3)),
    "sigmoid": _sigmoid,
    "cos": _cos,
    "tan": _tan,
    "asin": _asin,
    "acos": _acos,
    "atan": _atan,
    "atan2": _atan2,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "erf": _erf,
    "erfc": _erfc,
}

RULES: dict[str, Callable[..., Any]] = {name: as_rule(fn) for name, fn in _FORMULAS.items()}
