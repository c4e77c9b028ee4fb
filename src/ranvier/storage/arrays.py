"""The form in which the arrays of files enter and leave memory."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes
from ranvier.core.spec import Spec
from ranvier.core.tensor import Tensor

Array = NDArray[Any]


@functools.lru_cache(64)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy works out in Python each time."""
    return dtype.name


def canonical(array: Array) -> Array:
    """`array` in C order and this machine's byte order, with booleans that are 0 or 1.

    Files hold no other layout, and compiled code trusts all three.
    """
    if array.dtype == np.bool_ and array.view(np.uint8).max(initial=0) > 1:
        array = np.asarray(array.view(np.uint8) != 0)
    return np.asarray(array, dtypes.as_dtype(dtype_name(array.dtype)), order="C")


def memory_of(array: Array) -> memoryview:
    """The bytes of a C-ordered array, with no copy."""
    return array.reshape(-1).view(np.uint8).data


def host_tensor(array: Array) -> Tensor:
    """A tensor that shares the memory of `array`. It is on the host, so any device can use it."""
    return Tensor(Spec(array.shape, array.dtype), array)
