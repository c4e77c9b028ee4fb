"""Products of vectors, powers of matrices, and diagonals."""

from ranvier.core.arguments import whole_number
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.dtypes import DTypeLike
from ranvier.core.errors import ShapeError
from ranvier.core.primitives import matrices
from ranvier.core.promotion import promote
from ranvier.core.tensor import Tensor
from ranvier.ops import reductions
from ranvier.ops.arguments import as_axis
from ranvier.ops.linalg.solvers import inv
from ranvier.ops.manipulation import stack, unstack


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of three elements along `axis`. Other axes broadcast.

    >>> rv.linalg.cross(rv.asarray([1, 0, 0]), rv.asarray([0, 1, 0])).tolist()
    [0, 0, 1]
    """
    a, b = promote(x1, x2)
    if a.shape[as_axis(axis, a.ndim)] != 3 or b.shape[as_axis(axis, b.ndim)] != 3:
        raise ShapeError(
            f"cross takes vectors of 3 elements along axis {axis}, not shapes {a.shape} and "
            f"{b.shape}."
        )
    u, v = unstack(a, axis), unstack(b, axis)
    return stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix `(m, n)` of the products of a vector `(m,)` with a vector `(n,)`.

    >>> rv.linalg.outer(rv.asarray([1, 2]), rv.asarray([3, 4])).tolist()
    [[3, 4], [6, 8]]
    """
    a, b = promote(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"outer takes two vectors, not shapes {a.shape} and {b.shape}.")
    return matrices.as_column(a) * b


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """Each matrix of `(..., m, m)` to the whole power `n`. A negative one powers the inverse.

    >>> rv.linalg.matrix_power(rv.asarray([[1, 1], [1, 0]]), 10).tolist()
    [[89, 55], [55, 34]]
    """
    a, n = to_tensor(x), whole_number("power", n)
    matrices.require_matrices("matrix_power", a, square=True)
    if n == 0:
        return matrices.identity_like(a)
    result = base = inv(a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result
        if bit == "1":
            result = result @ base
    return result


def diagonal(x: TensorLike, /, offset: int = 0) -> Tensor:
    """The diagonal of each matrix that lies `offset` places to the right of the main one.

    >>> rv.linalg.diagonal(rv.asarray([[1, 2, 3], [4, 5, 6]]), offset=1).tolist()
    [2, 6]
    """
    a = to_tensor(x)
    matrices.require_matrices("diagonal", a)
    return matrices.diagonal(a, whole_number("offset", offset))


def trace(x: TensorLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of each matrix's `diagonal`, in `dtype` or else in the dtype that `rv.sum` gives.

    >>> int(rv.linalg.trace(rv.asarray([[1, 2], [3, 4]])))
    5
    """
    a = to_tensor(x)
    matrices.require_matrices("trace", a)
    return reductions.sum(diagonal(a, offset=offset), axis=-1, dtype=dtype)
