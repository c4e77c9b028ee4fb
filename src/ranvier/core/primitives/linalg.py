"""Primitives that solve linear systems: triangular, square and least-squares.

Each takes a stack of matrices. One that is singular gives NaN or infinities and no error, so that
a compiled graph behaves alike on every device.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ranvier.core import dtypes
from ranvier.core.errors import ShapeError
from ranvier.core.primitive import Primitive, Tangents, add_tangents
from ranvier.core.primitives.layout import move_axis, reshape_to
from ranvier.core.primitives.matrices import (
    adjoint,
    require_full_precision,
    require_matrices,
    triangle,
)
from ranvier.core.primitives.products import matrix_transpose
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor


class Solve(Primitive):
    """The `x` for which `a @ x == b`, where `a` is `(*batch, n, n)` and `b` is `(*batch, n, k)`."""

    def infer(self, a: Spec, b: Spec, **_: bool) -> Spec:
        require_matrices(self.name, a, square=True)
        require_full_precision(self.name, a)
        if a.shape[:-1] != b.shape[:-1] or a.dtype != b.dtype:
            raise ShapeError(f"{self.name} cannot solve the systems {a} for the right sides {b}.")
        return b

    def tangent(
        self, tangents: Tangents, x: Tensor, a: Tensor, _b: Tensor, **params: bool
    ) -> Tensor | None:
        da, db = tangents
        change = add_tangents(db, None if da is None else -(self._read(da, **params) @ x))
        return None if change is None else self(a, change, **params)

    def transpose(self, cotangent: Tensor, a: Tensor, _b: Spec, **params: bool) -> Tangents:
        return [None, self(matrix_transpose(a), cotangent, **params)]

    def batch(
        self, operands: Sequence[Tensor], batched: Sequence[bool], params: Mapping[str, Any]
    ) -> tuple[Sequence[Tensor], Sequence[bool]]:
        if batched[0]:
            return super().batch(operands, batched, params)
        return [self.for_each(*operands, **params)], [True]

    def for_each(self, a: Tensor, b: Tensor, **params: bool) -> Tensor:
        """The solutions for right sides with one more leading axis, from one factorization."""
        size, *shared, columns = b.shape
        side_by_side = reshape_to(move_axis(b, 0, b.ndim - 2), (*shared, size * columns))
        x = reshape_to(self(a, side_by_side, **params), (*shared, size, columns))
        return move_axis(x, b.ndim - 2, 0)

    def _read(self, a: Tensor, **_: bool) -> Tensor:
        """`a` with zeros for the elements that the solution does not depend on."""
        return a


class TriangularSolve(Solve):
    """`solve`, reading only the `lower` or upper triangle, and ones for a `unit_diagonal`."""

    def transpose(self, cotangent: Tensor, a: Tensor, _b: Spec, **params: bool) -> Tangents:
        return super().transpose(cotangent, a, _b, **{**params, "lower": not params["lower"]})

    def _read(self, a: Tensor, **params: bool) -> Tensor:
        return triangle(a, lower=params["lower"], strict=params["unit_diagonal"])


class Pinv(Primitive):
    """The pseudo-inverse, taking singular values up to `rtol` times the largest for zero.

    It is a primitive because its derivative exists where singular values repeat, and that of the
    singular vectors does not.
    """

    def infer(self, a: Spec, rtol: Spec) -> Spec:
        require_matrices(self.name, a)
        require_full_precision(self.name, a)
        *batch, rows, columns = a.shape
        if rtol is not Spec(tuple(batch), dtypes.real_dtype(a.dtype)):
            raise ShapeError(f"pinv takes one real tolerance for each matrix of {a}, not {rtol}.")
        return a.with_shape((*batch, columns, rows))

    def tangent(self, tangents: Tangents, x: Tensor, a: Tensor, _rtol: Tensor) -> Tensor | None:
        da = tangents[0]
        if da is None:
            return None
        if a.shape[-2] < a.shape[-1]:
            return adjoint(_tall_pinv_tangent(adjoint(da), adjoint(x), adjoint(a)))
        return _tall_pinv_tangent(da, x, a)


def _tall_pinv_tangent(da: Tensor, x: Tensor, a: Tensor) -> Tensor:
    """Golub and Pereyra's formula for a constant rank, with no product larger than `a`."""
    left = x @ adjoint(x) @ adjoint(da)
    right = adjoint(da) @ adjoint(x) @ x
    return left + right - (x @ da + left @ a) @ x - x @ a @ right


solve = Solve("solve")
triangular_solve = TriangularSolve("triangular_solve")
pinv = Pinv("pinv")
