"""Each elementwise primitive in instructions, with a defined result for every input."""

import operator
from collections.abc import Callable

import numpy as np

from ranvier.backends.native.compiler import elementary, ir
from ranvier.backends.native.compiler.emit import halves
from ranvier.backends.native.compiler.ir import Function, Value, Variable, cast, select
from ranvier.core import dtypes
from ranvier.core.dtypes import KINDS, DType
from ranvier.core.primitives.random import threefry_rounds


def register_dtype(dtype: DType) -> DType:
    """The type in which an element is loaded and stored."""
    return dtypes.uint16 if dtypes.is_half(dtype) else dtype


def constant(function: Function, bits: int, dtype: DType) -> Value:
    """The element with these bits."""
    dtype = register_dtype(dtype)
    value = np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype).item()
    return function.constant(value, dtype)


def convert(x: Value, source: DType, target: DType) -> Value:
    """`x`, an element of `source`, as one of `target`."""
    if source == target:
        return x
    if dtypes.is_half(source):
        x = halves.widen(x, source)
    if dtypes.is_half(target):
        return halves.narrow(x, target)
    if KINDS[x.dtype] != "f" or not dtypes.is_integer(target):
        return cast(x, target)
    info = np.iinfo(target)
    too_large, too_small = x >= float(info.max + 1), x <= float(info.min)
    inside = cast(select(too_large | too_small | (x != x), 0.0, x), target)
    return select(too_large, info.max, select(too_small, info.min, inside))


def _safe_divisor(y: Value) -> Value:
    """`y`, with 1 in place of 0 and -1: either can make the CPU trap."""
    return select((y == 0) | (y == -1) if KINDS[y.dtype] == "i" else y == 0, 1, y)


def _divide(x: Value, y: Value) -> Value:
    if KINDS[x.dtype] == "f":
        return x / y
    quotient = select(y == 0, 0, x // _safe_divisor(y))
    return select(y == -1, -x, quotient) if KINDS[x.dtype] == "i" else quotient


def _remainder(x: Value, y: Value) -> Value:
    return x % (y if KINDS[x.dtype] == "f" else _safe_divisor(y))


def _power(x: Value, y: Value) -> Value:
    if KINDS[x.dtype] == "f":
        return elementary.FUNCTIONS["pow"](x, y)
    x, y = y.like(x), x.like(y)
    unsigned = dtypes.as_dtype(f"u{y.dtype.itemsize}")
    result, square, bits = Variable(x.like(1)), Variable(x), Variable(cast(y, unsigned))
    with x.function.repeat(lambda: ir.any_lane(bits.value != 0), [result, square, bits]):
        result.value = select((bits.value & 1) != 0, result.value * square.value, result.value)
        square.value = square.value * square.value
        bits.value = bits.value >> 1
    return select((y < 0) & (abs(x) != 1), 0, result.value)


def _shift(direction: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def shift(x: Value, count: Value) -> Value:
        width = 8 * x.dtype.itemsize
        too_far = (count < 0) | (count >= width)
        shifted = direction(x, select(too_far, width - 1, count))
        keeps_sign = direction is operator.rshift and KINDS[x.dtype] == "i"
        return shifted if keeps_sign else select(too_far, 0, shifted)

    return shift


def _threefry(key: Value, counter: Value) -> Value:
    def words(x: Value) -> tuple[Value, Value]:
        return cast(x >> 32, dtypes.uint32), cast(x, dtypes.uint32)

    high, low = threefry_rounds(words(key), words(counter))
    return cast(high, dtypes.uint64) << 32 | cast(low, dtypes.uint64)


OPERATIONS: dict[str, Callable[..., Value]] = {
    **elementary.FUNCTIONS,
    "neg": operator.neg,
    "abs": abs,
    "floor": ir.floor,
    "round": ir.rint,
    "sqrt": ir.sqrt,
    "not": operator.invert,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "max": lambda x, y: x | y if x.dtype == dtypes.bool_ else ir.maximum(x, y),
    "min": lambda x, y: x & y if x.dtype == dtypes.bool_ else ir.minimum(x, y),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": _shift(operator.lshift),
    "shift_right": _shift(operator.rshift),
    "eq": operator.eq,
    "lt": operator.lt,
    "le": operator.le,
    "select": select,
    "threefry": _threefry,
}
