"""Matrices that are made along diagonals: identities, triangles and `diag`."""

from ranvier.core import dtypes, operators
from ranvier.core import primitives as p
from ranvier.core.arguments import whole_number
from ranvier.core.conversion import TensorLike, to_tensor
from ranvier.core.dtypes import DTypeLike
from ranvier.core.errors import ShapeError
from ranvier.core.primitives import matrices
from ranvier.core.spec import Spec, as_shape
from ranvier.core.tensor import Tensor
from ranvier.ops.arguments import placed
from ranvier.ops.creation import made_on, ones
from ranvier.ops.padding import padded


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """A matrix with ones on the diagonal `k` places above the main one, float32 by default.

    >>> rv.eye(2, 3, k=1).tolist()
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    with made_on(device):
        above = _height_above(as_shape((n_rows, n_rows if n_cols is None else n_cols)), k)
        dtype = dtypes.as_dtype(dtypes.float32 if dtype is None else dtype)
        return placed(p.cast(above == 0, dtype), device)


def tri(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """A matrix with ones at and below diagonal `k`, float32 by default.

    >>> rv.tri(2, 3).tolist()
    [[1.0, 0.0, 0.0], [1.0, 1.0, 0.0]]
    """
    return tril(ones((n_rows, n_rows if n_cols is None else n_cols), dtype, device=device), k)


def diag(x: TensorLike, /, k: int = 0) -> Tensor:
    """The square matrix with the vector `x` on diagonal `k`, or that diagonal of the matrix `x`.

    >>> rv.diag([1, 2]).tolist(), rv.diag([[1, 2], [3, 4]], k=1).tolist()
    ([[1, 0], [0, 2]], [2])
    """
    x, k = to_tensor(x), whole_number("diagonal", k)
    if x.ndim == 2:
        return matrices.diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(
            f"diag takes a vector or a matrix, not shape {x.shape}. For a stack of them, use "
            "rv.vmap(rv.diag) or rv.linalg.diagonal."
        )
    by_column = padded(x, ((max(k, 0), max(-k, 0)),), 0)
    return operators.where(_height_above(by_column.shape * 2, k) == 0, by_column, False)


def tril(x: TensorLike, /, k: int = 0) -> Tensor:
    """The matrices of `x` with zeros above diagonal `k`.

    >>> rv.tril([[1, 2], [3, 4]]).tolist()
    [[1, 0], [3, 4]]
    """
    x = to_tensor(x)
    return operators.where(_height_above(x.shape, k) <= 0, x, False)


def triu(x: TensorLike, /, k: int = 0) -> Tensor:
    """The matrices of `x` with zeros below diagonal `k`.

    >>> rv.triu([[1, 2], [3, 4]]).tolist()
    [[1, 2], [0, 4]]
    """
    x = to_tensor(x)
    return operators.where(_height_above(x.shape, k) >= 0, x, False)


def _height_above(shape: tuple[int, ...], k: int) -> Tensor:
    """How far above diagonal `k` each element of a matrix lies."""
    if len(shape) < 2:
        raise ShapeError(f"A triangle needs a matrix, or a stack of them, not shape {shape}.")
    spec = Spec(shape[-2:], dtypes.int64)
    k = max(-shape[-2], min(whole_number("diagonal", k), shape[-1]))
    above_main = p.iota(spec=spec, axis=1) - p.iota(spec=spec, axis=0)
    return above_main - k if k else above_main
