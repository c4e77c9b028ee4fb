"""The functions behind a tensor's operators. They promote, broadcast and call primitives."""

import math
from collections.abc import Callable

from ranvier.core import dtypes, tracing
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, scalar_type, to_tensor
from ranvier.core.errors import ShapeError
from ranvier.core.promotion import align, broadcast_shapes, broadcast_together, promote
from ranvier.core.tensor import Tensor


def apply(function: Callable[..., Tensor], *operands: object) -> Tensor:
    """`function(*operands)`, where Python scalars give a Python scalar, as they do un-jitted."""
    kinds = [kind for kind in map(scalar_type, operands) if kind]
    if len(kinds) < len(operands):
        return function(*operands)
    widest = [dtypes.WIDEST[kind] for kind in kinds]
    if function is divide:
        widest = [dtypes.promote(dtype, dtypes.float64) for dtype in widest]
    result = function(*map(to_tensor, operands, widest))
    assert isinstance(result, tracing.Tracer)
    return tracing.ScalarTracer(result.trace, result.var)


def where(condition: TensorLike, x: TensorLike, y: TensorLike) -> Tensor:
    """`x` where `condition` holds and `y` elsewhere."""
    return p.select(*broadcast_together([to_tensor(condition, dtypes.bool_), *promote(x, y)]))


def add(x: TensorLike, y: TensorLike) -> Tensor:
    """`x + y`."""
    return p.add(*align(x, y))


def subtract(x: TensorLike, y: TensorLike) -> Tensor:
    """`x - y`."""
    return p.sub(*align(x, y))


def multiply(x: TensorLike, y: TensorLike) -> Tensor:
    """`x * y`."""
    return p.mul(*align(x, y))


def divide(x: TensorLike, y: TensorLike) -> Tensor:
    """`x / y`. Integers give float32."""
    return p.div(*align(x, y, inexact=True))


def equal(x: TensorLike, y: TensorLike) -> Tensor:
    """`x == y`."""
    return p.eq(*align(x, y))


def not_equal(x: TensorLike, y: TensorLike) -> Tensor:
    """`x != y`."""
    return p.not_(equal(x, y))


def less(x: TensorLike, y: TensorLike) -> Tensor:
    """`x < y`."""
    return p.lt(*align(x, y))


def less_equal(x: TensorLike, y: TensorLike) -> Tensor:
    """`x <= y`."""
    return p.le(*align(x, y))


def power(x: TensorLike, y: TensorLike) -> Tensor:
    """`x ** y`."""
    return p.pow_(*align(x, y))


def matmul(x: TensorLike, y: TensorLike) -> Tensor:
    """`x @ y`."""
    a, b = promote(x, y)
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
