"""The functions that NumPy lacks."""

import functools
import math
from collections.abc import Callable

import numpy as np

from ranvier.backends.numpy.kernel import Array, Kernel
from ranvier.core import lazy


def sigmoid(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, decay, 1) / (1 + decay))


def _each(function: Callable[[float], float]) -> Kernel:
    def kernel(x: Array) -> Array:
        values = np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size)
        return values.reshape(x.shape).astype(x.dtype)

    return kernel


@functools.cache
def _normal_quantile() -> Callable[[float], float]:
    with lazy.importing():
        from statistics import NormalDist  # Slow to import, and rarely needed.

    return NormalDist().inv_cdf


def _inverse_erf(y: float) -> float:
    size = abs(y)
    if not size < 1:
        return math.copysign(math.inf, y) if size == 1 else math.nan
    x = -_normal_quantile()((1 - size) / 2) / math.sqrt(2)
    if size < 0.5:
        # Forming 1 - size lost the low bits of a small argument. Newton's method restores them.
        x -= (math.erf(x) - size) * math.exp(x * x) * math.sqrt(math.pi) / 2
    return math.copysign(x, y)


erf = _each(math.erf)
erfc = _each(math.erfc)
erfinv = _each(_inverse_erf)
