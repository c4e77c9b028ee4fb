"""Primitives that factor each matrix of a stack, and the determinant.

A matrix that has no factorization, or holds NaN or an infinity, gives NaN and no error.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ranvier.core import dtypes
from ranvier.core.primitive import Primitive, Tangents
from ranvier.core.primitives.elementwise import abs_, cast, masked, real_part, stop_gradient
from ranvier.core.primitives.indexed import take_along
from ranvier.core.primitives.layout import broadcast_to, concatenate, or_zeros, pad, slice_axis
from ranvier.core.primitives.linalg import triangular_solve
from ranvier.core.primitives.matrices import (
    adjoint,
    as_column,
    as_row,
    diagonal,
    diagonal_numbers,
    first_columns,
    first_rows,
    hermitian_part,
    identity_like,
    reciprocal_or_zero,
    require_full_precision,
    require_matrices,
    ties,
    triangle,
)
from ranvier.core.primitives.products import matrix_transpose
from ranvier.core.primitives.reductions import reduce
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

Vectors: TypeAlias = Literal["none", "reduced", "full"]


class _Factorization(Primitive):
    """A function of one stack of matrices. Subclasses define `_results` and `_tangents`."""

    square = False

    def infer(self, a: Spec, **params: Any) -> Sequence[Spec]:
        require_matrices(self.name, a, square=self.square)
        require_full_precision(self.name, a)
        results = self._results(a.dtype, *a.shape[-2:], **params)
        return [Spec(a.shape[:-2] + result.shape, result.dtype) for result in results]

    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Tangents]:
        factors = self.bind(primals, params)
        return factors, self._tangents(or_zeros(tangents[0], primals[0].spec), *factors)

    def _results(self, *args: Any, **params: Any) -> list[Spec]:
        """The types of the results for one matrix, from `(dtype, rows, columns)`."""
        raise NotImplementedError

    def _tangents(self, *args: Any) -> Tangents:
        """The tangents of the results, from `(tangent, *results)`."""
        raise NotImplementedError


class Cholesky(_Factorization):
    """The lower triangular `l` with `l @ adjoint(l) == a`.

    It reads the lower triangle of `a`. The derivative is the one among Hermitian matrices.
    """

    square = True

    def _results(self, dtype: dtypes.DType, n: int, _: int) -> list[Spec]:
        return [Spec((n, n), dtype)]

    def _tangents(self, da: Tensor, factor: Tensor) -> Tangents:
        half = triangular_solve(factor, hermitian_part(da), lower=True, unit_diagonal=False)
        both = triangular_solve(factor, adjoint(half), lower=True, unit_diagonal=False)
        return [factor @ (triangle(both, lower=True) * (1 - 0.5 * identity_like(both)))]


class Eigh(_Factorization):
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors as columns.

    It reads the lower triangle of `a`. The derivative is the one among Hermitian matrices, and
    does not turn the vectors of a repeated value into each other: see `transforms.ties`.
    """

    square = True

    def _results(self, dtype: dtypes.DType, n: int, _: int) -> list[Spec]:
        return [Spec((n,), dtypes.real_dtype(dtype)), Spec((n, n), dtype)]

    def _tangents(self, da: Tensor, values: Tensor, vectors: Tensor) -> Tangents:
        rotated = adjoint(vectors) @ hermitian_part(da) @ vectors
        turns = rotated * _inverse_gaps(values)
        return [real_part(diagonal(rotated)), vectors @ turns]


class QR(_Factorization):
    """Orthonormal columns `q`, square if `full`, and the upper triangular `r` with `q @ r == a`."""

    def _results(self, dtype: dtypes.DType, m: int, n: int, *, full: bool) -> list[Spec]:
        k = m if full else min(m, n)
        return [Spec((m, k), dtype), Spec((k, n), dtype)]

    def _tangents(self, da: Tensor, full_q: Tensor, full_r: Tensor) -> Tangents:
        k = min(da.shape[-2:])
        q, r = first_columns(full_q, k), first_rows(full_r, k)
        moved = _divide_by_upper(first_columns(da, k), first_columns(r, k))
        inside = adjoint(q) @ moved
        # Within its span, q turns by the skew-Hermitian matrix that leaves r triangular and its
        # diagonal real.
        below = triangle(inside, lower=True) * (1 - 0.5 * identity_like(inside))
        dq = moved + q @ (below - adjoint(below) - inside)
        dr = triangle(adjoint(q) @ (da - dq @ r), lower=False)
        return [_with_complement(dq, full_q), _zero_extended(dr, full_r)]


class SVD(_Factorization):
    """The descending singular values `s`, then `u` and `vh` unless `vectors` is "none".

    The derivative does not turn the vectors of a repeated value into each other.
    """

    def _results(self, dtype: dtypes.DType, m: int, n: int, *, vectors: Vectors) -> list[Spec]:
        k = min(m, n)
        shapes = {"none": [], "reduced": [(m, k), (k, n)], "full": [(m, m), (n, n)]}[vectors]
        return [Spec((k,), dtypes.real_dtype(dtype)), *[Spec(shape, dtype) for shape in shapes]]

    def jvp(
        self, primals: Sequence[Tensor], tangents: Tangents, params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Tangents]:
        if params["vectors"] != "none":
            return super().jvp(primals, tangents, params)
        s, u, vh = self.bind(primals, {"vectors": "reduced"})
        da = or_zeros(tangents[0], primals[0].spec)
        return [s], [real_part(diagonal(adjoint(u) @ da @ adjoint(vh)))]

    def _tangents(self, da: Tensor, s: Tensor, full_u: Tensor, full_vh: Tensor) -> Tangents:
        (m, n), k = da.shape[-2:], s.shape[-1]
        full_v = adjoint(full_vh)
        u, v = first_columns(full_u, k), first_columns(full_v, k)
        rotated = adjoint(u) @ da @ v
        # The Hermitian part turns u and v together, and the rest turns them against each other.
        even = hermitian_part(rotated)
        together = even * _inverse_gaps(s)
        against = (rotated - even) * reciprocal_or_zero(as_row(s) + as_column(s))
        du, dv = u @ (together + against), v @ (together - against)
        if m > k:
            du += (da @ v - u @ rotated) * as_row(reciprocal_or_zero(s))
        if n > k:
            dv += (adjoint(da) @ u - v @ adjoint(rotated)) * as_row(reciprocal_or_zero(s))
        ds = real_part(diagonal(rotated))
        return [ds, _with_complement(du, full_u), adjoint(_with_complement(dv, full_v))]


class LU(_Factorization):
    """Gaussian elimination with partial pivoting: `packed` and `rows`, with `a[rows] == l @ u`.

    `packed` holds `u` on and above the diagonal, and below it `l`, whose own diagonal is ones.
    """

    def _results(self, dtype: dtypes.DType, m: int, n: int) -> list[Spec]:
        return [Spec((m, n), dtype), Spec((m,), dtypes.int32)]

    def _tangents(self, da: Tensor, packed: Tensor, rows: Tensor) -> Tangents:
        k = min(da.shape[-2:])
        lower, upper = unpack_lu(packed)
        pivots = first_columns(upper, k)
        da = _take_rows(da, rows)
        top = triangular_solve(
            first_rows(lower, k), first_rows(da, k), lower=True, unit_diagonal=True
        )
        mixing = triangle(_divide_by_upper(first_columns(top, k), pivots), lower=True, strict=True)
        du = triangle(top - mixing @ upper, lower=False)
        dl = _divide_by_upper(first_columns(da, k) - lower @ first_columns(du, k), pivots)
        dl = triangle(dl, lower=True, strict=True)
        return [_zero_extended(dl, packed) + _zero_extended(du, packed), None]


class Det(Primitive):
    """The determinant. It is a primitive because singular matrices have its derivative too."""

    def infer(self, a: Spec) -> Spec:
        require_matrices(self.name, a, square=True)
        require_full_precision(self.name, a)
        return a.with_shape(a.shape[:-2])

    def tangent(self, tangents: Sequence[Tensor], _out: Tensor, a: Tensor) -> Tensor:
        """Jacobi's formula, with the adjugate taken as determinant times inverse.

        That product is accurate however small the pivots are, as long as both come from the same
        ones (Stewart, "On the adjugate matrix"). So a pivot of zero is moved by a rounding error.
        """
        last = (a.ndim - 2, a.ndim - 1)
        packed, rows = lu.bind([a], {})
        pivots = abs_(stop_gradient(diagonal(packed)))
        least = reduce(masked(pivots > 0, pivots, math.inf), op="min", axes=last[:1])
        rounding = masked(least < math.inf, least, 1) * float(np.finfo(a.dtype).eps)
        is_zero_pivot = (packed == 0) & (diagonal_numbers(*a.shape[-2:]) == 0)
        packed += cast(is_zero_pivot, a.dtype) * as_column(as_column(rounding))
        inverse = _take_rows(identity_like(a), rows)
        for lower in (True, False):
            inverse = triangular_solve(packed, inverse, lower=lower, unit_diagonal=lower)
        determinant = reduce(diagonal(packed), op="mul", axes=last[:1]) * parity(rows, a.dtype)
        cofactors = matrix_transpose(inverse) * as_column(as_column(determinant))
        return reduce(tangents[0] * cofactors, op="add", axes=last)


cholesky = Cholesky("cholesky")
eigh = Eigh("eigh")
qr = QR("qr")
svd = SVD("svd")
lu = LU("lu")
det = Det("det")


def unpack_lu(packed: Tensor) -> tuple[Tensor, Tensor]:
    """The factors `(m, k)` and `(k, n)` that `lu` packs into one matrix."""
    k = min(packed.shape[-2:])
    lower = triangle(first_columns(packed, k), lower=True, strict=True)
    return lower + identity_like(lower), triangle(first_rows(packed, k), lower=False)


def parity(rows: Tensor, dtype: dtypes.DType) -> Tensor:
    """The determinant of a permutation, 1 or -1, from the number of pairs that it reverses."""
    reversed_pairs = triangle(cast(as_column(rows) > as_row(rows), dtypes.int32), lower=False)
    count = reduce(reversed_pairs, op="add", axes=(rows.ndim - 1, rows.ndim))
    return cast(1 - 2 * (count & 1), dtype)


def _inverse_gaps(values: Tensor) -> Tensor:
    """One over the difference of each pair of values, and zero where that is only rounding."""
    gaps = as_row(values) - as_column(values)
    return reciprocal_or_zero(masked(~ties(stop_gradient(values)), gaps))


def _take_rows(a: Tensor, rows: Tensor) -> Tensor:
    return take_along(a, broadcast_to(as_column(cast(rows, dtypes.int64)), a.shape), a.ndim - 2)


def _divide_by_upper(b: Tensor, upper: Tensor) -> Tensor:
    """`b @ inv(upper)`."""
    transposed = matrix_transpose(upper), matrix_transpose(b)
    return matrix_transpose(triangular_solve(*transposed, lower=True, unit_diagonal=False))


def _zero_extended(a: Tensor, like: Tensor) -> Tensor:
    widths = tuple((0, new - old, 0) for old, new in zip(a.shape, like.shape, strict=True))
    return a if a.shape == like.shape else pad(a, widths=widths, value=0)


def _with_complement(tangent: Tensor, basis: Tensor) -> Tensor:
    """The tangent of an orthonormal `basis`, from that of its first columns.

    The other columns are any basis of what is left. They move only as far as they must.
    """
    axis, known = basis.ndim - 1, tangent.shape[-1]
    if known == basis.shape[-1]:
        return tangent
    rest = slice_axis(basis, axis, known, basis.shape[-1] - known)
    moved = -(first_columns(basis, known) @ (adjoint(tangent) @ rest))
    return concatenate(tangent, moved, axis=axis)
