"""Cholesky, LU, solvers and determinants, as factoring and substitution in slabs.

Those two are primitives of their own, so one factorization serves every use of a matrix in a graph.
"""

import math
from collections.abc import Callable

from ranvier.backends.native.compiler.schedule.slabs import Slabs
from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.primitive import Primitive
from ranvier.core.primitives import decompositions, linalg
from ranvier.core.primitives.elementwise import masked
from ranvier.core.primitives.matrices import triangle
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

# A float64 product stays normal while the sizes of its factors' logarithms add up to less.
_SAFE_LOGARITHM = 700


class _FactorSlabs(Primitive):
    """The results of a `Factoring`. Only this backend's graphs hold one."""

    def __init__(self) -> None:
        self.name = "factor_slabs"

    def infer(self, slabs: Spec, *, layout: Slabs, is_cholesky: bool) -> list[Spec]:
        return factor_results(slabs, layout, is_cholesky)


class _SubstituteSlabs(Primitive):
    """The result of a `Substitution`. Only this backend's graphs hold one."""

    def __init__(self) -> None:
        self.name = "substitute_slabs"

    def infer(self, _triangles: Spec, sides: Spec, **_: object) -> Spec:
        return sides


_factor, _substitute = _FactorSlabs(), _SubstituteSlabs()


def factor_results(slabs: Spec, layout: Slabs, is_cholesky: bool) -> list[Spec]:
    """The types of the factors and their diagonal, and for LU those of the rows and the swaps."""
    diagonal = slabs.with_shape((slabs.shape[0], layout.pivots))
    rows = Spec((slabs.shape[0], layout.rows), dtypes.int32)
    return [slabs, diagonal] + ([] if is_cholesky else [rows, diagonal.with_dtype(dtypes.int32)])


def _stacked(a: Tensor) -> Tensor:
    return p.reshape_to(a, (math.prod(a.shape[:-2]), *a.shape[-2:]))


def _factored(a: Tensor, *, is_cholesky: bool = False) -> list[Tensor]:
    layout = Slabs(*a.shape[-2:])
    return _factor.bind([layout.cut(_stacked(a))], {"layout": layout, "is_cholesky": is_cholesky})


def _nan_unless_regular(diagonal: Tensor, results: Tensor) -> Tensor:
    """NaN for each matrix with a pivot that is zero or not finite.

    An element that is not finite always reaches a pivot, since no zero is skipped.
    """
    is_regular = p.reduce((diagonal != 0) & (p.abs_(diagonal) < math.inf), op="min", axes=(1,))
    return masked(p.reshape_to(is_regular, (*is_regular.shape, 1, 1)), results, math.nan)


def _cholesky(a: Tensor) -> list[Tensor]:
    if not a.size:
        return [a]
    slabs, diagonal = _factored(a, is_cholesky=True)
    factor = triangle(Slabs(*a.shape[-2:]).join(slabs), lower=True)
    return [p.reshape_to(_nan_unless_regular(diagonal, factor), a.shape)]


def _lu(a: Tensor) -> list[Tensor]:
    if not a.size:
        return [a, p.iota(spec=Spec(a.shape[:-1], dtypes.int32), axis=a.ndim - 2)]
    slabs, _, rows, _ = _factored(a)
    packed = Slabs(*a.shape[-2:]).join(slabs)
    return [p.reshape_to(packed, a.shape), p.reshape_to(rows, a.shape[:-1])]


def _det(a: Tensor) -> list[Tensor]:
    """The product of the pivots, or by way of logarithms if a part of it could overflow."""
    if not a.size:
        return [p.filled(1, a.spec.with_shape(a.shape[:-2]))]
    _, diagonal, _, swaps = _factored(a)
    pivots = p.cast(diagonal, dtypes.float64)
    pivots = p.select(swaps == p.iota(spec=swaps.spec, axis=1), pivots, -pivots)
    logarithms = p.log(p.abs_(pivots))
    sign = p.reduce(masked(pivots >= 0, p.filled(1, pivots.spec), -1), op="mul", axes=(1,))
    determinant = p.select(
        p.reduce(p.abs_(logarithms), op="add", axes=(1,)) < _SAFE_LOGARITHM,
        p.reduce(pivots, op="mul", axes=(1,)),
        sign * p.exp(p.reduce(logarithms, op="add", axes=(1,))) + 0.0,  # No zero is negative.
    )
    return [p.reshape_to(p.cast(determinant, a.dtype), a.shape[:-2])]


def _triangular_solve(a: Tensor, b: Tensor, **params: bool) -> list[Tensor]:
    if not b.size:
        return [b]
    layout, triangles = Slabs(*b.shape[-2:]), Slabs(*a.shape[-2:]).cut(_stacked(a))
    x = _substitute(triangles, layout.cut(_stacked(b)), layout=layout, **params)
    return [p.reshape_to(layout.join(x), b.shape)]


def _solve(a: Tensor, b: Tensor) -> list[Tensor]:
    if not b.size:
        return [b]
    layout, (slabs, diagonal, rows, _) = Slabs(*b.shape[-2:]), _factored(a)
    rows = p.cast(rows, dtypes.int64)
    x = layout.cut(p.gather(_stacked(b), p.iota(spec=rows.spec, axis=0), rows))
    for lower in (True, False):
        x = _substitute(slabs, x, layout=layout, lower=lower, unit_diagonal=lower)
    return [p.reshape_to(_nan_unless_regular(diagonal, layout.join(x)), b.shape)]


REWRITES: dict[Primitive, Callable[..., list[Tensor]]] = {
    decompositions.cholesky: _cholesky,
    decompositions.lu: _lu,
    decompositions.det: _det,
    linalg.triangular_solve: _triangular_solve,
    linalg.solve: _solve,
}
