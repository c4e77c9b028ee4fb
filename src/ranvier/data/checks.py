"""Checks of the options that this package's functions share."""

import inspect
import operator
import reprlib
from typing import Any

from ranvier.core.errors import ArgumentError, DTypeError


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    """`value` as an int of at least `least`."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        shown = repr(value) if isinstance(value, str | float | int) else type(value).__name__
        raise DTypeError(f"The {name} must be a whole number, not {shown}.") from None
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
