"""Scalars and vectors in registers, and the instructions on them.

Every floating operation here is correctly rounded and carries no fast-math flag, so its result is
the same on every CPU. Integer division by zero, a shift past the width and a float that does not
fit an integer are undefined: callers guard them.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ranvier.core import dtypes
from ranvier.core.dtypes import KINDS, DType

if TYPE_CHECKING:
    from ranvier.backends.native.compiler.ir.function import Function

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"

_FLOATS = {dtypes.float32: "float", dtypes.float64: "double"}


def type_name(dtype: DType, lanes: int = 1) -> str:
    """LLVM's name for a register type."""
    element = "i1" if dtype == dtypes.bool_ else _FLOATS.get(dtype) or f"i{dtype.itemsize * 8}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def type_suffix(dtype: DType, lanes: int) -> str:
    """How a type is spelt in the name of an intrinsic."""
    element = f"f{dtype.itemsize * 8}" if dtype in _FLOATS else type_name(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def literal(value: float, dtype: DType) -> str:
    """A scalar constant, rounded or wrapped to `dtype`."""
    if dtype == dtypes.bool_:
        return "true" if value else "false"
    if dtype in _FLOATS:
        with np.errstate(all="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(value))).hex()
    half = 1 << (dtype.itemsize * 8 - 1)
    return str((int(value) + half) % (2 * half) - half)


class Value:
    """A boolean, integer, float32 or float64 scalar, or a vector of `lanes` of them.

    Operators take values of one dtype, or Python numbers. A scalar spreads to meet a vector.
    """

    __slots__ = ("dtype", "function", "is_constant", "lanes", "ref")

    def __init__(
        self, function: Function, ref: str, dtype: DType, lanes: int = 1, is_constant: bool = False
    ) -> None:
        self.function = function
        self.ref = ref
        self.dtype = dtype
        self.lanes = lanes
        self.is_constant = is_constant

    @property
    def type(self) -> str:
        """LLVM's name for the type."""
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def like(self, value: Operand) -> Value:
        """`value` with this dtype and at least these lanes."""
        if not isinstance(value, Value):
            value = self.function.constant(value, self.dtype)
        assert value.dtype == self.dtype, f"{value.dtype} meets {self.dtype}"
        return value.spread(max(self.lanes, value.lanes))

    def derive(self, instruction: str, dtype: DType | None = None, lanes: int = 0) -> Value:
        """The result of a pure instruction, by default of this type."""
        ref = self.function.pure(instruction)
        return Value(
            self.function, ref, self.dtype if dtype is None else dtype, lanes or self.lanes
        )

    def spread(self, lanes: int) -> Value:
        """This value in each of `lanes` lanes."""
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"{self.lanes} lanes meet {lanes}"
        if self.is_constant:
            return Value(self.function, f"splat ({self})", self.dtype, lanes)
        vector = type_name(self.dtype, lanes)
        first = self.derive(f"insertelement {vector} poison, {self}, i32 0", lanes=lanes)
        return first.derive(
            f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        )

    def lane(self, index: int) -> Value:
        """One lane, as a scalar."""
        if self.lanes == 1:
            return self
        return self.derive(f"extractelement {self}, i32 {index}", lanes=1)

    def with_lane(self, index: int, scalar: Value) -> Value:
        """This vector with one lane replaced."""
        return self.derive(f"insertelement {self}, {scalar}, i32 {index}")

    def _binary(self, other: Operand, signed: str, unsigned: str = "", floating: str = "") -> Value:
        x, y = _unify(self, other)
        opcode = {"f": floating, "i": signed}.get(KINDS[x.dtype], unsigned or signed)
        assert opcode, f"no {signed or floating} for {x.dtype}"
        return x.derive(f"{opcode} {x}, {y.ref}", dtypes.bool_ if "cmp" in opcode else None)

    def _is_neutral(self, other: Operand, neutral: int) -> bool:
        return type(other) is int and other == neutral and self.dtype not in _FLOATS

    def __add__(self, other: Operand) -> Value:
        return self if self._is_neutral(other, 0) else self._binary(other, "add", floating="fadd")

    def __sub__(self, other: Operand) -> Value:
        return self if self._is_neutral(other, 0) else self._binary(other, "sub", floating="fsub")

    def __mul__(self, other: Operand) -> Value:
        return self if self._is_neutral(other, 1) else self._binary(other, "mul", floating="fmul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "", floating="fdiv")

    def __floordiv__(self, other: Operand) -> Value:
        """Integer division toward zero."""
        return self if self._is_neutral(other, 1) else self._binary(other, "sdiv", "udiv")

    def __mod__(self, other: Operand) -> Value:
        """The remainder with the sign of the dividend."""
        return self._binary(other, "srem", "urem", "frem")

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.derive(f"fneg {self}") if self.dtype in _FLOATS else 0 - self

    def __abs__(self) -> Value:
        if self.dtype in _FLOATS:
            return _intrinsic("fabs", self)
        return select(self < 0, -self, self)

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "and")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "or")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "xor")

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "ashr", "lshr")

    def __lt__(self, other: Operand) -> Value:
        return self._binary(other, "icmp slt", "icmp ult", "fcmp olt")

    def __le__(self, other: Operand) -> Value:
        return self._binary(other, "icmp sle", "icmp ule", "fcmp ole")

    def __gt__(self, other: Operand) -> Value:
        return self._binary(other, "icmp sgt", "icmp ugt", "fcmp ogt")

    def __ge__(self, other: Operand) -> Value:
        return self._binary(other, "icmp sge", "icmp uge", "fcmp oge")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._binary(other, "icmp eq", floating="fcmp oeq")

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._binary(other, "icmp ne", floating="fcmp une")

    def __bool__(self) -> bool:
        raise TypeError("A Value is known only at run time. Use select, or Function.when.")

    __radd__ = __add__
    __rmul__ = __mul__


def _unify(*operands: Operand) -> list[Value]:
    widest = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lanes)
    return [widest.like(operand) for operand in operands]


def _intrinsic(name: str, *operands: Operand) -> Value:
    values = _unify(*operands)
    first = values[0]
    name = f"llvm.{name}.{type_suffix(first.dtype, first.lanes)}"
    first.function.module.declare(first.type, name, [first.type] * len(values))
    return first.derive(f"call {first.type} @{name}({', '.join(map(str, values))})")


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c` with one rounding."""
    x, y, z = _unify(a, b, c)
    if x.dtype not in _FLOATS:
        return x * y + z
    if x.function.module.has_fma:
        return _intrinsic("fma", x, y, z)
    # Without the instruction LLVM calls the C library. That of Windows rounds a float32 twice, and
    # loses the sign of a float64 product that underflows.
    if x.dtype == dtypes.float64:
        return select((z == 0) & (x != 0) & (y != 0), x * y, _intrinsic("fma", x, y, z))
    x, y, z = (cast(operand, dtypes.float64) for operand in (x, y, z))
    return cast(_sum_rounded_to_odd(x * y, z), dtypes.float32)


def _sum_rounded_to_odd(x: Value, y: Value) -> Value:
    """A float64 sum whose last bit is set if it is inexact, so that it can be rounded again."""
    total = x + y
    from_y = total - x
    error = (x - (total - from_y)) + (y - from_y)
    bits = bitcast(total, dtypes.int64)
    toward_zero = bits + ((bits ^ bitcast(error, dtypes.int64)) >> 63)
    return select(abs(error) > 0, bitcast(toward_zero | 1, dtypes.float64), total)


def sqrt(x: Value) -> Value:
    """The square root."""
    return _intrinsic("sqrt", x)


def floor(x: Value) -> Value:
    """The largest whole number that is not above `x`."""
    return _intrinsic("floor", x)


def rint(x: Value) -> Value:
    """The nearest whole number. Halves go to the even one."""
    return _intrinsic("rint", x)


def copysign(magnitude: Operand, sign: Operand) -> Value:
    """`magnitude` with the sign bit of `sign`."""
    return _intrinsic("copysign", magnitude, sign)


def maximum(a: Operand, b: Operand) -> Value:
    """The greater. NaN wins, and +0 beats -0, at a cost: `select(x < c, c, x)` is quicker."""
    x, y = _unify(a, b)
    return _intrinsic({"f": "maximum", "i": "smax"}.get(KINDS[x.dtype], "umax"), x, y)


def minimum(a: Operand, b: Operand) -> Value:
    """The lesser. NaN wins, and -0 beats +0."""
    x, y = _unify(a, b)
    return _intrinsic({"f": "minimum", "i": "smin"}.get(KINDS[x.dtype], "umin"), x, y)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Lane by lane, one of two operands, of which at least one is a `Value`."""
    x, y = _unify(if_true, if_false)
    lanes = max(x.lanes, condition.lanes)
    x, y = x.spread(lanes), y.spread(lanes)
    return x.derive(f"select {condition.spread(lanes)}, {x}, {y}")


def cast(x: Value, dtype: DType) -> Value:
    """The value of `x` as `dtype`. Floats are truncated on their way to integers, and must fit."""
    source, target = KINDS[x.dtype], KINDS[dtype]
    if x.dtype == dtype:
        return x
    if target == "b":
        return x != 0
    if source == target == "f":
        opcode = "fpext" if dtype == dtypes.float64 else "fptrunc"
    elif source == "f":
        opcode = "fptosi" if target == "i" else "fptoui"
    elif target == "f":
        opcode = "sitofp" if source == "i" else "uitofp"
    elif source == "b" or dtype.itemsize > x.dtype.itemsize:
        opcode = "sext" if source == "i" else "zext"
    elif dtype.itemsize < x.dtype.itemsize:
        opcode = "trunc"
    else:
        return bitcast(x, dtype)
    return x.derive(f"{opcode} {x} to {type_name(dtype, x.lanes)}", dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    """The bits of `x` as `dtype`, which has the same width."""
    target = type_name(dtype, x.lanes)
    if target == x.type:
        return Value(x.function, x.ref, dtype, x.lanes, x.is_constant)
    return x.derive(f"bitcast {x} to {target}", dtype)


def any_lane(condition: Value) -> Value:
    """Whether any lane is true, as a scalar."""
    if condition.lanes == 1:
        return condition
    bits = condition.function.pure(f"bitcast {condition} to i{condition.lanes}")
    return condition.derive(f"icmp ne i{condition.lanes} {bits}, 0", lanes=1)


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """The chosen `lanes` of two vectors laid end to end."""
    if len(lanes) == 1:
        return (first if lanes[0] < first.lanes else second).lane(lanes[0] % first.lanes)
    chosen = first.function.vector(lanes, dtypes.int32)
    return first.derive(f"shufflevector {first}, {second}, {chosen}", lanes=len(lanes))
