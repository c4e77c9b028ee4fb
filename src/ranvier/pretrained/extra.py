"""The libraries of the `pretrained` extra, which are imported on first use."""

from typing import Any

from ranvier.core import lazy
from ranvier.core.errors import MissingExtraError


def library(name: str) -> Any:
    """The module `name`, or an error that says how to install it."""
    try:
        return lazy.load(name)
    except ImportError as error:
        raise MissingExtraError.of(f"Using {name} for a pretrained model", "pretrained") from error
