"""Primitives that compute each element of the result from the same element of each operand."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ranvier.core import dtypes
from ranvier.core.dtypes import DType
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.primitive import Primitive, Tangents, add_tangents
from ranvier.core.primitives.layout import broadcast_to, filled, or_zeros
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

# From (tangent, result, *operands), one operand's part of the result's tangent.
Partial: TypeAlias = Callable[..., Tensor]

_ANY, _NUMBERS, _REAL, _INEXACT, _BITS = "biufc", "iufc", "biuf", "fc", "biu"
_LN_2, _LN_10 = 0.6931471805599453, 2.302585092994046
_ERF_SLOPE = 2 / math.sqrt(math.pi)


class Elementwise(Primitive):
    """An operation on `arity` operands of one shape and one dtype, which is of one of `kinds`.

    `partials` has the derivative for each operand, and is empty where the result is piecewise
    constant. `transposes` is for linear operations: `(cotangent, *operands) -> cotangents`.
    """

    def __init__(
        self,
        name: str,
        arity: int,
        kinds: str,
        *partials: Partial,
        transposes: Callable[..., Tangents] | None = None,
        dtype: Callable[[DType], DType] = lambda dtype: dtype,
    ) -> None:
        super().__init__(name)
        self.arity = arity
        self.kinds = kinds
        self._partials = partials
        self._transposes = transposes
        self._dtype = dtype

    def infer(self, *operands: Spec) -> Spec:
        first = operands[0]
        if len(operands) != self.arity or operands[-1] is not first:
            raise ShapeError(f"{self.name} takes {self.arity} operands of one type: {operands}.")
        dtypes.require(self.name, first.dtype, self.kinds)
        dtype = self._dtype(first.dtype)
        return first if dtype is first.dtype else first.with_dtype(dtype)

    def tangent(self, tangents: Tangents, out: Tensor, *operands: Tensor) -> Tensor | None:
        pairs = zip(self._partials, tangents, strict=False)
        parts = [partial(t, out, *operands) for partial, t in pairs if t is not None]
        return functools.reduce(add_tangents, parts, None)

    def transpose(self, cotangent: Tensor, *operands: Tensor | Spec) -> Tangents:
        if self._transposes is None:
            return super().transpose(cotangent, *operands)
        cotangents = zip(self._transposes(cotangent, *operands), operands, strict=True)
        return [value if isinstance(x, Spec) else None for value, x in cotangents]


class Select(Primitive):
    """`x` where `condition` holds, and `y` elsewhere."""

    def infer(self, condition: Spec, x: Spec, y: Spec) -> Spec:
        if x is not y or condition is not x.with_dtype(dtypes.bool_):
            raise ShapeError(f"select cannot choose by {condition} between {x} and {y}.")
        return x

    def tangent(self, tangents: Tangents, out: Tensor, condition: Tensor, *_: Tensor) -> Tensor:
        return self(condition, or_zeros(tangents[1], out.spec), or_zeros(tangents[2], out.spec))

    def transpose(
        self, cotangent: Tensor, condition: Tensor, x: Tensor | Spec, y: Tensor | Spec
    ) -> Tangents:
        zeros = filled(0, cotangent.spec)
        return [
            None,
            self(condition, cotangent, zeros) if isinstance(x, Spec) else None,
            self(condition, zeros, cotangent) if isinstance(y, Spec) else None,
        ]


class Convert(Primitive):
    """`x` as `dtype`.

    Floats saturate on their way to integers, and NaN gives 0. Integers wrap. Complex numbers
    lose their imaginary part, except that they are true if either part is.
    """

    def infer(self, x: Spec, *, dtype: DType) -> Spec:
        return x.with_dtype(dtype)

    def tangent(
        self, tangents: Sequence[Tensor], _out: Tensor, _x: Tensor, *, dtype: DType
    ) -> Tensor | None:
        return cast(tangents[0], dtype) if dtypes.is_inexact(dtype) else None

    def transpose(self, cotangent: Tensor, x: Spec, *, dtype: DType) -> Tangents:
        return [cast(cotangent, x.dtype)]


class Bitcast(Primitive):
    """The bits of `x` read as `dtype`, which has the same width."""

    def infer(self, x: Spec, *, dtype: DType) -> Spec:
        dtypes.require(self.name, x.dtype, "iuf")
        dtypes.require(self.name, dtype, "iuf")
        if x.dtype.itemsize != dtype.itemsize:
            raise DTypeError(f"Cannot bitcast {x.dtype} to {dtype}: their widths differ.")
        return x.with_dtype(dtype)

    def tangent(self, *_: Any, dtype: DType) -> None:
        return None


def cast(x: Tensor, dtype: DType) -> Tensor:
    """`convert`, unless there is nothing to do."""
    return x if x.dtype == dtype else convert(x, dtype=dtype)


def real_part(x: Tensor) -> Tensor:
    """The real part, which for a real tensor is itself."""
    return cast(x, dtypes.real_dtype(x.dtype))


def conjugate(x: Tensor) -> Tensor:
    """The complex conjugate, which for a real tensor is itself."""
    if not dtypes.is_complex(x.dtype):
        return x
    return complex_(real_part(x), -imag(x))


def masked(keep: Tensor, x: Tensor, otherwise: float = 0) -> Tensor:
    """`x` where `keep`, which broadcasts to it, holds."""
    return select(broadcast_to(keep, x.shape), x, filled(otherwise, x.spec))


def _where(condition: Tensor, value: float, otherwise: Tensor) -> Tensor:
    return select(condition, filled(value, otherwise.spec), otherwise)


def _to_bool(_: DType) -> DType:
    return dtypes.bool_


def _abs_partial(t: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """Zero at zero, so that norms and absolute errors have a finite gradient there."""
    if dtypes.is_complex(x.dtype):
        return cast(t * (conjugate(x) / _where(out == 0, 1, out)), out.dtype)
    return t * (cast(x > 0, x.dtype) - cast(x < 0, x.dtype))


def _extremum_partial(t: Tensor, out: Tensor, x: Tensor, other: Tensor) -> Tensor:
    """Operands that tie share the derivative equally."""
    return t * _where(x != out, 0, _where(other == out, 0.5, filled(1, x.spec)))


def _power_base_partial(t: Tensor, _out: Tensor, x: Tensor, y: Tensor) -> Tensor:
    at_origin = (x == 0) & (y == 0)
    return t * (y * pow_(_where(at_origin, 1, x), y - 1))


def _unary(name: str, kinds: str, slope: Callable[[Tensor, Tensor], Tensor]) -> Elementwise:
    """A function of one operand, whose derivative is `slope(operand, result)`."""
    return Elementwise(name, 1, kinds, lambda t, out, x: t * slope(x, out))


select = Select("select")
convert = Convert("convert")
bitcast = Bitcast("bitcast")
stop_gradient = Elementwise("stop_gradient", 1, _ANY)

neg = Elementwise("neg", 1, _NUMBERS, lambda t, out, x: -t, transposes=lambda c, x: [-c])
abs_ = Elementwise("abs", 1, _NUMBERS, _abs_partial, dtype=dtypes.real_dtype)
floor = Elementwise("floor", 1, "f")
round_ = Elementwise("round", 1, "f")  # Halves go to the even neighbour.
not_ = Elementwise("not", 1, _BITS)

add = Elementwise(
    "add", 2, _NUMBERS, lambda t, *_: t, lambda t, *_: t, transposes=lambda c, x, y: [c, c]
)
sub = Elementwise(
    "sub", 2, _NUMBERS, lambda t, *_: t, lambda t, *_: -t, transposes=lambda c, x, y: [c, -c]
)
mul = Elementwise(
    "mul",
    2,
    _NUMBERS,
    lambda t, out, x, y: t * y,
    lambda t, out, x, y: t * x,
    transposes=lambda c, x, y: [c * y, None] if isinstance(x, Spec) else [None, c * x],
)
# Integers divide toward zero, and give 0 for a zero divisor. `rem` has the sign of `x`.
div = Elementwise(
    "div",
    2,
    _NUMBERS,
    lambda t, out, x, y: t / y,
    lambda t, out, x, y: t * (-out / y),
    transposes=lambda c, x, y: [c / y, None],
)
rem = Elementwise("rem", 2, "iuf", lambda t, *_: t, lambda t, out, x, y: t * round_((out - x) / y))
# A negative power of an integer is truncated: it is 0 unless the base is 1 or -1.
pow_ = Elementwise(
    "pow",
    2,
    _NUMBERS,
    _power_base_partial,
    lambda t, out, x, y: t * (out * log(_where(x == 0, 1, x))),
)
# These propagate NaN and put -0 below +0.
max_, min_ = (
    Elementwise(
        name, 2, _REAL, _extremum_partial, lambda t, out, x, y: _extremum_partial(t, out, y, x)
    )
    for name in ("max", "min")
)

and_ = Elementwise("and", 2, _BITS)
or_ = Elementwise("or", 2, _BITS)
xor = Elementwise("xor", 2, _BITS)
# A count that is negative or past the width shifts every bit out. Signed types keep their sign.
shift_left = Elementwise("shift_left", 2, "iu")
shift_right = Elementwise("shift_right", 2, "iu")

eq = Elementwise("eq", 2, _ANY, dtype=_to_bool)
lt = Elementwise("lt", 2, _REAL, dtype=_to_bool)
le = Elementwise("le", 2, _REAL, dtype=_to_bool)

# The real part is a `convert`. As in JAX, transposition does not conjugate.
imag: Elementwise = Elementwise(
    "imag",
    1,
    "c",
    lambda t, out, x: imag(t),
    transposes=lambda c, x: [complex_(filled(0, c.spec), -c)],
    dtype=dtypes.real_dtype,
)
complex_: Elementwise = Elementwise(
    "complex",
    2,
    "f",
    lambda t, out, x, y: cast(t, out.dtype),
    lambda t, out, x, y: complex_(filled(0, t.spec), t),
    transposes=lambda c, x, y: [cast(c, x.dtype), cast(-imag(c), y.dtype)],
    dtype=dtypes.complex_dtype,
)

sqrt = _unary("sqrt", _INEXACT, lambda x, out: 0.5 / out)
cbrt = _unary("cbrt", "f", lambda x, out: 1 / (3 * out * out))
exp = _unary("exp", _INEXACT, lambda x, out: out)
expm1 = _unary("expm1", _INEXACT, lambda x, out: exp(x))
log: Elementwise = Elementwise("log", 1, _INEXACT, lambda t, out, x: t / x)
log1p = Elementwise("log1p", 1, _INEXACT, lambda t, out, x: t / (1 + x))
log2 = Elementwise("log2", 1, _INEXACT, lambda t, out, x: t / (x * _LN_2))
log10 = Elementwise("log10", 1, _INEXACT, lambda t, out, x: t / (x * _LN_10))
sigmoid = _unary("sigmoid", "f", lambda x, out: out * (1 - out))
sin: Elementwise = _unary("sin", _INEXACT, lambda x, out: cos(x))
cos: Elementwise = _unary("cos", _INEXACT, lambda x, out: -sin(x))
tan = _unary("tan", _INEXACT, lambda x, out: 1 + out * out)
asin = _unary("asin", _INEXACT, lambda x, out: 1 / sqrt((1 - x) * (1 + x)))
acos = _unary("acos", _INEXACT, lambda x, out: -1 / sqrt((1 - x) * (1 + x)))
atan = _unary("atan", _INEXACT, lambda x, out: 1 / (1 + x * x))
sinh: Elementwise = _unary("sinh", _INEXACT, lambda x, out: cosh(x))
cosh: Elementwise = _unary("cosh", _INEXACT, lambda x, out: sinh(x))
tanh = _unary("tanh", _INEXACT, lambda x, out: (1 - out) * (1 + out))
asinh = _unary("asinh", _INEXACT, lambda x, out: 1 / cosh(out))
acosh = _unary("acosh", _INEXACT, lambda x, out: 1 / (sqrt(x - 1) * sqrt(x + 1)))
atanh = _unary("atanh", _INEXACT, lambda x, out: 1 / ((1 - x) * (1 + x)))
erf = _unary("erf", "f", lambda x, out: _ERF_SLOPE * exp(-x * x))
erfc = _unary("erfc", "f", lambda x, out: -_ERF_SLOPE * exp(-x * x))
erfinv = _unary("erfinv", "f", lambda x, out: exp(out * out) / _ERF_SLOPE)


def _over_squared_radius(part: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """`part / (x**2 + y**2)`, but zero at the origin, where an angle has no slope."""
    # In units of the larger, the squares neither overflow nor vanish.
    larger = stop_gradient(max_(abs_(x), abs_(y)))
    unit = select((larger > 0) & (larger < math.inf), larger, filled(1, x.spec))
    x, y = x / unit, y / unit
    return part / unit / (x * x + y * y + cast(larger == 0, x.dtype)) / unit


atan2 = Elementwise(
    "atan2",
    2,
    "f",
    lambda t, out, y, x: t * _over_squared_radius(x, y, x),
    lambda t, out, y, x: t * _over_squared_radius(-y, y, x),
)
