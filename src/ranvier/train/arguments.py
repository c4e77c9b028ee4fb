"""Checks of the options that loops take."""

import os
from pathlib import Path
from typing import Any

from ranvier.core.arguments import whole_number
from ranvier.core.errors import DTypeError


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    """None, or `value` as an int that is `least` or more."""
    return None if value is None else whole_number(name, value, least)


def as_path(path: object) -> Path:
    """`path`, which must be a string or a path."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"Expected a path, not a {type(path).__name__}.")
    return Path(path)
