"""Whether a backend's results are those of the `numpy` backend."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ranvier.bench.cases import Array
from ranvier.core import dtypes

# The vectors of these are unique only up to their sign or phase.
_FACTORIZATIONS = ("eigh", "qr", "svd")


def find_mismatch(primitive: str, got: Sequence[Array], expected: Sequence[Array]) -> str | None:
    """What is wrong with the results `got`, or None if they are right.

    Integers and booleans must be equal. Floats may differ by 2 roundings in half precision and 64
    in the rest, of the expected element plus the average one.
    """
    if len(got) != len(expected):
        return f"{len(got)} results in place of {len(expected)}"
    for actual, wanted in zip(got, expected, strict=True):
        if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
            return f"{actual.dtype} {actual.shape} in place of {wanted.dtype} {wanted.shape}"
        if dtypes.is_inexact(wanted.dtype):
            wrong = ~_close(primitive, actual, wanted)
        else:
            wrong = np.asarray(actual != wanted)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            count = f"{wrong.sum()} of {wrong.size} elements differ"
            return f"{actual[at]} in place of {wanted[at]} at {list(at)}; {count}"
    return None


def _close(primitive: str, actual: Array, wanted: Array) -> Array:
    roundings = 2 if dtypes.is_half(wanted.dtype) else 64
    tolerance = roundings * float(ml_dtypes.finfo(wanted.dtype).eps)  # type: ignore[no-untyped-call]
    actual, wanted = actual.astype(np.complex128), wanted.astype(np.complex128)
    typical = np.abs(wanted[np.isfinite(wanted)]).sum() / wanted.size
    if primitive in _FACTORIZATIONS:
        actual, wanted = np.abs(actual), np.abs(wanted)
    if primitive in (*_FACTORIZATIONS, "pinv"):
        # Their error grows with the order of the matrix, as its eigenvalues draw together.
        typical = len(wanted)
    return np.asarray(np.isclose(actual, wanted, tolerance, tolerance * typical, equal_nan=True))
