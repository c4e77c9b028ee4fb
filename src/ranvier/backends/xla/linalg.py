"""Linear algebra and Fourier transforms."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ranvier.backends.xla.rule import Array, Rule


def _nan_unless_finite(rule: Rule) -> Rule:
    """`rule`, giving NaN for each matrix that is not finite, on which LAPACK may hang."""

    def lower(a: Array, *rest: Array, **params: Any) -> list[Array]:
        finite = jnp.isfinite(a).all(axis=(-2, -1))

        def choose(x: Array, otherwise: Array | float) -> Array:
            return jnp.where(lax.expand_dims(finite, range(finite.ndim, x.ndim)), x, otherwise)

        results = rule(choose(a, jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype)), *rest, **params)
        return [choose(result, jnp.nan) for result in jax.tree.leaves(results)]

    return lower


def _of_lower_triangle(rule: Rule) -> Rule:
    return lambda a: rule(jnp.tril(a))


def cholesky(a: Array) -> Array:
    return lax.linalg.cholesky(a, symmetrize_input=False)


def eigh(a: Array) -> list[Array]:
    vectors, values = lax.linalg.eigh(a, lower=True, symmetrize_input=False)
    return [values, vectors]


def svd(a: Array, *, vectors: str) -> list[Array]:
    if vectors == "none":
        return [lax.linalg.svd(a, compute_uv=False)]
    u, s, vh = lax.linalg.svd(a, full_matrices=vectors == "full")
    return [s, u, vh]


def lu(a: Array) -> list[Array]:
    packed, _, rows = lax.linalg.lu(a)
    return [packed, rows]


def triangular_solve(a: Array, b: Array, *, lower: bool, unit_diagonal: bool) -> Array:
    return lax.linalg.triangular_solve(
        a, b, left_side=True, lower=lower, unit_diagonal=unit_diagonal
    )


RULES: dict[str, Rule] = {
    "cholesky": _of_lower_triangle(_nan_unless_finite(cholesky)),
    "eigh": _of_lower_triangle(_nan_unless_finite(eigh)),
    "qr": _nan_unless_finite(lambda a, full: lax.linalg.qr(a, full_matrices=full)),
    "svd": _nan_unless_finite(svd),
    "pinv": _nan_unless_finite(jnp.linalg.pinv),
    "solve": _nan_unless_finite(jnp.linalg.solve),
    "det": jnp.linalg.det,
    "lu": lu,
    "triangular_solve": triangular_solve,
    "fft": lambda x, kind, axis, length: getattr(jnp.fft, kind)(x, length, axis),
}
