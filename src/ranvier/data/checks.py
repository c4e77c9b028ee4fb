"""Checks of the options that this package's functions share."""

import operator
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
