"""The transcendental functions, for float32 and float64.

They use only correctly rounded operations, so they give the same bits on every CPU, and no lane's
result depends on another lane. docs/accuracy.md has their measured errors.
"""

from collections.abc import Callable

from ranvier.backends.native.compiler.elementary import (
    error_function,
    exponential,
    logarithm,
    power,
    quick,
    trigonometric,
)
from ranvier.backends.native.compiler.ir import Value
from ranvier.core import dtypes

__all__ = ["FUNCTIONS"]


def _by_width(
    narrow: Callable[[Value], Value], wide: Callable[[Value], Value]
) -> Callable[[Value], Value]:
    return lambda x: narrow(x) if x.dtype == dtypes.float32 else wide(x)


# By the name of the primitive. Operands are of one dtype.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": _by_width(quick.exp, exponential.exp),
    "sigmoid": _by_width(quick.sigmoid, exponential.sigmoid),
    "tanh": _by_width(quick.tanh, exponential.tanh),
    "log": _by_width(quick.log, logarithm.log),
    "log1p": _by_width(quick.log1p, logarithm.log1p),
    "erf": _by_width(quick.erf, error_function.erf),
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "erfc": error_function.erfc,
    "erfinv": error_function.erfinv,
    "cbrt": power.cbrt,
    "pow": power.pow_,
}
