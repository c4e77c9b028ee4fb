"""Small operations on stacks of matrices, from which the rules of linear algebra are written."""

import numpy as np

from ranvier.core import dtypes
from ranvier.core.errors import DTypeError, ShapeError
from ranvier.core.primitives.elementwise import abs_, cast, conjugate, masked
from ranvier.core.primitives.layout import (
    broadcast_to,
    iota,
    reshape_to,
    slice_,
    slice_axis,
)
from ranvier.core.primitives.products import matrix_transpose
from ranvier.core.primitives.reductions import reduce
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor


def require_matrices(name: str, a: Spec | Tensor, *, square: bool = False) -> None:
    """Raise unless `a` is a matrix or a stack of them."""
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        wanted = "square matrices (..., n, n)" if square else "matrices (..., m, n)"
        raise ShapeError(f"{name} takes {wanted}, not shape {a.shape}.")


def require_full_precision(name: str, x: Spec) -> None:
    """Raise unless `x` has one of the four dtypes that LAPACK and FFT libraries work in."""
    if not dtypes.is_inexact(x.dtype) or dtypes.is_half(x.dtype):
        raise DTypeError(f"{name} takes float32, float64, complex64 or complex128, not {x.dtype}.")


def adjoint(a: Tensor) -> Tensor:
    """The conjugate transpose."""
    return conjugate(matrix_transpose(a))


def hermitian_part(a: Tensor) -> Tensor:
    """The nearest Hermitian matrix."""
    return (a + adjoint(a)) * 0.5


def reciprocal_or_zero(x: Tensor) -> Tensor:
    """`1 / x`, but 0 with a zero derivative where `x` is 0."""
    nonzero = x != 0
    return masked(nonzero, 1 / masked(nonzero, x, 1))


def rounding_of(values: Tensor) -> Tensor:
    """How far rounding may have moved a matrix's eigenvalues or singular values, as `(..., 1)`."""
    largest = reduce(abs_(values), op="max", axes=(values.ndim - 1,))
    return as_column(largest) * (16 * float(np.finfo(values.dtype).eps))


def ties(values: Tensor) -> Tensor:
    """For each pair of a matrix's values, whether only rounding can tell them apart."""
    return abs_(as_row(values) - as_column(values)) <= as_column(rounding_of(values))


def diagonal_numbers(rows: int, columns: int) -> Tensor:
    """For each element of a matrix, how many places it lies to the right of the main diagonal."""
    spec = Spec((rows, columns), dtypes.int32)
    return iota(spec=spec, axis=1) - iota(spec=spec, axis=0)


def identity_like(a: Tensor) -> Tensor:
    """Ones on the main diagonal and zeros elsewhere, with the shape and dtype of `a`."""
    return broadcast_to(cast(diagonal_numbers(*a.shape[-2:]) == 0, a.dtype), a.shape)


def triangle(a: Tensor, *, lower: bool, strict: bool = False) -> Tensor:
    """The lower or upper triangle, without the diagonal if `strict`, and zeros elsewhere."""
    numbers = diagonal_numbers(*a.shape[-2:])
    return masked(numbers <= -int(strict) if lower else numbers >= int(strict), a)


def diagonal(a: Tensor, offset: int = 0) -> Tensor:
    """The diagonal that lies `offset` places to the right of the main one."""
    *batch, rows, columns = a.shape
    count = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    first = max(offset, -offset * columns) if count else 0
    return slice_(
        reshape_to(a, (*batch, rows * columns)),
        start=(*[0] * len(batch), first),
        step=(*[1] * len(batch), columns + 1),
        shape=(*batch, count),
    )


def as_row(x: Tensor) -> Tensor:
    """Each vector as a matrix of one row."""
    return reshape_to(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Tensor) -> Tensor:
    """Each vector as a matrix of one column."""
    return reshape_to(x, (*x.shape, 1))


def first_rows(a: Tensor, count: int) -> Tensor:
    """`a[..., :count, :]`."""
    return slice_axis(a, a.ndim - 2, 0, count)


def first_columns(a: Tensor, count: int) -> Tensor:
    """`a[..., :count]`."""
    return slice_axis(a, a.ndim - 1, 0, count)
