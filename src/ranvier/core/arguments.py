"""Checks of the plain numbers and functions that users give as options."""

import inspect
import math
import numbers
import operator
import reprlib
from typing import Any

import numpy as np

from ranvier.core.errors import ArgumentError, DTypeError, TraceError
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


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    """`value` as an int of at least `least`."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TraceError:
        raise
    except TypeError:
        is_short = isinstance(value, str | float | int | None)
        shown = repr(value) if is_short else type(value).__name__
        raise DTypeError(f"The {name} must be an integer, not {shown}.") from None
    if least is not None and number < least:
        raise ArgumentError(f"The {name} must be at least {least}, not {number}.")
    return number


def require_function(name: str, value: Any, *parameters: str) -> None:
    """Raise unless `value` can be called with an argument for each of `parameters`."""
    wanted = f"{name} must be a function of ({', '.join(parameters)})"
    if not callable(value):
        raise DTypeError(f"{wanted}, not {reprlib.repr(value)}.")
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):  # Some functions written in C have none.
        return
    try:
        signature.bind(*parameters)
    except TypeError:
        raise DTypeError(f"{wanted}, but this one takes {signature}.") from None
