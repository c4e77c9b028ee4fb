"""The functions behind a tensor's operators. They promote, broadcast and call primitives."""

import math
from collections.abc import Callable
from typing import Any

from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, scalar_type, to_tensor
from ranvier.core.errors import ShapeError
from ranvier.core.promotion import align, broadcast_shapes, broadcast_together, promote, widened
from ranvier.core.tensor import Tensor

# Each multiplication rounds, so beyond this `pow` is the more accurate.
_LARGEST_UNROLLED_POWER = 8


def apply(function: Callable[..., Tensor], *operands: object) -> Tensor:
    """`function(*operands)`, where Python scalars give a Python scalar, as they do un-jitted."""
    kinds = [kind for kind in map(scalar_type, operands) if kind]
    if len(kinds) < len(operands):
        return function(*operands)
    is_logic = function in (bitwise_and, bitwise_or, bitwise_xor, bitwise_invert)
    least = dtypes.bool_ if is_logic else dtypes.int64
    if function is divide or (function is pow and type(operands[1]) is int and operands[1] < 0):
        least = dtypes.float64
    dtype = least
    for kind in kinds:
        dtype = dtypes.promote(dtype, dtypes.WIDEST[kind])
    wide = [to_tensor(x, dtype) if isinstance(x, Tensor) else x for x in operands]
    if function is pow and isinstance(wide[1], Tensor) and dtype == dtypes.int64:
        # Python would turn to floats for a negative exponent, and a graph cannot change its type.
        what = "Compiled code cannot raise an integer to the power {}. Write the base as a float."
        wide[1] = p.check_index(wide[1], size=2**63 - 1, wrap=False, what=what)
    result = function(*wide)
    assert isinstance(result, tracing.Tracer)
    return tracing.ScalarTracer(result.trace, result.variable)


def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where `condition` holds and `x2` elsewhere.

    Both are computed, so a NaN or infinite slope in the one not chosen still makes the gradient
    NaN. Guard the argument as well: `where(x > 0, sqrt(where(x > 0, x, 1)), 0)`.

    >>> rv.where([True, False], [1, 2], 0).tolist()
    [1, 0]
    """
    return p.select(*broadcast_together([to_tensor(condition, dtypes.bool_), *promote(x1, x2)]))


def negative(x: TensorLike, /) -> Tensor:
    """`-x`.

    >>> rv.negative([1, -2]).tolist()
    [-1, 2]
    """
    return p.neg(to_tensor(x))


def positive(x: TensorLike, /) -> Tensor:
    """`+x`, which is `x`.

    >>> rv.positive([1, -2]).tolist()
    [1, -2]
    """
    return to_tensor(x)


def abs(x: TensorLike, /) -> Tensor:
    """The magnitude of each element. Its gradient at zero is zero.

    >>> rv.abs([1, -2]).tolist()
    [1, 2]
    """
    return p.abs_(to_tensor(x))


def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 + x2`. For two booleans it is their "or".

    >>> rv.add([1, 2], 10).tolist()
    [11, 12]
    """
    x, y = align(x1, x2)
    return (p.or_ if x.dtype == dtypes.bool_ else p.add)(x, y)


def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 - x2`.

    >>> rv.subtract([1, 2], 10).tolist()
    [-9, -8]
    """
    return p.sub(*align(x1, x2))


def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 * x2`. For two booleans it is their "and".

    >>> rv.multiply([1, 2], 10).tolist()
    [10, 20]
    """
    x, y = align(x1, x2)
    return (p.and_ if x.dtype == dtypes.bool_ else p.mul)(x, y)


def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 / x2`. Integers give float32, where NumPy gives float64.

    >>> rv.divide([1, 2], 4).tolist()
    [0.25, 0.5]
    """
    return p.div(*align(x1, x2, inexact=True))


def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 // x2`, rounded down. An integer divided by zero gives 0.

    >>> rv.floor_divide([7, -7], 2).tolist()
    [3, -4]
    """
    x, y = align(x1, x2)
    dtypes.require("floor_divide", x.dtype, "iuf")
    if dtypes.KINDS[x.dtype] == "u":
        return p.div(x, y)
    if dtypes.KINDS[x.dtype] == "i":
        return p.div(x, y) - p.cast(_signs_differ(p.rem(x, y), y), x.dtype)
    # Flooring x / y is one too high where the quotient rounds up to a whole number: 1 // 0.1 is 9.
    dtype, x, y = x.dtype, widened(x), widened(y)
    rest, rough = p.rem(x, y), x / y
    exact = p.round_((x - rest) / y) - p.cast(_signs_differ(rest, y), x.dtype)
    is_ordinary = (p.abs_(rough) < math.inf) & (p.abs_(y) < math.inf) & (exact != 0)
    return p.cast(p.select(is_ordinary, exact, p.floor(rough)), dtype)


def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 % x2`, which has the sign of `x2`. An integer modulo zero gives 0.

    >>> rv.remainder([7, -7], 3).tolist()
    [1, 2]
    """
    x, y = align(x1, x2)
    rest = p.rem(x, y)
    if dtypes.KINDS[x.dtype] == "u":
        return rest
    result = p.select(_signs_differ(rest, y), rest + y, rest)
    if dtypes.is_integer(x.dtype):
        return result
    # Subtracting this +0 keeps the sign of the zero, and gives it the remainder's derivative.
    zero = where(y < 0, -0.0, p.filled(0, y.spec)) - (p.stop_gradient(rest) - rest)
    return p.select(rest == 0, zero, result)


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ** x2`. A Python exponent that is a small whole number becomes multiplications.

    An integer to a negative power is truncated toward zero, where NumPy raises.

    >>> rv.pow([2.0, -3.0], 2).tolist()
    [4.0, 9.0]
    """
    x, y = promote(x1, x2)
    if isinstance(x2, int | float) and x2 in range(_LARGEST_UNROLLED_POWER + 1):
        return p.cast(_repeated_product(widened(x), int(x2)), x.dtype)
    return p.pow_(*broadcast_together([x, y]))


def _repeated_product(x: Tensor, count: int) -> Tensor:
    if count < 2:
        return x if count else p.filled(1, x.spec)
    root = _repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 == x2`.

    >>> rv.equal([1, 2], 2).tolist()
    [False, True]
    """
    return p.eq(*_comparable(x1, x2))


def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 != x2`.

    >>> rv.not_equal([1, 2], 2).tolist()
    [True, False]
    """
    return p.not_(equal(x1, x2))


def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 < x2`.

    >>> rv.less([1, 2], 2).tolist()
    [True, False]
    """
    return p.lt(*_comparable(x1, x2))


def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 <= x2`.

    >>> rv.less_equal([1, 2], 2).tolist()
    [True, True]
    """
    return p.le(*_comparable(x1, x2))


def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 > x2`.

    >>> rv.greater([1, 2], 1).tolist()
    [False, True]
    """
    return less(x2, x1)


def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >= x2`.

    >>> rv.greater_equal([1, 2], 2).tolist()
    [False, True]
    """
    return less_equal(x2, x1)


def _comparable(x1: TensorLike, x2: TensorLike) -> list[Tensor]:
    """Aligned operands. A Python integer need not fit: -1 is less than every uint8."""
    if scalar_type(x2) is int and not scalar_type(x1):
        return align(*_against_integer(to_tensor(x1), x2))
    if scalar_type(x1) is int and not scalar_type(x2):
        return align(*reversed(_against_integer(to_tensor(x2), x1)))
    return align(x1, x2)


def _against_integer(x: Tensor, number: Any) -> tuple[TensorLike, TensorLike]:
    """Two operands that have a common dtype, and that compare as `x` and `number` do."""
    if not dtypes.is_integer(x.dtype):
        return x, number
    if isinstance(number, int):
        least, greatest = dtypes.limits(x.dtype)
        if least.real <= number <= greatest.real:
            return x, number
        return p.filled(int(number < 0), x.spec), int(number > 0)
    if x.dtype != dtypes.uint64:
        return x, to_tensor(number, dtypes.int64)
    return where(number < 0, 1, x), p.cast(where(number < 0, 0, number), x.dtype)


def bitwise_invert(x: TensorLike, /) -> Tensor:
    """`~x`, for integers and booleans.

    >>> rv.bitwise_invert([0, 5]).tolist()
    [-1, -6]
    """
    return p.not_(to_tensor(x))


def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 & x2`, for integers and booleans.

    >>> rv.bitwise_and([6, 5], 3).tolist()
    [2, 1]
    """
    return p.and_(*align(x1, x2))


def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 | x2`, for integers and booleans.

    >>> rv.bitwise_or([6, 4], 1).tolist()
    [7, 5]
    """
    return p.or_(*align(x1, x2))


def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 ^ x2`, for integers and booleans.

    >>> rv.bitwise_xor([6, 5], 3).tolist()
    [5, 6]
    """
    return p.xor(*align(x1, x2))


def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 << x2`. A count that is negative or past the width gives 0.

    >>> rv.bitwise_left_shift([1, 3], 2).tolist()
    [4, 12]
    """
    return p.shift_left(*align(x1, x2))


def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 >> x2`. Signed integers keep their sign.

    >>> rv.bitwise_right_shift([12, -12], 2).tolist()
    [3, -3]
    """
    return p.shift_right(*align(x1, x2))


def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1 @ x2`: the product of `(..., m, k)` and `(..., k, n)`, whose leading axes broadcast.

    A vector counts as one row on the left and as one column on the right.

    >>> rv.matmul([[1, 2], [3, 4]], [1, 10]).tolist()
    [21, 43]
    """
    a, b = promote(x1, x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ShapeError(
            f"Cannot multiply matrices of shapes {a.shape} and {b.shape}: the last axis of the "
            "first must be as long as the second-to-last axis of the second."
        )
    depth = a.shape[-1]
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    if b.ndim <= 2:
        # One tall product is faster than a batch that shares its right-hand side.
        tall = p.reshape_to(a, (math.prod(a.shape[:-1]), depth))
        product = p.dot(tall, p.reshape_to(b, (depth, math.prod(columns))))
        return p.reshape_to(product, a.shape[:-1] + columns)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = p.broadcast_to(a, (*batch, math.prod(rows), depth))
    product = p.dot(a, p.broadcast_to(b, (*batch, depth, *columns)))
    return p.reshape_to(product, batch + rows + columns)
