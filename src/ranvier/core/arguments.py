"""Checks of the plain numbers that users give as options."""

import math
import numbers
from typing import Any

import numpy as np

from ranvier.core.errors import ArgumentError, DTypeError
from ranvier.core.tensor import Tensor


def finite(name: str, value: Any, least: float = -math.inf, below: float = math.inf) -> float:
    """`value` as a finite float, from `least` and below `below`."""
    is_scalar = isinstance(value, Tensor | np.ndarray) and value.shape == ()
    if not (is_scalar or isinstance(value, numbers.Real)):
        raise DTypeError(f"{name} must be a number, but got {value!r}.")
    result = float(value)
    if not (math.isfinite(result) and least <= result < below):
        limits = ["finite"]
        limits += [f"at least {least:g}"] if math.isfinite(least) else []
        limits += [f"below {below:g}"] if math.isfinite(below) else []
        raise ArgumentError(f"{name} must be {' and '.join(limits)}, but got {result!r}.")
    return result
