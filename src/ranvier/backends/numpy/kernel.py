"""What the NumPy kernels have in common."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes

Array: TypeAlias = NDArray[Any]

# Takes a primitive's operands and parameters. Gives an array, or a list of them.
Kernel: TypeAlias = Callable[..., Any]


def in_float32(kernel: Kernel) -> Kernel:
    """`kernel`, computing half types in float32 and rounding once at the end."""

    @functools.wraps(kernel)
    def widened(*operands: Array, **params: Any) -> Any:
        dtype = operands[0].dtype
        if not dtypes.is_half(dtype):
            return kernel(*operands, **params)
        result = kernel(*[operand.astype(np.float32) for operand in operands], **params)
        return np.asarray(result).astype(dtype)

    return widened
