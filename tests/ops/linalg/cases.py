"""Calls of linalg and fft, written once for Ranvier, NumPy and JAX.

Where a factorization is unique only up to signs or a choice of basis, the case gives quantities
that do not depend on them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import ranvier as rv


class Case(NamedTuple):
    call: Callable  # Takes the namespace, then one operand of each shape.
    shapes: list
    takes_complex: bool = True
    jax_has_gradient: bool = True

    def operands(self, dtype, seed=0, batch=()):
        rng = np.random.default_rng(seed)
        return [draw(rng, batch + shape, dtype) for shape in self.shapes]

    def __call__(self, xp, *operands):
        results = self.call(xp, *operands)
        return list(results) if isinstance(results, tuple | list) else [results]


def draw(rng, shape, dtype):
    values = rng.normal(size=shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return np.asarray(values, dtype)


def adjoint(xp, a):
    return xp.conj(a.mT)


def regular(xp, a):
    return a + 4 * xp.eye(a.shape[-1], dtype=a.dtype)


def positive(xp, a):
    return regular(xp, a @ adjoint(xp, a))


def projectors(xp, vectors, count):
    """The projector onto each of the first `count` columns, and onto the rest together."""
    first, rest = vectors[..., :count], vectors[..., count:]
    return [first[..., :, None, :] * xp.conj(first[..., None, :, :]), rest @ adjoint(xp, rest)]


def eigh(xp, a):
    values, vectors = xp.linalg.eigh(a + adjoint(xp, a))
    return [values, *projectors(xp, vectors, a.shape[-1])]


def svd(full):
    def call(xp, a):
        u, s, vh = xp.linalg.svd(a, full_matrices=full)
        k = s.shape[-1]
        polar = u[..., :k] @ vh[..., :k, :]
        return [s, polar, *projectors(xp, u, k), *projectors(xp, adjoint(xp, vh), k)]

    return call


def complete_qr(xp, a):
    q, r = xp.linalg.qr(a, mode="complete")
    return [r, *projectors(xp, q, a.shape[-1])]


def lu(xp, a):
    return {rv: rv.linalg.lu, np: scipy.linalg.lu, jnp: jax.scipy.linalg.lu}[xp](a)[1:]


def triangular(**options):
    def call(xp, a, b):
        module = {rv: rv.linalg, np: scipy.linalg, jnp: jax.scipy.linalg}[xp]
        return module.solve_triangular(regular(xp, a), b, **options)

    return call


def lstsq(xp, a, b):
    return rv.linalg.lstsq(a, b) if xp is rv else xp.linalg.lstsq(a, b)[0]


def linalg(name, *args, **options):
    return lambda xp, *operands: getattr(xp.linalg, name)(*operands, *args, **options)


def fft(name, **options):
    return lambda xp, x: getattr(xp.fft, name)(x, **options)


SQUARE, TALL, WIDE = [(2, 4, 4)], [(2, 5, 3)], [(2, 3, 5)]
RECTANGLES = {"square": SQUARE, "tall": TALL, "wide": WIDE}

CASES = {
    "cholesky": Case(lambda xp, a: xp.linalg.cholesky(positive(xp, a)), SQUARE),
    "cholesky-upper": Case(lambda xp, a: xp.linalg.cholesky(positive(xp, a), upper=True), SQUARE),
    "eigh": Case(eigh, SQUARE),
    "eigvalsh": Case(lambda xp, a: xp.linalg.eigvalsh(a + adjoint(xp, a)), SQUARE),
    **{f"qr-{n}": Case(linalg("qr"), s, True, n != "wide") for n, s in RECTANGLES.items()},
    "qr-complete": Case(complete_qr, TALL, jax_has_gradient=False),
    **{f"svd-{name}": Case(svd(False), shapes) for name, shapes in RECTANGLES.items()},
    "svd-full-tall": Case(svd(True), TALL, jax_has_gradient=False),
    "svd-full-wide": Case(svd(True), WIDE, jax_has_gradient=False),
    "svdvals": Case(linalg("svdvals"), WIDE),
    **{f"lu-{name}": Case(lu, [shapes[0][1:]]) for name, shapes in RECTANGLES.items()},
    "det": Case(linalg("det"), SQUARE),
    "slogdet": Case(linalg("slogdet"), SQUARE),
    "inv": Case(lambda xp, a: xp.linalg.inv(regular(xp, a)), SQUARE),
    "pinv-tall": Case(linalg("pinv"), TALL),
    "pinv-wide": Case(linalg("pinv"), WIDE),
    "pinv-low-rank": Case(lambda xp, a, b: xp.linalg.pinv(a @ b, rtol=1e-4), [(5, 2), (2, 4)]),
    **{
        f"solve-{name}": Case(lambda xp, a, b: xp.linalg.solve(regular(xp, a), b), shapes)
        for name, shapes in {
            "vector": [(2, 3, 3), (3,)],
            "broadcast": [(2, 1, 3, 3), (3, 1, 2, 3, 4)],
        }.items()
    },
    "solve_triangular-upper": Case(triangular(), [(4, 4), (4, 2)]),
    "solve_triangular-unit": Case(triangular(lower=True, unit_diagonal=True), [(4, 4), (4,)]),
    "lstsq-tall": Case(lstsq, [(6, 3), (6,)]),
    "lstsq-wide": Case(lstsq, [(3, 5), (3, 2)]),
    "matrix_power": Case(linalg("matrix_power", 6), SQUARE),
    "matrix_power-negative": Case(lambda xp, a: xp.linalg.matrix_power(regular(xp, a), -3), SQUARE),
    "cross": Case(linalg("cross", axis=-2), [(2, 3, 4), (1, 3, 1)]),
    "outer": Case(linalg("outer"), [(3,), (4,)]),
    "diagonal": Case(lambda xp, a: [xp.linalg.diagonal(a, offset=k) for k in range(-6, 5)], TALL),
    "trace": Case(linalg("trace", offset=1), WIDE),
    "vector_norm": Case(
        lambda xp, a: [
            xp.linalg.vector_norm(a, ord=order, axis=axis, keepdims=axis == -1)
            for order, axis in zip(
                (2, 1, 0, 3, 0.5, -2, np.inf, -np.inf), (None, -1, (2, 0), 1) * 2, strict=True
            )
        ],
        TALL,
    ),
    "matrix_norm": Case(
        lambda xp, a: [
            xp.linalg.matrix_norm(a, ord=order, keepdims=order == 1)
            for order in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
        ],
        TALL,
    ),
    "fft": Case(fft("fft", n=7, axis=1), TALL),
    "ifft": Case(fft("ifft", n=4, norm="ortho"), WIDE),
    "rfft-odd": Case(fft("rfft"), WIDE, takes_complex=False),
    "rfft-even": Case(fft("rfft", n=6, axis=-2, norm="forward"), TALL, takes_complex=False),
    "irfft-odd": Case(fft("irfft", n=7, norm="forward"), WIDE),
    "irfft-even": Case(fft("irfft", axis=1), WIDE),
    "hfft": Case(fft("hfft"), WIDE),
    "ihfft": Case(fft("ihfft", n=4), WIDE, takes_complex=False),
    "fftn": Case(fft("fftn", norm="ortho"), TALL),
    "ifftn": Case(fft("ifftn", s=(4, 3), axes=(2, 0)), TALL),
    "rfftn": Case(fft("rfftn", s=(4, 4), axes=(2, 1)), TALL, takes_complex=False),
    "irfftn": Case(fft("irfftn", axes=(0, 2), norm="ortho"), WIDE),
    "shifts": Case(lambda xp, a: [xp.fft.fftshift(a), xp.fft.ifftshift(a, axes=1)], TALL),
}
