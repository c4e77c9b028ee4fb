"""Norms of vectors and matrices. Each has a gradient of zero at zero."""

import math
import numbers
from typing import Literal

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike
from ranvier.core.errors import ArgumentError
from ranvier.core.primitives import decompositions, matrices
from ranvier.core.promotion import promote, to_full_precision
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import AxisLike, as_axes
from ranvier.ops.reductions import length, restored

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def vector_norm(
    x: TensorLike, /, *, axis: AxisLike = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, by default over every axis.

    An `ord` of inf or -inf gives the greatest or least size, and 0 counts the nonzero elements.
    Unlike JAX's, the gradient at zero is zero. No square or power overflows or vanishes.

    >>> float(rv.linalg.vector_norm(rv.asarray([3.0, -4.0])))
    5.0
    """
    if not isinstance(ord, numbers.Real) or ord != ord:
        raise ArgumentError(f"The ord of vector_norm must be a number or infinite, not {ord!r}.")
    (x,) = promote(x, inexact=True)
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    norm = _vector_norm(to_full_precision(x), axes, float(ord))
    return restored(p.cast(norm, dtypes.real_dtype(x.dtype)), x, axes, keepdims)


def matrix_norm(
    x: TensorLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> Tensor:
    """The norm of each matrix of `(..., m, n)`.

    `ord` is "fro" (the root of the sum of squares), "nuc" (the sum of the singular values), 2 (the
    greatest of them), 1 (the greatest column sum) or inf (the greatest row sum). -2, -1 and -inf
    take the least.

    >>> float(rv.linalg.matrix_norm(rv.asarray([[1.0, -2.0], [3.0, 4.0]]), ord=1))
    6.0
    """
    if ord not in _MATRIX_ORDERS:
        raise ArgumentError(f"The ord of matrix_norm must be one of {_MATRIX_ORDERS}, not {ord!r}.")
    (x,) = promote(x, inexact=True)
    matrices.require_matrices("matrix_norm", x)
    a = to_full_precision(x)
    rows, columns = axes = a.ndim - 2, a.ndim - 1
    if ord == "fro":
        norm = _vector_norm(a, axes, 2)
    else:
        if ord in ("nuc", 2, -2):
            sizes = decompositions.svd(a, vectors="none")
        else:
            sizes = _vector_norm(a, (rows if ord in (1, -1) else columns,), 1)
        norm = _vector_norm(sizes, (rows,), 1 if ord == "nuc" else math.copysign(math.inf, ord))
    return restored(p.cast(norm, dtypes.real_dtype(x.dtype)), x, axes, keepdims)


def _vector_norm(x: Tensor, axes: tuple[int, ...], order: float) -> Tensor:
    def reduced(values: Tensor, op: str = "add") -> Tensor:
        return p.reduce(values, op=op, axes=axes) if axes else values

    if order == 2:
        return length(x, axes)
    sizes = p.abs_(x)
    if order == 0:
        return reduced(p.cast(sizes != 0, sizes.dtype))
    if order == 1 or (order > 0 and not x.size):
        return reduced(sizes)
    extreme = reduced(sizes, "max" if order > 0 else "min")
    if math.isinf(order):
        return extreme
    # In units of the size that dominates, no power overflows. Where that size is zero or infinite
    # it is the answer, and zeros are kept from the powers, whose slope there may be infinite.
    is_regular = (extreme > 0) & (extreme < math.inf)
    unit = p.stop_gradient(p.masked(is_regular, extreme, 1))
    counts = (sizes != 0) & restored(is_regular, x, axes, True)
    ratios = p.masked(counts, sizes / restored(unit, x, axes, True), 1)
    total = p.masked(is_regular, reduced(p.masked(counts, ratios**order)), 1)
    return p.select(is_regular, unit * total ** (1 / order), extreme)
