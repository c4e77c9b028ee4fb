"""The options of a run, and checks of those that loops take."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from ranvier.core.arguments import whole_number
from ranvier.core.errors import DTypeError
from ranvier.train.feeds.base import Source

#: The name of a run's own source. That of a validation pass is "{name} data".
TRAINING = "data"


class Options(NamedTuple):
    """The arguments of one run."""

    batches: Source
    weights: Any
    epochs: int | None = 1
    iterations: int | None = None
    resume: bool = False
    overwrite: bool = False
    progress: bool = False


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    """None, or `value` as an int that is `least` or more."""
    return None if value is None else whole_number(name, value, least)


def as_path(path: object) -> Path:
    """`path`, which must be a string or a path."""
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"Expected a path, not a {type(path).__name__}.")
    return Path(path)
