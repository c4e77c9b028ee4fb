"""Linear algebra and Fourier transforms in NumPy, which lacks LU and triangular solves."""

import contextlib
import functools
from typing import Any

import numpy as np

from ranvier.backends.numpy.kernel import Array, Kernel
from ranvier.core import stack

# Up to this size, one call to LAPACK beats splitting a triangular system further.
_TRIANGLE_BLOCK = 64


def _nan_on_failure(function: Kernel) -> Kernel:
    """`function`, giving NaN for each matrix on which NumPy would raise for the whole stack."""

    def listed(*operands: Array, **params: Any) -> list[Array]:
        results = function(*operands, **params)
        return list(results) if isinstance(results, tuple) else [results]

    @functools.wraps(function)
    def kernel(a: Array, *rest: Array, **params: Any) -> list[Array]:
        # LAPACK may print complaints, or never return, when it meets NaN or an infinity.
        finite = np.isfinite(a).all(axis=(-2, -1))
        if finite.all():
            with contextlib.suppress(np.linalg.LinAlgError):
                return listed(a, *rest, **params)
        harmless = np.broadcast_to(np.eye(*a.shape[-2:], dtype=a.dtype), a.shape)
        results = [np.full_like(result, np.nan) for result in listed(harmless, *rest, **params)]
        for index in map(tuple, np.argwhere(finite)):
            with contextlib.suppress(np.linalg.LinAlgError):
                parts = listed(*[operand[index] for operand in (a, *rest)], **params)
                for result, part in zip(results, parts, strict=True):
                    result[index] = part
        return results

    return kernel


def _of_lower_triangle(function: Kernel) -> Kernel:
    return lambda a: function(np.tril(a))


def svd(a: Array, *, vectors: str) -> tuple[Array, ...]:
    if vectors == "none":
        return (np.linalg.svdvals(a),)
    u, s, vh = np.linalg.svd(a, full_matrices=vectors == "full")
    return s, u, vh


def triangular_solve(a: Array, b: Array, *, lower: bool, unit_diagonal: bool) -> Array:
    if lower:  # Reversing the order of the unknowns and of the equations makes it upper.
        a, b = a[..., ::-1, ::-1], b[..., ::-1, :]
    upper, x = np.triu(a), np.array(b, order="C")
    if unit_diagonal:
        np.einsum("...ii->...i", upper)[...] = 1
    # LAPACK rejects a singular block, where dividing row by row gives the infinities.
    regular = np.isfinite(upper).all() and np.diagonal(upper, 0, -2, -1).all()
    _substitute(upper, x, _TRIANGLE_BLOCK if regular else 1)
    return x[..., ::-1, :] if lower else x


def _substitute(upper: Array, x: Array, block: int) -> None:
    """Overwrite the right sides `x` with the solution, the lower half first."""
    size = upper.shape[-1]
    if size == 1:
        x /= upper
    elif size <= block:
        # Elimination finds nothing to do in an upper triangle, and goes on to substitute.
        x[...] = np.linalg.solve(upper, x)
    else:
        top, bottom = slice(size // 2), slice(size // 2, None)
        _substitute(upper[..., bottom, bottom], x[..., bottom, :], block)
        x[..., top, :] -= upper[..., top, bottom] @ x[..., bottom, :]
        _substitute(upper[..., top, top], x[..., top, :], block)


def lu(a: Array) -> tuple[Array, Array]:
    *batch, m, n = a.shape
    packed = np.array(a, order="C").reshape(int(np.prod(batch)), m, n)
    rows = np.tile(np.arange(m, dtype=np.int32), (len(packed), 1))
    if packed.size:
        _eliminate(packed, rows, 0, min(m, n), n)
    return packed.reshape(a.shape), rows.reshape(*batch, m)


def _eliminate(a: Array, rows: Array, start: int, stop: int, width: int) -> None:
    """Eliminate the columns from `start` to `stop` in place, and update those up to `width`.

    Halving the columns leaves nearly all of the work to matrix products.
    """
    if stop - start == 1:
        each, column = np.arange(len(a)), a[:, start:, start]
        # LAPACK's measure of size, so that every backend chooses the same rows.
        best = start + np.argmax(np.abs(column.real) + np.abs(column.imag), axis=1)
        for array in (a, rows):
            array[each, best], array[:, start] = array[:, start].copy(), array[each, best]
        pivot = column[:, :1]
        np.divide(column[:, 1:], pivot, out=column[:, 1:], where=pivot != 0)
    else:
        middle = (start + stop) // 2
        _eliminate(a, rows, start, middle, stop)
        _eliminate(a, rows, middle, stop, stop)
    if width > stop:
        done, rest = slice(start, stop), slice(stop, width)
        if stop - start > 1:
            a[:, done, rest] = triangular_solve(
                a[:, done, done], a[:, done, rest], lower=True, unit_diagonal=True
            )
        a[:, stop:, rest] -= a[:, stop:, done] @ a[:, done, rest]


def _given_room(function: Kernel) -> Kernel:
    def kernel(*operands: Array, **params: Any) -> Any:
        stack.require_room(stack.LAPACK_BYTES)
        return function(*operands, **params)

    return kernel


_LAPACK: dict[str, Kernel] = {
    "cholesky": _of_lower_triangle(_nan_on_failure(np.linalg.cholesky)),
    "eigh": _of_lower_triangle(_nan_on_failure(np.linalg.eigh)),
    "qr": _nan_on_failure(lambda a, full: np.linalg.qr(a, "complete" if full else "reduced")),
    "svd": _nan_on_failure(svd),
    "pinv": _nan_on_failure(lambda a, rtol: np.linalg.pinv(a, rtol=rtol)),
    "solve": _nan_on_failure(np.linalg.solve),
    "det": np.linalg.det,
    "lu": lu,
    "triangular_solve": triangular_solve,
}

KERNELS: dict[str, Kernel] = {
    **{name: _given_room(function) for name, function in _LAPACK.items()},
    "fft": lambda x, kind, axis, length: getattr(np.fft, kind)(x, length, axis),
}
