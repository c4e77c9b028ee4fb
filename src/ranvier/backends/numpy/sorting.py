"""Sorting and selection, in NumPy."""

import math

import numpy as np

from ranvier.backends.numpy.kernel import Array, Kernel
from ranvier.core import dtypes

# A selection deals each row into this many groups for each element that is wanted.
_GROUPS = 8
_LEAST_SIZE = 1024  # Sorting fewer elements than this costs less.


def argsort(x: Array) -> Array:
    return np.argsort(_comparable(x), kind="stable")


def top_k(x: Array, *, k: int) -> Array:
    length, groups = x.shape[-1], _GROUPS * k
    if not 0 < groups <= length or x.size < _LEAST_SIZE:
        return _descending(x)[..., :k]
    rows = _comparable(x).reshape(-1, length)
    groups = max(groups, math.isqrt(length))
    maxima = rows[:, : length - length % groups].reshape(len(rows), -1, groups).max(1)
    # At least `k` elements reach the `k`th of the maxima, and seldom many more.
    bound = np.partition(maxima, groups - k)[:, groups - k, None]
    places = np.flatnonzero(~(rows < bound))
    owners = places // length
    order = np.lexsort((-places, rows.take(places), owners))
    ends = np.bincount(owners).cumsum()[:, None]
    return np.reshape(places[order[ends - 1 - np.arange(k)]] % length, (*x.shape[:-1], k))


def _descending(x: Array) -> Array:
    # Reversing twice leaves equal elements in their first order.
    return np.asarray(x.shape[-1] - 1 - argsort(x[..., ::-1])[..., ::-1])


def _comparable(x: Array) -> Array:
    return x.astype(np.float32) if dtypes.is_half(x.dtype) else x


KERNELS: dict[str, Kernel] = {"argsort": argsort, "top_k": top_k}
