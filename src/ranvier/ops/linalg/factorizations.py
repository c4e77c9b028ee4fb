"""Factorizations of matrices, and determinants."""

from typing import Literal, NamedTuple

from ranvier.core import primitives as p
from ranvier.core.conversion import TensorLike
from ranvier.core.errors import unknown_name
from ranvier.core.primitives import decompositions, matrices
from ranvier.core.promotion import to_full_precision
from ranvier.core.tensor import Tensor


class EighResult(NamedTuple):
    """What `eigh` gives."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """What `qr` gives."""

    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    """What `svd` gives."""

    U: Tensor
    S: Tensor
    Vh: Tensor


class LUResult(NamedTuple):
    """What `lu` gives."""

    P: Tensor
    L: Tensor
    U: Tensor


class SlogdetResult(NamedTuple):
    """What `slogdet` gives."""

    sign: Tensor
    logabsdet: Tensor


def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ conj(L.mT) == x`, or with `upper` its conjugate transpose.

    `x` is `(..., n, n)`, Hermitian and positive definite; otherwise the result is NaN. Only the
    triangle that the result occupies is read. The gradient is Hermitian, as in JAX and PyTorch.

    >>> rv.linalg.cholesky(rv.asarray([[4.0, 2.0], [2.0, 10.0]])).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    a = to_full_precision(x)
    matrices.require_matrices("cholesky", a, square=True)
    if upper:
        return p.matrix_transpose(decompositions.cholesky(p.matrix_transpose(a)))
    return decompositions.cholesky(a)


def eigh(x: TensorLike, /) -> EighResult:
    """The ascending eigenvalues `(..., n)` of Hermitian matrices, and eigenvectors as columns.

    Only the lower triangle of `x` is read, and the gradient is Hermitian. Where an eigenvalue
    repeats, a function of the values alone or of the vectors' space has its derivative, and one
    that uses both that value and its vectors has NaN.

    >>> rv.linalg.eigh(rv.asarray([[3.0, 0.0], [0.0, 1.0]])).eigenvalues.tolist()
    [1.0, 3.0]
    """
    return EighResult(*decompositions.eigh.bind([to_full_precision(x)], {}))


def eigvalsh(x: TensorLike, /) -> Tensor:
    """The ascending eigenvalues `(..., n)` of Hermitian matrices, from their lower triangles.

    >>> rv.linalg.eigvalsh(rv.asarray([[3.0, 0.0], [0.0, 1.0]])).tolist()
    [1.0, 3.0]
    """
    return eigh(x).eigenvalues


def qr(x: TensorLike, /, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """`Q` with orthonormal columns and the upper triangular `R`, with `Q @ R == x`.

    For `x` of `(..., m, n)`, `Q` is `(..., m, k)` and `R` is `(..., k, n)`, where `k` is
    `min(m, n)`, or `m` if `mode` is "complete". The derivative needs the first `min(m, n)` columns
    of `x` to be independent.

    >>> q, r = rv.linalg.qr(rv.ones((5, 2)))
    >>> q.shape, r.shape
    ((5, 2), (2, 2))
    """
    if mode not in ("reduced", "complete"):
        raise unknown_name("mode of qr", mode, ("reduced", "complete"))
    return QRResult(*decompositions.qr.bind([to_full_precision(x)], {"full": mode == "complete"}))


def svd(x: TensorLike, /, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition: `(U[..., :k] * S[..., None, :]) @ Vh[..., :k, :] == x`.

    For `x` of `(..., m, n)` and `k = min(m, n)`, `S` is `(..., k)` and descends. `U` and `Vh` are
    square, or without `full_matrices` `(..., m, k)` and `(..., k, n)`. Derivatives at repeated
    values are as for `eigh`.

    >>> u, s, vh = rv.linalg.svd(rv.ones((5, 2)), full_matrices=False)
    >>> u.shape, s.shape, vh.shape
    ((5, 2), (2,), (2, 2))
    """
    vectors = "full" if full_matrices else "reduced"
    s, u, vh = decompositions.svd.bind([to_full_precision(x)], {"vectors": vectors})
    return SVDResult(u, s, vh)


def svdvals(x: TensorLike, /) -> Tensor:
    """The descending singular values `(..., min(m, n))` of matrices `(..., m, n)`.

    >>> rv.linalg.svdvals(rv.asarray([[0.0, -2.0], [3.0, 0.0]])).tolist()
    [3.0, 2.0]
    """
    return decompositions.svd(to_full_precision(x), vectors="none")


def lu(x: TensorLike, /) -> LUResult:
    """A permutation matrix and two triangular factors with `P @ L @ U == x`, as in SciPy.

    For `x` of `(..., m, n)` and `k = min(m, n)`, `P` is `(..., m, m)`, `L` is `(..., m, k)` with
    ones on its diagonal, and `U` is `(..., k, n)`.

    >>> P, L, U = rv.linalg.lu(rv.asarray([[1.0, 2.0], [2.0, 2.0]]))
    >>> P.tolist(), L.tolist(), U.tolist()
    ([[0.0, 1.0], [1.0, 0.0]], [[1.0, 0.0], [0.5, 1.0]], [[2.0, 2.0], [0.0, 1.0]])
    """
    packed, rows = decompositions.lu.bind([to_full_precision(x)], {})
    places = p.iota(spec=rows.spec, axis=rows.ndim - 1)
    permutation = p.cast(matrices.as_column(places) == matrices.as_row(rows), packed.dtype)
    return LUResult(permutation, *decompositions.unpack_lu(packed))


def det(x: TensorLike, /) -> Tensor:
    """The determinants `(...)` of matrices `(..., n, n)`. Singular ones have a gradient too.

    >>> round(float(rv.linalg.det(rv.asarray([[1.0, 2.0], [3.0, 4.0]]))), 5)
    -2.0
    """
    return decompositions.det(to_full_precision(x))


def slogdet(x: TensorLike, /) -> SlogdetResult:
    """The sign of each determinant and the logarithm of its size, which cannot overflow.

    A singular matrix gives 0 and -inf. A complex determinant's sign has modulus 1.

    >>> sign, size = rv.linalg.slogdet(rv.asarray([[0.0, 1.0], [1.0, 0.0]]))
    >>> float(sign), float(size)
    (-1.0, 0.0)
    """
    a = to_full_precision(x)
    matrices.require_matrices("slogdet", a, square=True)
    packed, rows = decompositions.lu.bind([a], {})
    pivots, last = matrices.diagonal(packed), (a.ndim - 2,)
    sizes = p.abs_(pivots)
    signs = pivots / p.masked(sizes != 0, sizes, 1)
    sign = p.reduce(signs, op="mul", axes=last) * decompositions.parity(rows, a.dtype)
    if sign.dtype == sizes.dtype:
        sign = p.stop_gradient(sign)  # A real sign is piecewise constant.
    return SlogdetResult(sign, p.reduce(p.log(sizes), op="add", axes=last))
