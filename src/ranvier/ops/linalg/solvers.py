"""Linear systems, inverses and rank."""

import math
from collections.abc import Mapping

import numpy as np

from ranvier.core import dtypes
from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.errors import ShapeError
from ranvier.core.primitives import decompositions, linalg, matrices
from ranvier.core.promotion import broadcast_shapes, promote, to_full_precision
from ranvier.core.tensor import Tensor


def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The `x` with `x1 @ x == x2`, for `x1` of `(..., n, n)` and `x2` of `(n,)` or `(..., n, k)`.

    The leading axes broadcast. A singular matrix gives NaN or infinities.

    >>> rv.linalg.solve(rv.asarray([[2.0, 1.0], [0.0, 4.0]]), rv.asarray([4.0, 8.0])).tolist()
    [1.0, 2.0]
    """
    return _solved("solve", linalg.solve, x1, x2, {})


def solve_triangular(
    a: TensorLike, b: TensorLike, /, *, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """`solve`, reading only the upper or `lower` triangle of `a`, and so needing no factorization.

    With `unit_diagonal`, the diagonal is taken to be ones. For SciPy's `trans`, pass `a.mT`.

    >>> a = rv.asarray([[2.0, 0.0], [1.0, 4.0]])
    >>> rv.linalg.solve_triangular(a, rv.asarray([2.0, 9.0]), lower=True).tolist()
    [1.0, 2.0]
    """
    params = {"lower": bool(lower), "unit_diagonal": bool(unit_diagonal)}
    return _solved("solve_triangular", linalg.triangular_solve, a, b, params)


def inv(x: TensorLike, /) -> Tensor:
    """The inverses of matrices `(..., n, n)`. A singular one gives NaN or infinities.

    >>> rv.linalg.inv(rv.asarray([[2.0, 0.0], [0.0, 4.0]])).tolist()
    [[0.5, 0.0], [0.0, 0.25]]
    """
    a = to_full_precision(x)
    matrices.require_matrices("inv", a, square=True)
    return linalg.solve(a, matrices.identity_like(a))


def pinv(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """The pseudo-inverses `(..., n, m)` of matrices `(..., m, n)`.

    Singular values up to `rtol` times the largest count as zero. `rtol` broadcasts to the leading
    axes, and by default is `max(m, n)` times the dtype's epsilon (NumPy's default is 1e-15).

    >>> rv.linalg.pinv(rv.asarray([[2.0, 0.0], [0.0, 0.0]])).tolist()
    [[0.5, 0.0], [0.0, 0.0]]
    """
    return linalg.pinv(*_with_tolerance("pinv", x, rtol))


def lstsq(a: TensorLike, b: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """The shortest `x` among those that bring `a @ x` closest to `b`.

    `a` is `(..., m, n)` and `b` is `(m,)` or `(..., m, k)`. `rtol` is that of `pinv`. Unlike
    NumPy's, it takes stacks of matrices and gives the solution alone.

    >>> a = rv.asarray([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]])
    >>> [round(value, 4) for value in rv.linalg.lstsq(a, rv.asarray([1.0, 3.0, 5.0])).tolist()]
    [1.0, 2.0]
    """
    a, b = map(to_full_precision, promote(a, b))
    inverse = linalg.pinv(*_with_tolerance("lstsq", a, rtol))
    columns = _right_sides("lstsq", a, b)
    x = inverse @ columns
    # Multiplying by an inverse leaves a residual that grows with the condition number.
    x += inverse @ (columns - a @ x)
    return p.reshape_to(x, x.shape[:-1]) if b.ndim == 1 else x


def matrix_rank(x: TensorLike, /, *, rtol: TensorLike | None = None) -> Tensor:
    """How many singular values of each matrix exceed `rtol` times the largest, as int64.

    `rtol` is that of `pinv`.

    >>> int(rv.linalg.matrix_rank(rv.ones((3, 3))))
    1
    """
    a, tolerance = _with_tolerance("matrix_rank", x, rtol)
    values, last = decompositions.svd(p.stop_gradient(a), vectors="none"), (a.ndim - 2,)
    floor = matrices.as_column(tolerance * p.reduce(values, op="max", axes=last))
    return p.reduce(p.cast(values > floor, dtypes.int64), op="add", axes=last)


def _solved(
    name: str, primitive: linalg.Solve, a: TensorLike, b: TensorLike, params: Mapping[str, bool]
) -> Tensor:
    a, b = map(to_full_precision, promote(a, b))
    matrices.require_matrices(name, a, square=True)
    columns = _right_sides(name, a, b)
    shape = broadcast_shapes(a.shape[:-2], columns.shape[:-2]) + columns.shape[-2:]
    columns = p.broadcast_to(columns, shape)
    # The axes that only the right sides have share one factorization.
    own = len(shape) - a.ndim
    a = p.broadcast_to(a, shape[own:-2] + a.shape[-2:])
    stack = p.reshape_to(columns, (math.prod(shape[:own]), *shape[own:]))
    x = primitive.for_each(a, stack, **params) if own else primitive(a, columns, **params)
    return p.reshape_to(x, shape[:-1] if b.ndim == 1 else shape)


def _right_sides(name: str, a: Tensor, b: Tensor) -> Tensor:
    columns = matrices.as_column(b) if b.ndim == 1 else b
    if columns.shape[-2:-1] != a.shape[-2:-1]:
        rows = a.shape[-2]
        raise ShapeError(
            f"{name} of matrices {a.shape} takes right sides of shape ({rows},) or "
            f"(..., {rows}, k), not {b.shape}. For a stack of vectors, pass b[..., None]."
        )
    return columns


def _with_tolerance(name: str, x: TensorLike, rtol: TensorLike | None) -> tuple[Tensor, Tensor]:
    """The matrices, and one relative tolerance for each."""
    a = to_full_precision(x)
    matrices.require_matrices(name, a)
    if rtol is None:
        rtol = max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)
    tolerance = to_tensor(rtol, dtypes.real_dtype(a.dtype))
    batch = broadcast_shapes(a.shape[:-2], tolerance.shape)
    return p.broadcast_to(a, batch + a.shape[-2:]), p.broadcast_to(tolerance, batch)
