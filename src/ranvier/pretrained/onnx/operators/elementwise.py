"""Arithmetic, comparisons, logic and casts."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ranvier import ops
from ranvier.core import dtypes
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor
from ranvier.nn import activations
from ranvier.pretrained.onnx.graph import dtype_of
from ranvier.pretrained.onnx.rules import Channels, Wished, operator

_UNARY: dict[str, Callable[..., Tensor]] = {
    "Abs": ops.abs,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "BitwiseNot": ops.bitwise_invert,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "HardSwish": activations.hard_silu,
    "IsNaN": ops.isnan,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Mish": activations.mish,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Reciprocal": ops.reciprocal,
    "Relu": activations.relu,
    "Round": ops.round,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
    "Tanh": ops.tanh,
}
_BINARY: dict[str, Callable[..., Tensor]] = {
    "Add": ops.add,
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": ops.logical_or,
    "Sub": ops.subtract,
    "Xor": ops.logical_xor,
}

for _name, _function in (_UNARY | _BINARY | {"Where": ops.where}).items():
    operator(_name, Channels.ANY)(_function)


@operator("Max", Channels.ANY)
def greatest(first: Tensor, /, *others: Tensor) -> Tensor:
    return functools.reduce(ops.maximum, others, first)


@operator("Min", Channels.ANY)
def least(first: Tensor, /, *others: Tensor) -> Tensor:
    return functools.reduce(ops.minimum, others, first)


@operator("Sum", Channels.ANY)
def total(first: Tensor, /, *others: Tensor) -> Tensor:
    return functools.reduce(ops.add, others, first)


@operator("Mean", Channels.ANY)
def mean(first: Tensor, /, *others: Tensor) -> Tensor:
    return total(first, *others) / (1 + len(others))


@operator("Div", Channels.ANY)
def divide(x: Tensor, y: Tensor, /) -> Tensor:
    """Integers round toward zero."""
    return x / y if dtypes.is_floating(x.dtype) else (x - modulo(x, y, fmod=1)) // y


@operator("Mod", Channels.ANY)
def modulo(x: Tensor, y: Tensor, /, *, fmod: Literal[0, 1] = 0) -> Tensor:
    """The result has the sign of `y`, or with `fmod` that of `x`."""
    if fmod and dtypes.is_floating(x.dtype):
        return ops.copysign(ops.abs(x) % ops.abs(y), x)
    rest = x % y
    return ops.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest) if fmod else rest


@operator("Pow", Channels.ANY)
def power(x: Tensor, exponent: Wished, /) -> Tensor:
    if isinstance(exponent, np.ndarray):
        if exponent.item() in (2, 3) and exponent.ndim <= x.ndim:
            return x * x if exponent.item() == 2 else x * x * x
        exponent = ops.asarray(exponent)
    is_whole = not dtypes.is_floating(x.dtype)
    wide = dtypes.float64 if is_whole and dtypes.is_floating(exponent.dtype) else x.dtype
    return ops.astype(ops.astype(x, wide) ** ops.astype(exponent, wide), x.dtype)


@operator("BitShift", Channels.ANY)
def shift(x: Tensor, y: Tensor, /, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << y if direction == "LEFT" else x >> y


@operator("IsInf", Channels.ANY)
def is_infinite(x: Tensor, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ops.isinf(x) & ops.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Clip", Channels.ANY)
def clip(x: Tensor, /, min: Any = None, max: Any = None) -> Tensor:
    """`max` wins where the bounds cross. A value on a bound passes its whole gradient."""
    x = x if min is None else ops.where(x < min, min, x)
    return x if max is None else ops.where(x > max, max, x)


# `saturate` and `round_mode` concern only types of 8 bits or fewer, which `dtype_of` refuses.
@operator("Cast", Channels.ANY, since=6)
def cast(x: Tensor, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return ops.astype(x, dtype_of(to))


@operator("CastLike", Channels.ANY)
def cast_like(x: Tensor, like: Spec, /, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return ops.astype(x, like.dtype)
