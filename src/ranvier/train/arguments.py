"""Checks of the options that loops take."""

import numbers
import os
from pathlib import Path
from typing import Any

from ranvier.core.errors import ArgumentError, DTypeError
from ranvier.data.checks import whole_number


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    """None, or `value` as an int that is `least` or more."""
    return None if value is None else whole_number(name, value, least)


def non_negative(name: str, value: Any) -> float:
    """`value` as a float that is finite and not negative."""
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
        raise DTypeError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < float("inf"):
        raise ArgumentError(f"{name} must be finite and not negative, not {value}.")
    return float(value)


def as_path(path: object) -> Path:
    """`path`, which must be a string or a path."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"Expected a path, not a {type(path).__name__}.")
    return Path(path)
