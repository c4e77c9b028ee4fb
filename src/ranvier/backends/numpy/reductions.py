"""Reductions and running totals in NumPy."""

import math
from collections.abc import Callable

import numpy as np

from ranvier.backends.numpy.kernel import Array, Kernel, in_float32
from ranvier.core import dtypes
from ranvier.core.primitives.layout import Axes
from ranvier.core.primitives.reductions import identity

_SHORT_SUM = 1024

UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def order_zeros(result: Array, x: Array, op: str, any_of: Callable[[Array], Array]) -> Array:
    """`result` with -0 below +0. NumPy's extremes give either."""
    if op not in ("max", "min") or not dtypes.is_floating(x.dtype) or np.all(result):
        return result
    winner = x.dtype.type(0.0 if op == "max" else -0.0)
    present = any_of((x == 0) & (np.signbit(x) == np.signbit(winner)))
    return np.where(result == 0, np.where(present, winner, -winner), result)


def _drifts(x: Array, axes: Axes) -> bool:
    """Whether NumPy would lose digits in a sum. It adds pairwise only along adjacent elements."""
    if x.ndim - 1 not in axes:
        return True
    is_one_run = axes[0] == x.ndim - len(axes) and x.flags.c_contiguous
    return not is_one_run and math.prod(x.shape[axis] for axis in axes) > _SHORT_SUM


def reduce(x: Array, *, op: str, axes: Axes, first: bool = False) -> Array:
    dtype = dtypes.doubled(x.dtype) if op == "add" and _drifts(x, axes) else x.dtype
    result = UFUNCS[op].reduce(x, axes, dtype, initial=identity(op, x.dtype)).astype(x.dtype)
    return order_zeros(result, x, op, lambda found: np.asarray(found.any(axes)))


def cumulative(x: Array, *, op: str, axis: int) -> Array:
    result = UFUNCS[op].accumulate(x, axis, x.dtype)
    return order_zeros(result, x, op, lambda found: np.logical_or.accumulate(found, axis))


KERNELS: dict[str, Kernel] = {
    "reduce": in_float32(reduce),
    "cumulative": in_float32(cumulative),
}
